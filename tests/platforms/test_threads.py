import ctypes
import sys
import threading

import pytest

from llama_cffi.platforms.threads import call_with_stack_size


def get_stack_bytes():
    libc, size = ctypes.CDLL(None), ctypes.c_size_t()
    attributes = ctypes.create_string_buffer(128)
    libc.pthread_getattr_np(ctypes.c_void_p(threading.get_ident()), attributes)
    libc.pthread_attr_getstacksize(attributes, ctypes.byref(size))
    libc.pthread_attr_destroy(attributes)
    return size.value


@pytest.mark.skipif(sys.platform != "linux", reason="pthread_getattr_np is specific to Linux")
def test_the_stack_size_is_set_without_the_process_wide_setting(monkeypatch):
    monkeypatch.delattr(threading, "stack_size")
    assert call_with_stack_size(2**29, get_stack_bytes) >= 2**29


def test_an_exception_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        call_with_stack_size(2**20, lambda: 1 / 0)


def test_a_stack_that_cannot_be_allocated_is_an_error():
    with pytest.raises(OSError, match=f"stack_bytes={2**60}"):
        call_with_stack_size(2**60, list)
