"""Sends the outputs of a step to the requests' readers."""

import threading
from collections import deque
from queue import SimpleQueue

from llama_cffi.engine.output_queue import OutputQueue, wake_readers
from llama_cffi.engine.request import GenerationRequest


class OutputPublisher:
    def __init__(self) -> None:
        self.finished_requests: deque[GenerationRequest] = deque()  # for the engine to remove
        self._pending_requests: dict[GenerationRequest, None] = {}
        self._worker_signals: dict[GenerationRequest, SimpleQueue[bool]] = {}

    def add_request(self, request: GenerationRequest) -> None:
        """Have the next `publish_outputs` process the new tokens of `request`, if it needs that."""
        if request.output.needs_each_token or request.output.finish_state:
            self._pending_requests[request] = None

    def remove_request(self, request: GenerationRequest) -> None:
        """Forget a request that failed or was cancelled. A finished one is still published."""
        if not request.output.finish_state and (signals := self._worker_signals.pop(request, None)):
            signals.put(False)

    def publish_outputs(self) -> None:
        if not self._pending_requests:
            return
        requests, self._pending_requests = self._pending_requests, {}
        queues: list[OutputQueue[object]] = []
        for request in requests:
            if not request.output.has_slow_stops:
                self._publish_chunks(request, stop_on_slow_pattern=True)
                queues.append(request.output_queue)
            if request.output.has_slow_stops:
                self._signal_worker(request)
        wake_readers(queues)

    def _publish_chunks(self, request: GenerationRequest, *, stop_on_slow_pattern: bool) -> bool:
        """Return whether the request has ended."""
        if request.output.completion or request.cancelled or request.has_failed:
            return True
        try:
            for chunk in request.output.create_chunks(
                request, stop_on_slow_pattern=stop_on_slow_pattern
            ):
                request.output_queue.put(chunk, wake=False)
        except Exception as error:
            request.fail(error)
        if has_ended := bool(request.output.completion or request.has_failed):
            request.finished = True
            self.finished_requests.append(request)
        return has_ended

    def _signal_worker(self, request: GenerationRequest) -> None:
        if request not in self._worker_signals:
            self._worker_signals[request] = SimpleQueue()
            arguments = request, self._worker_signals[request]
            threading.Thread(target=self._run_worker, args=arguments, daemon=True).start()
        self._worker_signals[request].put(True)
        if request.finished or request.cancelled:
            self._worker_signals.pop(request).put(False)

    def _run_worker(self, request: GenerationRequest, signals: SimpleQueue[bool]) -> None:
        has_ended = False
        while not has_ended and signals.get():
            has_ended = self._publish_chunks(request, stop_on_slow_pattern=False)
            wake_readers([request.output_queue])
