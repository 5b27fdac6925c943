"""Reads a request's output from the engine: all at once, as a stream, or one token at a time."""

import math
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

from llama_cffi import checks
from llama_cffi.engine.input_processor import RequestSource
from llama_cffi.engine.output_queue import OutputQueue
from llama_cffi.engine.request import GenerationRequest, Request, RequestGroup, SingleStepRequest
from llama_cffi.engine.thread import Engine
from llama_cffi.errors import CancelledError, ClosedError, ContextFullError, OutputError
from llama_cffi.platforms.locks import InterruptSafeLock
from llama_cffi.results import Chunk, Completion

# A stream runs this many tokens ahead of its reader, and then only in other requests' batches.
STREAM_LOOKAHEAD_TOKENS = 32


type _IndexedOutput = tuple[int, Chunk | BaseException]


class _IndexingQueue(OutputQueue[Chunk | BaseException]):
    """Forwards each item to a shared queue, with the index of its request."""

    def __init__(self, target: OutputQueue[_IndexedOutput], index: int) -> None:
        self._waiters = target._waiters
        self._target, self._index = target, index

    def put(self, item: Chunk | BaseException, *, wake: bool = True) -> None:
        self._target.put((self._index, item), wake=wake)

    def is_empty(self) -> bool:
        return self._target.is_empty()


def run_to_completion(
    engine: Engine, requests: Sequence[GenerationRequest] | RequestSource
) -> list[Completion]:
    """Run `requests` together. The first error, or Ctrl-C, cancels the rest."""
    outputs: OutputQueue[_IndexedOutput] = OutputQueue()
    active_requests: dict[int, GenerationRequest] = {}
    completions: dict[int, Completion] = {}
    retries: dict[int, GenerationRequest] = {}

    def connect_requests() -> Iterator[Request]:
        for index, request in enumerate(requests):
            request.stream_token_budget = math.inf
            request.output_queue = _IndexingQueue(outputs, index)
            request.group = group if len(requests) > 1 else None
            active_requests[index] = request
            yield request

    group = RequestGroup(connect_requests(), _IndexingQueue(outputs, -1))
    try:
        engine.submit_group(group)
        while len(completions) < len(requests):
            index, output = outputs.get()
            if completion := _raise_if_error(output).completion:
                completions[index] = completion
                resampler = active_requests.pop(index).resampler
                if resampler and (retry := resampler.create_retry(completion)):
                    retries[index] = retry
    except BaseException:
        engine.cancel_group(group, active_requests)
        raise
    if indexes := sorted(retries):  # as one group, so that seeded batches do not depend on timing
        retried = run_to_completion(engine, [retries.pop(index) for index in indexes])
        completions.update(zip(indexes, retried, strict=True))
    return [completions[index] for index in range(len(requests))]


def _raise_if_error[Output](output: Output | BaseException) -> Output:
    if isinstance(output, StopIteration | StopAsyncIteration):  # it would end the caller's loop
        raise RuntimeError("a sampler raised StopIteration") from output
    if isinstance(output, BaseException):
        raise output
    return output


class _RequestHandle:
    """Dropping the last reference to the handle cancels its request."""

    def __init__(self, engine: Engine, request: Request, model: object) -> None:
        self._engine = engine
        self._request = request
        self._model = model  # the engine stops when its model is garbage collected
        self._attempts = [request]
        self._cancel_request = weakref.finalize(self, engine.cancel, self._attempts)
        self._cancel_request.atexit = False
        engine.submit(request)

    def close(self) -> None:
        """Cancel the request. Safe at any time and from any thread."""
        self._cancel_request()

    cancel = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _ChunkQueue(OutputQueue[Chunk | BaseException]):
    drops_intermediate_chunks = False

    def put(self, item: Chunk | BaseException, *, wake: bool = True) -> None:
        if not self.drops_intermediate_chunks or isinstance(item, BaseException) or item.completion:
            super().put(item, wake=wake)


class Stream(_RequestHandle):
    """The chunks of one completion, for `for` or `async for`. Closing it ends the loop."""

    def __init__(self, engine: Engine, request: GenerationRequest, model: object) -> None:
        request.stream_token_budget = STREAM_LOOKAHEAD_TOKENS
        request.output_queue = self._chunks = _ChunkQueue()
        self._unacknowledged_token_count = 0
        self._result: Completion | BaseException | None = None
        self._resampler = request.resampler
        self._is_unread = True
        self._can_resample = False  # only if the caller sees no chunk
        super().__init__(engine, request, model)

    def result(self) -> Completion:
        """Wait for the remaining chunks, and return the whole completion."""
        self._can_resample |= self._is_unread
        self._engine.add_token_budget(self._request, math.inf)
        for _ in self:
            pass
        return _raise_if_error(
            self._result or CancelledError("the stream was closed before its end")
        )

    async def result_async(self) -> Completion:
        """As `result`. It wakes the event loop once, at the end."""
        self._can_resample |= self._is_unread
        self._chunks.drops_intermediate_chunks = True
        self._engine.add_token_budget(self._request, math.inf)
        async for _ in self:
            pass
        return self.result()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        if self._is_open():
            self._engine.check_usable()
            try:
                if chunk := self._consume_output(self._validate_output(self._chunks.get())):
                    return chunk
            except BaseException:  # also Ctrl-C
                self.close()
                raise
        raise StopIteration

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        if self._is_open():
            self._engine.check_usable()
            try:
                output = await self._chunks.get_async()
                if self._resampler and isinstance(output, Chunk) and output.completion:
                    import asyncio  # slow to import, and already loaded if this runs

                    output = await asyncio.to_thread(self._validate_output, output)
                if chunk := self._consume_output(output):
                    return chunk
            except BaseException:  # also a cancelled task
                self.close()
                raise
        raise StopAsyncIteration

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    def _is_open(self) -> bool:
        return self._result is None and self._cancel_request.alive

    def _validate_output(self, output: Chunk | BaseException) -> Chunk | BaseException:
        """Return `output`, its OutputError, or an empty chunk if another attempt has started."""
        if not (self._resampler and isinstance(output, Chunk) and output.completion):
            return output
        try:
            if not self._can_resample:
                self._resampler.validate_output(output.completion)
            elif retry := self._resampler.create_retry(output.completion):
                retry.stream_token_budget, retry.output_queue = math.inf, self._chunks
                self._attempts.append(retry)
                self._engine.submit(retry)
                if not self._cancel_request.alive:  # closed before the finalizer could see `retry`
                    self._engine.cancel([retry])
                return Chunk("", [])
        except OutputError as error:
            return error
        return output

    def _consume_output(self, output: Chunk | BaseException) -> Chunk | None:
        """Return the chunk in `output`, or None if the stream has ended."""
        self._is_unread = False
        if isinstance(output, BaseException) or output.completion:
            self._chunks.put(CancelledError())  # unblocks any other reader
            if not self._is_open():
                return None
            self._result = output if isinstance(output, BaseException) else output.completion
        chunk = _raise_if_error(output)
        self._unacknowledged_token_count += len(chunk.tokens)
        # In bursts, so that an evicted stream is not restored for a single token.
        if self._unacknowledged_token_count >= STREAM_LOOKAHEAD_TOKENS // 2:
            self._engine.add_token_budget(self._request, self._unacknowledged_token_count)
            self._unacknowledged_token_count = 0
        return chunk


class Prediction(_RequestHandle):
    """Generation one token at a time. Tokens can be appended between the steps."""

    def __init__(self, engine: Engine, request: SingleStepRequest, model: object) -> None:
        self._length = len(request.sequence.tokens)
        self._has_ended = False
        self._lock = InterruptSafeLock()
        super().__init__(engine, request, model)

    def next(self, tokens: Iterable[int] = ()) -> int | None:
        """Append `tokens` and predict one. None is the end token; appending continues after it."""
        self._engine.check_usable()
        native = self._engine.native
        new_tokens = checks.require_token_ids("tokens", tokens, native.config.n_vocab)
        with self._lock:
            if not self._cancel_request.alive:
                raise ClosedError("the prediction is closed")
            if self._has_ended and not new_tokens:
                return None
            required_length = len(new_tokens) + (0 if self._engine.shift_range else self._length)
            if required_length >= native.n_ctx:
                raise ContextFullError(required_length, native.n_ctx)
            try:
                self._engine.add_token_budget(self._request, 1, new_tokens)
                token: int | None = _raise_if_error(self._request.output_queue.get())
                self._has_ended = token is None
                self._length += len(new_tokens) + (token is not None)
            except BaseException:  # also Ctrl-C
                self.close()
                raise
            return token
