"""Validates finished tool calls against their schemas, which no format's grammar fully enforces."""

import json
from typing import Any

from llama_cffi.constraints.base import check_source_size
from llama_cffi.constraints.json_schema import load_schema_validator, parse_finite_json
from llama_cffi.errors import ArgumentError, GrammarError


class ToolCallValidator:
    """Validates one request's calls. Raises ArgumentError if a tool's schema is invalid."""

    def __init__(self, tools: list[dict[str, Any]]) -> None:
        functions = [tool["function"] for tool in tools]
        texts = {f["name"]: json.dumps(f["parameters"], default=dict) for f in functions}
        check_source_size("list of tool schemas", sum(map(len, texts.values())))
        self._validators = {}
        for name, text in texts.items():
            try:
                self._validators[name] = load_schema_validator(text)
            except GrammarError as error:
                raise ArgumentError(f"the parameters of tool {name!r}: {error}") from None

    def get_validation_error(self, name: str, arguments: str) -> str | None:
        """Return the reason that the call is invalid, or None if it is valid."""
        if not self._validators:
            return None
        if name not in self._validators:
            return "no callable tool has that name"
        try:
            value = parse_finite_json(arguments)
        except (ValueError, RecursionError) as error:
            return f"its arguments cannot be parsed: {error}"
        if not isinstance(value, dict):
            return "its arguments are not an object"
        return self._validators[name].get_validation_error(value)
