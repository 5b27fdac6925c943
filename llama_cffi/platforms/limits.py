"""Resource limits that a worker sets on itself. See `processes.classify_exit_status`."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

if sys.platform != "win32":
    import resource

EXIT_CPU_LIMIT, EXIT_MEMORY_LIMIT = 124, 125  # exit statuses of the watchdog thread
_POLL_INTERVAL_SECONDS = 0.01


def disable_crash_dumps() -> None:
    """Disable core files, or the crash dialog on Windows."""
    if sys.platform == "win32":
        import msvcrt

        msvcrt.SetErrorMode(msvcrt.SEM_FAILCRITICALERRORS | msvcrt.SEM_NOGPFAULTERRORBOX)
    else:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


@contextmanager
def limit_resources(cpu_seconds: float | None, memory_bytes: int | None) -> Iterator[None]:
    """Limit the CPU time of the block, and the memory of the whole process during it.

    On Linux, an allocation that exceeds the limit fails without ending the process.
    """
    if sys.platform == "linux":
        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        if memory_bytes and (soft == resource.RLIM_INFINITY or memory_bytes < soft):
            resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, hard))
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds or 0)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
            resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
    else:
        with _run_watchdog(cpu_seconds, memory_bytes):
            yield


@contextmanager
def _run_watchdog(cpu_seconds: float | None, memory_bytes: int | None) -> Iterator[None]:
    """Poll the limits on a thread, which requires the block to release the GIL regularly."""
    start_time, finished = time.process_time(), threading.Event()

    def poll_limits() -> None:
        while not finished.wait(_POLL_INTERVAL_SECONDS):
            if cpu_seconds and time.process_time() - start_time > cpu_seconds:
                os._exit(EXIT_CPU_LIMIT)
            if memory_bytes and _get_peak_memory() > memory_bytes:
                os._exit(EXIT_MEMORY_LIMIT)

    threading.Thread(target=poll_limits, daemon=True).start()
    try:
        yield
    finally:
        finished.set()


def _get_peak_memory() -> int:
    if sys.platform == "win32":
        import ctypes

        counters = (ctypes.c_size_t * 9)()  # PROCESS_MEMORY_COUNTERS, on 64 bits
        this_process, size = ctypes.c_void_p(-1), ctypes.sizeof(counters)
        ctypes.windll.kernel32.K32GetProcessMemoryInfo(this_process, counters, size)
        peak = int(counters[-1])  # PeakPagefileUsage
    else:
        unit = 1 if sys.platform == "darwin" else 1024
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return peak
