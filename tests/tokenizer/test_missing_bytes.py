"""A character with a byte that the vocabulary lacks is encoded as U+FFFD, never dropped."""

import gguf
import pytest

from llama_cffi import Tokenizer
from llama_cffi.errors import TokenizerError
from llama_cffi.tokenizer import RUN_LIMIT
from llama_cffi.tokenizer.replacement import _PROBE
from tests.tokenizer.vocabularies import llama_tokenize, load_tokenizer

TEXT, REPLACED_TEXT = "a\x04b \U00040000c", "a\ufffdb \ufffdc"  # SmolLM2 lacks 04 and f1


def test_probe_contains_every_utf8_byte():
    assert set(_PROBE) == {*range(0xC0), *range(0xC2, 0xF5)}


def test_exactly_the_characters_with_missing_bytes_are_replaced(tokenizer):
    text = _PROBE.decode()
    if tokenizer.kind != "bpe":
        assert tokenizer.encode(text) == llama_tokenize(tokenizer, text)
        return
    expected = "".join(
        c if tokenizer.missing_bytes.isdisjoint(c.encode()) else "\ufffd" for c in text
    )
    assert tokenizer.decode(tokenizer.encode(text)) == expected


@pytest.mark.parametrize("repeat_count", [1, 3000])
def test_every_encode_method_replaces(smol_path, repeat_count):
    text = TEXT * repeat_count
    with Tokenizer(smol_path) as tokenizer:
        expected = llama_tokenize(tokenizer, REPLACED_TEXT * repeat_count)
        assert tokenizer.encode(text) == expected
        assert tokenizer.encode_batch([text]) == [expected]
        assert tokenizer.encode_parts([(text, False)]) == expected
        assert [span.token for span in tokenizer.encode_with_offsets(text)] == expected


def test_generate_chat_score_and_embed_read_the_replacement(load, smol_path):
    model = load(smol_path, n_ctx=256)
    expected = llama_tokenize(model.tokenizer, REPLACED_TEXT)

    def decode_prompt(result):
        return model.decode([entry.token for entry in result.prompt_logprobs[1:]])

    options = {"max_tokens": 0, "prompt_logprobs": 0}
    assert decode_prompt(model.generate(TEXT, **options)) == REPLACED_TEXT[1:]
    assert REPLACED_TEXT in decode_prompt(
        model.chat([{"role": "user", "content": TEXT}], **options)
    )
    (score,) = model.score("Text:\n", [TEXT])
    assert score.tokens == expected
    vectors = [model.embed([text], pooling="mean").tolist() for text in (TEXT, expected)]
    assert vectors[0] == vectors[1]


def test_runs_that_replacement_joins_are_limited():
    with pytest.raises(TokenizerError, match="run of 250,002 symbols"):
        load_tokenizer("falcon").encode("\x0b." * (RUN_LIMIT // 2 + 1))


def test_vocabulary_without_a_replacement_raises(tmp_path):
    writer = gguf.GGUFWriter(path := tmp_path / "characters.gguf", "llama")
    writer.add_tokenizer_model("gemma4")  # BPE over whole characters
    writer.add_token_list(["<s>", "a", "é", "aé", "\n"])
    writer.add_token_types([gguf.TokenType.CONTROL] + [gguf.TokenType.NORMAL] * 4)
    writer.add_token_merges(["a é"])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    with Tokenizer(path) as tokenizer:
        assert tokenizer.encode("éaé") == [2, 3]
        with pytest.raises(TokenizerError, match="no token for 'ü', nor for its replacement"):
            tokenizer.encode("aü")
