"""Server-sent events. Those that are ready at the same time are sent in one write."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from llama_cffi.server.errors import ApiError
from llama_cffi.server.protocol import to_json

_BUFFER_CAPACITY = 64  # events; a full buffer stops the sources, which pauses their generation
_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),
]


def format_event(data: Any, name: str | None = None) -> str:
    """Return one server-sent event with `data` as JSON."""
    return (f"event: {name}\n" if name else "") + f"data: {to_json(data)}\n\n"


def format_typed_events(events: list[dict[str, Any]]) -> str:
    """Return the events, each named after its `type`."""
    return "".join(format_event(event, event["type"]) for event in events)


class EventTemplate:
    """An event that is serialized once, except for the string that replaces `PLACEHOLDER`."""

    PLACEHOLDER = "\0"  # no file name, and so no model name, contains it

    def __init__(self, data: Any, name: str | None = None) -> None:
        self._prefix, self._suffix = format_event(data, name).split(to_json(self.PLACEHOLDER))

    def format_event(self, text: str) -> str:
        return f"{self._prefix}{to_json(text)}{self._suffix}"


class EventStreamResponse(Response):
    """Streams the formatted events of concurrent `sources`, and then the result of `on_end`.

    The status is sent first, so `on_error` reports a failure as the last event.
    """

    def __init__(
        self,
        sources: Sequence[AsyncIterator[str]],
        on_error: Callable[[ApiError], str],
        on_end: Callable[[], str] = str,
    ) -> None:
        super().__init__()
        self.raw_headers = list(_HEADERS)
        self._sources, self._on_error, self._on_end = sources, on_error, on_end
        self._buffer: list[str] = []
        self._has_events, self._has_capacity = asyncio.Event(), asyncio.Event()
        self._active_source_count = len(sources)
        self._is_complete = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        tasks = [asyncio.create_task(self._read_source(source)) for source in self._sources]
        try:
            more_body = True
            while more_body:
                await self._has_events.wait()
                body, more_body = "".join(self._buffer).encode(), not self._is_complete
                self._buffer.clear()
                self._has_events.clear()
                self._has_capacity.set()
                await send({"type": "http.response.body", "body": body, "more_body": more_body})
        finally:
            for task in tasks:
                task.cancel()

    async def _read_source(self, source: AsyncIterator[str]) -> None:
        try:
            async for text in source:
                self._append_event(text)
                while len(self._buffer) >= _BUFFER_CAPACITY:
                    self._has_capacity.clear()
                    await self._has_capacity.wait()
            self._active_source_count -= 1
            if not self._active_source_count:
                self._append_event(self._on_end(), is_last=True)
        except Exception as error:
            self._append_event(self._on_error(ApiError.from_exception(error)), is_last=True)

    def _append_event(self, text: str, *, is_last: bool = False) -> None:
        if not self._is_complete:
            self._buffer.append(text)
            self._is_complete = is_last
            self._has_events.set()
