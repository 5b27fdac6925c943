"""llama.cpp's complete C API, without checks: an invalid argument can crash the process."""

from llama_cffi._native import ffi, lib

__all__ = ["ffi", "lib"]
