"""`EventStreamResponse`, driven directly through ASGI."""

import asyncio
from itertools import count

from llama_cffi.errors import ArgumentError
from llama_cffi.server.event_stream import EventStreamResponse, EventTemplate, format_event


def collect_writes(*sources):
    writes = []

    async def send(message):
        writes.append(message.get("body"))

    response = EventStreamResponse(sources, lambda error: error.message, lambda: "end")
    asyncio.run(response({}, None, send))
    return writes[1:]


async def generate_events(*items):
    """Yield the strings, raise the exceptions, and suspend at each None."""
    for item in items:
        if isinstance(item, Exception):
            raise item
        if item is None:
            await asyncio.sleep(0.01)
        else:
            yield item


def test_queued_events_share_one_write():
    assert collect_writes(generate_events("a", "b", None, "c", "d")) == [b"ab", b"cdend"]


def test_an_error_is_the_last_event_of_all_sources():
    failing = generate_events("a", ArgumentError("error"))
    assert collect_writes(failing, generate_events("b", None, "c")) == [b"aerror"]


def test_a_blocked_client_stops_the_source():
    counter = count()

    async def generate_forever():
        for _ in counter:
            yield "a"

    async def send(message):
        if "body" in message:
            await asyncio.Future()

    async def run_response():
        task = asyncio.create_task(EventStreamResponse([generate_forever()], str)({}, None, send))
        for _ in range(100):
            await asyncio.sleep(0)
        task.cancel()

    asyncio.run(run_response())
    assert 0 < next(counter) <= 128


def test_template_equals_full_serialization():
    template = EventTemplate({"a": [{"text": EventTemplate.PLACEHOLDER}], "b": None}, "name")
    text = '"\\\n\0é\ud800'
    assert template.format_event(text) == format_event({"a": [{"text": text}], "b": None}, "name")
