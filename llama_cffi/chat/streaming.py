"""The iterator that `Model.chat_stream` returns."""

import asyncio
from typing import Self

from llama_cffi.chat.output_processor import ChatOutputProcessor
from llama_cffi.chat.results import ChatChunk, ChatCompletion
from llama_cffi.results import Chunk
from llama_cffi.streaming import Stream


class ChatStream:
    """Iterates over one reply's chunks with `for` or `async for`. Closing it ends the iteration."""

    def __init__(self, stream: Stream, output_processor: ChatOutputProcessor) -> None:
        self._stream = stream
        self._output_processor = output_processor
        self._is_unread = True

    def result(self) -> ChatCompletion:
        """Wait until the request finishes, and return the whole reply."""
        if not self._is_unread:  # otherwise, `Stream.result` can resample invalid output
            for _ in self:
                pass
        return self._output_processor.process_completion(self._stream.result())

    async def result_async(self) -> ChatCompletion:
        """Await the whole reply. An unread stream wakes the event loop once, not per token."""
        if self._is_unread:
            completion = await self._stream.result_async()
            self._is_unread = False
            return await asyncio.to_thread(self._output_processor.process_completion, completion)
        async for _ in self:
            pass
        return await asyncio.to_thread(self.result)

    def close(self) -> None:
        """Cancel the request. Safe at any time and from any thread."""
        self._stream.close()

    cancel = close

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> ChatChunk:
        chunk = self._process_chunk(next(self._stream))
        if chunk.completion:
            self._output_processor.get_validated_completion()
        return chunk

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> ChatChunk:
        chunk = self._process_chunk(await anext(self._stream))
        if chunk.completion and chunk.completion.tool_calls:
            # Validating a tool call can take seconds, which would block the event loop.
            await asyncio.to_thread(self._output_processor.get_validated_completion)
        return chunk

    def _process_chunk(self, chunk: Chunk) -> ChatChunk:
        self._is_unread = False
        return self._output_processor.process_chunk(chunk)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()
