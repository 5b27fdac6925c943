"""Computes how much more host memory this process can allocate."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from llama_cffi.platforms.machine import FILESYSTEM_ROOT, read_memory_quotas

_STATUS, _MEMINFO = "proc/self/status", "proc/meminfo"
_ZFS_STATS = "proc/spl/kstat/zfs/arcstats"


def get_free_host_memory(default_bytes: int, root: Path = FILESYSTEM_ROOT) -> int:
    """Return the minimum free bytes of the system, the cgroups and the address space limit."""
    return max(0, min(_read_free_bytes(root), default=default_bytes))


def _read_free_bytes(root: Path) -> Iterator[int]:
    def read_value(file: str, label: str) -> int:
        text = (root / file).read_text("utf-8", "replace")  # a process name may be invalid UTF-8
        match = re.search(rf"^{label}\s*(\d+)( kB)?", text, re.MULTILINE)
        if not match:  # the value is "unlimited"
            raise LookupError(label)
        return int(match[1]) * (1024 if match[2] else 1)

    swap = zfs_cache = 0
    with suppress(OSError, LookupError):
        swap = read_value(_MEMINFO, "SwapFree:")
    with suppress(OSError, LookupError):  # the ZFS ARC is reclaimable, but is reported as used
        zfs_cache = max(
            0, read_value(_ZFS_STATS, r"size\s+4\s") - read_value(_ZFS_STATS, r"c_min\s+4\s")
        )
    with suppress(OSError, LookupError):
        yield read_value(_MEMINFO, "MemAvailable:") + zfs_cache + swap
    with suppress(OSError, LookupError):
        yield read_value("proc/self/limits", "Max address space") - read_value(_STATUS, "VmSize:")
    for quota in read_memory_quotas(root, swap):
        with suppress(OSError, LookupError):  # the cgroup's own usage would include page cache
            yield quota - read_value(_STATUS, "RssAnon:")
