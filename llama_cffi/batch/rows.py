"""Parses a batch row: a prompt, messages or a text to embed, with per-row options."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from typing import Any, Self

from llama_cffi.chat import ChatOptions
from llama_cffi.embeddings import EmbedOptions
from llama_cffi.engine.input_processor import GenerateOptions
from llama_cffi.errors import ArgumentError
from llama_cffi.sampling import Sampling

SAMPLING_OPTIONS = frozenset(field.name for field in fields(Sampling)) - {"processors"}
# The kind is the key that holds a row's content. Adapters have no JSON representation.
OPTIONS_BY_KIND = {
    "prompt": SAMPLING_OPTIONS.union(GenerateOptions.__annotations__) - {"adapters"},
    "messages": SAMPLING_OPTIONS.union(ChatOptions.__annotations__) - {"adapters"},
    "embed": frozenset(EmbedOptions.__annotations__),
}
ALL_OPTIONS = frozenset().union(*OPTIONS_BY_KIND.values())
_CONSTRAINT_OPTIONS = frozenset({"schema", "regex", "grammar"})
_TOKEN_ID = re.compile(r"0|[1-9][0-9]{0,9}")


@dataclass(frozen=True)
class BatchRow:
    kind: str  # a key of OPTIONS_BY_KIND
    content: Any
    options: dict[str, Any]
    length: int = 0  # of the input line, in characters

    @classmethod
    def from_mapping(
        cls, values: Mapping[str, Any], defaults: Mapping[str, Any], length: int = 0
    ) -> Self:
        """Parse a row, filling its unset options from the `defaults` that apply to its kind."""
        row_values = normalize_options(values)
        kinds = [kind for kind in OPTIONS_BY_KIND if kind in row_values]
        if len(kinds) != 1:
            found = ", ".join(map(repr, kinds or row_values)) or "none"
            raise ArgumentError(f"a row needs one of prompt, messages and embed; it has {found}")
        (kind,) = kinds
        content = row_values.pop(kind)
        check_option_names(row_values, OPTIONS_BY_KIND[kind])
        # Constraints are mutually exclusive, so the row's constraint replaces the default one.
        applicable = OPTIONS_BY_KIND[kind]
        if row_values.keys() & _CONSTRAINT_OPTIONS:
            applicable -= _CONSTRAINT_OPTIONS
        inherited = {name: value for name, value in defaults.items() if name in applicable}
        return cls(kind, content, inherited | row_values, length)

    def split_options(self, sampling: Sampling) -> tuple[Sampling, Any]:
        """Return `sampling` with this row's overrides, and the row's other options."""
        overrides = {k: v for k, v in self.options.items() if k in SAMPLING_OPTIONS}
        options = {k: v for k, v in self.options.items() if k not in SAMPLING_OPTIONS}
        return replace(sampling, **overrides) if overrides else sampling, options


def normalize_options(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the non-null values, restoring the types that JSON and data frames lose."""
    return {name: _restore_type(name, value) for name, value in values.items() if value is not None}


def check_option_names(names: Collection[str], known: Collection[str]) -> None:
    for name in names:
        if name in known:
            continue
        if kinds := [kind for kind in OPTIONS_BY_KIND if name in OPTIONS_BY_KIND[kind]]:
            raise ArgumentError(f"the option {name!r} applies only to {' or '.join(kinds)}")
        name = name[:80]  # fuzzy matching costs time and memory per character
        hint = "".join(f"; did you mean {match!r}?" for match in get_close_matches(name, known, 1))
        raise ArgumentError(f"unknown option {name!r}{hint}")


def _restore_type(name: str, value: Any) -> Any:
    # pandas stores nullable integers as floats, which are exact only below 2**53.
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    if name == "logit_bias" and isinstance(value, Mapping):
        for token in value:
            if not _TOKEN_ID.fullmatch(str(token)):
                raise ArgumentError(f"the keys of logit_bias must be token ids, not {token!r}")
        return {int(token): bias for token, bias in value.items()}
    return value
