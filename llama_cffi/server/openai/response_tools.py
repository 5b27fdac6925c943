"""Converts the tools of `/v1/responses` to chat tools, which are all functions in one namespace."""

from typing import Annotated, Literal

from pydantic import Discriminator, Field, Tag

from llama_cffi.server.openai.common import JsonObject, OpenAIFields, build_field_error
from llama_cffi.server.protocol import FailFastList

CUSTOM_INPUT_KEY = "input"  # the only parameter of the function that represents a custom tool


class _ToolFields(OpenAIFields):
    # Every tool is in the prompt from the start, and the model calls it directly.
    ignored_fields = ("defer_loading", "allowed_callers", "output_schema", "async")

    name: str
    description: str | None = None


class FunctionTool(_ToolFields):
    type: Literal["function"]
    parameters: JsonObject | None = None
    strict: bool | None = None


class PlainTextInput(OpenAIFields):
    type: Literal["text"]


class GrammarInput(OpenAIFields):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class CustomTool(_ToolFields):
    type: Literal["custom"]
    format: Annotated[PlainTextInput | GrammarInput, Field(discriminator="type")] | None = None

    @property
    def parameters(self) -> JsonObject:
        schema = {"type": "string"}
        match self.format:
            case GrammarInput(syntax="regex", definition=pattern):
                schema["pattern"] = f"^(?:{pattern})$"
            case GrammarInput(definition=grammar):
                schema["description"] = f"Text that follows this Lark grammar:\n{grammar}"
        return {
            "type": "object",
            "properties": {CUSTOM_INPUT_KEY: schema},
            "required": [CUSTOM_INPUT_KEY],
            "additionalProperties": False,
        }


ClientTool = Annotated[FunctionTool | CustomTool, Field(discriminator="type")]


class NamespaceTool(_ToolFields):
    type: Literal["namespace"]
    tools: FailFastList[ClientTool]


class BuiltInTool(OpenAIFields):
    """A tool such as `web_search`, which only OpenAI's models know. It is not offered."""

    type: str

    @classmethod
    def prepare_fields(cls, data: JsonObject) -> JsonObject:
        return {"type": data.get("type")}


def _get_tool_tag(tool: object) -> str:
    tool_type = tool.get("type") if isinstance(tool, dict) else getattr(tool, "type", None)
    return str(tool_type).title() if tool_type in ("function", "custom", "namespace") else "BuiltIn"


Tool = Annotated[
    Annotated[FunctionTool, Tag("Function")]
    | Annotated[CustomTool, Tag("Custom")]
    | Annotated[NamespaceTool, Tag("Namespace")]
    | Annotated[BuiltInTool, Tag("BuiltIn")],
    Discriminator(_get_tool_tag),
]


class NamedTool(OpenAIFields):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None

    def convert_to_chat(self) -> JsonObject:
        return {"type": "function", "function": {"name": qualify_name(self.namespace, self.name)}}


class AllowedTools(OpenAIFields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: FailFastList[NamedTool]


ToolChoice = Literal["none", "auto", "required"] | NamedTool | AllowedTools


class ToolSet:
    """The tools of one request that the model can call."""

    def __init__(self, tools: list[Tool]) -> None:
        self._tools = [tool for tool in tools if not isinstance(tool, BuiltInTool)]
        self._call_fields: dict[str, tuple[str, JsonObject]] = {}
        self.chat_tools: list[JsonObject] = []
        for tool in self._tools:
            if isinstance(tool, NamespaceTool):
                for member in tool.tools:
                    self._add_tool(member, tool)
            else:
                self._add_tool(tool, None)

    def serialize(self) -> list[JsonObject]:
        return [tool.model_dump(exclude_none=True) for tool in self._tools]

    def describe_call(self, qualified_name: str) -> tuple[str, JsonObject]:
        """Return the item type of a call to this chat tool, and the fields that name the tool."""
        return self._call_fields.get(qualified_name, ("function_call", {"name": qualified_name}))

    def convert_choice(self, choice: ToolChoice | None) -> str | JsonObject | None:
        if choice == "required" and not self.chat_tools:
            raise build_field_error("tool_choice", "requires a function or custom tool")
        if isinstance(choice, AllowedTools):
            tools = [tool.convert_to_chat() for tool in choice.tools]
            return {"type": "allowed_tools", "allowed_tools": {"mode": choice.mode, "tools": tools}}
        return choice.convert_to_chat() if isinstance(choice, NamedTool) else choice

    def _add_tool(self, tool: FunctionTool | CustomTool, namespace: NamespaceTool | None) -> None:
        name_fields, descriptions = {"name": tool.name}, [tool.description]
        if namespace:
            name_fields["namespace"] = namespace.name
            if tool is namespace.tools[0]:  # once, since a namespace can have hundreds of tools
                descriptions.insert(0, namespace.description)
        name = qualify_name(name_fields.get("namespace"), tool.name)
        item_type = "custom_tool_call" if isinstance(tool, CustomTool) else "function_call"
        self._call_fields[name] = item_type, name_fields
        description = "\n\n".join(filter(None, descriptions))
        function = {"name": name, "description": description, "parameters": tool.parameters}
        self.chat_tools.append({"type": "function", "function": function})


def qualify_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name
