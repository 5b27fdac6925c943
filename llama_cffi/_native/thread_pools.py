"""ggml thread pools. Their threads busy-wait, so oversubscribing the cores is very slow."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from llama_cffi._native import Pointer, ffi, lib
from llama_cffi._native.system import get_cpu_function
from llama_cffi.cpus import count_usable_cpus
from llama_cffi.platforms.locks import InterruptSafeLock
from llama_cffi.platforms.threads import register_after_fork

_ggml_threadpool_new = get_cpu_function(
    "ggml_threadpool_new", "struct ggml_threadpool *(*)(struct ggml_threadpool_params *)"
)
_ggml_threadpool_free = get_cpu_function(
    "ggml_threadpool_free", "void (*)(struct ggml_threadpool *)"
)


@dataclass(frozen=True)
class ThreadPool:
    pointer: Pointer
    batch_lock: AbstractContextManager[object]  # held while a batch runs
    free: Callable[[Pointer], None] = lambda _: None

    def borrow(self) -> ThreadPool:
        """Return the same pool without ownership: its `free` does nothing."""
        return ThreadPool(self.pointer, self.batch_lock)


_shared_pools: dict[int, ThreadPool] = {}  # by thread count
_shared_pools_lock = InterruptSafeLock()


def acquire_thread_pool(n_threads: int, *, on_gpu: bool) -> ThreadPool:
    """Return a new pool, or a shared one if `n_threads` is more than half of the cores."""
    if on_gpu or n_threads <= max(1, count_usable_cpus() // 2):
        return ThreadPool(
            _create_pool(n_threads, on_gpu=on_gpu), nullcontext(), _ggml_threadpool_free
        )
    with _shared_pools_lock:
        if n_threads not in _shared_pools:
            _shared_pools[n_threads] = ThreadPool(_create_pool(n_threads), InterruptSafeLock())
        return _shared_pools[n_threads]


def _create_pool(n_threads: int, *, on_gpu: bool = False) -> Pointer:
    params = ffi.new("struct ggml_threadpool_params *")
    params[0] = lib.ggml_threadpool_params_default(n_threads)
    if on_gpu:  # between CPU graphs, the workers would busy-wait for the whole GPU step
        params.poll = 0
    return _ggml_threadpool_new(params)


def _reset_after_fork() -> None:
    """Discard the shared pools, whose threads do not exist in a forked child."""
    global _shared_pools_lock
    _shared_pools_lock = InterruptSafeLock()
    _shared_pools.clear()


register_after_fork(_reset_after_fork)
