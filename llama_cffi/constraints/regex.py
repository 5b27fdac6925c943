"""The regex constraint. Patterns are parsed by `re` and translated to Rust's regex syntax."""

import math
import re
from functools import lru_cache
from importlib import import_module
from typing import Any

from llama_cffi import checks
from llama_cffi.constraints.base import (
    MAX_REQUIRED_CHARACTERS,
    Constraint,
    Matcher,
    check_source_size,
)
from llama_cffi.constraints.tokenizer_info import TokenizerInfo
from llama_cffi.errors import GrammarError
from llama_cffi.platforms.threads import lazy_import_lock

MAX_REGEX_BYTES = 2**18
MIN_LENGTH_ERROR = f"the shortest match exceeds the limit of {MAX_REQUIRED_CHARACTERS:,} characters"

_RUST_ONLY_SYNTAX = re.compile(r"\\[pPxu]\{\w*\}|\[:\^?\w+:\]")  # each matches one character
_UNICODE_SPACES = r"\t-\r\x1c-\x20\x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"
_UNICODE_CLASSES = {"DIGIT": r"\p{Nd}", "WORD": r"\p{L}\p{N}_", "SPACE": _UNICODE_SPACES}
_ASCII_CLASSES = {"DIGIT": "0-9", "WORD": "0-9A-Za-z_", "SPACE": r"\t-\r\x20"}
_UNSUPPORTED_OPCODES = {
    "ASSERT": "a lookahead or lookbehind",
    "ASSERT_NOT": "a lookahead or lookbehind",
    "FAILURE": "a lookahead or lookbehind",
    "GROUPREF": "a backreference",
    "GROUPREF_EXISTS": "a conditional group",
    "ATOMIC_GROUP": "an atomic group",
    "POSSESSIVE_REPEAT": "a possessive quantifier",
    "AT": "a word boundary, or an anchor in the middle of the pattern",
}


class Regex(Constraint):
    """Constrains the output to a text for which `re.fullmatch(pattern, text)` succeeds."""

    _kind = "regex"

    def __init__(self, pattern: str | re.Pattern[str]) -> None:
        flags = 0
        if isinstance(pattern, re.Pattern):
            flags, pattern = pattern.flags, pattern.pattern
        if not isinstance(pattern, str):
            raise checks.make_type_error("regex", "a string or a compiled text pattern", pattern)
        check_source_size(self._kind, len(pattern.encode(errors="replace")), MAX_REGEX_BYTES)
        self._grammar = _compile_regex(pattern, flags)

    def _compile_matcher(self, tokenizer_info: TokenizerInfo) -> Matcher:
        from llama_cffi.constraints.guidance import GuidanceMatcher

        return tokenizer_info.get_or_create(GuidanceMatcher, self._grammar)


def parse_regex(pattern: str, flags: int = 0) -> Any:
    """Return the syntax tree that `re` builds for `pattern`."""
    return import_module("re._parser").parse(pattern, flags)


def get_min_match_length(pattern: str) -> int:
    """Return the length of a Rust pattern's shortest match, or an upper bound if `re` fails."""
    try:
        return int(parse_regex(_RUST_ONLY_SYNTAX.sub(".", pattern)).getwidth()[0])
    except re.error, OverflowError, ValueError, RecursionError:
        repeat_counts = re.findall(r"\{\s*(\d{1,12})", pattern)[:64]
        return math.prod(max(int(count), 1) for count in repeat_counts)


@lru_cache(32)
def _compile_regex(pattern: str, flags: int) -> str:
    with lazy_import_lock:
        from llama_cffi.constraints import guidance

    try:
        tree = parse_regex(pattern, flags)
        if tree.getwidth()[0] > MAX_REQUIRED_CHARACTERS:
            raise ValueError(MIN_LENGTH_ERROR)
        rust_pattern = _translate_nodes(tree, tree.state.flags, at_start=True, at_end=True)
        grammar = guidance.build_regex_grammar(rust_pattern)
    except (re.error, OverflowError, ValueError) as error:
        raise GrammarError(f"regex: {error}") from None
    except RecursionError:
        raise GrammarError("regex: groups are nested too deeply") from None
    if reason := guidance.get_grammar_error(grammar):
        raise GrammarError(f"regex: the pattern cannot be enforced: {reason}")
    return grammar


def _translate_nodes(nodes: Any, flags: int, *, at_start: bool, at_end: bool) -> str:
    """Return `nodes` in Rust's syntax. `at_start` and `at_end` say which anchors are redundant."""
    last_index = len(nodes) - 1
    return "".join(
        _translate_node(
            opcode.name, value, flags, at_start and index == 0, at_end and index == last_index
        )
        for index, (opcode, value) in enumerate(nodes)
    )


def _translate_node(opcode: str, value: Any, flags: int, at_start: bool, at_end: bool) -> str:
    match opcode:
        case "LITERAL" | "NOT_LITERAL":
            return _translate_class([("LITERAL", value)], flags, negated=opcode == "NOT_LITERAL")
        case "IN":
            members = [(member.name, argument) for member, argument in value]
            negated = members[0][0] == "NEGATE"
            return _translate_class(members[negated:], flags, negated=negated)
        case "ANY":
            return "(?s:.)" if flags & re.DOTALL else "."
        case "BRANCH":
            alternatives = (
                _translate_nodes(alternative, flags, at_start=at_start, at_end=at_end)
                for alternative in value[1]
            )
            return f"(?:{'|'.join(alternatives)})"
        case "SUBPATTERN":
            _, added_flags, removed_flags, body = value
            group_flags = (flags | added_flags) & ~removed_flags
            return _translate_nodes(body, group_flags, at_start=at_start, at_end=at_end)
        case "MAX_REPEAT" | "MIN_REPEAT":
            min_count, max_count, body = value
            upper_bound = "" if str(max_count) == "MAXREPEAT" else max_count
            translated_body = _translate_nodes(body, flags, at_start=False, at_end=False)
            return f"(?:{translated_body}){{{min_count},{upper_bound}}}"
        case "AT" if (at_start and "BEGINNING" in value.name) or (at_end and "_END" in value.name):
            return ""
    raise ValueError(f"{_UNSUPPORTED_OPCODES.get(opcode, opcode)} cannot be enforced")


def _translate_class(members: list[tuple[str, Any]], flags: int, *, negated: bool) -> str:
    body = "".join(_translate_member(opcode, value, flags, negated) for opcode, value in members)
    character_class = f"[{'^' * negated}{body}]"
    if not flags & re.IGNORECASE:
        return character_class
    if flags & re.ASCII:
        raise ValueError("IGNORECASE together with ASCII cannot be enforced")
    return f"(?i:{character_class})"


def _translate_member(opcode: str, value: Any, flags: int, class_negated: bool) -> str:
    if opcode == "LITERAL":
        return rf"\x{{{value:x}}}"
    if opcode == "RANGE":
        return rf"\x{{{value[0]:x}}}-\x{{{value[1]:x}}}"
    category, negated = value.name.rpartition("_")[2], "_NOT_" in value.name
    # `\d` generates only 0 to 9, but its complement must exclude the digits of every script.
    is_ascii = flags & re.ASCII or (category == "DIGIT" and negated == class_negated)
    return f"[{'^' * negated}{(_ASCII_CLASSES if is_ascii else _UNICODE_CLASSES)[category]}]"
