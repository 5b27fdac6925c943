"""Validates the keys of the dicts in a chat request, so that none is silently dropped."""

from collections.abc import Collection, Mapping, Sized
from typing import Any

from llama_cffi import checks
from llama_cffi.errors import ArgumentError

# Hints for a provider's prompt cache. The prefix cache needs none.
CACHE_HINT_KEYS = ("cache_control", "prompt_cache_breakpoint")


def require_mapping(name: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise checks.make_type_error(name, "a dict", value)
    return value


def require_fields(
    name: str, value: Any, supported: Collection[str], ignored: Collection[str] = ()
) -> Mapping[str, Any]:
    """Return the dict `value`. Raise if a key that is not listed has a non-empty value."""
    fields = require_mapping(name, value)
    for key, item in fields.items():
        if key not in supported and key not in ignored and not is_empty(item):
            raise ArgumentError(
                f"{name}.{str(key)[:100]} is not supported; the keys are {', '.join(supported)}"
            )
    return fields


def is_empty(value: object) -> bool:
    """Return True for None, False, "", [] and {}, which clients send for unset fields."""
    return value is None or value is False or (isinstance(value, Sized) and len(value) == 0)
