"""Approximates the keywords that no grammar enforces by looser schemas that llguidance does.

An approximation only makes invalid output less likely. The finished value is still validated.
"""

import json
from collections.abc import Callable, Iterator
from typing import Any

from llama_cffi.constraints.merging import SchemaNode

_DEPENDENCY_KEYWORDS = ("dependencies", "dependentRequired", "dependentSchemas")
VALIDATED_KEYWORDS = (
    *("not", "if", "then", "else", "contains", "uniqueItems", "propertyNames"),
    *("unevaluatedItems", "unevaluatedProperties", *_DEPENDENCY_KEYWORDS),
)
_ANNOTATIONS = frozenset({"title", "description", "$comment", "default", "examples"})
_TYPES = ("null", "boolean", "object", "array", "number", "string")

type ReferenceResolver = Callable[[Any], Any]
"""Returns the target of a schema's $ref, or the schema itself if it has none."""


def derive_implied_schemas(
    schema: SchemaNode, resolve: ReferenceResolver
) -> Iterator[tuple[str, Any]]:
    """Yield (keyword, schema) pairs: each value that passes the keyword also passes that schema."""
    if "not" in schema:
        yield "not", _negate_schema(schema["not"], schema, resolve)
    if "if" in schema:
        negated_condition = _negate_schema(schema["if"], schema, resolve)
        then_branch = {"allOf": [schema["if"], schema.get("then", True)]}
        else_branch = {"allOf": [negated_condition, schema.get("else", True)]}
        if else_branch != {"allOf": [True, True]}:
            yield "if", {"anyOf": [then_branch, else_branch]}
    for keyword in _DEPENDENCY_KEYWORDS:
        for name, dependency in _get_mapping(schema, keyword).items():
            implied = {"required": dependency} if isinstance(dependency, list) else dependency
            when_present = {"required": [name], "allOf": [implied]}
            yield keyword, {"anyOf": [{"properties": {name: False}}, when_present]}
    key_schema = resolve(schema.get("propertyNames"))
    if (keys := _list_values(key_schema)) is not None:
        properties = {key: True for key in keys if isinstance(key, str)}
        yield "propertyNames", {"properties": properties, "additionalProperties": False}
    elif isinstance(key_schema, dict) and isinstance(pattern := key_schema.get("pattern"), str):
        yield "propertyNames", {"patternProperties": {pattern: True}, "additionalProperties": False}
    if "contains" in schema:
        yield "contains", {"minItems": schema.get("minContains", 1)}
    is_set = schema.get("uniqueItems") and "prefixItems" not in schema
    if is_set and (elements := _list_values(resolve(schema.get("items")))):
        yield "uniqueItems", {"maxItems": len(elements)}


def refers_to_unlisted_keys(schema: SchemaNode) -> bool:
    """Return whether a validated keyword may need a key that is not in `properties`."""
    listed_keys = _get_mapping(schema, "properties").keys()
    keywords = (schema.keys() & VALIDATED_KEYWORDS) - {"propertyNames"}
    nodes: list[Any] = [{keyword: schema[keyword] for keyword in keywords}]
    for node in nodes:  # grows during the loop
        if isinstance(node, list):
            nodes += node
        elif isinstance(node, dict):
            key_lists = [node.get("required"), list(_get_mapping(node, "properties"))]
            key_lists += (v for k in _DEPENDENCY_KEYWORDS for v in _get_mapping(node, k).values())
            keys = {str(key) for each in key_lists if isinstance(each, list) for key in each}
            if "$ref" in node or not keys <= listed_keys:
                return True
            nodes += node.values()
    return False


def _negate_schema(schema: Any, context: Any, resolve: ReferenceResolver) -> Any:
    """Return a schema that accepts at least the values of `context` that `schema` rejects."""
    if not isinstance(schema, dict):
        return schema is not True
    branches: list[Any] = []  # a value is rejected if it fails any one keyword
    for keyword, value in schema.items():
        match keyword, value:
            case "not", _:
                branches.append(value)
            case "type", str() | list():
                excluded_types = [value] if isinstance(value, str) else value
                other_types = [name for name in _TYPES if name not in excluded_types]
                branches.append({"type": other_types} if other_types else False)
            case "required", list():
                branches += ({"properties": {str(key): False}} for key in value)
            case "properties", dict():
                for key, child in value.items():
                    child_context = resolve(_get_mapping(context, "properties").get(key))
                    negated_child = _negate_schema(child, child_context, resolve)
                    branches.append({"required": [key], "properties": {key: negated_child}})
            case "anyOf", [_, *_]:
                branches.append({"allOf": [_negate_schema(v, context, resolve) for v in value]})
            case "const" | "enum", _ if (context_values := _list_values(context)) is not None:
                excluded_texts = set(map(json.dumps, _list_values({keyword: value}) or ()))
                remaining = [v for v in context_values if json.dumps(v) not in excluded_texts]
                branches.append({"enum": remaining} if remaining else False)
            case _ if keyword not in _ANNOTATIONS:
                return True
    return {"anyOf": branches} if len(branches) > 1 else next(iter(branches), False)


def _list_values(schema: Any) -> list[Any] | None:
    """Return the values that `schema` enumerates, or None if it does not."""
    match schema:
        case {"const": value}:
            return [value]
        case {"enum": list(values)}:
            return values
        case {"type": "boolean"}:
            return [False, True]
    return None


def _get_mapping(schema: Any, keyword: str) -> dict[str, Any]:
    value = schema.get(keyword) if isinstance(schema, dict) else None
    return value if isinstance(value, dict) else {}
