"""The thread that owns a model's context, and the commands that other threads send to it."""

import atexit
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

from llama_cffi._native.context import NativeContext
from llama_cffi._native.system import get_cpu_device, get_device_name
from llama_cffi.engine.core import EngineCore
from llama_cffi.engine.output_queue import OutputQueue
from llama_cffi.engine.request import Request, RequestGroup
from llama_cffi.engine.speculative.base import DrafterFactory
from llama_cffi.errors import CancelledError, ClosedError, LlamaError
from llama_cffi.options import ContextShift, LoadOptions
from llama_cffi.platforms.threads import start_thread


class Engine:
    """Other threads only queue commands. That takes no lock, so finalizers may do it too."""

    def __init__(
        self,
        native: NativeContext,
        options: LoadOptions,
        drafter_factory: DrafterFactory | None,
    ) -> None:
        self.native = native
        shift = options.get("context_shift")
        context_shift = ContextShift() if shift is True else shift
        self.shift_range = context_shift.span(native.n_ctx) if context_shift else None
        if context_shift:
            native.check_can_shift()
        self.core = EngineCore(native, options, self.shift_range, drafter_factory)
        self._commands: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._stopping = False
        self._thread = threading.Thread(target=self._run_loop, name="llama-cffi", daemon=True)
        start_thread(self._thread)
        if self.core.prefix_cache.store.disk:
            atexit.register(self._flush_disk_cache)

    def submit(self, request: Request) -> None:
        self._send_command(partial(self.core.add_request, request))

    def submit_group(self, group: RequestGroup) -> None:
        self._send_command(partial(self.core.add_group, group))

    def call[Result](self, function: Callable[[], Result]) -> Result:
        """Run `function` on the engine thread, between two steps."""
        outcomes: OutputQueue[tuple[Result] | BaseException] = OutputQueue()

        def run_function() -> None:
            try:
                outcomes.put((function(),))
            except BaseException as error:
                outcomes.put(error)

        self._send_command(run_function)
        if isinstance(outcome := outcomes.get(), BaseException):
            raise outcome
        return outcome[0]

    def cancel_group(self, group: RequestGroup, active_requests: Mapping[int, Request]) -> None:
        """`active_requests` holds those taken from `group`, and the engine thread may add to it."""
        group.cancelled = True
        if not self.native.handle.is_inherited:
            self._commands.put(lambda: self.core.remove_requests(dict(active_requests).values()))
            self.cancel(dict(active_requests).values())

    def add_token_budget(
        self, request: Request, token_count: float, tokens: Sequence[int] = ()
    ) -> None:
        """Append `tokens` to `request`, and let it sample `token_count` more."""
        self._commands.put(partial(self.core.add_token_budget, request, token_count, list(tokens)))

    def cancel(self, requests: Iterable[Request]) -> None:
        active = [request for request in requests if not (request.finished or request.cancelled)]
        if not active or self.native.handle.is_inherited:
            return
        self._commands.put(partial(self.core.remove_requests, active))
        for request in active:
            request.cancelled = True
            request.output_queue.put(CancelledError("the request was cancelled"))
        batch = self.core.batch_requests
        if batch and all(each.cancelled for each in batch) and self.core.kv_cache.is_interruptible:
            self.native.set_interrupt(True)

    def get_memory_usage(self) -> dict[str, int]:
        """Return the bytes of the model, its KV cache and its prefix cache, by device name."""
        usage = Counter(self.native.allocated_bytes)
        usage[get_device_name(get_cpu_device())] += self.core.prefix_cache.store.host.used_bytes
        return dict(usage)

    def check_usable(self) -> None:
        """Raise unless the calling thread can wait for a request's output."""
        if self._stopping:
            raise ClosedError("the model is closed")
        self.native.model.handle.check_open()
        if threading.current_thread() is self._thread:
            raise LlamaError(
                "a sampler cannot generate with the model that is calling it; "
                "use model.context() there"
            )

    def stop(self) -> None:
        """End all requests and free the context, without waiting."""
        self._stopping = True
        atexit.unregister(self._flush_disk_cache)
        if not self.native.handle.is_inherited:
            self._commands.put(lambda: None)
            self.native.set_interrupt(True)

    def close(self) -> None:
        self.stop()
        if not self.native.handle.is_inherited and threading.current_thread() is not self._thread:
            self._thread.join()

    def _send_command(self, command: Callable[[], object]) -> None:
        self.check_usable()
        self._commands.put(command)
        self.check_usable()  # an engine that has just stopped will not run the command

    def _flush_disk_cache(self) -> None:
        with suppress(ClosedError):
            self.call(self.core.prefix_cache.store.flush)

    def _run_loop(self) -> None:
        try:
            self._run_steps()
        finally:  # also if the context is lost, so that no caller waits for ever
            self._stopping = True
            while not self._commands.empty():
                with suppress(LlamaError):
                    self._commands.get()()
            self.core.close()

    def _run_steps(self) -> None:
        has_work = False
        while not self._stopping:
            try:
                self._run_commands(block=not has_work)
                has_work = not self._stopping and self.core.run_step()
            except BaseException as error:  # it goes to the callers, and the thread continues
                self.core.fail_requests(error)
                has_work = True
            self.core.batch_requests = ()

    def _run_commands(self, *, block: bool) -> None:
        if block:
            self._commands.get()()
        self.native.set_interrupt(False)
        while not self._commands.empty():
            self._commands.get()()
