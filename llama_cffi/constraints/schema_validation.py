"""Validates JSON values against a whole schema with jsonschema, under a CPU time limit."""

import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import regex
from jsonschema import (
    Draft4Validator,
    Draft7Validator,
    Draft202012Validator,
    FormatChecker,
    SchemaError,
    ValidationError,
    validators,
)
from jsonschema.exceptions import best_match
from referencing import Registry
from referencing.exceptions import Unresolvable

from llama_cffi.errors import GrammarError

MAX_VALIDATION_CPU_SECONDS = 2.0

_FORMATS = ("date", "email", "ipv4", "ipv6", "uuid")  # jsonschema needs no extras for these
_DRAFTS: tuple[Any, ...] = (Draft202012Validator, Draft7Validator, Draft4Validator)
# Real schemas mix drafts, so a keyword that the schema's own draft lacks still applies.
# Draft 4's exclusive bounds are booleans, which its "minimum" and "maximum" read.
_CROSS_DRAFT_KEYWORDS = {
    name: function
    for name, function in (Draft7Validator.VALIDATORS | Draft202012Validator.VALIDATORS).items()
    if name not in ("exclusiveMinimum", "exclusiveMaximum", "additionalItems")
}


class SchemaValidator:
    """Validates values against the JSON text of a schema. Raises GrammarError if it is invalid."""

    def __init__(self, schema_text: str) -> None:
        # jsonschema searches the patterns of this combination with no timeout.
        if '"unevaluatedProperties"' in schema_text and '"patternProperties"' in schema_text:
            raise GrammarError("the schema combines unevaluatedProperties with patternProperties")
        document = json.loads(schema_text)
        self._schema = json.loads(schema_text, object_hook=_remove_draft_keyword)
        has_draft_uri = isinstance(document, dict) and isinstance(document.get("$schema"), str)
        declared_draft: Any = validators.validator_for(
            document if has_draft_uri else {}, _DRAFTS[0]
        )
        errors = []
        for self._draft in dict.fromkeys((declared_draft, *_DRAFTS)):
            try:
                self._draft.check_schema(self._schema, format_checker=FormatChecker(()))
            except SchemaError as error:
                errors.append(_format_error(error))
            else:
                return
        raise GrammarError(f"the schema is not valid JSON Schema: {errors[0]}")

    def get_validation_error(self, value: Any) -> str | None:
        """Return why `value` is invalid or cannot be checked, or None if it is valid."""
        try:
            best_error = best_match(_create_validator(self._draft, self._schema).iter_errors(value))
        except (Unresolvable, TimeoutError, RecursionError, ArithmeticError, regex.error) as error:
            return f"the value cannot be checked: {str(error)[:200]}"
        return None if best_error is None else _format_error(best_error)


def _format_error(error: SchemaError | ValidationError) -> str:
    message = error.message  # it starts with the value, and ends with the reason
    shortened = message if len(message) <= 200 else f"{message[:100]}...{message[-100:]}"
    return f"at {error.json_path}, {shortened}"


def _remove_draft_keyword(node: dict[str, Any]) -> dict[str, Any]:
    """Remove `$schema`, which would make jsonschema switch to a validator with no timeout."""
    if isinstance(node.get("$schema"), str):
        del node["$schema"]
    return node


def _create_validator(draft: Any, schema: Any) -> Any:
    """Return a validator that fetches no `$ref`, and raises TimeoutError at the time limit."""
    deadline = time.thread_time() + MAX_VALIDATION_CPU_SECONDS

    def check_deadline() -> float:
        if (seconds := deadline - time.thread_time()) <= 0:
            raise TimeoutError(f"validation exceeded {MAX_VALIDATION_CPU_SECONDS:g} s of CPU time")
        return seconds

    def run_with_deadline(keyword: Callable[..., Any], *arguments: Any) -> Any:
        check_deadline()
        return keyword(*arguments)

    # jsonschema implements the next three keywords with `re`, which has no timeout.
    def search_pattern(pattern: str, text: str) -> bool:
        return bool(regex.search(pattern, text, timeout=check_deadline()))

    def check_pattern(_: Any, pattern: str, value: Any, node: Any) -> Iterator[Any]:
        if isinstance(value, str) and not search_pattern(pattern, value):
            yield ValidationError(f"{value[:100]!r} does not match {pattern!r}")

    def check_pattern_properties(
        validator: Any, patterns: Any, value: Any, node: Any
    ) -> Iterator[Any]:
        for key in value if isinstance(value, dict) else ():
            for pattern, subschema in patterns.items():
                if search_pattern(pattern, key):
                    yield from validator.descend(value[key], subschema, path=key)

    def check_additional(validator: Any, subschema: Any, value: Any, node: Any) -> Any:
        if isinstance(value, dict):
            patterns = node.get("patternProperties", ())
            value = {
                k: v for k, v in value.items() if not any(search_pattern(p, k) for p in patterns)
            }
        declared = {"properties": node.get("properties", {})}
        return draft.VALIDATORS["additionalProperties"](validator, subschema, value, declared)

    keywords = {
        **_CROSS_DRAFT_KEYWORDS,
        **draft.VALIDATORS,
        "pattern": check_pattern,
        "patternProperties": check_pattern_properties,
        "additionalProperties": check_additional,
    }
    extend: Any = validators.extend
    validator_class = extend(
        draft, {name: partial(run_with_deadline, keywords[name]) for name in keywords}
    )
    return validator_class(schema, registry=Registry(), format_checker=FormatChecker(_FORMATS))
