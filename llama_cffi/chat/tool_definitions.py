"""Makes sure that the prompt defines every tool, whatever its template does with JSON Schema."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from llama_cffi.chat.completeness import contains_text
from llama_cffi.chat.schema_relaxation import get_object_variants, relax_parameters
from llama_cffi.chat.template import PROBE_MESSAGES, ChatTemplate
from llama_cffi.errors import TemplateError

type Tools = list[dict[str, Any]]

# A search cannot tell a property with such a name from the keyword, which a template may render.
_KEYWORDS = frozenset(
    ("description", "type", "properties", "required", "nullable", "items", "name", "enum", "title")
)


class ToolDefinitions(NamedTuple):
    template_tools: Tools  # the `tools` variable of the template
    system_text: str  # the definitions that the template omits


def adapt_tool_definitions(tools: Tools, template: ChatTemplate) -> ToolDefinitions:
    """Simplify the schemas until the template accepts them, and define in text what it omits."""
    error = None
    for simplify in (dict, relax_parameters, _keep_only_names):
        simplified = [replace_parameters(t, simplify(t["function"]["parameters"])) for t in tools]
        try:
            prompt = _render_definitions(simplified, template)
            tagged_prompt = _render_definitions(_tag_keyword_properties(simplified), template)
        except TemplateError as template_error:
            error = error or template_error
            continue
        incomplete = [
            tool["function"]
            for tool, tagged in zip(tools, _tag_keyword_properties(tools), strict=True)
            if simplify is _keep_only_names
            or not all(contains_text(prompt, text) for text in _iterate_texts(tool))
            or not all(tag in tagged_prompt for tag in _iterate_texts(tagged) if _TAG in tag)
        ]
        lines = [json.dumps(function, ensure_ascii=False) for function in incomplete]
        text = "\n".join(["The complete definitions of your tools:", *lines]) if lines else ""
        return ToolDefinitions(simplified, text)
    assert error
    raise error


def replace_parameters(tool: dict[str, Any], parameters: Any) -> dict[str, Any]:
    return tool | {"function": tool["function"] | {"parameters": parameters}}


def _render_definitions(tools: Tools, template: ChatTemplate) -> str:
    return template.render({"messages": PROBE_MESSAGES, "tools": tools}).text


def _keep_only_names(parameters: Any) -> dict[str, Any]:
    variants = get_object_variants(relax_parameters(parameters))
    names = dict.fromkeys(name for variant in variants for name in variant["properties"])
    placeholder = {"type": "any", "description": "See the complete definition."}
    return {"type": "object", "properties": dict.fromkeys(names, placeholder), "required": []}


_TAG = "KeywordProperty"


def _tag_keyword_properties(tools: Tools) -> Tools:
    """Return a copy with a unique description on each property that is named like a keyword."""
    tag_count = 0

    def tag_properties(node: dict[str, Any]) -> dict[str, Any]:
        nonlocal tag_count
        if isinstance(properties := node.get("properties"), dict):
            for name, schema in properties.items():
                if name in _KEYWORDS and isinstance(schema, dict):
                    tag_count += 1
                    schema["description"] = f"{_TAG}{tag_count}x"
        return node

    tagged: Tools = json.loads(json.dumps(tools), object_hook=tag_properties)
    return tagged


def _iterate_texts(tool: dict[str, Any]) -> Iterator[str]:
    """Yield the tool's name, and its descriptions, property names and enumerated strings."""
    yield tool["function"]["name"]
    yield tool["function"]["description"]
    # Templates commonly omit the root's description, which repeats that of the tool.
    nodes: list[Any] = [tool["function"]["parameters"] | {"description": ""}]
    for node in nodes:  # a worklist that the loop extends
        if isinstance(node, list):
            nodes += node
        elif isinstance(node, dict):
            for key, value in node.items():
                if key == "properties" and isinstance(value, dict):
                    yield from value
                    nodes += value.values()
                elif key == "enum" and isinstance(value, list):
                    yield from (item for item in value if isinstance(item, str))
                elif key in ("description", "const") and isinstance(value, str):
                    yield value
                elif key not in ("default", "examples"):
                    nodes.append(value)
