"""Limits on schema merging. llguidance inlines merged references with no bound on the cost."""

from collections.abc import Iterator, Mapping
from typing import Any

from llama_cffi.errors import GrammarError

type SchemaNode = dict[str, Any]

SINGLE_SCHEMA_KEYWORDS = ("items", "additionalProperties")
SCHEMA_LIST_KEYWORDS = ("allOf", "anyOf", "oneOf", "prefixItems")
SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties")
COMPOSITION_KEYWORDS = frozenset({"$ref", "allOf", "anyOf", "oneOf"})
_ALWAYS_MERGING_KEYWORDS = ("allOf", "oneOf", "patternProperties")

MAX_MERGING_DEFINITIONS = 400
MAX_MERGED_REFERENCES = 10_000


def list_subschemas(node: SchemaNode) -> list[SchemaNode]:
    """Return the direct subschemas of `node`, without the boolean ones."""
    children = [node.get(keyword) for keyword in SINGLE_SCHEMA_KEYWORDS]
    children += (child for keyword in SCHEMA_LIST_KEYWORDS for child in node.get(keyword, ()))
    children += (
        child for keyword in SCHEMA_MAP_KEYWORDS for child in node.get(keyword, {}).values()
    )
    return [child for child in children if isinstance(child, dict)]


def is_intersection(node: SchemaNode) -> bool:
    """Return whether `node` requires a value to match several schemas at once."""
    has_sibling_keywords = len(node) > 1 and not COMPOSITION_KEYWORDS.isdisjoint(node)
    return has_sibling_keywords or len(node.get("allOf", ())) > 1


def check_merge_limits(definitions: Mapping[str, object]) -> None:
    """Raise GrammarError if inlining is too costly. `definitions` maps each $ref to its schema."""
    merged_references = {
        name: list(_find_merged_references(node, is_merged=False)) if isinstance(node, dict) else []
        for name, node in definitions.items()
    }
    inlined_counts: dict[str, int] = {}

    def count_inlined_references(name: str) -> int:
        if name not in inlined_counts:
            inlined_counts[name] = 1
            for reference in merged_references[name]:
                inlined_counts[name] += count_inlined_references(reference)
        return inlined_counts[name]

    if (
        sum(map(bool, merged_references.values())) > MAX_MERGING_DEFINITIONS
        or max(map(count_inlined_references, merged_references)) > MAX_MERGED_REFERENCES
    ):
        raise GrammarError(
            "the schema merges too many references through allOf, oneOf or $ref: the limits are "
            f"{MAX_MERGING_DEFINITIONS} definitions and {MAX_MERGED_REFERENCES:,} references"
        )


def _find_merged_references(node: SchemaNode, *, is_merged: bool) -> Iterator[str]:
    is_merged |= is_intersection(node) or not node.keys().isdisjoint(_ALWAYS_MERGING_KEYWORDS)
    if is_merged and "$ref" in node:
        yield node["$ref"]
    for child in list_subschemas(node):
        yield from _find_merged_references(child, is_merged=is_merged)
