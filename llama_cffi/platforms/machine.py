"""Reads this process's CPU and memory limits. `root` contains Linux's /proc and /sys."""

import os
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

FILESYSTEM_ROOT = Path("/")


def count_physical_cores(root: Path = FILESYSTEM_ROOT) -> int:
    """Count the cores in the affinity mask on Linux, and the performance cores on macOS."""
    if sys.platform == "linux":
        allowed_cpus = os.sched_getaffinity(0)
        siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        try:
            return len({(root / siblings.format(cpu)).read_text() for cpu in allowed_cpus})
        except OSError:
            return len(allowed_cpus)
    return _query_core_count() or os.cpu_count() or 1


def read_cpu_quotas(root: Path = FILESYSTEM_ROOT) -> Iterator[float]:
    """Yield the quota, in CPUs, of each cgroup that contains this process."""
    for directory in _find_cgroup_directories("cpu", root):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            # Without a quota the file is missing, or contains "max" or -1.
            with suppress(OSError, ValueError):
                fields = " ".join((directory / file).read_text() for file in files).split()
                quota, period = map(int, fields)
                if quota > 0:
                    yield quota / period


def read_memory_quotas(root: Path = FILESYSTEM_ROOT, swap: int = 0) -> Iterator[int]:
    """Yield each cgroup's memory limit in bytes, plus the part of `swap` that it may use."""
    for directory in _find_cgroup_directories("memory", root):
        for memory in _read_limit(directory / "memory.max"):
            yield memory + min([swap, *_read_limit(directory / "memory.swap.max")])
        for memory in _read_limit(directory / "memory.limit_in_bytes"):
            yield min([memory + swap, *_read_limit(directory / "memory.memsw.limit_in_bytes")])


def _read_limit(file: Path) -> Iterator[int]:
    """Yield the limit in `file`, or nothing if the file is missing or contains "max"."""
    with suppress(OSError, ValueError):
        yield int(file.read_text())


def _find_cgroup_directories(controller: str, root: Path) -> Iterator[Path]:
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = PurePosixPath(name.lstrip("/"))
            for level in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / level


def _query_core_count() -> int:
    """Return the physical core count on macOS and Windows, or 0 if it is unknown."""
    import ctypes

    cores = ctypes.c_int32()
    if sys.platform == "darwin":
        sysctl = ctypes.CDLL(None).sysctlbyname
        for name in (b"hw.physicalcpu", b"hw.perflevel0.physicalcpu"):  # the second since macOS 12
            size = ctypes.c_size_t(ctypes.sizeof(cores))
            sysctl(name, ctypes.byref(cores), ctypes.byref(size), None, ctypes.c_size_t(0))
    elif sys.platform == "win32":
        record, core_relation = struct.Struct("Pi0q16x"), 0  # SYSTEM_LOGICAL_PROCESSOR_INFORMATION
        table = ctypes.create_string_buffer(2**16)
        size = ctypes.c_uint32(len(table))
        if ctypes.windll.kernel32.GetLogicalProcessorInformation(table, ctypes.byref(size)):
            return sum(
                relation == core_relation
                for _, relation in record.iter_unpack(table.raw[: size.value])
            )
    return cores.value
