"""Chat results are plain data, and `parsed` distinguishes truncated output from JSON null."""

import pickle
from dataclasses import replace

import pytest
from pydantic import BaseModel

from llama_cffi import ToolCallError
from llama_cffi.chat.template import ChatTemplate
from llama_cffi.errors import IncompleteOutputError
from tests.chat.formats import HELLO_MESSAGES, QWEN2, ForcedTextSampler, make_tool

CALL_TEXT = '<tool_call>\n{"name": "get", "arguments": {"a": 91}}\n</tool_call>'
STRING_SCHEMA = {"type": "string"}


class Order(BaseModel):
    count: int


@pytest.fixture
def force_reply(load_template_model):
    """A function that returns the chunks of a reply that is forced to be `text`."""
    model = load_template_model(QWEN2)

    def stream_reply(text, **options):
        return list(model.chat_stream(HELLO_MESSAGES, ForcedTextSampler(model, text), **options))

    return stream_reply


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"schema": Order}, Order(count=1)),
        ({"schema": Order.model_json_schema()}, {"count": 1}),
        ({"regex": r'\{"count": \d\}'}, None),
        ({"grammar": 'root ::= "{" [^}]* "}"'}, None),
    ],
)
def test_constrained_results_can_be_pickled(force_reply, options, expected):
    chunks = force_reply('{"count": 1}', **options)
    restored = pickle.loads(pickle.dumps(chunks))
    assert restored == chunks
    assert restored[-1].completion.parsed == expected


def test_tool_call_error_can_be_pickled(force_reply):
    tools = [make_tool("get", a={"type": "number", "maximum": 90})]
    with pytest.raises(ToolCallError) as raised:
        force_reply(CALL_TEXT, tools=tools, schema=Order)
    assert pickle.loads(pickle.dumps(raised.value)).completion == raised.value.completion


@pytest.mark.parametrize(
    ("text", "options", "finish_reason"),
    [
        ('"abcdef"', {"max_tokens": 3}, "length"),
        ('"abcdef"', {"stop": "cd"}, "stop"),
        (CALL_TEXT, {"stop": "91", "tools": [make_tool("get", a={"type": "number"})]}, "length"),
    ],
)
def test_parsed_raises_for_a_truncated_reply(force_reply, text, options, finish_reason):
    reply = force_reply(text, schema=STRING_SCHEMA, **options)[-1].completion
    with pytest.raises(IncompleteOutputError, match=f"finish_reason is '{finish_reason}'"):
        _ = pickle.loads(pickle.dumps(reply)).parsed


def test_parsed_is_none_for_json_null(force_reply):
    assert force_reply("null", schema={"type": "null"})[-1].completion.parsed is None


def test_template_stop_is_not_a_truncation(force_reply, monkeypatch):
    render = ChatTemplate.render
    monkeypatch.setattr(
        ChatTemplate, "render", lambda *arguments: replace(render(*arguments), stops=["2"])
    )
    reply = force_reply("12", schema={"type": "integer"})[-1].completion
    assert (reply.stop_text, reply.parsed) == ("2", 1)
