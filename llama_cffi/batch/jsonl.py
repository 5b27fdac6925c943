"""Strict parsing and serialization of JSON Lines records."""

import json
import re
from collections import Counter
from typing import Any

import numpy as np

from llama_cffi.errors import ArgumentError

MAX_NESTING = 128

# UTF-8 cannot encode lone surrogates, and some parsers treat the others as line breaks.
_UNSAFE_CHARACTERS = re.compile("[\x85\u2028\u2029\ud800-\udfff]")


def parse_object(name: str, text: str) -> dict[str, Any]:
    value = parse(name, text)
    if not isinstance(value, dict):
        raise ArgumentError(f"{name} must be a JSON object, not {type(value).__name__}")
    return value


def parse(name: str, text: str) -> Any:
    depth_message = f"{name} nests more than {MAX_NESTING} levels deep"
    try:
        value = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        reason = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise ArgumentError(f"{name} is not valid JSON: {reason}") from None
    except ValueError as error:  # a repeated key, or an integer of thousands of digits
        raise ArgumentError(f"{name} cannot be parsed: {str(error).partition(';')[0]}") from None
    except RecursionError:
        raise ArgumentError(depth_message) from None
    if text.count("[") + text.count("{") > MAX_NESTING and _measure_depth(value) > MAX_NESTING:
        raise ArgumentError(depth_message)
    return value


def serialize(value: Any) -> str:
    """Return `value` as one line of strict JSON."""
    return _UNSAFE_CHARACTERS.sub(lambda match: f"\\u{ord(match[0]):04x}", _ENCODER.encode(value))


def serialize_input(name: str, value: Any) -> str:
    """As `serialize`, for a part of an input line, which may contain NaN or Infinity."""
    try:
        return serialize(value)
    except ValueError:
        raise ArgumentError(f"{name} contains a number that is not finite") from None


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(value := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"it repeats the key {key!r}")
    return value


def _measure_depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [node for node in level if isinstance(node, dict | list)]:
        depth += 1
        level = [x for node in level for x in (node.values() if isinstance(node, dict) else node)]
    return depth


_DECODER = json.JSONDecoder(object_pairs_hook=_build_object)
_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=np.ndarray.tolist)
