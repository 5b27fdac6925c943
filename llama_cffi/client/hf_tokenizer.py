"""Loads a `tokenizer.json` with either major version of Hugging Face's `tokenizers`."""

from pathlib import Path
from typing import Any

from llama_cffi.platforms.threads import lazy_import_lock


def load_tokenizer_json(path: Path) -> Any:
    """Return a tokenizer with `encode` and `decode` that neither pads nor truncates."""
    with lazy_import_lock:
        from tokenizers import Tokenizer

    tokenizer: Any = Tokenizer.from_file(str(path))
    if not hasattr(tokenizer, "compile"):  # version 0.23, which Transformers requires
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer
    tokenizer.padding = tokenizer.truncation = None
    return tokenizer.compile()
