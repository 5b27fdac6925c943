"""Submits rows to a model's engine, and collects their results in order of completion."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from queue import SimpleQueue
from typing import Any

from llama_cffi.batch.results import PendingRow, build_error_result, serialize_completion
from llama_cffi.batch.rows import BatchRow
from llama_cffi.chat import ChatCompletion
from llama_cffi.engine.output_queue import OutputQueue
from llama_cffi.engine.request import GenerationRequest
from llama_cffi.errors import LlamaError
from llama_cffi.model import Model
from llama_cffi.results import Chunk, Completion
from llama_cffi.sampling import Sampling

# A request's memory grows with its prompt, so a long line takes several concurrency permits.
_CHARACTERS_PER_PERMIT = 2**20


@dataclass(eq=False)
class _RunningRow(OutputQueue[Chunk | BaseException]):
    """The output queue of a row's request. It forwards the last output to a shared queue."""

    pending_row: PendingRow
    permit_count: int
    has_schema: bool
    postprocess: Callable[[Completion], Completion | ChatCompletion]
    finished_rows: SimpleQueue[tuple[_RunningRow, Completion | BaseException]]

    def __post_init__(self) -> None:
        super().__init__()

    def put(self, item: Chunk | BaseException, *, wake: bool = True) -> None:
        if outcome := item if isinstance(item, BaseException) else item.completion:
            self.finished_rows.put((self, outcome))


class GenerationPool:
    """Keeps the engine's queue filled from the calling thread. It starts no thread of its own.

    It takes no lock either, so KeyboardInterrupt cannot leave one held.
    """

    def __init__(self, model: Model, sampling: Sampling) -> None:
        self._model, self._sampling = model, sampling
        self._requests: dict[_RunningRow, GenerationRequest] = {}
        self._finished_rows: SimpleQueue[tuple[_RunningRow, Completion | BaseException]]
        self._finished_rows = SimpleQueue()
        self._used_permits = 0

    def submit_row(self, row: BatchRow) -> PendingRow:
        """Submit `row`, blocking until permits are free to apply backpressure to the input."""
        # Twice the engine's concurrency, so that its queue is never empty.
        max_permits = 2 * self._model._get_engine().core.scheduler.max_running
        permit_count = min(max_permits, 1 + row.length // _CHARACTERS_PER_PERMIT)
        while self._used_permits + permit_count > max_permits:
            self.wait_for_any_row()
        request, postprocess = self._create_request(row)
        running_row = _RunningRow(
            PendingRow(), permit_count, "schema" in row.options, postprocess, self._finished_rows
        )
        self._used_permits += permit_count
        self._submit_request(running_row, request)
        return running_row.pending_row

    def collect_finished_rows(self) -> None:
        while not self._finished_rows.empty():
            self.wait_for_any_row()

    def wait_for_any_row(self) -> None:
        """Store the result of the next row that finishes. Raise an error that no row caused."""
        running_row, outcome = self._finished_rows.get()
        if not (request := self._requests.pop(running_row, None)):  # it failed twice
            return
        try:
            if isinstance(outcome, BaseException):
                raise outcome
            if request.resampler and (retry := request.resampler.create_retry(outcome)):
                self._submit_request(running_row, retry)
                return
            completion = running_row.postprocess(outcome)
            result = serialize_completion(completion, has_schema=running_row.has_schema)
        except LlamaError as error:
            result = build_error_result(error)
        running_row.pending_row.result = result
        self._used_permits -= running_row.permit_count

    def close(self) -> None:
        """Cancel the unfinished rows."""
        if self._requests and self._model._engine:
            self._model._engine.cancel(self._requests.values())

    def _create_request(
        self, row: BatchRow
    ) -> tuple[GenerationRequest, Callable[[Completion], Completion | ChatCompletion]]:
        model = self._model
        options: Any
        sampling, options = row.split_options(self._sampling)
        if row.kind == "messages":
            request, output_processor = model._chat._build_request(
                row.content, sampling, options, streaming=False
            )
            return request, output_processor.process_completion
        request = model._input_processor.create_generation_request(
            row.content, sampling, options, streaming=False
        )
        return request, lambda completion: completion

    def _submit_request(self, running_row: _RunningRow, request: GenerationRequest) -> None:
        request.stream_token_budget, request.output_queue = inf, running_row
        self._requests[running_row] = request
        self._model._get_engine().submit(request)
