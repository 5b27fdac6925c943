"""Rewrites the `pattern` keywords of tools in the regex subset of llama.cpp's schema converter.

The converter rejects shorthands such as `\\d`, with a warning on standard error. It also matches a
pattern against the JSON serialization of a string, where `.` could match the closing quote.
"""

import json
import re
from collections.abc import Iterable
from typing import Any

from llama_cffi.constraints.ranges import Ranges, complement_ranges
from llama_cffi.constraints.regex import parse_regex

_SHORTHAND_CLASSES = {"DIGIT": r"\d", "WORD": r"\w", "SPACE": r"\s"}
_JSON_ESCAPED = '"\\\n\r\t'
_MAX_GROUPS = 50


def rewrite_pattern(pattern: str) -> str | None:
    """Return the rewritten regex, or None if only validation can check it."""
    try:
        tree = parse_regex(pattern)
        first, *body, last = tree
        is_anchored = (str(first[1]), str(last[1])) == ("AT_BEGINNING", "AT_END")
        has_flags = tree.state.flags != re.UNICODE
        return f"^{_format_sequence(body, 0)}$" if body and is_anchored and not has_flags else None
    except re.error, OverflowError, RecursionError, ValueError:
        return None


def _format_sequence(nodes: Any, depth: int) -> str:
    if depth > _MAX_GROUPS:
        raise ValueError
    text = ""
    for node in nodes:
        match node[0].name, node[1]:
            case ("LITERAL", _):
                text += _format_json_class([node], negated=False)
            case ("NOT_LITERAL" | "ANY", code):
                text += _format_json_class(
                    [("LITERAL", 10 if code is None else code)], negated=True
                )
            case ("IN", members):
                negated = members[0][0].name == "NEGATE"
                text += _format_json_class(members[negated:], negated=negated)
            case ("BRANCH", (_, alternatives)):
                text += (
                    f"({'|'.join(_format_sequence(branch, depth + 1) for branch in alternatives)})"
                )
            case ("SUBPATTERN", (_, 0, 0, body)):
                text += _format_sequence(body, depth + 1)
            case ("MAX_REPEAT" | "MIN_REPEAT", (low, high, body)):
                maximum = "" if str(high) == "MAXREPEAT" else high
                text += f"({_format_sequence(body, depth + 1)}){{{low},{maximum}}}"
            case _:
                raise ValueError
    return text


def _format_json_class(members: Any, *, negated: bool) -> str:
    """Return a regex for the JSON serialization of a character class, including its escapes."""
    ranges = tuple(span for kind, value in members for span in _get_member_ranges(str(kind), value))
    if negated:
        ranges = complement_ranges(ranges)
    unescaped = complement_ranges(
        [*complement_ranges(ranges), (0, 0x20), *_make_ranges(_JSON_ESCAPED.encode())]
    )
    alternatives = [_format_class(unescaped)] if unescaped else []
    for character in _JSON_ESCAPED:
        if any(low <= ord(character) < end for low, end in ranges):
            escape = json.dumps(character)[1:-1].encode()
            alternatives.append("".join(_format_class(_make_ranges([code])) for code in escape))
    if not alternatives:
        raise ValueError
    return f"({'|'.join(alternatives)})"


def _get_member_ranges(kind: str, value: Any) -> Ranges:
    if kind != "CATEGORY":
        return ((value[0], value[1] + 1),) if kind == "RANGE" else _make_ranges([value])
    shorthand = re.compile(_SHORTHAND_CLASSES[value.name.rpartition("_")[2]], re.ASCII)
    ranges = _make_ranges(code for code in range(128) if shorthand.match(chr(code)))
    return complement_ranges(ranges) if "_NOT_" in value.name else ranges


def _make_ranges(codes: Iterable[int]) -> Ranges:
    return tuple((code, code + 1) for code in codes)


def _format_class(ranges: Ranges) -> str:
    return "[" + "".join(rf"\U{low:08x}-\U{end - 1:08x}" for low, end in ranges) + "]"
