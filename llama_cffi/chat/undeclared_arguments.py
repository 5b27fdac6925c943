"""Parses undeclared arguments in tag formats, whose parsers accept only declared names."""

import re
from collections.abc import Callable, Iterable
from functools import lru_cache

from llama_cffi.chat.schema_relaxation import Schema
from llama_cffi.chat.template import AnnotatedText, ParsedReply, ReplyParser

PLACEHOLDER_NAME = "UndeclaredArgument918273645n"  # replaced by a rule in the rendered grammar
NAME_DELIMITERS = '<>"'

# A match in a value or in prose is harmless: it only declares an unused optional argument.
_ARGUMENT_NAME = re.compile(
    r"""(?:<parameter=|<[\w|]*arg_key[\w:]*>|name=")([^<>"\x00-\x1f]+)(?=[<>"])"""
)


def declare_arguments(schema: Schema, names: Iterable[str]) -> Schema:
    """Return `schema` with `names` as optional properties, if it allows additional ones."""
    if not (additional := schema["additionalProperties"]):
        return schema
    value_schema = {} if additional is True else additional
    added = {name: value_schema for name in names if name not in schema["properties"]}
    return schema | {"properties": schema["properties"] | added}


class UndeclaredArgumentParser:
    """Parses a reply with a parser that declares the argument names in that reply."""

    def __init__(self, build_parser: Callable[[tuple[str, ...]], ReplyParser]) -> None:
        self._get_parser = lru_cache(maxsize=1)(build_parser)

    def parse(self, text: AnnotatedText, *, partial: bool) -> ParsedReply | None:
        names = dict.fromkeys(_ARGUMENT_NAME.findall(text.data.decode(errors="replace")))
        return self._get_parser(tuple(names)).parse(text, partial=partial)
