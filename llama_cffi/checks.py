"""Argument validation. It names the argument, and keeps invalid values from C assertions."""

import math
import operator
import os
from collections.abc import Collection, Iterable, Mapping, Set
from numbers import Real
from pathlib import Path
from typing import Any

from llama_cffi.errors import ArgumentError, ArgumentTypeError

INT32_MAX = 2**31 - 1
FLOAT32_MAX = 3.4e38


def require_integer(name: str, value: Any, low: int = 0, high: int = INT32_MAX) -> int:
    try:
        integer = operator.index(None if isinstance(value, bool) else value)  # type: ignore[arg-type]
    except TypeError:
        raise make_type_error(name, "an integer", value) from None
    _check_range(name, integer, low, high)
    return integer


def require_number(
    name: str, value: Any, low: float = -FLOAT32_MAX, high: float = FLOAT32_MAX
) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise make_type_error(name, "a number", value)
    _check_range(name, value, low, high)
    return float(value)


def require_positive(name: str, value: Any) -> float:
    if require_number(name, value) <= 0:
        raise ArgumentError(f"{name} must be above 0, not {value}")
    return float(value)


def require_bool(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise make_type_error(name, "True or False", value)
    return value


def require_callable(name: str, value: Any) -> Any:
    if not callable(value):
        raise make_type_error(name, "a function", value)
    return value


def encode_c_string(name: str, value: Any) -> bytes:
    """Return `value` as UTF-8 that is safe to pass as a NUL-terminated string."""
    if not isinstance(value, str):
        raise make_type_error(name, "a string", value)
    if "\0" in value:
        raise ArgumentError(f"{name} must not contain a NUL character")
    try:
        return value.encode()
    except UnicodeEncodeError as error:
        raise ArgumentError(f"{name} has a lone surrogate at index {error.start}") from None


def require_path(name: str, value: Any) -> Path:
    """Return the path with `~` expanded. Unlike Path.expanduser, keep an unknown "~user"."""
    if not isinstance(value, str | os.PathLike):
        raise make_type_error(name, "a path", value)
    if "\0" in (text := os.fsdecode(value)):
        raise ArgumentError(f"{name} must not contain a NUL character")
    return Path(os.path.expanduser(text))  # noqa: PTH111


def require_choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value.lower() not in choices:
        raise ArgumentError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return value.lower()


def require_list(name: str, value: Any, element_description: str) -> list[Any]:
    """Return the elements as a list. Reject what iterates over characters, keys or column names."""
    is_data_frame = hasattr(value, "columns")
    if isinstance(value, str | bytes | Mapping) or is_data_frame or not isinstance(value, Iterable):
        raise make_type_error(name, f"a list of {element_description}", value)
    return list(value)


def require_token_list(name: str, value: Any) -> list[Any]:
    """Return the elements without validating them. Reject text and unordered collections."""
    if isinstance(value, bytearray | Set):
        raise make_type_error(name, "a list of token ids", value)
    return require_list(name, value, "token ids")


def require_token_ids(name: str, value: Any, n_vocab: int) -> list[int]:
    """Return a new list of ints, each in `range(n_vocab)`."""
    elements = require_token_list(name, value)
    try:
        ids = list(map(operator.index, elements))
    except TypeError as error:
        raise ArgumentTypeError(f"{name} must contain only token ids: {error}") from None
    if ids and not (min(ids) >= 0 and max(ids) < n_vocab):
        invalid = next(token for token in ids if not 0 <= token < n_vocab)
        raise ArgumentError(f"{name} has the token id {invalid}; ids run from 0 to {n_vocab - 1}")
    return ids


def reject_unknown_options(options: Iterable[str], known: Collection[str]) -> None:
    for name in options:
        if name not in known:
            raise ArgumentTypeError(f"unknown option {name!r}; the options are {', '.join(known)}")


def make_type_error(name: str, expected: str, value: object) -> ArgumentTypeError:
    return ArgumentTypeError(f"{name} must be {expected}, not {type(value).__name__}")


def _check_range(name: str, value: Any, low: float, high: float) -> None:
    if value < low:
        raise ArgumentError(f"{name} must be at least {low}, not {value}")
    if value > high:
        raise ArgumentError(f"{name} must be at most {high}, not {value}")
    if math.isnan(value):
        raise ArgumentError(f"{name} must be a number, not NaN")
