"""Forwards llama.cpp's log to `logging`, and keeps its error messages to explain failed calls."""

import logging
import re
import signal
import threading
from _thread import interrupt_main
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import TracebackType

from llama_cffi._native.handle import Pointer
from llama_cffi._native.library import ffi, lib

logger = logging.getLogger("llama_cffi.native")
logging.getLogger("llama_cffi").addHandler(logging.NullHandler())

_LEVELS = {
    lib.GGML_LOG_LEVEL_INFO: logging.INFO,
    lib.GGML_LOG_LEVEL_WARN: logging.WARNING,
    lib.GGML_LOG_LEVEL_ERROR: logging.ERROR,
}
# "function: " or "path/file.cpp:12: ", which is of no use in an error message.
_SOURCE_LOCATION = re.compile(r"^(?:\S+\.\w+:\d+|\w+): |(?<=: )/\S+/(?=[\w-]+\.\w+:\d+)")


@dataclass(eq=False)
class _LogCapture:
    lines: list[str] = field(default_factory=list)
    callback_error: BaseException | None = None


class _LogState(threading.local):
    def __init__(self) -> None:
        self.level = logging.DEBUG
        self.partial_line = ""
        self.errors: deque[str] = deque(maxlen=4)
        self.captures: list[_LogCapture] = []  # nested if a callback makes a native call


_state = _LogState()


def pop_error_message() -> str:
    """Return the errors that llama.cpp logged on this thread since the previous call."""
    messages = (" ".join(_SOURCE_LOCATION.sub("", line).split()) for line in _state.errors)
    message = "; ".join(dict.fromkeys(messages))
    _state.errors.clear()
    return message or "llama.cpp logged no reason"


@contextmanager
def capture_log() -> Iterator[list[str]]:
    """Collect this thread's log lines, and re-raise the first exception raised by a callback."""
    _state.errors.clear()
    capture, captures = _LogCapture(), _state.captures
    captures.append(capture)
    try:
        yield capture.lines
    finally:
        captures.remove(capture)
        if capture.callback_error:  # it is the cause of any exception that the block raised
            raise capture.callback_error


def has_callback_error() -> bool:
    return bool(_state.captures and _state.captures[-1].callback_error)


def store_callback_error(
    error_type: object, error: BaseException, traceback: TracebackType | None
) -> None:
    """Keep an exception that cannot propagate through C. By default cffi only prints it."""
    if _state.captures:
        capture = _state.captures[-1]
        capture.callback_error = capture.callback_error or error.with_traceback(traceback)
    elif isinstance(error, KeyboardInterrupt):
        # Raise it again after the native call. A call expression would raise it right here.
        (_,) = map(interrupt_main, (signal.SIGINT,))


def on_log(level: int, text: Pointer, user_data: Pointer) -> None:
    if level != lib.GGML_LOG_LEVEL_CONT:
        _state.level = _LEVELS.get(level, logging.DEBUG)
    buffered_text = _state.partial_line + ffi.string(text).decode(errors="replace")
    message, _, _state.partial_line = buffered_text.rpartition("\n")
    if not message:
        return
    if _state.level == logging.ERROR:
        _state.errors.append(message)
    if _state.captures:
        _state.captures[-1].lines.append(message)
    logger.log(_state.level, "%s", message)


ffi.def_extern(onerror=store_callback_error)(on_log)
