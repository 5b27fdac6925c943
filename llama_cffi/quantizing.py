"""Quantization of a GGUF model with llama.cpp."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from llama_cffi import checks
from llama_cffi._native import ffi, lib, log
from llama_cffi._native.loading import make_load_error
from llama_cffi._native.model import Progress
from llama_cffi.atomic_files import replace_atomically
from llama_cffi.cpus import count_usable_cpus
from llama_cffi.errors import ArgumentError, LoadError
from llama_cffi.options import MAX_THREADS
from llama_cffi.sources import ModelFiles, Source, resolve

_FILE_TYPE_PREFIXES = ("LLAMA_FTYPE_ALL_", "LLAMA_FTYPE_MOSTLY_")
_FILE_TYPES = {
    name.removeprefix(prefix).lower(): getattr(lib, name)
    for prefix in _FILE_TYPE_PREFIXES
    for name in dir(lib)
    if name.startswith(prefix)
}


def quantize(
    source: Source | None,
    output: str | os.PathLike[str],
    quant: str = "Q4_K_M",
    *,
    requantize: bool = False,
    pure: bool = False,
    overwrite: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Path:
    """Quantize `source` to the single file `output`, written atomically, and return its path.

    `requantize` accepts weights that are already quantized. `pure` gives every matrix the same
    type; by default llama.cpp keeps more bits in the sensitive ones.
    """
    params = lib.llama_model_quantize_default_params()
    params.ftype = _FILE_TYPES[checks.require_choice("quant", quant, _FILE_TYPES)]
    params.allow_requantize = checks.require_bool("requantize", requantize)
    params.pure = checks.require_bool("pure", pure)
    threads = count_usable_cpus() if threads is None else threads
    params.nthread = checks.require_integer("threads", threads, 1, MAX_THREADS)
    if progress is not None:
        checks.require_callable("progress", progress)
    target = checks.require_path("output", output)
    _check_output_path(target, checks.require_bool("overwrite", overwrite))
    files = resolve(source)
    progress_handle = ffi.new_handle(progress)
    with _write_output(target, overwrite) as partial_path, files.one_path() as path:
        with log.capture_log():
            succeeded = lib.shim_quantize(
                os.fsencode(path),
                os.fsencode(partial_path),
                ffi.addressof(params),
                lib.on_progress,
                progress_handle,
            )
        if not succeeded:
            raise _create_quantize_error(files, target, log.pop_error_message())
    if progress:
        progress(1.0)
    return target


def _check_output_path(target: Path, overwrite: bool) -> None:
    with _translate_write_errors(target):
        if target.exists() and not target.is_file():
            raise ArgumentError(f"output {target} is not a regular file")
        if target.exists() and not overwrite:
            raise ArgumentError(f"output {target} exists; set overwrite, or choose another path")


@contextmanager
def _write_output(target: Path, overwrite: bool) -> Iterator[Path]:
    """Translate only the `OSError`s of writing, not those of a user's `read` or `progress`."""
    with ExitStack() as stack:
        with _translate_write_errors(target):
            # A symlink may point into the Hub's cache, whose files must not be modified.
            partial_path = stack.enter_context(replace_atomically(target, follow_symlinks=False))
        yield partial_path
        _check_output_path(target, overwrite)  # It may have been created in the meantime.
        with _translate_write_errors(target):
            stack.close()


@contextmanager
def _translate_write_errors(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LoadError(f"cannot write {target}: {error.strerror}") from error


def _create_quantize_error(files: ModelFiles, target: Path, reason: str) -> LoadError:
    if "iostream error" in reason:
        return LoadError(f"cannot write {target}: the disk is full, or an I/O error occurred")
    if "requantizing" in reason:
        reason = "it is already quantized; use a 16-bit or 32-bit source, or set requantize"
    elif "imatrix" in reason:
        reason = "that type needs an importance matrix; use llama.cpp's llama-quantize"
    else:
        return make_load_error(files, reason)
    return LoadError(f"cannot quantize {files.name!r}: {reason}")
