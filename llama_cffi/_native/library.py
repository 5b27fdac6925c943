"""Loads the compiled module and its libraries, after checking that they exist and suit the CPU."""

import ctypes
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from llama_cffi.errors import LibraryError
from llama_cffi.platforms.linking import configure_extension_import, open_library

LIBRARY_DIRECTORY = Path(__file__).with_name("lib")
_REINSTALL_ADVICE = "Reinstall llama-cffi on this machine, with pip's --no-cache-dir."


def register_plugins() -> None:
    """Register the backends of a portable build with ggml. Other builds link them.

    With no backend registered, ggml would load libraries from the working directory.
    """
    with _translate_import_errors():
        for path in _PLUGINS:
            init_backend = open_library(path).ggml_backend_init
            init_backend.restype = ctypes.c_void_p
            (ggml,) = _find_libraries("ggml.")
            open_library(ggml).ggml_backend_register(ctypes.c_void_p(init_backend()))


def _require_file(name: str) -> Path:
    if not (LIBRARY_DIRECTORY / name).is_file():
        raise LibraryError(f"{LIBRARY_DIRECTORY / name} is missing. {_REINSTALL_ADVICE}")
    return LIBRARY_DIRECTORY / name


def _find_libraries(prefix: str) -> list[Path]:
    return [path for path in _LIBRARIES if f"llama_cffi_{prefix}" in path.name]


def _run_cpu_checks() -> list[Path]:
    """Return the CPU check libraries that pass, one per CPU backend. Raise if none does."""
    missing = {}
    for path in _find_libraries("cpu_check"):
        missing_feature = open_library(path).missing_cpu_feature
        missing_feature.restype = ctypes.c_char_p
        missing[path] = missing_feature()
    if all(missing.values()):
        raise LibraryError(
            f"llama-cffi was built for a processor with {min(missing.values()).decode()}, "
            f"which this one lacks. {_REINSTALL_ADVICE}"
        )
    return [path for path, feature in missing.items() if not feature]


def _choose_plugins(cpu_checks: list[Path]) -> list[Path]:
    """Return the non-CPU backends, followed by the best CPU backend variant for this CPU."""
    variants = _find_libraries("ggml-cpu-")
    if not variants:
        return []
    best = max(cpu_checks, key=lambda path: open_library(path).ggml_backend_score())
    others = set(_find_libraries("ggml-")).difference(variants, _find_libraries("ggml-base"))
    return [*sorted(others), LIBRARY_DIRECTORY / best.name.replace("cpu_check", "ggml-cpu")]


@contextmanager
def _disable_terminate_handler() -> Iterator[None]:
    """Stop ggml from installing a handler that starts a debugger on uncaught C++ exceptions."""
    was_set = "GGML_NO_BACKTRACE" in os.environ
    os.environ.setdefault("GGML_NO_BACKTRACE", "1")
    try:
        yield
    finally:
        if not was_set:
            del os.environ["GGML_NO_BACKTRACE"]


@contextmanager
def _translate_import_errors() -> Iterator[None]:
    try:
        yield
    except LibraryError:
        raise
    except (ImportError, OSError, json.JSONDecodeError) as error:
        raise LibraryError(
            f"llama.cpp could not be loaded: {error}. {_REINSTALL_ADVICE}"
        ) from error


with _translate_import_errors():
    BUILD: dict[str, Any] = json.loads(_require_file("build.json").read_bytes())
    _LIBRARIES: list[Path] = [_require_file(name) for name in BUILD["libraries"]]
    _PLUGINS = _choose_plugins(_run_cpu_checks())
    with (
        _disable_terminate_handler(),
        configure_extension_import(_find_libraries("llama") + _find_libraries("mtmd")),
    ):
        from llama_cffi._native._llama import ffi, lib

_expected_commit, _loaded_commit = (
    ffi.string(lib.BUILT_COMMIT).decode(),
    ffi.string(lib.ggml_commit()).decode(),
)
if _loaded_commit != _expected_commit:
    raise LibraryError(
        f"The libraries in {LIBRARY_DIRECTORY} are llama.cpp {_loaded_commit}, "
        f"but the binding was compiled for {_expected_commit}. {_REINSTALL_ADVICE}"
    )

__all__ = ["BUILD", "ffi", "lib", "register_plugins"]
