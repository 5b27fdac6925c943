"""Tokenization and detokenization."""

from llama_cffi.tokenizer.decoder import Decoder
from llama_cffi.tokenizer.limits import RUN_LIMIT
from llama_cffi.tokenizer.offsets import Span
from llama_cffi.tokenizer.tokenizer import Tokenizer
from llama_cffi.tokenizer.vocabulary import Attribute

__all__ = ["RUN_LIMIT", "Attribute", "Decoder", "Span", "Tokenizer"]
