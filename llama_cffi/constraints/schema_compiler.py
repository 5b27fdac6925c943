"""Compiles a JSON Schema to an llguidance grammar, and locates the cause of an error."""

from collections.abc import Callable
from typing import NamedTuple

from llama_cffi.constraints import guidance
from llama_cffi.constraints.merging import SchemaNode
from llama_cffi.constraints.schema_keywords import build_keyword_error
from llama_cffi.constraints.schema_normalizer import SchemaNormalizer
from llama_cffi.constraints.subprocess_validation import SubprocessGrammarValidator
from llama_cffi.errors import GrammarError

_MAX_PROBED_NODES = 200_000


class CompiledSchema(NamedTuple):
    grammar: str
    is_loosened: bool  # whether the grammar accepts invalid values, so that output needs validation


def compile_schema(document: object) -> CompiledSchema:
    """Return the llguidance grammar for `document`, or raise GrammarError."""
    normalizer = SchemaNormalizer(document)
    get_error: Callable[[str], str | None] = guidance.get_grammar_error
    if normalizer.has_pattern_intersection():
        get_error = SubprocessGrammarValidator().get_grammar_error
    # Validate it before closing its objects, which could hide that a oneOf is ambiguous.
    reason = _loosen_until_enforceable(normalizer, get_error)
    if reason and normalizer.implied_node_ids and not reason.startswith("Unsatisfiable"):
        normalizer = SchemaNormalizer(document, adds_implied_schemas=False)
        reason = _loosen_until_enforceable(normalizer, get_error)
    if reason:
        raise _locate_schema_error(normalizer, reason, get_error)
    normalizer.close_objects()
    # llguidance compares keys as escaped text, so it would accept "\u0061" as an unlisted key
    # beside the property "a", with a value that the schema of "a" forbids.
    grammar = guidance.build_schema_grammar(
        normalizer.with_definitions(normalizer.root),
        allow_unicode_escapes=not normalizer.has_key_comparison(),
    )
    return CompiledSchema(grammar, normalizer.is_loosened)


def _replace_one_of(node: SchemaNode) -> None:
    if "oneOf" in node and "anyOf" not in node:
        node["anyOf"] = node.pop("oneOf")
    elif "oneOf" in node:
        node["allOf"] = [*node.get("allOf", ()), {"anyOf": node.pop("oneOf")}]


def _remove_property_counts(node: SchemaNode) -> None:
    node.pop("maxProperties", None)
    if "minProperties" in node:
        node["minProperties"] = 0  # the keyword keeps the object open to unlisted keys


def _remove_optional_property_counts(node: SchemaNode) -> None:
    if node.get("properties", {}).keys() - set(node.get("required", ())):
        _remove_property_counts(node)


def _merge_pattern_properties(node: SchemaNode) -> None:
    if len(patterns := node.get("patternProperties", {})) > 1:
        union_pattern = "|".join(f"(?:{pattern})" for pattern in patterns)
        node["patternProperties"] = {union_pattern: {"anyOf": list(patterns.values())}}


# Each step applies once, when llguidance's error contains its text.
_LOOSENING_STEPS = (
    ("oneOf constraints", _replace_one_of),
    ("min/maxProperties", _remove_optional_property_counts),
    ("min/maxProperties", _remove_property_counts),
    ("are not disjoint", _merge_pattern_properties),
)


def _loosen_until_enforceable(
    normalizer: SchemaNormalizer, get_error: Callable[[str], str | None]
) -> str | None:
    """Loosen the keywords that llguidance rejects. Return the error that remains, or None."""
    steps = list(_LOOSENING_STEPS)
    while reason := get_error(
        guidance.build_schema_grammar(normalizer.with_definitions(normalizer.root))
    ):
        if not (step := next((step for step in steps if step[0] in reason), None)):
            break
        steps.remove(step)
        normalizer.loosen_nodes(step[1])
    return reason


def _locate_schema_error(
    normalizer: SchemaNormalizer, reason: str, get_error: Callable[[str], str | None]
) -> GrammarError:
    """Return an error that names the smallest subschema that fails with `reason`.

    llguidance reports no path, so the subschema is found by bisection.
    """
    if "too large" in reason:
        return GrammarError("the schema is too large once its references are merged")
    remaining_probes = _MAX_PROBED_NODES // (1000 + len(normalizer.paths))

    def reproduces_error(*nodes: SchemaNode) -> bool:
        nonlocal remaining_probes
        remaining_probes -= 1
        if remaining_probes < 0:
            return False
        properties = {str(index): node for index, node in enumerate(nodes)}
        wrapper = {"type": "object", "properties": properties, "required": list(properties)}
        error = get_error(guidance.build_schema_grammar(normalizer.with_definitions(wrapper)))
        return (error or "")[:12] == reason[:12]  # the rest of the message varies with the input

    node, visited = normalizer.root, {id(normalizer.root)}
    while children := [
        child
        for child in normalizer.list_children(node)
        if id(normalizer.resolve_reference(child)) not in visited
    ]:
        while len(children) > 1:
            middle = len(children) // 2
            first_half = children[:middle]
            children = first_half if reproduces_error(*first_half) else children[middle:]
        if not reproduces_error(*children):
            break
        node = normalizer.resolve_reference(children[0])
        visited.add(id(node))
    path = normalizer.paths[id(node)]
    # Try the structural keywords last: removing one disables most of the other keywords too.
    for keyword in sorted(node, key=lambda keyword: keyword in ("type", "properties", "required")):
        without_keyword = {key: value for key, value in node.items() if key != keyword}
        if not reproduces_error(without_keyword) and remaining_probes > 0:
            if keyword not in normalizer.source_schemas[id(node)]:  # normalization added it
                break
            return build_keyword_error(path, keyword, reason)
    return GrammarError(f"schema at {path}: the subschema cannot be enforced: {reason}")
