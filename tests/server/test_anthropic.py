"""The real `anthropic` package against a running server."""

from typing import Literal

import anthropic
import pydantic
import pytest

from llama_cffi import Sampling
from tests.chat.formats import HELLO_MESSAGES
from tests.server.harness import add_sampler
from tests.server.samples import TOOL_CALL_OUTPUT, WEATHER_TOOL, make_image_url

TOOL = {
    "name": "get_weather",
    "description": "Does it.",
    "input_schema": WEATHER_TOOL["function"]["parameters"],
}
GREEDY_FIELDS = {"extra_body": {"temperature": 0}}


def create_client(server):
    return anthropic.Anthropic(
        base_url=server.url,
        api_key="none",
        max_retries=0,
        http_client=server.http,
        _strict_response_validation=True,
    )


def create_both_ways(server, **request):
    """Return the message of a plain request, and the one accumulated from a stream."""
    messages = create_client(server).messages
    with messages.stream(**request) as stream:
        return [stream.get_final_message(), messages.create(**request)]


def count_input_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_messages_match_chat(server):
    history = [{"role": "system", "content": "Be brief"}, *HELLO_MESSAGES]
    expected = server.get_model().chat(history, Sampling(temperature=0), max_tokens=8)
    system = [{"type": "text", "text": "Be brief", "cache_control": {"type": "ephemeral"}}]
    request = {"model": "llama", "system": system, "messages": HELLO_MESSAGES}
    for message in create_both_ways(server, **request, **GREEDY_FIELDS, max_tokens=8):
        assert [block.text for block in message.content] == [expected.text]
        assert (message.model, message.stop_reason) == ("llama.gguf", "max_tokens")
        assert (count_input_tokens(message), message.usage.output_tokens) == (
            expected.usage.prompt_tokens,
            8,
        )
    count = create_client(server).messages.count_tokens(**request)
    assert count.input_tokens == expected.usage.prompt_tokens


@pytest.mark.parametrize(
    ("stops", "expected"),
    [
        ([], ("abc", "end_turn", None)),
        (["b"], ("a", "stop_sequence", "b")),
        (["a"], ("", "stop_sequence", "a")),
    ],
)
def test_stop_reasons(server, force_text, stops, expected):
    force_text("abc")
    request = {"model": "llama", "messages": HELLO_MESSAGES, "max_tokens": 9}
    for message in create_both_ways(server, **request, stop_sequences=stops):
        assert (message.content[0].text, message.stop_reason, message.stop_sequence) == expected


def test_thinking_and_tool_round_trip(multi_model_server, force_tool_model_output):
    force_tool_model_output(TOOL_CALL_OUTPUT)
    request = {
        "model": "tools",
        "tools": [TOOL, {"type": "web_search_20250305", "name": "web_search"}],
        "thinking": {"type": "enabled", "budget_tokens": 1024},
    }
    model = multi_model_server.get_model("tools.gguf")
    reply = model.chat(HELLO_MESSAGES, tools=[WEATHER_TOOL])
    results = [
        {"role": "tool", "tool_call_id": c["id"], "content": "Rain"} for c in reply.tool_calls
    ]
    history = [*HELLO_MESSAGES, reply.message, *results]
    expected_count = model.chat(history, tools=[WEATHER_TOOL], max_tokens=1).usage.prompt_tokens
    for message in create_both_ways(
        multi_model_server, **request, messages=HELLO_MESSAGES, max_tokens=2000
    ):
        thinking, *calls = message.content
        assert (message.stop_reason, thinking.thinking.strip()) == ("tool_use", "Look it up.")
        assert [call.input for call in calls] == [{"city": "Paris"}, {"city": "Zürich"}]
        blocks = [{"type": "tool_result", "tool_use_id": c.id, "content": "Rain"} for c in calls]
        turns = [
            {"role": "assistant", "content": message.content},
            {"role": "user", "content": blocks},
        ]
        count = create_client(multi_model_server).messages.count_tokens(
            **request, messages=[*HELLO_MESSAGES, *turns]
        )
        assert count.input_tokens == expected_count


def test_tool_runner_falls_back_from_a_server_thread(multi_model_server, force_tool_model_output):
    force_tool_model_output(TOOL_CALL_OUTPUT)
    cities = []

    @anthropic.beta_tool
    def get_weather(city: str) -> str:
        """Return the weather."""
        cities.append(city)
        return "Rain"

    create_client(multi_model_server).beta.messages.tool_runner(
        model="tools",
        messages=HELLO_MESSAGES,
        max_tokens=2000,
        thinking={"type": "adaptive"},
        tools=[get_weather],
        max_iterations=2,
    ).until_done()
    assert cities == ["Paris", "Zürich"] * 2


def test_forced_tool_without_thinking(multi_model_server):
    schema = {"type": "object", "properties": {"a": {"enum": [1]}}, "required": ["a"]}
    message = create_client(multi_model_server).messages.create(
        model="tools",
        messages=HELLO_MESSAGES,
        max_tokens=500,
        tools=[TOOL, {"name": "pick", "input_schema": schema | {"additionalProperties": False}}],
        tool_choice={"type": "tool", "name": "pick"},
        **GREEDY_FIELDS,
    )
    assert [(block.name, block.input) for block in message.content] == [("pick", {"a": 1})]


def test_typed_output(server):
    class Verdict(pydantic.BaseModel):
        answer: Literal["yes", "no"]

    message = create_client(server).messages.parse(
        model="llama",
        messages=HELLO_MESSAGES,
        max_tokens=500,
        output_format=Verdict,
        **GREEDY_FIELDS,
    )
    assert isinstance(message.parsed_output, Verdict)


def test_images_match_chat(multi_model_server):
    url = make_image_url("red")
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    request = {
        "model": "vision-Q8_0",
        "messages": [{"role": "user", "content": [{"type": "image", "source": source}]}],
    }
    expected = multi_model_server.get_model("vision-Q8_0.gguf").chat(
        [{"role": "user", "content": [{"type": "image_url", "image_url": url}]}],
        Sampling(temperature=0),
        max_tokens=4,
    )
    messages = create_client(multi_model_server).messages
    assert (
        messages.create(**request, **GREEDY_FIELDS, max_tokens=4).content[0].text == expected.text
    )
    assert messages.count_tokens(**request).input_tokens == expected.usage.prompt_tokens


def test_a_changing_request_checksum_keeps_the_prefix_cache(server):
    for checksum in ("a5145", "0b0b0"):
        system = f"x-anthropic-billing-header: cc_version=2.1; cch={checksum};" + " one" * 30
        message = create_client(server).messages.create(
            model="llama", system=system, messages=HELLO_MESSAGES, max_tokens=1
        )
    assert message.usage.input_tokens == 1


def test_a_prompt_over_the_context_is_counted_but_refused(server):
    messages = create_client(server).messages
    request = {"model": "llama", "messages": [{"role": "user", "content": "x" * 3000}]}
    assert messages.count_tokens(**request).input_tokens > 3000
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as caught:
        messages.create(**request, max_tokens=1)
    assert caught.value.body["error"]["type"] == "invalid_request_error"


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
        (
            {"messages": [{"role": "assistant", "content": [{"type": "redacted_thinking"}]}]},
            "redacted",
        ),
        ({"tools": [{"name": "a"}]}, "tools.0.input_schema"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name"),
    ],
)
def test_unsupported_input_is_refused_by_name(server, fields, name):
    with pytest.raises(anthropic.BadRequestError, match=name):
        create_client(server).messages.create(
            model="llama", messages=HELLO_MESSAGES, max_tokens=1, extra_body=fields
        )


def test_a_failure_in_mid_stream_is_an_error_event(server, monkeypatch):
    add_sampler(
        monkeypatch, server.get_model(), lambda: lambda tokens, logits: logits.fill(float("-inf"))
    )
    request = {"model": "llama", "messages": HELLO_MESSAGES, "max_tokens": 5}
    stream = create_client(server).messages.create(**request, stream=True)
    with pytest.raises(anthropic.APIStatusError, match="invalid_request_error"):
        list(stream)
