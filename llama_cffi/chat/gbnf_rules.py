"""Builds GBNF rules, including those that accept an object's members in any order."""

import re
from collections.abc import Collection, Iterable, Sequence
from itertools import groupby


def format_literal(text: str) -> str:
    return '"' + re.sub(r'["\\\x00-\x1f]', lambda match: rf"\x{ord(match[0]):02x}", text) + '"'


def format_alternatives(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(alternatives)})"


def format_any_order(
    members: Sequence[str],
    required: Collection[str],
    separator: str,
    repeatable: Sequence[str] = (),
) -> str:
    """Return an expression for `members` in any order, each at most once, with all of `required`.

    No text may match two members: each such text would double the number of parser stacks.
    """
    counted = [f"(({member})){'' if member in required else '?'}" for member in members]
    return "&" + format_alternatives([separator, *counted, *(f"({m})*" for m in repeatable)])


class RuleSet:
    """Rules to append to a grammar."""

    def __init__(self) -> None:
        self._bodies: dict[str, str] = {}

    def add_rule(self, body: str = "") -> str:
        """Return the name of a new rule. A recursive rule gets its body from `set_body`."""
        self._bodies[name := f"added-{len(self._bodies)}"] = body
        return name

    def set_body(self, name: str, body: str) -> None:
        self._bodies[name] = body

    def format_rules(self) -> str:
        return "".join(f"\n{name} ::= {body}" for name, body in self._bodies.items()) + "\n"

    def add_undeclared_name(self, declared_names: Iterable[str], delimiters: str) -> str:
        """Return a rule for a non-empty name that is not declared and has none of `delimiters`."""

        def format_other_character(excluded: str) -> str:
            escapes = "".join(rf"\U{ord(character):08x}" for character in delimiters + excluded)
            return rf"[^\x00-\x1f{escapes}]"

        any_suffix, root = self.add_rule(f"{format_other_character('')}*"), self.add_rule()
        trie_nodes = [(root, sorted({"", *declared_names}))]  # each with the suffixes to exclude
        for rule, suffixes in trie_nodes:  # a worklist that the loop extends
            branches, first_characters = [] if "" in suffixes else ['""'], ""
            for character, group in groupby(filter(None, suffixes), lambda suffix: suffix[0]):
                if character not in delimiters:
                    trie_nodes.append((child := self.add_rule(), [suffix[1:] for suffix in group]))
                    branches.append(f"{format_literal(character)} {child}")
                    first_characters += character
            branches.append(f"{format_other_character(first_characters)} {any_suffix}")
            self.set_body(rule, format_alternatives(branches))
        return root
