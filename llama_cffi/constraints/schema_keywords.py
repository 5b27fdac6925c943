"""Validation and rewriting of the keywords of one schema node."""

import math
from collections.abc import Iterator

from llama_cffi.constraints.base import MAX_REQUIRED_CHARACTERS
from llama_cffi.constraints.merging import SchemaNode
from llama_cffi.constraints.regex import MIN_LENGTH_ERROR, get_min_match_length
from llama_cffi.errors import GrammarError

MAX_EXACT_INTEGER = 2**53  # llguidance stores numbers as doubles

PASSTHROUGH_KEYWORDS = (
    *("type", "const", "enum", "required", "pattern", "multipleOf"),
    *("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
)
# The JSON Schema specification treats unknown keywords as annotations.
_UNSUPPORTED_KEYWORDS = (
    *("$dynamicRef", "$recursiveRef"),
    *("divisibleBy", "disallow", "extends", "x-guidance"),
)
_LOWER_BOUND_KEYWORDS = ("minimum", "exclusiveMinimum")
_UPPER_BOUND_KEYWORDS = ("maximum", "exclusiveMaximum")


def build_keyword_error(path: str, keyword: str, reason: str = "") -> GrammarError:
    suffix = reason and f": {reason}"
    return GrammarError(f"schema at {path}: {keyword!r} cannot be enforced{suffix}")


def upgrade_legacy_keywords(schema: SchemaNode, path: str) -> SchemaNode:
    """Return a copy of `schema` with tuples and exclusive bounds in draft 2020-12 syntax."""
    schema = schema.copy()
    if isinstance(schema.get("items"), list):
        if "prefixItems" in schema:
            raise build_keyword_error(path, "items", "it cannot be a list beside 'prefixItems'")
        schema["prefixItems"] = schema["items"]
        schema["items"] = schema.get("additionalItems", True)
    for inclusive, exclusive in (_LOWER_BOUND_KEYWORDS, _UPPER_BOUND_KEYWORDS):
        is_boolean = isinstance(schema.get(exclusive), bool)
        if is_boolean and schema.pop(exclusive) and inclusive in schema:
            schema[exclusive] = schema.pop(inclusive)
    return schema


def check_keywords(schema: SchemaNode, path: str) -> None:
    """Raise GrammarError for the first keyword of `schema` that cannot be enforced."""
    for keyword in _UNSUPPORTED_KEYWORDS:
        if keyword in schema:
            raise build_keyword_error(path, keyword)
    if "$id" in schema and path != "#" and any(find_references(schema)):
        raise build_keyword_error(path, "$id", "it changes the base URI of the nested references")
    required = schema.get("required", [])
    if not isinstance(required, list) or not all(isinstance(key, str) for key in required):
        raise build_keyword_error(path, "required", "its value must be a list of strings")
    for keyword in ("const", "enum", "multipleOf"):
        numbers = _find_numbers(schema.get(keyword))
        if not all(abs(number) <= MAX_EXACT_INTEGER for number in numbers):
            raise build_keyword_error(path, keyword, "it contains a number beyond ±2**53")
    if len(str(schema.get("const"))) > MAX_REQUIRED_CHARACTERS:
        raise build_keyword_error(path, "const", MIN_LENGTH_ERROR)
    pattern = schema.get("pattern")
    if isinstance(pattern, str) and get_min_match_length(pattern) > MAX_REQUIRED_CHARACTERS:
        raise build_keyword_error(path, "pattern", MIN_LENGTH_ERROR)


def counts_generated_keys(schema: SchemaNode) -> bool:
    """Return whether minProperties needs several generated keys, which could be duplicates."""
    minimum = schema.get("minProperties")
    return isinstance(minimum, int | float) and minimum > len(set(schema.get("required", ()))) + 1


def normalize_bounds(schema: SchemaNode, path: str) -> SchemaNode:
    """Return the numeric bounds of `schema`, tightened to values that llguidance enforces."""
    bounds: SchemaNode = {}
    for keyword in _LOWER_BOUND_KEYWORDS + _UPPER_BOUND_KEYWORDS:
        if keyword not in schema:
            continue
        value, sign = schema[keyword], 1 if keyword in _UPPER_BOUND_KEYWORDS else -1
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise build_keyword_error(path, keyword, "its value must be a number")
        if not sign * value >= -MAX_EXACT_INTEGER:
            raise build_keyword_error(path, keyword, "it requires a number beyond ±2**53")
        if abs(value) < 10**13 and ("exclusive" in keyword or float(f"{value:.15g}") != value):
            # llguidance accepts 0 for an exclusive bound of 0, and misreads a 16th digit. A JSON
            # parser would also round a decimal just inside an exclusive bound to the bound itself.
            value = float(f"{value - sign * max(abs(value) * 1e-14, 1e-30):.15g}")
            keyword = "maximum" if sign > 0 else "minimum"
        if sign * value != math.inf:
            previous = bounds.get(keyword, sign * MAX_EXACT_INTEGER)
            bounds[keyword] = sign * min(sign * value, sign * previous)
    return bounds


def allow_decimal_prefixes(node: SchemaNode) -> None:
    """Allow the prefixes of a bound's digits, such as 0.9 for 0.95, which llguidance omits."""
    if node.get("type") != "number" or not node.keys() <= {"type", "minimum", "maximum"}:
        return
    minimum, maximum = node.get("minimum", -math.inf), node.get("maximum", math.inf)
    literals = [text for text in (str(minimum), str(maximum)) if "." in text and "e" not in text]
    prefixes = {
        float(text[:end]) for text in literals for end in range(text.index(".") + 2, len(text))
    }
    if omitted := sorted(value for value in prefixes if minimum < value < maximum and value % 1):
        bounds = {keyword: node.pop(keyword) for keyword in node.keys() - {"type"}}
        node["anyOf"] = [bounds, {"enum": omitted}]


def find_references(value: object) -> Iterator[str]:
    """Yield each $ref in a JSON value."""
    if isinstance(value, dict) and isinstance(value.get("$ref"), str):
        yield value["$ref"]
    if isinstance(value, dict | list):
        for element in value.values() if isinstance(value, dict) else value:
            yield from find_references(element)


def _find_numbers(value: object) -> Iterator[float]:
    if isinstance(value, dict | list):
        for element in value.values() if isinstance(value, dict) else value:
            yield from _find_numbers(element)
    elif isinstance(value, int | float):
        yield value
