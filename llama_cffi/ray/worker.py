"""Sizes a model's thread pool to the CPUs that Ray assigned to the worker."""

import ray

from llama_cffi.cpus import count_usable_cpus
from llama_cffi.options import LoadOptions


def apply_worker_thread_count(options: LoadOptions) -> LoadOptions:
    """Return `options` with `threads` defaulting to the worker's `num_cpus`.

    Ray sets no CPU affinity, so each worker would otherwise spin on all of the node's cores.
    """
    if options.get("threads") or not ray.is_initialized():
        return options
    context = ray.get_runtime_context()
    if context.worker.mode != ray.WORKER_MODE:
        return options
    resources = context.get_assigned_resources()  # type: ignore[no-untyped-call, unused-ignore]
    cpu_count = int(resources.get("CPU", 0))
    return options | {"threads": max(1, min(cpu_count, count_usable_cpus()))}
