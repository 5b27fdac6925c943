"""Loads shared libraries so that they resolve symbols only among themselves."""

import ctypes
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


def open_library(path: Path) -> ctypes.CDLL:
    return ctypes.CDLL(str(path), _get_dlopen_flags())


@contextmanager
def configure_extension_import(libraries: Iterable[Path]) -> Iterator[None]:
    """Configure the dynamic loader for importing an extension that links `libraries`."""
    if sys.platform == "win32":
        # Windows has no RPATH, but it reuses loaded libraries and searches the directory of one
        # that is opened by path. The GPU toolkits' libraries are not on its search path.
        for toolkit in filter(None, map(os.environ.get, ("CUDA_PATH", "HIP_PATH"))):
            directories = Path(toolkit, "bin"), Path(toolkit, "bin", "x64")
            for directory in filter(Path.is_dir, directories):
                os.add_dll_directory(str(directory))
        for path in libraries:
            open_library(path)
        yield
    else:
        flags = sys.getdlopenflags()
        sys.setdlopenflags(os.RTLD_NOW | _get_dlopen_flags())
        try:
            yield
        finally:
            sys.setdlopenflags(flags)


def _get_dlopen_flags() -> int:
    """Return dlopen flags that stop another package's global ggml from interposing symbols."""
    # RTLD_DEEPBIND breaks preloaded allocators, so it is used only if such a ggml is loaded.
    deep_bind: int = getattr(os, "RTLD_DEEPBIND", 0)
    return deep_bind if deep_bind and hasattr(ctypes.CDLL(None), "ggml_init") else ctypes.RTLD_LOCAL
