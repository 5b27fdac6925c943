import numpy as np
import pytest

from llama_cffi import LlamaError, Tokenizer
from llama_cffi._native.model import NativeModel
from llama_cffi.errors import ClosedError, TokenizerError
from llama_cffi.tokenizer import RUN_LIMIT, encoder
from tests.models import write_tiny_model
from tests.subprocesses import run_python
from tests.tokenizer.vocabularies import VOCABULARY_DIRECTORY, get_vocabulary_path, load_tokenizer


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda t: t.encode(b"\xe8\xaa"), TypeError, "text must be a string, not bytes"),
        (lambda t: t.encode("a\ud800"), ValueError, r"lone surrogate U\+D800 at index 1"),
        (lambda t: t.encode("a", add_special="no"), TypeError, "add_special must be True or"),
        (lambda t: t.encode_batch("abc"), TypeError, "texts must be a list of strings"),
        (lambda t: t.encode_batch([None]), TypeError, "each text must be a string"),
        (lambda t: t.encode_batch(["a"], threads=0), ValueError, "threads must be at least 1"),
        (lambda t: t.encode_parts(["ab"]), TypeError, "each part must be a"),
        (lambda t: t.encode_parts([("a", "no")]), TypeError, "is_trusted must be"),
        (lambda t: t.encode_parts([(1, True)]), TypeError, "must be a string, not int"),
        (lambda t: t.decode([-1]), ValueError, "token id -1; ids run from 0 to 31999"),
        (lambda t: t.decode([1, 32000]), ValueError, "token id 32000"),
        (lambda t: t.decode([2**32]), ValueError, "token id 4294967296"),
        (lambda t: t.decode([1.0]), TypeError, "only token ids"),
        (lambda t: t.decode(np.ones((2, 2), int)), TypeError, "only token ids"),
        (lambda t: t.decode(b"abcd"), TypeError, "list of token ids, not bytes"),
        (lambda t: t.piece(32000), ValueError, "at most 31999"),
        (lambda t: t.attributes(-1), ValueError, "at least 0"),
        (lambda t: t.decoder().push(-1), ValueError, "at least 0"),
        (lambda t: t.decoder().push("a"), TypeError, "must be an integer"),
    ],
)
def test_bad_arguments_are_named(call, kind, message):
    with pytest.raises(kind, match=message) as raised:
        call(load_tokenizer("llama-spm"))
    assert isinstance(raised.value, LlamaError)


def test_a_character_without_any_token_is_an_error(tmp_path):
    path = write_tiny_model("llama", tmp_path / "model.gguf", byte_fallback=False)
    code = """
        import sys
        from llama_cffi import LlamaError, Tokenizer

        try:
            Tokenizer(sys.argv[1]).encode("ab語")
        except LlamaError as error:
            print(ascii(str(error)))
    """
    assert run_python(code, path) == ascii("this vocabulary has no token for '語'")


def test_long_runs_work_on_every_vocabulary_from_a_small_stack():
    code = """
        import sys, threading
        from concurrent.futures import ThreadPoolExecutor
        from pathlib import Path
        from llama_cffi import Tokenizer

        def encode_long_runs(path):
            with Tokenizer(path) as tokenizer:
                for unit in ("a", ".", " ", "\\n", "1"):
                    tokenizer.encode(unit * 1_500)
                    tokenizer.encode(unit * 100_000, strict=not tokenizer.normalises)
            return True

        threading.stack_size(128 * 1024)
        with ThreadPoolExecutor(2) as pool:
            print(sum(pool.map(encode_long_runs, Path(sys.argv[1]).glob("ggml-vocab-*.gguf"))))
    """
    assert run_python(code, VOCABULARY_DIRECTORY) == "19"


def test_mixed_runs_up_to_the_limit_work_with_the_deepest_patterns():
    code = """
        from llama_cffi.tokenizer import RUN_LIMIT
        from tests.tokenizer.vocabularies import load_tokenizer_with_overrides

        for pre, unit in (("gpt-4o", "ab"), ("tekken", "AB"), ("falcon", "!?")):
            tokenizer = load_tokenizer_with_overrides("gpt-2", pre=pre)
            print(bool(tokenizer.encode(unit * (RUN_LIMIT // 2), strict=True)))
    """
    assert run_python(code).split() == ["True"] * 3


@pytest.mark.parametrize(
    ("unit", "kind"),
    [("a語", "letters"), ("12", "digits"), (" \n", "whitespace characters"), (".🦊", "symbols")],
)
def test_a_run_over_the_limit_is_refused(unit, kind):
    text = "x1 x." * 7 + ("x" if kind == "digits" else "1") + unit * (RUN_LIMIT // 2 + 1)
    with pytest.raises(TokenizerError, match=f"run of 250,002 {kind} at index 36; the limit is"):
        load_tokenizer("gpt-2").encode(text)


def test_quadratic_time_runs_have_a_lower_limit():
    tokenizer = load_tokenizer("deepseek-llm")
    assert tokenizer.first_loss("a" + " " * 50_000 + "b") is None
    with pytest.raises(TokenizerError, match="the limit is 2,000"):
        tokenizer.encode(" " * 2_001 + "1")


@pytest.mark.parametrize(
    ("name", "unit"),
    [("llama-spm", "\n"), ("llama-spm", "🦊"), ("mpt", " "), ("qwen2", "<|im_end|>a")],
)
def test_quadratic_time_input_is_split_into_short_chunks(tokenizer, unit, monkeypatch):
    sizes, tokenize = [0], encoder.TextEncoder._tokenize

    def record_size(self, data):
        sizes.append(len(data.decode()))
        return tokenize(self, data)

    monkeypatch.setattr(encoder.TextEncoder, "_tokenize", record_size)
    text = unit * (100_000 // len(unit))
    assert tokenizer.decode(tokenizer.encode(text, parse_special=True)) == text
    assert max(sizes) < 10_000


def test_a_closed_tokenizer_raises(tiny):
    with Tokenizer(tiny()) as tokenizer:
        decoder = tokenizer.decoder()
        decoder.push(5)
    tokenizer.close()
    for call in (
        lambda: tokenizer.encode("a"),
        lambda: tokenizer.encode_parts([]),
        lambda: tokenizer.decode([]),
        lambda: tokenizer.piece(5),
        lambda: decoder.push(5),
    ):
        with pytest.raises(ClosedError):
            call()


def test_shared_tokenizer_closes_only_with_its_model(tiny):
    native_model = NativeModel.load_vocabulary(tiny())
    first, second = (
        Tokenizer.from_native_model(native_model),
        Tokenizer.from_native_model(native_model),
    )
    first.close()
    assert second.decode(second.encode("one")) == "one"
    native_model.handle.close()
    with pytest.raises(ClosedError, match="model is closed"):
        second.encode("one")


def test_closing_a_models_tokenizer_leaves_the_model_working(model):
    with model.tokenizer:
        pass
    assert model.generate("one", max_tokens=0).usage.prompt_tokens


@pytest.mark.parametrize("tokens", [{6, 5}, {5: 1}, bytearray(b"ab")])
def test_decode_rejects_sets_mappings_and_bytes(model, tokens):
    with pytest.raises(TypeError, match="a list of token ids"):
        model.decode(tokens)


def test_batch_error_names_the_text_index(model):
    with pytest.raises(TokenizerError, match=r"texts\[1\]: .* lone surrogate"):
        model.tokenizer.encode_batch(["one", "\ud800"])


def test_forked_child_must_load_its_own_tokenizer():
    code = """
        import os, sys
        from llama_cffi import LlamaError, Tokenizer

        tokenizer = Tokenizer(sys.argv[1])
        if os.fork() == 0:
            try:
                tokenizer.encode("a")
            except LlamaError as error:
                print(type(error).__name__, Tokenizer(sys.argv[1]).encode("a"), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_python(code, get_vocabulary_path("llama-spm")) == "ClosedError [263]"


def test_suppressed_tokens_come_from_the_file(tmp_path):
    metadata = {"tokenizer.ggml.suppress_tokens": [7, 9]}
    path = write_tiny_model("llama", tmp_path / "model.gguf", metadata=metadata)
    assert Tokenizer(path).suppressed_tokens == (7, 9)
    assert load_tokenizer("gpt-2").suppressed_tokens == ()
