"""Request size limits, timeouts and disconnect detection for one client connection."""

import asyncio

import anyio
import numpy as np
from starlette.types import Message, Receive, Send

from llama_cffi.server.errors import ApiError
from llama_cffi.server.settings import Settings

MAX_JSON_DEPTH = 128
MAX_JSON_VALUES = 2**19
STATUS_CLIENT_CLOSED_REQUEST = 499

_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'",[]{}'))
_DEPTH_DELTA = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


class ClientConnection:
    """Wraps the ASGI server's `receive` and `send` callables."""

    def __init__(self, receive: Receive, send: Send, settings: Settings) -> None:
        self._receive, self._send, self._settings = receive, send, settings
        # Two, for a WebSocket's connect event and its request message.
        self._receive_queue: asyncio.Queue[Message] = asyncio.Queue(2)
        self.cancel_scope = anyio.CancelScope()  # cancelled on disconnect or send timeout
        self.status: int | None = None
        self.response_complete = False

    @property
    def final_status(self) -> int | None:
        """The response status, or None if the client disconnected before the response ended."""
        return self.status if self.response_complete else None

    async def read_body(self, declared_length: str) -> None:
        """Buffer the whole body before the app runs: a disconnect event can only follow it."""
        if declared_length.isdecimal() and len(declared_length) < 20:
            self._check_body_size(int(declared_length))
        body = bytearray()
        while True:
            message = await self._receive_with_timeout(self._receive)
            if message["type"] != "http.request":
                self.cancel_scope.cancel()
                await anyio.sleep_forever()
            body += message.get("body", b"")
            self._check_body_size(len(body))
            if not message.get("more_body"):
                break
        check_json_limits(data := bytes(body))
        self._receive_queue.put_nowait({"type": "http.request", "body": data})

    async def watch_for_disconnect(self) -> None:
        """Run concurrently with the app. WebSocket messages are dropped while the queue is full."""
        while not (message := await self._receive())["type"].endswith(".disconnect"):
            if not self._receive_queue.full():
                self._receive_queue.put_nowait(message)
        if not self.response_complete:
            self.cancel_scope.cancel()

    async def receive(self) -> Message:
        return await self._receive_queue.get()

    async def receive_websocket_message(self) -> Message:
        """Return the next WebSocket message, under the same limits as a request body."""
        message = await self._receive_with_timeout(self._receive_queue.get)
        data = message.get("bytes") or (message.get("text") or "").encode()
        self._check_body_size(len(data))
        check_json_limits(data)
        return message

    async def send(self, message: Message) -> None:
        message_type = message["type"]
        self.status = self.status or message.get(
            "status", 101 if "accept" in message_type else None
        )
        is_last = message_type.endswith((".body", ".close", ".pathsend")) and not message.get(
            "more_body"
        )
        self.response_complete = self.response_complete or is_last
        try:
            async with asyncio.timeout(self._settings.patience):
                await self._send(message)
        except OSError:  # includes TimeoutError
            self.response_complete = False
            self.cancel_scope.cancel()
            await anyio.sleep_forever()
        if message_type == "websocket.send":
            # Yield to the event loop, or a backlog of tokens would delay disconnect detection.
            await asyncio.sleep(0)

    async def _receive_with_timeout(self, receive: Receive) -> Message:
        timeout_seconds = self._settings.patience
        try:
            async with asyncio.timeout(timeout_seconds):
                return await receive()
        except TimeoutError:
            message = f"request read timed out after {timeout_seconds:g} seconds"
            raise ApiError(408, "timeout", f"{message} (Settings.patience)") from None

    def _check_body_size(self, size: int) -> None:
        if size > (limit := self._settings.max_body_bytes):
            raise ApiError(413, "too_large", f"the request exceeds max_body_bytes={limit:,}")


def check_json_limits(text: bytes) -> None:
    """Check depth and value count before parsing: parsers recurse, and values are large objects."""
    if text.count(b"[") + text.count(b"{") <= MAX_JSON_DEPTH and text.count(b",") < MAX_JSON_VALUES:
        return
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    delimiters = np.frombuffer(unescaped.translate(None, _NON_STRUCTURAL_BYTES), np.uint8)
    unquoted = delimiters[~np.logical_xor.accumulate(delimiters == ord('"'))]
    if np.count_nonzero((unquoted == ord(",")) | (unquoted == ord("["))) > MAX_JSON_VALUES:
        raise ApiError(413, "too_large", f"the JSON has more than {MAX_JSON_VALUES:,} values")
    if _DEPTH_DELTA[unquoted].cumsum(dtype=np.int32).max(initial=0) > MAX_JSON_DEPTH:
        raise ApiError(
            400, "invalid_request", f"the JSON is nested over {MAX_JSON_DEPTH} levels deep"
        )
