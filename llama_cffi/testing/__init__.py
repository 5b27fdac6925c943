"""Hypothesis strategies and property checks for testing a tokenizer."""

from importlib.util import find_spec

from llama_cffi.errors import LibraryError

if find_spec("hypothesis") is None:
    raise LibraryError("llama_cffi.testing needs Hypothesis: pip install '.[testing]'")

from llama_cffi.testing.properties import (
    CheckFailedError,
    check_agreement,
    check_incremental,
    check_offsets,
    check_round_trip,
)
from llama_cffi.testing.strategies import (
    awkward_text,
    chunkings,
    representable_text,
    token_lists,
)

__all__ = [
    "CheckFailedError",
    "awkward_text",
    "check_agreement",
    "check_incremental",
    "check_offsets",
    "check_round_trip",
    "chunkings",
    "representable_text",
    "token_lists",
]
