import gguf
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llama_cffi import Tokenizer
from llama_cffi.testing import chunkings, representable_text
from tests.models import get_tiny_vocabulary, write_tiny_model
from tests.tokenizer.vocabularies import llama_tokenize, load_tokenizer


def get_markers(tokenizer):
    return {text: t for text, t in tokenizer.special_tokens.items() if len(text.strip()) > 1}


@settings(max_examples=25)
@given(data=st.data())
@pytest.mark.parametrize("name", ["gemma-4", "llama-spm", "mpt", "phi-3", "qwen2", "bert-bge"])
def test_ordinary_parts_encode_as_the_joined_text(name, data):
    tokenizer = load_tokenizer(name)
    markers = get_markers(tokenizer)
    parts = []
    for _ in range(2):
        parts.append((data.draw(st.sampled_from(list(markers))), True))
        text = data.draw(representable_text(tokenizer)).replace("<", "").replace("[", "")
        parts += [(chunk, data.draw(st.booleans())) for chunk in data.draw(chunkings(text))]
    joined = "".join(text for text, _ in parts)
    assert tokenizer.encode_parts(parts) == llama_tokenize(tokenizer, joined, parse_special=True)


def test_untrusted_text_forms_no_marker_alone_or_with_adjacent_parts(tokenizer):
    markers = get_markers(tokenizer)
    for text in [*markers][:12] + [*markers][-3:]:
        for parts in (
            [("a ", True), (text, False), (" b", True)],
            [("a " + text[:-1], True), (text[-1] + " b", False)],
            [("a " + text[:1], False), (text[1:] + " b", True)],
            [("a " + text * 2, False)],
        ):
            tokens = tokenizer.encode_parts(parts)
            assert set(markers.values()).isdisjoint(tokens)
            if not tokenizer.normalises:
                assert tokenizer.decode(tokens) == "".join(part for part, _ in parts)


def test_marker_can_span_trusted_parts():
    tokenizer = load_tokenizer("gemma-4")
    marker = tokenizer.special_tokens["<|tool_call>"]
    assert tokenizer.encode("<|tool_call>") == [marker]
    assert tokenizer.encode_parts([("<|tool", True), ("", False), ("_call>", True)]) == [marker]


def test_user_defined_whitespace_is_plain_text():
    tokenizer = load_tokenizer("mpt")
    assert tokenizer.special_tokens["    "] not in tokenizer.marker_tokens
    assert tokenizer.special_tokens["<|endoftext|>"] in tokenizer.marker_tokens
    assert tokenizer.special_tokens["    "] in tokenizer.encode_parts([("a    b", False)])


def test_merging_cannot_build_a_marker(tmp_path):
    pieces = get_tiny_vocabulary()
    marker = pieces.index(".\n")
    types = [gguf.TokenType.BYTE if p.startswith("<0x") else gguf.TokenType.NORMAL for p in pieces]
    types[marker] = gguf.TokenType.CONTROL
    metadata = {"tokenizer.ggml.token_type": list(map(int, types))}
    tokenizer = Tokenizer(write_tiny_model("llama", tmp_path / "model.gguf", metadata=metadata))
    assert marker in tokenizer.encode("a.\nb")
    tokens = tokenizer.encode_parts([("a.\nb", False)])
    assert marker not in tokens
    assert tokenizer.decode(tokens) == "a.\nb"
