"""Runs native calls on several threads. cffi releases the GIL during each call."""

import threading
from collections.abc import Callable, Sequence

from llama_cffi.cpus import count_usable_cpus
from llama_cffi.platforms.threads import start_thread

_TASK_BYTES = 16_384  # the amount of text that amortizes the cost of one pool task
_MIN_MEAN_ITEM_BYTES = 24  # below this, GIL contention makes threads slower


def map_on_threads[Item, Result](
    function: Callable[[Item], Result],
    items: Sequence[Item],
    item_sizes: Sequence[int],
    threads: int | None,
) -> list[Result]:
    """Return `function(item)` for each item, in order. Small inputs run on the calling thread."""
    tasks: list[list[Item]] = []
    task_bytes = _TASK_BYTES
    for item, size in zip(items, item_sizes, strict=True):
        if task_bytes >= _TASK_BYTES:
            tasks.append([])
            task_bytes = 0
        tasks[-1].append(item)
        task_bytes += size
    is_small = len(tasks) < 2 or sum(item_sizes) < _MIN_MEAN_ITEM_BYTES * len(items)
    if not is_small and (thread_count := threads or count_usable_cpus()) > 1:
        return _run_tasks(function, tasks, thread_count)
    return list(map(function, items))


def _run_tasks[Item, Result](
    function: Callable[[Item], Result], tasks: list[list[Item]], threads: int
) -> list[Result]:
    """An interrupt can break the locks of a ThreadPoolExecutor, so this takes no lock."""
    pending = list(enumerate(tasks))[::-1]
    results: dict[int, list[Result]] = {}
    errors: dict[int, BaseException] = {}

    def run_worker() -> None:
        while not errors:
            try:
                index, task = pending.pop()
            except IndexError:
                return
            try:
                results[index] = list(map(function, task))
            except BaseException as error:
                errors[index] = error

    workers = [threading.Thread(target=run_worker, daemon=True) for _ in tasks[:threads]]
    try:
        for worker in workers:
            start_thread(worker)
        for worker in workers:
            worker.join()
    finally:
        pending.clear()
    if errors:
        raise errors[min(errors)]
    return [result for index in range(len(tasks)) for result in results[index]]
