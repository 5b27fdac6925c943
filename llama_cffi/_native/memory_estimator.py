"""Checks that weights and KV caches fit their devices, and explains allocation failures."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress

from llama_cffi._native import Pointer, ffi, lib
from llama_cffi._native.memory_usage import (
    DeviceMemoryUsage,
    compute_memory_usage,
    load_without_data,
)
from llama_cffi._native.model_config import ModelConfig
from llama_cffi._native.placement import list_model_gpus
from llama_cffi._native.system import Device, describe_device, get_cpu_device
from llama_cffi.errors import LoadError, OutOfMemoryError
from llama_cffi.sources import ModelFiles
from llama_cffi.sources.identity import ModelIdentity

_BUFFER_ALLOCATION_FAILURE = re.compile(r"failed to allocate (\S+) buffer of size (\d+)")
_HOST_ALLOCATION_FAILURE = re.compile(
    r"bad_alloc|Cannot allocate memory|failed to allocate output buffer"
)
_MMAP_MODES = lib.LLAMA_LOAD_MODE_AUTO, lib.LLAMA_LOAD_MODE_MMAP, lib.LLAMA_LOAD_MODE_MMAP_MLOCK
_HOST_FALLBACK_VARIABLES = {
    "GGML_CUDA_ENABLE_UNIFIED_MEMORY",
    "GGML_VK_ALLOW_SYSMEM_FALLBACK",
    "GGML_VK_PREFER_HOST_MEMORY",
}


class MemoryEstimator:
    """Estimates weight, KV cache and compute buffer bytes per device for one model.

    The checks run before allocation, since an OS that overcommits memory kills the process later.
    """

    def __init__(self, files: ModelFiles, model_params: Pointer) -> None:
        self._files: ModelFiles | None = files
        self._name = files.name
        self._model_params = model_params
        self._identity: ModelIdentity | None = None

    def mark_loaded(self, identity: ModelIdentity | None) -> None:
        """Release a buffer or file object. Later estimates need the files of `identity`."""
        self._files, self._identity = None, identity

    def check_weights_fit(self) -> None:
        files = self._files
        if not (files and self._may_exceed_capacity(sum(shard.size for shard in files.shards))):
            return
        is_mapped = files.disk_shards and self._model_params.load_mode in _MMAP_MODES
        for usage in self._estimate_memory_by_device(lib.llama_context_default_params()):
            allocated_bytes = usage.weight_bytes - (usage.mappable_bytes if is_mapped else 0)
            if _exceeds_capacity(allocated_bytes, usage.device):
                raise _make_weights_error(self._name, usage)

    def check_kv_cache_fits(self, params: Pointer, config: ModelConfig) -> None:
        bytes_per_element = sum(
            lib.ggml_type_size(cache_type) / lib.ggml_blck_size(cache_type)
            for cache_type in (params.type_k, params.type_v)
        )
        upper_estimate = params.n_ctx * config.n_layer * config.max_key_width * bytes_per_element
        if not self._may_exceed_capacity(upper_estimate):
            return
        for usage in self._estimate_memory_by_device(params):
            if _exceeds_capacity(usage.kv_cache_bytes, usage.device):
                raise _make_context_error(params, config, usage)

    def diagnose_load_failure(self, log_lines: Sequence[str]) -> OutOfMemoryError | None:
        """Return the error for a failed model load, or None if no allocation failed."""
        usage = self._find_exhausted_device(log_lines, lib.llama_context_default_params())
        return _make_weights_error(self._name, usage) if usage else None

    def diagnose_context_failure(
        self, params: Pointer, config: ModelConfig, log_lines: Sequence[str]
    ) -> OutOfMemoryError | None:
        """Return the error for a failed context creation, or None if no allocation failed."""
        if usage := self._find_exhausted_device(log_lines, params):
            return _make_context_error(params, config, usage)
        if not (failure := _BUFFER_ALLOCATION_FAILURE.search("\n".join(log_lines))):
            return None
        # Without an estimate, only the size of the failed allocation is known.
        gpus = {_get_buffer_type_name(gpu): gpu for gpu in list_model_gpus(self._model_params)}
        device = describe_device(gpus.get(failure[1], get_cpu_device()))
        subject = f"a context of {params.n_ctx} tokens needs at least"
        return _make_error(subject, int(failure[2]), device, "lower n_ctx or micro_batch_size")

    def _may_exceed_capacity(self, size: float) -> bool:
        """Return False if `size` bytes fit on every device, so the slow estimate can be skipped."""
        devices = get_cpu_device(), *list_model_gpus(self._model_params)
        return any(_exceeds_capacity(size, describe_device(device)) for device in devices)

    def _find_exhausted_device(
        self, log_lines: Sequence[str], context_params: Pointer
    ) -> DeviceMemoryUsage | None:
        """Return the usage of the device on which `log_lines` report a failed allocation."""
        log_text = "\n".join(log_lines)
        if failure := _BUFFER_ALLOCATION_FAILURE.search(log_text):
            usages = self._estimate_memory_by_device(context_params)
            return next((usage for usage in usages if failure[1] in usage.buffer_types), None)
        if _HOST_ALLOCATION_FAILURE.search(log_text):
            usages = self._estimate_memory_by_device(context_params)
            return next((usage for usage in usages if not usage.device.is_gpu), None)
        return None

    def _estimate_memory_by_device(self, context_params: Pointer) -> list[DeviceMemoryUsage]:
        """Return an empty list if the files have changed or the estimate itself fails."""
        if files := self._identity.get_unchanged_files() if self._identity else self._files:
            with suppress(LoadError), load_without_data(files, self._model_params) as model:
                return compute_memory_usage(model, context_params)
        return []


def allows_host_fallback() -> bool:
    """Return True if ggml may place GPU allocations in host memory."""
    return not _HOST_FALLBACK_VARIABLES.isdisjoint(os.environ)


def _exceeds_capacity(size: float, device: Device) -> bool:
    if not device.is_gpu:
        return size > device.free_bytes
    # A GPU driver may page out other processes' memory, and may report a total of 0.
    return size > device.total_bytes > 0 and not allows_host_fallback()


def _get_buffer_type_name(device: Pointer) -> str:
    name: bytes = ffi.string(lib.ggml_backend_buft_name(lib.ggml_backend_dev_buffer_type(device)))
    return name.decode()


def _make_weights_error(model_name: str, usage: DeviceMemoryUsage) -> OutOfMemoryError:
    advice = "use a smaller quantisation"
    if usage.device.is_gpu:
        advice = f"lower gpu_layers, set cpu_experts if it has experts, or {advice}"
    subject = f"the weights of {model_name} need"
    return _make_error(subject, usage.weight_bytes, usage.device, advice)


def _make_context_error(
    params: Pointer, config: ModelConfig, usage: DeviceMemoryUsage
) -> OutOfMemoryError:
    required_bytes = usage.kv_cache_bytes + usage.compute_bytes
    option_is_relevant = {
        "n_ctx": True,
        "parallel": config.is_recurrent,
        "micro_batch_size": usage.compute_bytes > required_bytes / 10,
        "gpu_layers": usage.device.is_gpu,
    }
    advice = f"lower {' or '.join(filter(option_is_relevant.get, option_is_relevant))}"
    if usage.kv_cache_bytes > required_bytes / 10 and not config.is_recurrent:
        advice += ", or quantise the KV cache with cache_type_k and cache_type_v"
    subject = (
        f"a context of {params.n_ctx} tokens ({_format_size(usage.kv_cache_bytes)} of KV cache, "
        f"{_format_size(usage.compute_bytes)} of compute buffers) needs"
    )
    return _make_error(subject, required_bytes, usage.device, advice)


def _make_error(subject: str, required_bytes: int, device: Device, advice: str) -> OutOfMemoryError:
    free_bytes = device.free_bytes
    state = "has only" if required_bytes > free_bytes else "failed to allocate it despite"
    message = (
        f"{subject} {_format_size(required_bytes)} on {device.name}, "
        f"which {state} {_format_size(free_bytes)} free; {advice}"
    )
    return OutOfMemoryError(message, device.name, required_bytes, free_bytes)


def _format_size(n_bytes: int) -> str:
    return f"{n_bytes / 2**30:.1f} GiB" if n_bytes >= 2**30 else f"{n_bytes / 2**20:.1f} MiB"
