"""A recursive-descent parser for GBNF."""

import re
from collections.abc import Callable
from functools import cache
from typing import NoReturn

from llama_cffi.constraints.gbnf.rules import (
    Alternation,
    CharacterClass,
    Concatenation,
    GrammarNode,
    Permutation,
    Repetition,
    TokenClass,
    find_left_recursion,
)
from llama_cffi.constraints.ranges import END_OF_UNICODE, Ranges, complement_ranges
from llama_cffi.errors import GrammarError

MAX_DEPTH = 128

_SPACE = re.compile(r"(?:[ \t]+|#[^\r\n]*)*+")
_SPACE_AND_NEWLINES = re.compile(r"(?:[ \t\r\n]+|#[^\r\n]*)*+")
_NAME = re.compile(r"[A-Za-z0-9-]+")
_CHARACTER = re.compile(
    r'[^\\]|\\(?:x[\da-fA-F]{2}|u[\da-fA-F]{4}|U[\da-fA-F]{8}|[trn\\"[\]-])', re.A
)
_COUNTED_QUANTIFIER = re.compile(r"\{\s*(\d{1,18})\s*(?:(,)\s*(\d{1,18})?\s*)?\}", re.A)
_TOKEN_IDS = re.compile(r"<\[(\d{1,10}(?:-\d{1,10})?(?:,\d{1,10}(?:-\d{1,10})?)*+)\]>", re.A)
_TOKEN_TEXT = re.compile(r"<[^\[>][^>]*>")
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n"}
_QUANTIFIERS: dict[str, tuple[int, int | None]] = {"*": (0, None), "+": (1, None), "?": (0, 1)}


class GbnfParser:
    """Parses one grammar. `encode` resolves a token reference, such as <think>, to token ids."""

    def __init__(self, text: str, encode: Callable[[str], list[int]]) -> None:
        self.nodes: list[GrammarNode] = []
        self._text, self._encode = text, encode
        self._offset = 0
        self._rules: dict[str, Alternation] = {}
        self._rule_offsets: dict[str, int] = {}  # of the definition, or else the first reference
        self._get_literal_node = cache(
            lambda code_point: self._add_node(CharacterClass(((code_point, code_point + 1),)))
        )

    def parse(self, root: str) -> Alternation:
        """Return the rule named `root`. Raise GrammarError if the grammar is invalid."""
        while self._skip_whitespace(newlines=True):
            self._parse_definition()
        for name, rule in self._rules.items():
            if not rule.children:
                self._raise_error(
                    f"the rule {name[:60]!r} is not defined", self._rule_offsets[name]
                )
        if root not in self._rules:
            raise GrammarError(f"the grammar has no rule named {root!r}")
        if cycle := set(find_left_recursion(self.nodes)):
            name = next(name for name, rule in self._rules.items() if rule in cycle)
            self._raise_error(f"the rule {name[:60]!r} is left-recursive", self._rule_offsets[name])
        return self._rules[root]

    def _parse_definition(self) -> None:
        name = self._expect_pattern(_NAME, "the name of a rule")
        self._rule_offsets[name[0]] = name.start()
        self._skip_whitespace(newlines=False)
        if not self._consume_text("::="):
            self._raise_error("expected ::=")
        self._get_or_create_rule(name).children = self._parse_alternatives(depth=0)
        if self._peek_character() not in ("", "\r", "\n"):
            self._raise_error(f"unexpected {self._peek_character()!r}")

    def _parse_alternatives(self, depth: int) -> list[GrammarNode]:
        alternatives: list[GrammarNode] = []
        while not alternatives or self._consume_text("|"):
            self._skip_whitespace(newlines=True)
            alternatives.append(self._parse_concatenation(depth))
        return alternatives

    def _parse_concatenation(self, depth: int) -> Concatenation:
        children: list[GrammarNode] = []
        while self._skip_whitespace(newlines=depth > 0):
            if self._peek_character() in "*+?{":
                if not children:
                    self._raise_error("the quantifier has nothing to repeat")
                children[-1] = self._add_node(Repetition(children[-1], *self._parse_quantifier()))
            elif node := self._parse_atom(depth):
                children.append(node)
            else:
                break
        return self._add_node(Concatenation(children))

    def _parse_atom(self, depth: int) -> GrammarNode | None:
        if self._consume_text('"'):
            characters: list[GrammarNode] = []
            while not self._consume_text('"'):
                characters.append(self._get_literal_node(self._parse_character()))
            return self._add_node(Concatenation(characters))
        if self._consume_text("["):
            return self._add_node(CharacterClass(self._parse_character_class()))
        if self._consume_text("."):
            return self._add_node(CharacterClass(((0, END_OF_UNICODE),)))
        if self._consume_text("("):
            return self._parse_group(depth + 1)
        if self._consume_text("&("):
            return self._parse_permutation(depth + 1)
        if self._peek_character() in "<!":
            negated = self._consume_text("!")
            return self._add_node(TokenClass(self._parse_token_ranges(), negated))
        name = self._consume_pattern(_NAME)
        return self._get_or_create_rule(name) if name else None

    def _parse_group(self, depth: int) -> Alternation:
        if depth > MAX_DEPTH:
            self._raise_error(f"groups are nested more than {MAX_DEPTH} deep")
        group = self._add_node(Alternation(self._parse_alternatives(depth)))
        if not self._consume_text(")"):
            self._raise_error("expected )")
        return group

    def _parse_permutation(self, depth: int) -> Permutation:
        """Parse `&(separator | required | optional? | repeatable*)`, an extension of GBNF."""
        separator, *alternatives = self._parse_group(depth).children
        members = []
        for alternative in alternatives:
            match alternative:
                case Concatenation([Repetition(_, 0, 1 | None) as member]):
                    members.append(member)
                case _:
                    members.append(self._add_node(Repetition(alternative, 1, 1)))
        return self._add_node(Permutation(separator, members))

    def _parse_character_class(self) -> Ranges:
        negated, ranges = self._consume_text("^"), []
        while not self._consume_text("]"):
            low = high = self._parse_character()
            if not self._text.startswith("-]", self._offset) and self._consume_text("-"):
                high = self._parse_character()
            if high < low:
                self._raise_error("the range's end is below its start")
            ranges.append((low, high + 1))
        if not ranges:
            self._raise_error("the character class is empty")
        return complement_ranges(ranges) if negated else tuple(ranges)

    def _parse_character(self) -> int:
        text = self._expect_pattern(
            _CHARACTER, "a character, a known escape, or a closing quote or bracket"
        )[0]
        if len(text) > 2:
            return int(text[2:], 16)
        return ord(_ESCAPES.get(text[1], text[1]) if len(text) == 2 else text)

    def _parse_token_ranges(self) -> Ranges:
        start = self._offset
        if ids := self._consume_pattern(_TOKEN_IDS):
            spans = [span.split("-") for span in ids[1].split(",")]
            ranges = tuple((int(span[0]), int(span[-1]) + 1) for span in spans)
            if any(end <= low for low, end in ranges):
                self._raise_error("the range's end is below its start", start)
            return ranges
        text = self._expect_pattern(_TOKEN_TEXT, "a token, such as <think> or <[42]>")[0]
        tokens = self._encode(text)
        if len(tokens) != 1:
            self._raise_error(f"{text[:60]!r} is not one token in the model's vocabulary", start)
        return ((tokens[0], tokens[0] + 1),)

    def _parse_quantifier(self) -> tuple[int, int | None]:
        for operator, counts in _QUANTIFIERS.items():
            if self._consume_text(operator):
                return counts
        min_count, comma, max_count = self._expect_pattern(
            _COUNTED_QUANTIFIER, "{m}, {m,} or {m,n}"
        ).groups()
        if max_count and int(max_count) < int(min_count):
            self._raise_error("the quantifier's maximum is below its minimum")
        return int(min_count), int(max_count or min_count) if max_count or not comma else None

    def _get_or_create_rule(self, name: re.Match[str]) -> Alternation:
        if name[0] not in self._rules:
            self._rules[name[0]] = self._add_node(Alternation())
            self._rule_offsets.setdefault(name[0], name.start())
        return self._rules[name[0]]

    def _add_node[T: GrammarNode](self, node: T) -> T:
        self.nodes.append(node)
        return node

    def _peek_character(self) -> str:
        return self._text[self._offset : self._offset + 1]

    def _skip_whitespace(self, *, newlines: bool) -> bool:
        """Skip whitespace and comments, and return whether any input remains."""
        self._consume_pattern(_SPACE_AND_NEWLINES if newlines else _SPACE)
        return self._offset < len(self._text)

    def _consume_text(self, text: str) -> bool:
        found = self._text.startswith(text, self._offset)
        self._offset += found * len(text)
        return found

    def _consume_pattern(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._text, self._offset):
            self._offset = found.end()
        return found

    def _expect_pattern(self, pattern: re.Pattern[str], description: str) -> re.Match[str]:
        return self._consume_pattern(pattern) or self._raise_error(f"expected {description}")

    def _raise_error(self, message: str, offset: int | None = None) -> NoReturn:
        lines = self._text[: self._offset if offset is None else offset].split("\n")
        raise GrammarError(f"grammar, line {len(lines)}, column {len(lines[-1]) + 1}: {message}")
