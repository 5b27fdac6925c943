"""Converts any JSON Schema to the subset that llama.cpp's grammar builders read correctly.

The result allows every valid value that uses declared properties, and may allow more. Each finished
call is validated against the original schema.
"""

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from llama_cffi.chat.schema_patterns import rewrite_pattern

type Schema = dict[str, Any]

_STEP_BUDGET = 20_000  # beyond either of these, a subschema allows any value
_DEPTH_BUDGET = 24
_LARGEST_COUNT = 1000  # a larger bound on a length would make the grammar too large
_ANNOTATIONS = frozenset(
    ("description", "title", "default", "examples", "$schema", "$defs", "definitions", "$comment")
) | {"discriminator", "deprecated", "readOnly", "writeOnly", "$id"}
_KEYWORDS_BY_TYPE = {
    "object": ("properties", "required", "additionalProperties", "patternProperties"),
    "array": ("items", "prefixItems"),
    "string": ("pattern", "minLength", "maxLength", "format"),
}


def relax_parameters(parameters: Mapping[str, Any]) -> Schema:
    """Return an object schema, or `anyOf` several. Its only references are `#/$defs/<index>`."""
    relaxer = _SchemaRelaxer(parameters)
    root = relaxer.merge_references(parameters, 0) | {"type": "object"}
    relaxed = relaxer.relax(root, 0, is_root=True) if parameters else None
    variants = [v for v in get_object_variants(relaxed or {}) if "properties" in v]
    # A root without properties, such as an `enum` of objects, is left to validation.
    variants = variants or [
        {"type": "object", "properties": {}, "additionalProperties": bool(parameters)}
    ]
    schema = variants[0] if len(variants) == 1 else {"anyOf": variants}
    definitions = relaxer.relax_definitions()
    return schema | {"$defs": definitions} if definitions else schema


def get_object_variants(schema: Schema) -> list[Schema]:
    return list(schema.get("anyOf", [schema]))


class _SchemaRelaxer:
    def __init__(self, root: Mapping[str, Any]) -> None:
        self._root = root
        self._remaining_steps = _STEP_BUDGET
        self._references: list[str] = []

    def relax_definitions(self) -> dict[str, Schema]:
        return {
            str(index): self.relax(self.merge_references({"$ref": reference}, 0), 0) or {}
            for index, reference in enumerate(self._references)  # relax extends the list
        }

    def relax(self, node: Any, depth: int, *, is_root: bool = False) -> Schema | None:
        """Return the relaxed `node`, or None if it allows no value."""
        self._remaining_steps -= 1
        if node is False:
            return None
        if not isinstance(node, Mapping) or depth > _DEPTH_BUDGET or self._remaining_steps < 0:
            return {}
        if node.keys() - _ANNOTATIONS == {"$ref"} and self._is_container(node["$ref"]):
            if node["$ref"] not in self._references:
                self._references.append(node["$ref"])
            relaxed: Schema | None = {"$ref": f"#/$defs/{self._references.index(node['$ref'])}"}
        else:
            node = self.merge_references(node, depth)
            relaxed = self._relax_merged(node, depth, is_root)
        if relaxed is not None and isinstance(node.get("description"), str):
            relaxed["description"] = node["description"]
        return relaxed

    def merge_references(self, node: Any, depth: int) -> Schema:
        """Return `node` with the keywords of its `$ref` and `allOf` merged into it."""
        self._remaining_steps -= 1
        if not isinstance(node, Mapping) or depth > _DEPTH_BUDGET or self._remaining_steps < 0:
            return {}
        merged = {key: value for key, value in node.items() if key not in ("$ref", "allOf")}
        for part in (self._resolve(node.get("$ref")), *node.get("allOf", ())):
            if part is not None:
                merged = _merge_schemas(merged, self.merge_references(part, depth + 1))
        return merged

    def _is_container(self, reference: Any) -> bool:
        """Only objects and arrays can be recursive, so other references are inlined."""
        target = self.merge_references(self._resolve(reference), 0)
        branches = [target, *target.get("anyOf", ()), *target.get("oneOf", ())]
        keywords = ("properties", "additionalProperties", "items", "prefixItems", "$ref")
        return any(isinstance(b, Mapping) and not b.keys().isdisjoint(keywords) for b in branches)

    def _resolve(self, reference: Any) -> Any:
        if not isinstance(reference, str) or reference.partition("/")[0] != "#":
            return None
        node: Any = self._root
        for escaped in reference.split("/")[1:]:
            key = unquote(escaped).replace("~1", "/").replace("~0", "~")
            try:
                node = node[int(key) if isinstance(node, list) else key]
            except LookupError, TypeError, ValueError:
                return None
        return node

    def _relax_merged(self, node: Schema, depth: int, is_root: bool) -> Schema | None:
        if "const" in node or "enum" in node:
            values = [node["const"]] if "const" in node else list(node["enum"])
            return {"enum": values} | _get_type_keyword(node) if values else None
        if union := next((key for key in ("anyOf", "oneOf") if key in node), None):
            common = {k: v for k, v in node.items() if k != union and k not in _ANNOTATIONS}
            branches = [
                _merge_schemas(common, self.merge_references(branch, depth)) if common else branch
                for branch in node[union]
                if branch is not False
            ]
        elif isinstance(node.get("type"), list):
            branches = [node | {"type": name} for name in node["type"]]
        else:
            return self._relax_typed(node, depth, is_root)
        return _make_union([self.relax(b, depth + 1, is_root=is_root) for b in branches])

    def _relax_typed(self, node: Schema, depth: int, is_root: bool) -> Schema:
        implied = (name for name, keys in _KEYWORDS_BY_TYPE.items() if node.keys() & set(keys))
        match node.get("type") or next(implied, None):
            case "object":
                return self._relax_object(node, depth, is_root)
            case "array":
                return self._relax_array(node, depth)
            case "string":
                relaxed = {"type": "string"} | _copy_counts(node, "minLength", "maxLength")
                if pattern := rewrite_pattern(node.get("pattern", "")):
                    relaxed["pattern"] = pattern
                return relaxed | ({"format": node["format"]} if "format" in node else {})
            case "integer":
                keys = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
                bounds = {key: node[key] for key in keys if type(node.get(key)) in (int, float)}
                return {"type": "integer"} | {k: v for k, v in bounds.items() if abs(v) < 2**53 - 1}
            case _:
                return _get_type_keyword(node)

    def _relax_object(self, node: Schema, depth: int, is_root: bool) -> Schema:
        declared = dict(node.get("properties", {}))
        conditionals = [node.get("if"), node.get("then"), node.get("else")]
        for keyword in ("dependentSchemas", "dependencies"):
            conditionals += node.get(keyword, {}).values()
        for conditional in conditionals:
            for name in self.merge_references(conditional, depth).get("properties", ()):
                declared.setdefault(name, {})
        required = list(node["required"]) if isinstance(node.get("required"), list) else []
        # Without any property, the object is free-form. At the root, the tool has no parameters.
        is_free_form = not declared and not (is_root and "properties" in node)
        additional = "patternProperties" in node or node.get("additionalProperties", is_free_form)
        declared |= {name: {} for name in required if name not in declared}
        properties = {name: self.relax(schema, depth + 1) for name, schema in declared.items()}
        properties = {name: schema for name, schema in properties.items() if schema is not None}
        relaxed_additional = self.relax(additional, depth + 1)
        return {
            "type": "object",
            "properties": properties,
            "required": [name for name in properties if name in required],
            "additionalProperties": relaxed_additional or relaxed_additional is not None,
        }

    def _relax_array(self, node: Schema, depth: int) -> Schema:
        prefix, rest = node.get("prefixItems", []), node.get("items")
        if isinstance(rest, list):  # draft 7
            prefix, rest = rest, node.get("additionalItems")
        items = [self.relax(item, depth + 1) for item in prefix]
        has_rest = rest not in (None, False) and node.get("maxItems") != len(items)
        if items and not has_rest and None not in items:
            return {"type": "array", "prefixItems": items}
        item = _make_union([*items, self.relax(rest, depth + 1)])
        if item is None:
            return {"type": "array", "items": {}, "maxItems": 0}
        return {"type": "array", "items": item} | _copy_counts(node, "minItems", "maxItems")


def _merge_schemas(first: Schema, second: Schema) -> Schema:
    """Return a schema that allows every value that both allow."""
    merged = second | first
    if "properties" in first and "properties" in second:
        merged["properties"] = first["properties"] | {
            name: {"allOf": [first["properties"][name], schema]}
            if name in first["properties"]
            else schema
            for name, schema in second["properties"].items()
        }
    if isinstance(first.get("required"), list) and isinstance(second.get("required"), list):
        merged["required"] = [*first["required"], *second["required"]]
    if isinstance(first.get("type"), list) and isinstance(second.get("type"), str):
        merged["type"] = second["type"]
    return merged


def _make_union(branches: list[Schema | None]) -> Schema | None:
    present = [branch for branch in branches if branch is not None]
    flat = [variant for branch in present for variant in branch.get("anyOf", [branch])]
    if any(not variant.keys() - _ANNOTATIONS for variant in flat):
        return {}
    return {"anyOf": flat} if len(flat) > 1 else next(iter(flat), None)


def _get_type_keyword(node: Schema) -> Schema:
    return {"type": node["type"]} if isinstance(node.get("type"), str) else {}


def _copy_counts(node: Schema, *keys: str) -> Schema:
    return {key: int(node[key]) for key in keys if key in node and node[key] <= _LARGEST_COUNT}
