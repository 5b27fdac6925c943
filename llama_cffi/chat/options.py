"""The chat-specific request options and their validation."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from llama_cffi import checks
from llama_cffi.chat.fields import CACHE_HINT_KEYS, require_fields, require_mapping
from llama_cffi.engine.input_processor import GenerateOptions
from llama_cffi.errors import ArgumentError
from llama_cffi.kv_cache.sequence import require_cache_salt

CONSTRAINT_OPTIONS = ("schema", "regex", "grammar")

_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}")
_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt", "bos_token", "eos_token")
# Every call is validated, as `strict` requests, and every tool is in the prompt from the start.
_IGNORED_TOOL_KEYS = (*CACHE_HINT_KEYS, "strict", "defer_loading")


class ChatOptions(GenerateOptions, total=False):
    """The options of `chat` and `chat_stream`. None always selects the default."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    reasoning: bool | None
    reasoning_budget: int | None
    continue_final_message: bool | None


class ResolvedChatOptions:
    """The validated chat options of one request, with defaults applied."""

    def __init__(self, options: ChatOptions) -> None:
        checks.reject_unknown_options(options, ChatOptions.__annotations__)
        self.cache_salt = require_cache_salt(options.get("cache_salt"))
        self.tools = _normalize_tools(options.get("tools"))
        self.callable_tools = self.tools
        """The tools that this reply may call."""
        self.tool_call_required = False
        self.parallel_tool_calls = _get_bool_option(options, "parallel_tool_calls") is not False
        self._apply_tool_choice(options.get("tool_choice"))
        self.continue_final_message = _get_bool_option(options, "continue_final_message")
        self.has_answer_constraint = any(options.get(k) is not None for k in CONSTRAINT_OPTIONS)

        self.template_kwargs = _copy_template_kwargs(options.get("chat_template_kwargs"))
        reasoning = _get_bool_option(options, "reasoning")
        enable_thinking = _get_bool_option(self.template_kwargs, "enable_thinking")
        if {reasoning, enable_thinking} == {True, False}:
            raise ArgumentError(
                f"{reasoning=} conflicts with {enable_thinking=} in chat_template_kwargs"
            )
        self.reasoning = False not in (reasoning, enable_thinking)
        self.template_kwargs.pop("enable_thinking", None)

        self.reasoning_budget = budget = options.get("reasoning_budget")
        if budget is not None:
            self.reasoning_budget = checks.require_integer("reasoning_budget", budget)
        if not self.reasoning:  # many templates ignore enable_thinking
            self.reasoning_budget = 0

    def _apply_tool_choice(self, choice: Any) -> None:
        if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
            label = "tool_choice.allowed_tools"
            require_fields("tool_choice", choice, ("type", "allowed_tools"))
            allowed = require_fields(label, choice.get("allowed_tools"), ("mode", "tools"))
            mode = checks.require_choice(f"{label}.mode", allowed.get("mode"), ("auto", "required"))
            tools = checks.require_list(f"{label}.tools", allowed.get("tools"), "tools")
            self._restrict_tools(f"{label}.tools[]", tools)
            self.tool_call_required = mode == "required"
        elif isinstance(choice, Mapping):
            self._restrict_tools("tool_choice", [choice])
            self.tool_call_required, self.parallel_tool_calls = True, False
        elif choice is not None:
            choice = checks.require_choice("tool_choice", choice, ("none", "auto", "required"))
            self.tool_call_required = choice == "required"
            if self.tool_call_required and not self.tools:
                raise ArgumentError("tool_choice is required, but there are no tools")
            if choice == "none":
                self.tools = self.callable_tools = []

    def _restrict_tools(self, label: str, choices: list[Any]) -> None:
        names = [_require_function(label, choice, ["name"]).get("name") for choice in choices]
        known_names = [tool["function"]["name"] for tool in self.tools]
        for name in names or [None]:
            if name not in known_names:
                raise ArgumentError(f"tool_choice names {name!r}, which is not among the tools")
        self.callable_tools = [tool for tool in self.tools if tool["function"]["name"] in names]


def _get_bool_option(options: Mapping[str, Any], name: str) -> bool | None:
    return None if options.get(name) is None else checks.require_bool(name, options[name])


def _copy_template_kwargs(value: Any) -> dict[str, Any]:
    kwargs = {} if value is None else dict(require_mapping("chat_template_kwargs", value))
    for name in _RESERVED_VARIABLES:
        if name in kwargs:
            raise ArgumentError(f"chat_template_kwargs must not set {name}")
    return kwargs


def _normalize_tools(value: Any) -> list[dict[str, Any]]:
    if value is None:
        return []
    if isinstance(value, Mapping):
        raise checks.make_type_error("tools", "a list of tools", value)
    functions: dict[str, dict[str, Any]] = {}
    for index, tool in enumerate(checks.require_list("tools", value, "tools")):
        function = _require_function(f"tools[{index}]", tool, ("name", "description", "parameters"))
        label = f"tools[{index}].function"
        name, description = function.get("name"), function.get("description") or ""
        if not isinstance(name, str) or not _TOOL_NAME.fullmatch(name):
            raise ArgumentError(
                f"{label}.name must be 1 to 128 letters, digits or _.:/-, not {name!r}"
            )
        if name in functions:
            raise ArgumentError(f"two tools are named {name!r}")
        if not isinstance(description, str):
            raise checks.make_type_error(f"{label}.description", "a string", description)
        parameters = require_mapping(f"{label}.parameters", function.get("parameters") or {})
        functions[name] = {"name": name, "description": description, "parameters": parameters}
    return [{"type": "function", "function": function} for function in functions.values()]


def _require_function(name: str, value: Any, function_keys: Sequence[str]) -> Mapping[str, Any]:
    """Return the inner dict of `{"type": "function", "function": {...}}`."""
    tool_type = require_mapping(name, value).get("type") or "function"
    checks.require_choice(f"{name}.type", tool_type, ["function"])
    function = require_fields(name, value, ("type", "function"), _IGNORED_TOOL_KEYS).get("function")
    return require_fields(f"{name}.function", function, function_keys, _IGNORED_TOOL_KEYS)
