import pytest
from hypothesis import find, given
from hypothesis import strategies as st

from llama_cffi import Tokenizer, testing
from llama_cffi.client.hf_tokenizer import load_tokenizer_json
from llama_cffi.tokenizer import Decoder
from tests.models import SMOL_135M, get_checkpoint
from tests.subprocesses import run_python
from tests.tokenizer.vocabularies import load_tokenizer, load_tokenizer_with_overrides


def test_the_checks_pass_on_every_vocabulary(tokenizer):
    testing.check_round_trip(tokenizer, examples=50)
    testing.check_incremental(tokenizer, examples=30)
    testing.check_offsets(tokenizer, examples=30)


def test_smollm2_agrees_with_hugging_face(smol_path):
    reference = load_tokenizer_json(get_checkpoint(SMOL_135M) / "tokenizer.json")
    with Tokenizer(smol_path) as tokenizer:
        assert bytes(sorted(tokenizer.missing_bytes)).hex(" ") == "04 06 13 14 16 1d f1 f2"
        testing.check_agreement(tokenizer, lambda text: reference.encode(text).ids, examples=400)
        testing.check_round_trip(tokenizer)


def find_counterexample(check, *arguments):
    with pytest.raises(testing.CheckFailedError) as raised:
        check(*arguments, examples=5000)  # the search ends at the first failure
    return raised.value.example


def test_a_known_loss_is_found_in_unrestricted_text():
    assert (
        find_counterexample(
            testing.check_round_trip, load_tokenizer("gemma-4"), testing.awkward_text()
        )
        == "▁"
    )


def test_space_clean_up_is_caught(monkeypatch):
    decode = Tokenizer.decode
    monkeypatch.setattr(Tokenizer, "decode", lambda *both: decode(*both).replace(" .", "."))
    assert find_counterexample(testing.check_round_trip, load_tokenizer("gpt-2")) == " ."


def test_a_decoder_that_splits_characters_is_caught(monkeypatch):
    push, tokenizer = Decoder.push, load_tokenizer("gpt-2")
    monkeypatch.setattr(Decoder, "push", lambda self, token: push(self, token) + self.flush())
    tokens = find_counterexample(testing.check_incremental, tokenizer)
    assert len(tokens) <= 3
    assert "\ufffd" in tokenizer.decode(tokens[:1])


def test_offsets_in_characters_are_caught(monkeypatch):
    spans = Tokenizer.encode_with_offsets

    def clip_spans(self, text, **options):
        return [s._replace(end=min(s.end, len(text))) for s in spans(self, text, **options)]

    monkeypatch.setattr(Tokenizer, "encode_with_offsets", clip_spans)
    assert not find_counterexample(testing.check_offsets, load_tokenizer("gpt-2")).isascii()


def test_a_wrong_pre_tokenizer_is_caught():
    right, wrong = load_tokenizer("gpt-2"), load_tokenizer_with_overrides("gpt-2", pre="starcoder")
    text = find_counterexample(
        testing.check_agreement, wrong, lambda text: right.encode(text, parse_special=True)
    )
    assert any(character.isnumeric() for character in text)


def test_representable_text_keeps_edge_cases():
    tokenizer = load_tokenizer("phi-3")
    assert find(testing.representable_text(tokenizer), lambda text: "<|" in text and " " in text)


@given(st.data(), st.binary())
def test_chunkings_concatenate_to_the_input(data, whole):
    assert b"".join(data.draw(testing.chunkings(whole))) == whole


def test_the_missing_extra_is_named():
    code = """
        import sys
        sys.modules["hypothesis"] = None
        try:
            import llama_cffi.testing
        except ImportError as error:
            print(error)
    """
    assert "pip install '.[testing]'" in run_python(code)
