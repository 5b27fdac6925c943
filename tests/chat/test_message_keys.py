"""Each key of a message, part or tool takes effect, is safely ignored, or is rejected by name."""

import base64
import copy
import re

import pytest
from openai.types.chat import ParsedChatCompletionMessage

from llama_cffi import ArgumentError, ClosedError
from tests.chat import formats
from tests.chat.formats import HELLO_MESSAGES, make_tool

TEXT_PART = {"type": "text", "text": "Hi"}
FUNCTION = {"name": "get", "arguments": '{"city": "Rome"}'}
CALL = {"id": "call00001", "type": "function", "function": FUNCTION}
TOOL = make_tool("get", "Looks up a city.", city={"type": "string"})
IMAGE_BASE64 = base64.b64encode(b"pixels").decode()


def make_user_message(*parts, **keys):
    return {"role": "user", "content": list(parts) or "Hi", **keys}


def make_assistant_message(**keys):
    return {"role": "assistant", **keys}


def test_ollama_images_precede_the_text(render_prompt):
    message = make_user_message(images=[IMAGE_BASE64, b"raw", "data:url"])
    assert "[image b'pixels'][image b'raw'][image 'data:url']Hi" in render_prompt(message)
    assert "user\n[image b'raw']<" in render_prompt({"role": "user", "images": [b"raw"]})


def test_cache_salt_reaches_the_projector(render_prompt):
    assert "tenant[image" in render_prompt(make_user_message(images=[b"raw"]), cache_salt="tenant")


def test_ollama_images_without_a_projector_are_named(load_template_model):
    with pytest.raises(ArgumentError, match=r"messages\[0\].images\[0\] .* no mmproj"):
        load_template_model(formats.QWEN3).chat([make_user_message(images=[IMAGE_BASE64])])


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking"])
def test_earlier_reasoning_reaches_the_prompt(render_prompt, key):
    message = make_assistant_message(tool_calls=[CALL], **{key: "Rome first."})
    result = {"role": "tool", "content": "Dry."}
    assert "<think>\nRome first.\n</think>" in render_prompt(message, result, tools=[TOOL])


def test_ollama_tool_name_is_the_name_of_a_result(render_prompt):
    message = make_assistant_message(tool_calls=[CALL])
    result = {"role": "tool", "content": "Dry.", "tool_name": "get_weather", "tool_call_id": "2"}
    assert "get_weather" in render_prompt(message, result, template=formats.GEMMA)


@pytest.mark.parametrize(
    "keys",
    [
        {"refusal": "No."},
        {"content": [{"type": "refusal", "refusal": "No."}]},
        {"audio": {"id": "audio_1", "data": "", "expires_at": 1, "transcript": "No."}},
    ],
)
def test_refusals_and_transcripts_are_content(render_prompt, keys):
    expected = render_prompt(make_assistant_message(content="No."), *HELLO_MESSAGES)
    assert render_prompt(make_assistant_message(**keys), *HELLO_MESSAGES) == expected


def test_openai_reply_renders_like_a_minimal_message(render_prompt):
    citation = {"start_index": 0, "end_index": 1, "title": "A", "url": "about:blank"}
    reply = ParsedChatCompletionMessage[dict](
        role="assistant",
        content="Sure.",
        parsed={"a": 1},
        annotations=[{"type": "url_citation", "url_citation": citation}],
        tool_calls=[CALL | {"index": 0, "function": FUNCTION | {"parsed_arguments": {"a": 1}}}],
    ).model_dump()
    assert {"refusal", "audio", "function_call"} <= reply.keys()
    expected = render_prompt(make_assistant_message(content="Sure.", tool_calls=[CALL]))
    assert render_prompt(reply) == expected


def test_hints_and_empty_values_change_nothing(render_prompt):
    hint = {"cache_control": {"type": "ephemeral"}}
    message = make_user_message(TEXT_PART | hint, images=None, tool_calls=[], prefix=False, **hint)
    tool = TOOL | hint | {"function": TOOL["function"] | {"strict": True}}
    expected = render_prompt(make_user_message(TEXT_PART), tools=[TOOL])
    assert render_prompt(message, tools=[tool]) == expected


@pytest.mark.parametrize(
    ("message", "expected_error"),
    [
        (make_user_message(files=["a.pdf"]), "messages[1].files is not supported"),
        (make_user_message(reasoning="Hm."), "messages[1].reasoning is not supported"),
        (make_user_message(tool_calls=[CALL]), "messages[1].tool_calls is not supported"),
        (make_user_message(images=["photo.png"]), "messages[1].images[0] is not base64"),
        (make_user_message(TEXT_PART | {"image_url": "data:"}), "content[0].image_url is not"),
        (
            make_user_message({"type": "image_url", "image_url": {"url": "data:", "crop": 1}}),
            "content[0].image_url.crop is not supported",
        ),
        (make_assistant_message(function_call=FUNCTION), "messages[1].function_call is not"),
        (make_assistant_message(prefix=True), "messages[1].prefix is not supported"),
        (make_assistant_message(reasoning="A", thinking="B"), "values for reasoning and thinking"),
        (make_assistant_message(tool_calls=[CALL | {"type": "custom"}]), "tool_calls[0].type"),
        (make_assistant_message(tool_calls=[CALL | {"args": {"a": 1}}]), "tool_calls[0].args"),
        (
            make_assistant_message(tool_calls=[{"function": {"name": "get", "input": "1"}}]),
            "tool_calls[0].function.input is not supported",
        ),
    ],
)
def test_unsupported_message_keys_are_named(render_prompt, message, expected_error):
    with pytest.raises(ArgumentError, match=re.escape(expected_error)):
        render_prompt(message)


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        ({"tools": [TOOL | {"description": "A"}]}, "tools[0].description is not supported"),
        (
            {"tools": [{"function": {"name": "get", "input_schema": {"type": "object"}}}]},
            "tools[0].function.input_schema is not supported",
        ),
        ({"tool_choice": {"type": "custom", "function": {"name": "get"}}}, "tool_choice.type"),
        (
            {"reasoning": True, "chat_template_kwargs": {"enable_thinking": False}},
            "reasoning=True conflicts with enable_thinking=False",
        ),
    ],
)
def test_unsupported_option_keys_are_named(render_prompt, options, expected_error):
    with pytest.raises(ArgumentError, match=re.escape(expected_error)):
        render_prompt(**options)


@pytest.mark.parametrize("template", [formats.DEEPSEEK, formats.R1])
@pytest.mark.parametrize("system", [None, "Hi", [TEXT_PART]])
def test_tools_reach_a_template_that_renders_only_calls(render_prompt, template, system):
    history = [{"role": "system", "content": system}] if system else []
    original_history = copy.deepcopy(history)
    prompt = render_prompt(*HELLO_MESSAGES, history=history, template=template, tools=[TOOL])
    assert prompt.count("Looks up a city.") == 1
    assert ("Hi" in prompt) == bool(system)
    assert history == original_history


def test_chat_on_a_closed_model_starts_no_worker(load, tiny, monkeypatch):
    model = load(tiny(), chat_template="{{ messages[0].content }}")
    model.chat(HELLO_MESSAGES, max_tokens=1)
    model.close()
    monkeypatch.delattr("llama_cffi.chat.template_workers.WorkerProcess")
    with pytest.raises(ClosedError):
        model.chat(HELLO_MESSAGES, max_tokens=1)
