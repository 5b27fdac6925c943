import numpy as np
import pytest

from llama_cffi.errors import TokenizerError
from llama_cffi.native import ffi, lib
from llama_cffi.tokenizer import Attribute
from tests.tokenizer.vocabularies import load_tokenizer

MISSING_BYTES = {
    "falcon": "03 04 05 0b 11 13 14 15 16 17 19 1c 1d 1e f2",
    "refact": "f1",
    "starcoder": "f1",
}
NORMALISING = {"bert-bge", "nomic-bert-moe"}
LOSES_U2581 = {"baichuan", "gemma-4", "llama-spm", "phi-3"}


def test_known_losses_of_each_vocabulary(name, tokenizer):
    assert tokenizer.normalises == (name in NORMALISING)
    if name in NORMALISING:
        assert tokenizer.first_loss("a  b") == 2
        return
    assert bytes(sorted(tokenizer.missing_bytes)).hex(" ") == MISSING_BYTES.get(name, "")
    assert tokenizer.first_loss("a▁b") == (1 if name in LOSES_U2581 else None)
    assert tokenizer.first_loss("</s> b", parse_special=True) == (4 if name == "phi-3" else None)
    assert tokenizer.first_loss("a\x04") == (1 if name == "falcon" else None)
    assert tokenizer.first_loss("\U00040000") == (0 if name in ("refact", "starcoder") else None)
    assert tokenizer.first_loss("Yes , it 's \ufffd . " + " " * 100) is None


def test_strict_error_names_the_character():
    with pytest.raises(TokenizerError, match=r"cannot represent '\\x04' at index 2"):
        load_tokenizer("falcon").encode("語a\x04b", strict=True)


@pytest.mark.parametrize("text", ["x", " x", "  x", "<s>x", "<s> x", "a</s>  x", " <s> "])
def test_decode_removes_only_the_prefix_space(text):
    tokenizer = load_tokenizer("llama-spm")
    assert tokenizer.decode(tokenizer.encode(text, parse_special=True)) == text


def test_a_continuation_keeps_its_leading_space():
    tokenizer = load_tokenizer("llama-spm")
    (word,) = tokenizer.encode("word")
    assert tokenizer.decoder(continuation=True).push(word) == " word"
    assert tokenizer.decoder().push(word) == "word"
    assert tokenizer.decode([tokenizer.bos, word, tokenizer.eos], special=False) == "word"


def test_decoder_buffers_partial_characters():
    tokenizer = load_tokenizer("llama-spm")
    decoder = tokenizer.decoder()
    pushed = [decoder.push(3 + byte) for byte in "a🦊".encode() + b"\xff\xe8\xaa"]
    assert pushed == ["a", "", "", "", "🦊", "\ufffd", "", ""]
    assert decoder.flush() == "\ufffd"
    assert tokenizer.decode_bytes([3 + 0xFF]) == b"\xff"
    assert tokenizer.attributes(3 + 0xFF) == Attribute.BYTE


@pytest.mark.parametrize("name", ["starcoder", "gpt-2"])
def test_long_pieces_are_not_truncated(tokenizer):
    buffer = ffi.new("char[4096]")
    with tokenizer.raw() as vocab:
        pieces = [
            ffi.unpack(buffer, lib.llama_token_to_piece(vocab, token, buffer, 4096, 0, True))
            for token in range(tokenizer.n_vocab)
        ]
    assert max(map(len, pieces)) >= 128
    assert list(map(tokenizer.piece, range(tokenizer.n_vocab))) == pieces
    assert tokenizer.decode_bytes(np.arange(tokenizer.n_vocab)) == b"".join(pieces)


def test_pieces_lists_every_piece(model):
    tokenizer = model.tokenizer
    assert tokenizer.pieces() == [tokenizer.piece(token) for token in range(tokenizer.n_vocab)]


def test_end_tokens_include_the_end_of_a_turn():
    tokenizer = load_tokenizer("qwen2")
    ends = {tokenizer.piece(token) for token in tokenizer.end_tokens}
    assert {b"<|endoftext|>", b"<|im_end|>"} <= ends
    assert b"<|im_start|>" not in ends
