"""Converts a relaxed schema to a grammar for Gemma 4's argument notation.

llama.cpp's own grammar enforces no scalar types, and requires alphabetical order.
"""

import json
from typing import Any

from llama_cffi.chat.gbnf_rules import (
    RuleSet,
    format_alternatives,
    format_any_order,
    format_literal,
)
from llama_cffi.chat.schema_relaxation import Schema
from llama_cffi.chat.tool_values import INTEGER_RULE, enumerate_values

_RULES_BY_TYPE = {"string": "gemma4-string", "number": "json-number", "integer": INTEGER_RULE}
_SEPARATOR = '"," space'


class GemmaArgumentGrammar:
    def __init__(self, root: Schema, quote: str, rules: RuleSet) -> None:
        self._quote = quote  # the GBNF of the string delimiter
        self._rules = rules
        self._references = {f"#/$defs/{name}": rules.add_rule() for name in root.get("$defs", ())}
        for name, schema in root.get("$defs", {}).items():
            rules.set_body(self._references[f"#/$defs/{name}"], self.convert_schema(schema))

    def convert_schema(self, schema: Schema) -> str:
        if "$ref" in schema:
            return self._references[schema["$ref"]]
        if values := enumerate_values(schema):
            return format_alternatives(map(self._format_value, values))
        if "anyOf" in schema:
            return format_alternatives(map(self.convert_schema, schema["anyOf"]))
        if "properties" in schema:
            return self._convert_object(schema)
        if "prefixItems" in schema:
            items = f" {_SEPARATOR} ".join(map(self.convert_schema, schema["prefixItems"]))
            return f'("[" space {items} space "]")'
        if "items" in schema:
            return self._convert_array(schema)
        return _RULES_BY_TYPE.get(schema.get("type", ""), "gemma4-value")

    def _convert_object(self, schema: Schema) -> str:
        members = {
            name: self._rules.add_rule(
                f'{self._format_key(name)} ":" space {self.convert_schema(value)}'
            )
            for name, value in schema["properties"].items()
        }
        repeatable = []
        if additional := schema.get("additionalProperties"):
            value = self.convert_schema({} if additional is True else additional)
            key = "gemma4-dict-key"
            if members:
                name_rule = self._rules.add_undeclared_name(members, delimiters=":}<'\" ")
                quoted_rule = self._rules.add_undeclared_name(members, delimiters="<")
                key = f'({name_rule} | {self._quote} {quoted_rule} {self._quote}) ":"'
            repeatable.append(f"{key} space {value}")
        required = {members[name] for name in schema.get("required", ())}
        body = format_any_order(list(members.values()), required, _SEPARATOR, repeatable)
        return f'("{{" space {body} space "}}")'

    def _convert_array(self, schema: Schema) -> str:
        low, high = schema.get("minItems", 0), schema.get("maxItems")
        if high == 0:
            return '"[]"'
        item = self._rules.add_rule(self.convert_schema(schema["items"]))
        counts = f"{max(low - 1, 0)},{'' if high is None else high - 1}"
        items = f"({item} ({_SEPARATOR} {item}){{{counts}}}){'' if low else '?'}"
        return f'("[" space {items} space "]")'

    def _format_key(self, name: str) -> str:
        is_bare = name and name[0] not in "'\"< " and not {":", "}"} & set(name)
        return format_literal(name) if is_bare else self._format_value(name)

    def _format_value(self, value: Any) -> str:
        if isinstance(value, str):
            return f"{self._quote} {format_literal(value)} {self._quote}"
        return format_literal(json.dumps(value))
