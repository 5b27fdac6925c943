"""Namespace, custom and built-in tools on `/v1/responses`, as coding agents send them."""

import json

import pytest

from tests.chat.formats import HELLO_MESSAGES
from tests.server.samples import WEATHER_TOOL
from tests.server.test_openai import create_client

PATCH = '*** Begin "Patch"\n+é\n'
TOOLS = [
    {
        "type": "namespace",
        "name": "mcp__maps",
        "description": "Maps.",
        "tools": [{"type": "function", **WEATHER_TOOL["function"], "defer_loading": True}],
    },
    {
        "type": "custom",
        "name": "apply_patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/s"},
    },
    {"type": "web_search"},
]


def format_call(name, **arguments):
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


@pytest.mark.parametrize("stream", [False, True])
def test_namespace_and_custom_calls_round_trip(multi_model_server, force_tool_model_output, stream):
    calls = [
        format_call("mcp__maps__get_weather", city="Oslo"),
        format_call("apply_patch", input=PATCH),
    ]
    force_tool_model_output("\n".join(calls))
    responses = create_client(multi_model_server).responses
    request = {"model": "tools", "tools": TOOLS}
    response = responses.create(**request, input=HELLO_MESSAGES, stream=stream)
    if stream:
        *events, last = response
        response = last.response
        deltas = [e.delta for e in events if e.type == "response.custom_tool_call_input.delta"]
        assert deltas == [PATCH]
    weather, patch = response.output
    assert (weather.namespace, weather.name) == ("mcp__maps", "get_weather")
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "apply_patch", PATCH)
    assert [tool.type for tool in response.tools] == ["namespace", "custom"]

    outputs = [
        {"type": "function_call_output", "call_id": weather.call_id, "output": "Rain"},
        {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "Done"},
    ]
    history = [*HELLO_MESSAGES, *response.output, *outputs]
    follow_up = responses.create(**request, input=history, max_output_tokens=1)
    assert follow_up.usage.input_tokens > response.usage.input_tokens + len("".join(calls)) // 2


def test_allowed_tools_and_a_custom_regex_are_enforced(multi_model_server):
    grammar = {"type": "grammar", "syntax": "regex", "definition": "yes|no"}
    response = create_client(multi_model_server).responses.create(
        model="tools",
        input="Hello",
        tools=[*TOOLS, {"type": "custom", "name": "vote", "format": grammar}],
        tool_choice={
            "type": "allowed_tools",
            "mode": "required",
            "tools": [{"type": "custom", "name": "vote"}],
        },
        parallel_tool_calls=False,
        reasoning={"effort": "none"},
        temperature=0,
    )
    assert response.output[-1].input in ("yes", "no")
