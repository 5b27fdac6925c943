"""The vocabularies that come with llama.cpp, and plain llama_tokenize as the reference."""

import functools

from build_support.source import fetch_pinned_tree
from llama_cffi import Tokenizer
from llama_cffi._native.model import NativeModel
from llama_cffi.native import ffi, lib

VOCABULARY_DIRECTORY = fetch_pinned_tree() / "models"
VOCABULARY_NAMES = sorted(
    path.stem.removeprefix("ggml-vocab-") for path in VOCABULARY_DIRECTORY.glob("ggml-vocab-*.gguf")
)


def get_vocabulary_path(name):
    return VOCABULARY_DIRECTORY / f"ggml-vocab-{name}.gguf"


@functools.cache
def load_tokenizer(name):
    return Tokenizer(get_vocabulary_path(name))


def load_tokenizer_with_overrides(name, **settings):
    """Load the vocabulary with overrides for tokenizer.ggml metadata keys."""
    params = lib.llama_model_default_params()
    params.vocab_only = True
    overrides = {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
    return Tokenizer.from_native_model(NativeModel(get_vocabulary_path(name), params, overrides))


def llama_tokenize(tokenizer, text, add_special=False, parse_special=False):
    data = text.encode()
    tokens = ffi.new("llama_token[]", 4 * len(data) + 8)
    with tokenizer.raw() as vocab:
        count = lib.llama_tokenize(
            vocab, data, len(data), tokens, len(tokens), add_special, parse_special
        )
    return ffi.unpack(tokens, count)
