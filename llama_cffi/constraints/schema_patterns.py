"""Adapts a schema's regexes to what llguidance supports, and to how it matches JSON strings."""

import re
from typing import Any

from llama_cffi.constraints.regex import parse_regex

# A Unicode property, any other escape, or a bracket. A leading `]` in a class is a literal.
_CLASS_SYNTAX = re.compile(r"(?P<property>\\[pP](?:\{[^}]*\}|.))|\\.|\[\^?\]?|\]", re.DOTALL)
_RUST_CLASS_OPERATOR = re.compile(r"\[[^][]*(\[|&&|--|~~)")  # `re` reads these as literals
_PATTERN_TOKEN = re.compile(
    r"(?P<lookaround>\(\?<?[=!])|(?P<backreference>\\[1-9]\d*|\\k<\w+>)|(?P<boundary>\\[bB])"
    r"|\\.|\[(?:\\.|[^]\\])*+]?|.",
    re.DOTALL,
)


def loosen_pattern(pattern: str) -> str:
    """Return `pattern` without lookaround and word boundaries. A backreference matches any text."""
    segments, lookaround_depth = [], 0
    for match in _PATTERN_TOKEN.finditer(pattern):
        if lookaround_depth or match["lookaround"]:
            lookaround_depth += match[0].startswith("(") - (match[0] == ")")
        elif not match["boundary"]:
            segments.append("(?s:.*)" if match["backreference"] else match[0])
    return "".join(segments)


def enumerate_matches(pattern: str, max_count: int) -> list[str] | None:
    """Return every text that an anchored `pattern` matches, or None if there may be too many."""
    if _RUST_CLASS_OPERATOR.search(pattern):
        return None
    try:
        tree = parse_regex(pattern)
        if tree.state.flags != re.UNICODE or tree.getwidth()[1] > max_count:
            return None
        matches = _enumerate_sequence(tree, max_count)
    except re.error, OverflowError, ValueError, RecursionError:
        return None
    texts = ["".join(c for c in match if isinstance(c, str)) for match in matches]
    is_anchored = matches == [(True, *text, False) for text in texts]
    return list(dict.fromkeys(texts)) if is_anchored else None


type _Match = tuple[str | bool, ...]
"""Characters and anchors. True is the start of the text, and False is its end."""


def _enumerate_sequence(nodes: Any, max_count: int) -> list[_Match]:
    """Return the matches. Raise ValueError for over `max_count`, or for syntax such as `.`."""
    matches: list[_Match] = [()]
    for opcode, value in nodes:
        suffixes = _enumerate_node(opcode.name, value, max_count)
        if len(matches) * len(suffixes) > max_count:
            raise ValueError(f"more than {max_count} matches")
        matches = [match + suffix for match in matches for suffix in suffixes]
    return matches


def _enumerate_node(opcode: str, value: Any, max_count: int) -> list[_Match]:
    match opcode:
        case "LITERAL":
            return [(chr(value),)]
        case "AT":
            return [("BEGINNING" in value.name,)]
        case "RANGE" if value[1] - value[0] < max_count:
            return [(chr(code),) for code in range(value[0], value[1] + 1)]
        case "CATEGORY" if value.name == "CATEGORY_DIGIT":
            return [(digit,) for digit in "0123456789"]
        case "SUBPATTERN" if not value[1]:  # it sets no flags
            alternatives = [value[3]]
        case "IN":
            alternatives = [[member] for member in value]
        case "BRANCH":
            alternatives = value[1]
        case "MAX_REPEAT" | "MIN_REPEAT" if value[2].getwidth()[0] > 0:
            alternatives = [list(value[2]) * count for count in range(value[0], value[1] + 1)]
        case _:
            raise ValueError(f"{opcode} cannot be enumerated")
    matches: list[_Match] = []
    for alternative in alternatives:
        matches += _enumerate_sequence(alternative, max_count)
        if len(matches) > max_count:
            break
    return matches


def exclude_nul_from_classes(pattern: str) -> str:
    r"""Return the Rust regex `pattern` with U+0000 removed from each character class.

    llguidance lets a class that contains every control character also match the escapes `\"` and
    `\\`, so that `[^"]` would match a quotation mark. A class that lacks one is escaped exactly.
    """
    class_spans, depth, class_start = [], 0, 0
    for match in _CLASS_SYNTAX.finditer(pattern):
        if match["property"] and not depth:
            class_spans.append(match.span())
        elif match[0].startswith("["):
            class_start = class_start if depth else match.start()
            depth += 1
        elif match[0] == "]" and depth:
            depth -= 1
            if not depth:
                class_spans.append((class_start, match.end()))
    segments, offset = [], 0
    for start, end in class_spans:
        segments.append(rf"{pattern[offset:start]}[{pattern[start:end]}--\x00]")
        offset = end
    return "".join(segments) + pattern[offset:]
