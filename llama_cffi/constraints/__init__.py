"""Structured output: samplers that constrain the text to a JSON Schema, regex or grammar."""

import re

from llama_cffi.constraints.base import Constraint
from llama_cffi.constraints.gbnf import Grammar
from llama_cffi.constraints.json_schema import JsonSchema, Schema
from llama_cffi.constraints.regex import Regex
from llama_cffi.errors import ArgumentError

__all__ = ["Constraint", "Grammar", "JsonSchema", "Regex", "Schema", "constraint_for"]


def constraint_for(
    *,
    schema: Schema | JsonSchema | None = None,
    regex: str | re.Pattern[str] | Regex | None = None,
    grammar: str | Grammar | None = None,
) -> Constraint | None:
    """Return a new constraint for the one argument that is not None, or None if all are."""
    if sum(value is not None for value in (schema, regex, grammar)) > 1:
        raise ArgumentError("pass only one of schema, regex and grammar")
    if schema is not None:
        return schema.copy() if isinstance(schema, JsonSchema) else JsonSchema(schema)
    if regex is not None:
        return regex.copy() if isinstance(regex, Regex) else Regex(regex)
    if grammar is not None:
        return grammar.copy() if isinstance(grammar, Grammar) else Grammar(grammar)
    return None
