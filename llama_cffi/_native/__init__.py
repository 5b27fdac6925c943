"""The safe layer over llama.cpp's C API. Importing this package loads the shared libraries."""

from llama_cffi._native import log, shutdown
from llama_cffi._native.handle import CopyByReference, Handle, Pointer
from llama_cffi._native.library import BUILD, ffi, lib, register_plugins

lib.shim_init(lib.on_log)
register_plugins()
lib.llama_backend_init()

__all__ = ["BUILD", "CopyByReference", "Handle", "Pointer", "ffi", "lib", "log", "shutdown"]
