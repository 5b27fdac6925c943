"""Starts a subprocess and classifies its exit status."""

import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Literal

from llama_cffi.platforms.limits import EXIT_CPU_LIMIT, EXIT_MEMORY_LIMIT

type Process = subprocess.Popen[bytes]
type ExitCause = Literal["time", "memory", "crash", "other"]

EXECUTABLE_SUFFIX = ".exe" if sys.platform == "win32" else ""

_WINDOWS_ABORT_STATUS, _WINDOWS_EXCEPTION_STATUSES = 3, range(0xC000_0000, 0xD000_0000)
_EXIT_TIMEOUT_SECONDS = 10.0


def start_process(command: Sequence[str], inherited_descriptors: Sequence[int] = ()) -> Process:
    """Start `command` with stdin and stdout pipes, in a process group that gets no Ctrl-C."""
    creation_flags = 0
    if sys.platform == "win32":
        creation_flags = subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW
    return subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        pass_fds=inherited_descriptors,
        start_new_session=sys.platform != "win32",
        creationflags=creation_flags,
    )


def wait_for_exit(process: Process) -> int | None:
    """Return the status of a process that is exiting, or None if it cannot be read in time."""
    # An interrupt can leave Popen's internal lock held, and then wait() would never return.
    try:
        return process.wait(_EXIT_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return None


def classify_exit_status(status: int | None) -> tuple[ExitCause, str]:
    """Return the cause of an exit with `status`, and a description of it."""
    if status is None:
        return "other", "unknown exit status"
    if status == EXIT_CPU_LIMIT:
        return "time", "CPU time limit exceeded"
    if status == EXIT_MEMORY_LIMIT:
        return "memory", "memory limit exceeded"
    if sys.platform == "win32":
        if status == _WINDOWS_ABORT_STATUS or status in _WINDOWS_EXCEPTION_STATUSES:
            return "crash", f"exception {status:#x}"
    elif status < 0:
        crash_signals = (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGABRT)
        description = signal.strsignal(-status) or f"signal {-status}"
        if -status == signal.SIGPROF:
            return "time", description
        return "crash" if -status in crash_signals else "other", description
    return "other", f"exit status {status}"
