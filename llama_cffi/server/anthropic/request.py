"""The body of `/v1/messages`, and its conversion to chat options."""

from typing import Annotated, Literal

from pydantic import Discriminator, Field, Tag

from llama_cffi.chat import ChatOptions
from llama_cffi.server.anthropic.content import AnthropicMessage, TextBlock, convert_messages
from llama_cffi.server.openai.common import JsonObject, OpenAIFields, build_field_error
from llama_cffi.server.openai.fields import MAX_MESSAGES, ConversationFields, TokenLimit
from llama_cffi.server.openai.response_tools import BuiltInTool
from llama_cffi.server.protocol import FailFastList, to_json
from llama_cffi.server.request_context import RequestContext


class AnthropicTool(OpenAIFields):
    ignored_fields = (
        *("cache_control", "strict", "defer_loading"),
        *("eager_input_streaming", "allowed_callers"),
    )

    type: Literal["custom"] | None = None
    name: str
    description: str | None = None
    input_schema: JsonObject
    input_examples: FailFastList[JsonObject] | None = None

    def convert_to_chat(self) -> JsonObject:
        examples = [f"Example input: {to_json(example)}" for example in self.input_examples or ()]
        description = "\n".join(filter(None, [self.description, *examples]))
        function = {"name": self.name, "description": description, "parameters": self.input_schema}
        return {"type": "function", "function": function}


def _get_tool_tag(tool: object) -> str:
    tool_type = tool.get("type") if isinstance(tool, dict) else getattr(tool, "type", None)
    return "Custom" if tool_type in (None, "custom") else "BuiltIn"


AnyTool = Annotated[
    Annotated[AnthropicTool, Tag("Custom")] | Annotated[BuiltInTool, Tag("BuiltIn")],
    Discriminator(_get_tool_tag),
]


class AnthropicToolChoice(OpenAIFields):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def convert_to_chat(self) -> str | JsonObject:
        if (self.type == "tool") != (self.name is not None):
            raise build_field_error("tool_choice.name", 'must be given only with type "tool"')
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class ThinkingConfig(OpenAIFields):
    ignored_fields = ("display",)  # reasoning is always returned in full

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[int, Field(ge=0)] | None = None


class OutputFormat(OpenAIFields):
    type: Literal["json_schema"]
    definition: JsonObject = Field(alias="schema")


class OutputConfig(OpenAIFields):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesRequest(ConversationFields):
    # `context_management` asks to shorten a long history. An overflow is an error instead.
    ignored_fields = (
        *ConversationFields.ignored_fields,
        *("cache_control", "context_management", "diagnostics", "inference_geo", "speed"),
    )

    messages: Annotated[FailFastList[AnthropicMessage], Field(max_length=MAX_MESSAGES)]
    system: str | FailFastList[TextBlock] | None = None
    max_tokens: TokenLimit | None = None
    stop_sequences: FailFastList[str] | None = None
    tools: FailFastList[AnyTool] | None = None
    tool_choice: AnthropicToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # the former name of `output_config.format`

    # OpenAI's fields whose results a message cannot hold.
    top_logprobs: None = None
    n_probs: None = None

    def build_messages(self) -> list[JsonObject]:
        return convert_messages(self.system, self.messages)

    def build_options(self, context: RequestContext) -> ChatOptions:
        config = self.output_config or OutputConfig()
        if config.format and self.output_format:
            raise build_field_error("output_format", "cannot be combined with output_config.format")
        output_format = config.format or self.output_format
        options = self.build_chat_options(
            self.build_generate_options(context, self.max_tokens),
            schema=output_format.definition if output_format else None,
            effort=config.effort,
        )
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        options["stop"] = [*stops, *(self.stop_sequences or ())]
        options["tools"] = [
            tool.convert_to_chat() for tool in self.tools or () if isinstance(tool, AnthropicTool)
        ]
        if self.tool_choice:
            options["tool_choice"] = self.tool_choice.convert_to_chat()
            if self.tool_choice.disable_parallel_tool_use:
                options["parallel_tool_calls"] = False
        # Clients that request no thinking expect the answer in the first block.
        thinking = self.thinking or ThinkingConfig(type="disabled")
        if self.thinking or "enable_thinking" not in (self.chat_template_kwargs or {}):
            options["reasoning"] = thinking.type != "disabled"
        if thinking.budget_tokens is not None:
            options["reasoning_budget"] = thinking.budget_tokens
        return options
