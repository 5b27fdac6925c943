"""A loaded llama_model: its vocabulary, its metadata and, unless vocab_only, its weights."""

import weakref
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from types import MappingProxyType
from typing import Self

from llama_cffi._native import Handle, Pointer, ffi, lib, log, shutdown
from llama_cffi._native.loading import load_model, make_load_error
from llama_cffi._native.memory_estimator import MemoryEstimator
from llama_cffi._native.metadata import (
    build_override_array,
    check_overrides_applied,
    read_metadata,
)
from llama_cffi._native.model_config import ModelConfig
from llama_cffi._native.placement import uses_gpu
from llama_cffi.options import MetadataValue
from llama_cffi.platforms.locks import InterruptSafeLock, call_with_locks
from llama_cffi.platforms.shutdown import is_shutting_down
from llama_cffi.sources import ModelFiles, Source, resolve
from llama_cffi.sources.identity import ModelIdentity
from llama_cffi.sources.sidecars import SIDECAR_ARCHITECTURES, detect_sidecar_kind
from llama_cffi.sources.stored_tensors import StoredTensors

type Progress = Callable[[float], object]


class NativeModel:
    def __init__(
        self,
        source: Source | None,
        params: Pointer,
        overrides: Mapping[str, MetadataValue] = MappingProxyType({}),
        progress: Progress | None = None,
        parent: Handle | None = None,
    ) -> None:
        """Load `source`. `parent`, such as the RPC connections, is freed after the model."""
        files = resolve(source)
        self.name = files.name
        self.path = files.path  # None for a buffer or a file object
        self.on_gpu = uses_gpu(params)
        self.overrides = dict(overrides)
        self._writer_lock = InterruptSafeLock()
        self._reader_locks: weakref.WeakSet[InterruptSafeLock] = weakref.WeakSet()
        # Without a progress callback, llama.cpp logs its progress as dots.
        params.progress_callback = lib.on_progress
        params.progress_callback_user_data = _progress_handle = ffi.new_handle(progress)
        params.kv_overrides = self._override_array = build_override_array(overrides)
        self.memory_estimator = MemoryEstimator(files, params)
        if params.vocab_only:
            self._load(files, params, parent)
            self.memory_estimator.mark_loaded(None)
            return
        self.memory_estimator.check_weights_fit()
        with ModelIdentity(files) as identity:
            # Freeing the model closes its files, so that a deleted file releases its disk space.
            open_files = Handle(
                "model", ffi.NULL, lambda _: identity.close(), parent, close_at_exit=True
            )
            try:
                self._load(files, params, open_files)
                self.stored_tensors = StoredTensors(files, identity)
            finally:
                open_files.close()
        self._identity = identity
        self.memory_estimator.mark_loaded(identity)

    @property
    def content_hash(self) -> str:
        """A hash of all the bytes that were loaded. For a file, it is computed on first use."""
        with self.handle.borrow():
            return self._identity.content_hash

    @property
    def legacy_fingerprint(self) -> str:
        """The sampled hash that version 1 of the saved sequence format stores."""
        with self.handle.borrow():
            return self._identity.legacy_fingerprint

    @classmethod
    def load_vocabulary(cls, source: Source | None) -> Self:
        params = lib.llama_model_default_params()
        params.vocab_only = True
        return cls(source, params)

    @cached_property
    def metadata(self) -> Mapping[str, str]:
        """The GGUF metadata as strings, without arrays."""
        with self.handle.borrow() as model:
            return read_metadata(model, self.overrides)

    @property
    def architecture(self) -> str:
        return self.metadata["general.architecture"]

    @cached_property
    def config(self) -> ModelConfig:
        with self.handle.borrow() as model:
            return ModelConfig.from_model(model, self.metadata, on_gpu=self.on_gpu)

    def check_not_sidecar(self, files: ModelFiles) -> None:
        """Raise if `files`, from which the model was loaded, are a draft sidecar."""
        has_mtp_head = f"{self.architecture}.nextn_predict_layers" in self.metadata
        may_be_sidecar = has_mtp_head or self.architecture in SIDECAR_ARCHITECTURES
        if may_be_sidecar and detect_sidecar_kind(files):  # it parses the headers again
            raise files.shards[0].create_load_error(
                "it is a draft sidecar, not a model; pass it as draft"
            )

    def create_reader_lock(self) -> InterruptSafeLock:
        """Return a lock that one context holds while it runs a batch."""
        self.handle.check_open()  # in a forked child, the locks may never be released
        with self._writer_lock:
            self._reader_locks.add(lock := InterruptSafeLock())
        return lock

    def call_exclusively[Result](self, function: Callable[[Pointer], Result]) -> Result:
        """Call `function(model)` while no context runs a batch, so that it may modify the model."""
        with self.handle.borrow() as model, self._writer_lock:
            return call_with_locks(list(self._reader_locks), partial(function, model))

    def _load(self, files: ModelFiles, params: Pointer, parent: Handle | None) -> None:
        with log.capture_log() as log_lines:
            if pointer := load_model(files, params):
                self.handle = Handle("model", pointer, lib.llama_model_free, parent)
        if not pointer:
            reason = log.pop_error_message()
            memory_error = self.memory_estimator.diagnose_load_failure(log_lines)
            raise memory_error or make_load_error(files, reason)
        check_overrides_applied(self.overrides, log_lines)


def on_progress(fraction: float, progress_handle: Pointer) -> bool:
    """Call the user's progress callback. Returning False cancels the native call."""
    progress = ffi.from_handle(progress_handle)
    if progress and not log.has_callback_error():
        with shutdown.mark_user_code():
            progress(fraction)
    return not (log.has_callback_error() or is_shutting_down())


ffi.def_extern(error=False, onerror=log.store_callback_error)(on_progress)
