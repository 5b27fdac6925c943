"""Per-request state, through which a route handler uses a model.

    @router.post("/example")
    async def create_example(body: ExampleRequest, context: CurrentRequestContext) -> Response:
        model = await context.acquire_model(body.model)
        salt = context.derive_cache_salt()
        stream = await context.start_stream(lambda: model.stream(body.prompt, cache_salt=salt))
        if not body.stream:
            return CompactJsonResponse({"text": (await context.wait_for_result(stream)).text})
        events = (format_event(chunk.text) async for chunk in context.iterate_chunks(stream))
        return EventStreamResponse([events], on_error=lambda error: format_event(error.message))

Handlers need no cleanup code and no disconnect checks. When the client disconnects or times out,
the handler is cancelled at its next `await`, on a WebSocket too. However the response ends, the
middleware then closes the streams and releases the model and the queue capacity.
"""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any, overload

from anyio import to_thread
from fastapi import Depends
from starlette.requests import HTTPConnection

from llama_cffi.adapters import Lora
from llama_cffi.chat import ChatChunk, ChatCompletion, ChatStream
from llama_cffi.errors import ArgumentError, LoadError
from llama_cffi.model import Model
from llama_cffi.results import Chunk, Completion
from llama_cffi.server.protocol import to_json
from llama_cffi.server.registry import LoadedModel
from llama_cffi.server.state import ServerState
from llama_cffi.streaming import Stream

SCOPE_KEY = "llama_cffi.request_context"


class RequestContext:
    """The resources that one HTTP request or WebSocket connection holds."""

    def __init__(self, state: ServerState) -> None:
        self.state = state
        self.api_key: str | None = None  # set by the middleware after authentication
        self._resources = ExitStack()
        self._loaded_model: LoadedModel

    @property
    def model_name(self) -> str:
        """The file name of the acquired model."""
        return self._loaded_model.path.name

    def derive_cache_salt(self, request_salt: str | None = None) -> str | None:
        """Return the `cache_salt` that every generation of this request must use.

        It is a hash of the API key and `request_salt`, so no value of `request_salt` selects
        another key's cache, and the key itself never reaches the cache.
        """
        if self.api_key is None and request_salt is None:
            return None
        return hashlib.sha256(to_json([self.api_key, request_salt]).encode()).hexdigest()

    async def acquire_model(self, name: str | None, *, sequence_count: int = 1) -> Model:
        """Return the named or default model, and reserve queue capacity for `sequence_count`.

        Raises for an unknown name (404), a full queue (429) and a failed load (503).
        """
        return await self._acquire_path(self.state.catalog.find_model(name), sequence_count)

    async def acquire_model_or_substitute(
        self, name: str | None, *, sequence_count: int = 1
    ) -> Model:
        """As `acquire_model`, but a server with one model serves it under any name."""
        path = self.state.catalog.find_model_or_substitute(name)
        return await self._acquire_path(path, sequence_count)

    async def _acquire_path(self, path: Path, sequence_count: int) -> Model:
        registry = self.state.registry
        self._resources.enter_context(self.state.admit_sequences(sequence_count))
        await registry.wait_while_draining(path)
        self._loaded_model = self._resources.enter_context(registry.acquire_model(path))
        return self._loaded_model.model or await asyncio.shield(self._loaded_model.load_task)

    async def load_adapter(self, name: str) -> Lora:
        """Return the named LoRA of the model directory, loaded for the acquired model."""
        adapters, path = self._loaded_model.adapters, self.state.catalog.find_model(name)
        if path not in adapters:
            model = await self._loaded_model.load_task
            try:
                adapters[path] = await self.run_in_thread(lambda: model.load_lora(path))
            except LoadError as error:
                raise ArgumentError(str(error).replace(str(path), path.name)) from None
        return adapters[path]

    async def run_in_thread[Result](self, function: Callable[[], Result]) -> Result:
        """Run blocking work, such as tokenization. Cancellation waits until it returns."""
        return await to_thread.run_sync(function, limiter=self.state.thread_limiter)

    async def run_embedder[Result](self, function: Callable[[], Result]) -> Result:
        """Call `run_in_thread` under the model's embedding lock, so waiting occupies no thread."""
        async with self._loaded_model.embedding_lock:
            return await self.run_in_thread(function)

    async def start_stream[AnyStream: (Stream, ChatStream)](
        self, create_stream: Callable[[], AnyStream]
    ) -> AnyStream:
        """Call `create_stream` on a thread, and close its stream when the request ends."""
        return await self.run_in_thread(lambda: self._resources.enter_context(create_stream()))

    @overload
    async def wait_for_result(self, stream: Stream) -> Completion: ...
    @overload
    async def wait_for_result(self, stream: ChatStream) -> ChatCompletion: ...
    async def wait_for_result(self, stream: Stream | ChatStream) -> Completion | ChatCompletion:
        """Return the result of an unread stream, waking the event loop only at its end."""
        result = await stream.result_async()
        self._record_metrics(result)
        return result

    @overload
    async def wait_for_results(self, streams: list[Stream]) -> list[Completion]: ...
    @overload
    async def wait_for_results(self, streams: list[ChatStream]) -> list[ChatCompletion]: ...
    async def wait_for_results(self, streams: list[Any]) -> list[Any]:
        """Await all the streams concurrently, because the engine pauses unread streams."""
        return await asyncio.gather(*map(self.wait_for_result, streams))

    @overload
    def iterate_chunks(self, stream: Stream) -> AsyncIterator[Chunk]: ...
    @overload
    def iterate_chunks(self, stream: ChatStream) -> AsyncIterator[ChatChunk]: ...
    async def iterate_chunks(self, stream: Stream | ChatStream) -> AsyncIterator[Chunk | ChatChunk]:
        """Yield the stream's chunks, and record its usage in the metrics."""
        async for chunk in stream:
            if chunk.completion:
                self._record_metrics(chunk.completion)
            yield chunk

    def close(self) -> None:
        self._resources.close()

    def _record_metrics(self, result: Completion | ChatCompletion) -> None:
        self.state.metrics.record_generation(self.model_name, result.usage, result.timings)


async def _get_request_context(connection: HTTPConnection) -> RequestContext:
    context: RequestContext = connection.scope[SCOPE_KEY]
    return context


type CurrentRequestContext = Annotated[RequestContext, Depends(_get_request_context)]
