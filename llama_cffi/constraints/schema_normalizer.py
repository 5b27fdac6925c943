"""Rewrites a schema with only the keywords that llguidance fully enforces, or rejects it.

Unless `is_loosened` is set, the result accepts a subset of the values of the original schema.
"""

import math
from collections.abc import Callable
from decimal import Decimal
from typing import Any
from urllib.parse import unquote

from llama_cffi.constraints.merging import (
    COMPOSITION_KEYWORDS,
    SCHEMA_LIST_KEYWORDS,
    SCHEMA_MAP_KEYWORDS,
    SINGLE_SCHEMA_KEYWORDS,
    SchemaNode,
    check_merge_limits,
    is_intersection,
    list_subschemas,
)
from llama_cffi.constraints.schema_approximation import (
    VALIDATED_KEYWORDS,
    derive_implied_schemas,
    refers_to_unlisted_keys,
)
from llama_cffi.constraints.schema_formats import add_format
from llama_cffi.constraints.schema_keywords import (
    PASSTHROUGH_KEYWORDS,
    allow_decimal_prefixes,
    build_keyword_error,
    check_keywords,
    counts_generated_keys,
    find_references,
    normalize_bounds,
    upgrade_legacy_keywords,
)
from llama_cffi.constraints.schema_patterns import (
    enumerate_matches,
    exclude_nul_from_classes,
    loosen_pattern,
)
from llama_cffi.errors import GrammarError

MAX_SUBSCHEMAS = 20_000
MAX_REFERENCES = 1000
MAX_REMAINDERS = 100_000  # llguidance has one automaton state for each remainder
_MAX_IMPLIED_UNIONS = 6  # each can double the size of the grammar
_MAX_ENUMERATED_KEYS = 256

type _Tags = frozenset[str]
"""The discriminator properties of the enclosing unions."""


class SchemaNormalizer:
    """Turns each reference into a numbered definition, so that any node compiles by itself."""

    def __init__(self, document: object, *, adds_implied_schemas: bool = True) -> None:
        self.is_loosened = False
        """Whether the result accepts values that `document` does not."""
        self.implied_node_ids: set[int] = set()
        """The id() of each node that approximates a keyword which no grammar enforces."""
        self.source_schemas: dict[int, SchemaNode] = {}
        """The schema that each normalized node was built from, by the node's id()."""
        self.paths: dict[int, str] = {}
        """The JSON pointer of each normalized node in `document`, by the node's id()."""
        self._document = document
        self._nodes: list[SchemaNode] = []
        self._definition_indices: dict[tuple[str, _Tags], int] = {}
        self._reference_targets: list[tuple[object, str, _Tags]] = []
        self._adds_implied_schemas = adds_implied_schemas
        self._implied_union_count = 0
        self._has_intersection = False
        self._needs_open_objects = False
        if not isinstance(document, dict):
            raise GrammarError(f"the schema must be a JSON object, not {type(document).__name__}")
        self.root: SchemaNode = self._normalize_node(document, "#")
        self._definitions: dict[str, Any] = {}
        for index, target in enumerate(self._reference_targets):  # grows during the loop
            self._definitions[f"#/$defs/{index}"] = self._normalize_node(*target)
        self._normalize_pattern_properties()
        for node in self._nodes:
            if "oneOf" in node and "anyOf" not in node and self._is_tagged_union(node["oneOf"]):
                # llguidance cannot prove that recursive subschemas are disjoint.
                node["anyOf"] = node.pop("oneOf")
        self._check_multiple_of()
        check_merge_limits(self._definitions | {"#": self.root})

    def with_definitions(self, node: SchemaNode) -> SchemaNode:
        """Return `node` as a self-contained schema."""
        return node | {"$defs": dict(enumerate(self._definitions.values()))}

    def resolve_reference(self, node: Any) -> Any:
        """Return the target of `node` if its only keyword is $ref, or else `node`."""
        is_reference = isinstance(node, dict) and node.keys() == {"$ref"}
        return self._definitions[node["$ref"]] if is_reference else node

    def list_children(self, node: SchemaNode) -> list[SchemaNode]:
        """Return the $ref target and the subschemas of `node` that have a path in the document."""
        target: Any = self._definitions.get(node.get("$ref", ""))
        return [
            child
            for child in (target, *list_subschemas(node))
            if id(child) in self.paths and id(child) not in self.implied_node_ids
        ]

    def has_pattern_intersection(self) -> bool:
        """Return whether llguidance may have to intersect regexes, which takes unbounded time."""
        keywords = {keyword for node in self._nodes for keyword in node}
        merges_schemas = self._has_intersection or "oneOf" in keywords
        return "patternProperties" in keywords or (merges_schemas and "pattern" in keywords)

    def has_key_comparison(self) -> bool:
        """Return whether the schema of a generated key's value depends on the key's text."""
        return any(
            node.get("patternProperties")
            or (
                (node.get("properties") or node.get("required"))
                and node.get("additionalProperties") is not False
            )
            for node in self._nodes
        )

    def loosen_nodes(self, loosen_node: Callable[[SchemaNode], None]) -> None:
        """Apply `loosen_node`, which modifies its argument, to every node."""
        self.is_loosened = True
        for node in self._nodes:
            loosen_node(node)

    def close_objects(self) -> None:
        """Default additionalProperties to false, so that the model cannot add unlisted keys.

        Nothing changes if objects are merged, since each lists only some keys.
        """
        if self._needs_open_objects:
            return
        for node in self._nodes:
            properties = node.get("properties", {})
            needs_unlisted_keys = (
                "patternProperties" in node
                or "minProperties" in node
                or any(key not in properties for key in node.get("required", ()))
            )
            if properties and not needs_unlisted_keys and id(node) not in self.implied_node_ids:
                node.setdefault("additionalProperties", False)

    def _check_multiple_of(self) -> None:
        """Bound the automaton size. In merged schemas, all multipleOf values can apply at once."""
        remainder_count = 1
        for node in self._nodes:
            if isinstance(step := node.get("multipleOf"), int | float):
                digits = int(f"{Decimal(str(float(step))).normalize():f}".replace(".", ""))
                remainder_count = math.lcm(remainder_count if self._has_intersection else 1, digits)
                if remainder_count > MAX_REMAINDERS and str(remainder_count).rstrip("0") != "1":
                    reason = (
                        f"the digits of {step} as an integer (with those of merged values: "
                        f"{remainder_count}) must be at most {MAX_REMAINDERS:,} or a power of 10"
                    )
                    raise build_keyword_error(self.paths[id(node)], "multipleOf", reason)

    def _is_tagged_union(self, variants: list[Any]) -> bool:
        """Return whether all `variants` are objects with disjoint values of a required property."""
        variant_tags = [_get_tag_values(self.resolve_reference(variant)) for variant in variants]
        for key in set(variant_tags[0]).intersection(*variant_tags) if variant_tags else ():
            values = [value for tags in variant_tags for value in tags[key]]
            if len(set(values)) == len(values):
                return True
        return False

    def _normalize_node(self, schema: object, path: str, tags: _Tags = frozenset()) -> Any:
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise GrammarError(f"schema at {path}: expected an object, not {type(schema).__name__}")
        schema = upgrade_legacy_keywords(schema, path)
        check_keywords(schema, path)
        match schema:
            case {"discriminator": {"propertyName": str(tag)}}:
                tags |= {tag}
        node = {keyword: schema[keyword] for keyword in PASSTHROUGH_KEYWORDS if keyword in schema}
        node |= normalize_bounds(schema, path) | self._normalize_subschemas(schema, path, tags)
        if isinstance(pattern := node.get("pattern"), str):
            node["pattern"] = self._normalize_pattern(pattern)
        if "$ref" in schema:
            node["$ref"] = self._register_reference(schema["$ref"], path, tags)
        if is_intersection(node):
            self._has_intersection = self._needs_open_objects = True
        if tags and COMPOSITION_KEYWORDS.isdisjoint(node):
            node["required"] = list(dict.fromkeys([*node.get("required", ()), *sorted(tags)]))
        if "format" in schema:
            add_format(node, schema["format"], path)
        allow_decimal_prefixes(node)
        self.is_loosened |= counts_generated_keys(schema)
        if not schema.keys().isdisjoint(VALIDATED_KEYWORDS):
            self._approximate_validated_keywords(node, schema, path)
        self.paths[id(node)], self.source_schemas[id(node)] = path, schema
        self._nodes.append(node)
        if len(self._nodes) > MAX_SUBSCHEMAS:
            raise GrammarError(f"the schema exceeds the limit of {MAX_SUBSCHEMAS:,} subschemas")
        return node

    def _normalize_pattern(self, pattern: str) -> str:
        loosened_pattern = loosen_pattern(pattern)
        self.is_loosened |= loosened_pattern != pattern
        return exclude_nul_from_classes(loosened_pattern)

    def _normalize_pattern_properties(self) -> None:
        """Replace each pattern that matches only listed keys by properties, and adapt the others.

        llguidance allows a comma after the last such key, and then no token can follow.
        """
        listed_keys = {
            key
            for node in self._nodes
            for key in (*node.get("properties", ()), *node.get("required", ()))
        }
        for node in self._nodes:
            for pattern, child in list(node.get("patternProperties", {}).items()):
                del node["patternProperties"][pattern]
                normalized_pattern = self._normalize_pattern(pattern)
                keys = enumerate_matches(loosen_pattern(pattern), _MAX_ENUMERATED_KEYS)
                if keys is None or not listed_keys.issuperset(keys):
                    node["patternProperties"][normalized_pattern] = child
                    continue
                # A reference, because a copy for each key would multiply at each nesting level.
                reference = {"$ref": f"#/$defs/{len(self._definitions)}"}
                self._definitions[reference["$ref"]] = child
                properties = node.setdefault("properties", {})
                for key in keys:
                    listed = properties.get(key, True)
                    properties[key] = (
                        reference if listed is True else {"allOf": [listed, reference]}
                    )

    def _approximate_validated_keywords(
        self, node: SchemaNode, schema: SchemaNode, path: str
    ) -> None:
        """Add to `node` what llguidance can enforce of the VALIDATED_KEYWORDS of `schema`."""
        self.is_loosened = True
        for reference in find_references([schema.get(keyword) for keyword in VALIDATED_KEYWORDS]):
            self._resolve_pointer(reference, path)  # fails now, and not after generation
        needs_open_objects = self._needs_open_objects or refers_to_unlisted_keys(schema)

        def resolve_schema(child: Any) -> Any:
            has_reference = isinstance(child, dict) and "$ref" in child
            return self._resolve_pointer(child["$ref"], path) if has_reference else child

        first_index = len(self._nodes)
        for keyword, implied in derive_implied_schemas(schema, resolve_schema):
            is_union = isinstance(implied, dict) and "anyOf" in implied
            self._implied_union_count += is_union
            is_over_limit = is_union and self._implied_union_count > _MAX_IMPLIED_UNIONS
            if self._adds_implied_schemas and implied is not True and not is_over_limit:
                implied_node = self._normalize_node(implied, f"{path}/{keyword}")
                node["allOf"] = [*node.get("allOf", ()), implied_node]
                self._has_intersection = True
        self.implied_node_ids.update(map(id, self._nodes[first_index:]))
        self._needs_open_objects = needs_open_objects  # implied schemas merge, but add no keys

    def _normalize_subschemas(self, schema: SchemaNode, path: str, tags: _Tags) -> SchemaNode:
        node: SchemaNode = {}
        for keyword, value in schema.items():
            keyword_path = f"{path}/{keyword}"
            if keyword in SINGLE_SCHEMA_KEYWORDS:
                node[keyword] = self._normalize_node(value, keyword_path)
            elif keyword in SCHEMA_LIST_KEYWORDS and isinstance(value, list):
                child_tags = tags if keyword in COMPOSITION_KEYWORDS else frozenset()
                node[keyword] = [
                    self._normalize_node(child, f"{keyword_path}/{index}", child_tags)
                    for index, child in enumerate(value)
                ]
            elif keyword in SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
                node[keyword] = {
                    key: self._normalize_node(child, f"{keyword_path}/{key}")
                    for key, child in value.items()
                }
            elif keyword in SCHEMA_LIST_KEYWORDS + SCHEMA_MAP_KEYWORDS:
                reason = f"its value cannot be of type {type(value).__name__}"
                raise build_keyword_error(path, keyword, reason)
        return node

    def _register_reference(self, reference: str, path: str, tags: _Tags) -> str:
        """Queue the target of `reference` for normalization, and return its new reference."""
        target = self._resolve_pointer(reference, path)
        if (reference, tags) not in self._definition_indices:
            if len(self._reference_targets) == MAX_REFERENCES:
                reason = f"the limit is {MAX_REFERENCES} distinct references"
                raise build_keyword_error(path, "$ref", reason)
            self._definition_indices[reference, tags] = len(self._reference_targets)
            self._reference_targets.append((target, reference, tags))
        return f"#/$defs/{self._definition_indices[reference, tags]}"

    def _resolve_pointer(self, reference: object, path: str) -> object:
        if not isinstance(reference, str) or reference.partition("/")[0] != "#":
            reason = "only JSON pointers into this schema, such as #/$defs/a, are supported"
            raise build_keyword_error(path, "$ref", reason)
        target: Any = self._document
        try:
            for segment in unquote(reference).split("/")[1:]:
                key = segment.replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list) else key]
        except LookupError, TypeError, ValueError:
            raise build_keyword_error(path, "$ref", f"{reference[:100]} does not exist") from None
        return target


def _get_tag_values(node: Any) -> dict[str, list[str | int]]:
    """Return the allowed values of each required `const` or `enum` property of an object."""
    tag_values = {}
    if isinstance(node, dict) and node.get("type") == "object":
        for key in node.get("required", ()):
            match node.get("properties", {}).get(key):
                case {"const": str() | int() as value}:
                    tag_values[key] = [value]
                case {"enum": list(values)} if all(isinstance(v, str | int) for v in values):
                    tag_values[key] = values
    return tag_values
