"""The default thread count."""

from pathlib import Path

from llama_cffi.platforms import machine


def count_usable_cpus(root: Path = machine.FILESYSTEM_ROOT) -> int:
    """Return the number of physical cores available to this process, capped by cgroup quotas.

    ggml's threads busy-wait at barriers, so even one thread too many is very slow.
    """
    return max(1, int(min([machine.count_physical_cores(root), *machine.read_cpu_quotas(root)])))
