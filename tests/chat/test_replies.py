"""Forced replies in each family's format, parsed at once and incrementally."""

import asyncio
import json

import pytest

from llama_cffi import CancelledError
from llama_cffi.chat import ChatStream
from llama_cffi.chat.parsing import IncrementalReplyParser
from llama_cffi.chat.template import NativeReplyParser
from tests.chat import formats
from tests.chat.formats import (
    HELLO_MESSAGES,
    QWEN3,
    QWEN35,
    ForcedTextSampler,
    make_tool,
    merge_chunks,
    summarize_reply,
)

TOOLS = [make_tool("get", city={"type": "string"}), make_tool("get_time", zone={"type": "integer"})]
CITY = 'Zürich "}" 東'
CITY_ARGUMENTS, ZONE_ARGUMENTS = json.dumps({"city": CITY}, ensure_ascii=False), '{"zone": 12}'
EXPECTED_CALLS = [("get", {"city": CITY}), ("get_time", {"zone": 12})]


def widen_bars(text):
    return text.replace("|", "\uff5c")


# The generated text, and its expected reasoning, content and tool calls.
REPLIES = {
    formats.QWEN2: (
        f'Sure.\n<tool_call>\n{{"name": "get", "arguments": {CITY_ARGUMENTS}}}\n</tool_call>\n'
        f'<tool_call>\n{{"name": "get_time", "arguments": {ZONE_ARGUMENTS}}}\n</tool_call>',
        ("", "Sure.", EXPECTED_CALLS),
    ),
    QWEN3: (
        "<think>\nHm, é.\n</think>\n\nSure.\n"
        f'<tool_call>\n{{"name": "get", "arguments": {CITY_ARGUMENTS}}}\n</tool_call>\n'
        f'<tool_call>\n{{"name": "get_time", "arguments": {ZONE_ARGUMENTS}}}\n</tool_call>',
        ("Hm, é.", "Sure.", EXPECTED_CALLS),
    ),
    QWEN35: (
        f"Hm, é.\n</think>\n\nSure.\n\n<tool_call>\n<function=get>\n<parameter=city>\n{CITY}\n"
        "</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=get_time>\n"
        "<parameter=zone>\n12\n</parameter>\n</function>\n</tool_call>",
        ("Hm, é.", "Sure.", EXPECTED_CALLS),
    ),
    formats.LLAMA3: (
        f'{{"name": "get", "parameters": {CITY_ARGUMENTS}}}',
        ("", "", EXPECTED_CALLS[:1]),
    ),
    formats.MISTRAL: (
        f"[THINK]Hm, é.[/THINK]Sure.[TOOL_CALLS]get[ARGS]{CITY_ARGUMENTS}"
        f"[TOOL_CALLS]get_time[ARGS]{ZONE_ARGUMENTS}",
        ("Hm, é.", "Sure.", EXPECTED_CALLS),
    ),
    formats.GEMMA: (
        f'<|channel>thought\nHm, é.<channel|>Sure.<|tool_call>call:get{{city:<|"|>{CITY}<|"|>}}'
        "<tool_call|><|tool_call>call:get_time{zone:12}<tool_call|>",
        ("Hm, é.", "Sure.", EXPECTED_CALLS),
    ),
    formats.DEEPSEEK: (
        widen_bars(
            f"Hm, é.</think>Sure.<|tool▁calls▁begin|><|tool▁call▁begin|>get<|tool▁sep|>"
            f"{CITY_ARGUMENTS}<|tool▁call▁end|><|tool▁call▁begin|>get_time<|tool▁sep|>"
            f"{ZONE_ARGUMENTS}<|tool▁call▁end|><|tool▁calls▁end|>"
        ),
        ("Hm, é.", "Sure.", EXPECTED_CALLS),
    ),
    formats.GPT_OSS: (
        "<|channel|>analysis<|message|>Hm, é.<|end|><|start|>assistant<|channel|>commentary"
        f"<|message|>Sure.<|end|><|start|>assistant<|channel|>commentary to=functions.get json"
        f"<|message|>{CITY_ARGUMENTS}",
        ("Hm, é.", "Sure.", EXPECTED_CALLS[:1]),
    ),
}


def normalize_reply(reply):
    reasoning, text, calls = summarize_reply(reply)
    return reasoning.strip(), text.strip(), [(name, json.loads(given)) for name, given in calls]


@pytest.mark.parametrize("name", REPLIES)
def test_streamed_and_complete_replies_are_equal(load_template_model, name):
    model, (text, expected) = load_template_model(name), REPLIES[name]
    whole = model.chat(HELLO_MESSAGES, ForcedTextSampler(model, text), tools=TOOLS)
    chunks = list(model.chat_stream(HELLO_MESSAGES, ForcedTextSampler(model, text), tools=TOOLS))
    assert (normalize_reply(whole), whole.finish_reason) == (expected, "tool_calls")
    assert merge_chunks(chunks) == summarize_reply(whole) == summarize_reply(chunks[-1].completion)
    ids = [delta["id"] for chunk in chunks for delta in chunk.tool_calls if "id" in delta]
    assert ids == [call["id"] for call in chunks[-1].completion.tool_calls]
    assert len(set(ids)) == len(expected[2])
    assert "Zürich" in merge_chunks(chunks[:-1])[2][0][1]  # streamed before the last chunk


@pytest.mark.parametrize("name", [QWEN3, QWEN35, formats.GEMMA, formats.GPT_OSS])
def test_truncated_call_is_never_reported_as_complete(load_template_model, name):
    model, (text, (reasoning, content, calls)) = load_template_model(name), REPLIES[name]
    chunks = list(model.chat_stream(HELLO_MESSAGES, ForcedTextSampler(model, text), tools=TOOLS))
    for limit in range(1, len(chunks[-1].completion.tokens) + 1, 17):
        truncated_chunks = list(
            model.chat_stream(
                HELLO_MESSAGES, ForcedTextSampler(model, text), tools=TOOLS, max_tokens=limit
            )
        )
        reply = truncated_chunks[-1].completion
        partial_reasoning, partial_content, finished = normalize_reply(reply)
        assert reply.finish_reason == "length"
        assert reasoning.startswith(partial_reasoning.rstrip("\ufffd"))
        assert content.startswith(partial_content)
        assert finished == calls[:-1][: len(finished)]
        for _, arguments in merge_chunks(truncated_chunks)[2][len(finished) :]:
            with pytest.raises(json.JSONDecodeError):
                json.loads(arguments)


def test_stop_inside_a_call_finishes_with_length(load_template_model):
    model = load_template_model(QWEN3)
    reply = model.chat(
        HELLO_MESSAGES, ForcedTextSampler(model, REPLIES[QWEN3][0]), tools=TOOLS, stop="rich"
    )
    assert (reply.finish_reason, reply.tool_calls) == ("length", [])


@pytest.mark.parametrize("text", ["A set {1, 2} of two.", '{"a": 1}', "Ends with {"])
def test_content_that_starts_like_a_call_is_kept(load_template_model, text):
    model = load_template_model(formats.LLAMA3)
    chunks = list(model.chat_stream(HELLO_MESSAGES, ForcedTextSampler(model, text), tools=TOOLS))
    assert merge_chunks(chunks) == summarize_reply(chunks[-1].completion) == ("", text, [])


LONG_TEXT = 'Some "code":\n\n  if a < b[0] {\\ é }\n' * 30


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (QWEN3, f"<think>\n{LONG_TEXT}</think>\n\n{LONG_TEXT}"),
        (
            QWEN3,
            f'<tool_call>\n{{"name": "get", "arguments": {json.dumps({"city": LONG_TEXT})}}}'
            "\n</tool_call>",
        ),
        (
            QWEN35,
            f"</think>\n\n<tool_call>\n<function=get>\n<parameter=city>\n{LONG_TEXT}\n"
            "</parameter>\n</function>\n</tool_call>",
        ),
        (formats.GEMMA, f'<|tool_call>call:get{{city:<|"|>{LONG_TEXT}<|"|>}}<tool_call|>'),
    ],
    ids=["prose", "json", "xml", "gemma"],
)
def test_parser_input_stays_bounded_on_long_replies(load_template_model, monkeypatch, name, text):
    sizes, parse = [], NativeReplyParser.parse

    def record_size(self, text, *, partial):
        sizes.append(len(text))
        return parse(self, text, partial=partial)

    monkeypatch.setattr(NativeReplyParser, "parse", record_size)
    model = load_template_model(name)
    chunks = list(model.chat_stream(HELLO_MESSAGES, ForcedTextSampler(model, text), tools=TOOLS))
    assert merge_chunks(chunks) == summarize_reply(chunks[-1].completion)
    assert max(sizes[:-1]) < 500 < sizes[-1] / 2
    assert sum(bool(c.text or c.reasoning or c.tool_calls) for c in chunks) > len(chunks) * 0.5


@pytest.mark.parametrize("chunks_read_first", [0, 3, 100])
def test_result_async_returns_the_whole_reply(load_template_model, chunks_read_first):
    model = load_template_model(QWEN3)

    async def read():
        async with model.chat_stream(
            HELLO_MESSAGES, ForcedTextSampler(model, "Hi there")
        ) as stream:
            for _ in range(chunks_read_first):
                await anext(stream, None)
            return [await stream.result_async(), await stream.result_async(), stream.result()]

    assert [reply.text for reply in asyncio.run(read())] == ["Hi there"] * 3


def test_a_stream_is_also_asynchronous_and_can_be_closed(load_template_model):
    model = load_template_model(QWEN3)

    async def read():
        async with model.chat_stream(
            HELLO_MESSAGES, ForcedTextSampler(model, "Hi there")
        ) as stream:
            return [chunk.text async for chunk in stream], stream.result()

    texts, reply = asyncio.run(read())
    assert "".join(texts) == "Hi there"
    assert reply.message == {"role": "assistant", "content": "Hi there"}
    with model.chat_stream(HELLO_MESSAGES, ForcedTextSampler(model, "Hi" * 100)) as stream:
        next(stream)
    with pytest.raises(CancelledError):
        stream.result()


@pytest.mark.parametrize(
    ("owner", "method"),
    [
        (NativeReplyParser, "parse"),
        (IncrementalReplyParser, "_append_chunk"),
        (ChatStream, "_process_chunk"),
    ],
)
def test_interrupted_stream_still_returns_the_whole_reply(
    load_template_model, monkeypatch, owner, method
):
    model, (text, expected) = load_template_model(QWEN3), REPLIES[QWEN3]
    original, call_count, interrupt_at = getattr(owner, method), 0, 0

    def call_or_interrupt(*arguments, **options):
        nonlocal call_count
        call_count += 1
        if call_count == interrupt_at:
            raise KeyboardInterrupt
        return original(*arguments, **options)

    def start_stream():
        nonlocal call_count, interrupt_at
        interrupt_at = 0
        stream = model.chat_stream(HELLO_MESSAGES, ForcedTextSampler(model, text), tools=TOOLS)
        call_count = 0
        return stream

    monkeypatch.setattr(owner, method, call_or_interrupt)
    list(start_stream())
    for call_index in (1, call_count // 2, call_count):
        stream = start_stream()
        interrupt_at = call_index
        with pytest.raises(KeyboardInterrupt):
            list(stream)
        assert normalize_reply(stream.result()) == expected
