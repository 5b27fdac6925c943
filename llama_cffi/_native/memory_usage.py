"""Computes memory usage per device from a `no_alloc` model, whose tensors have no data."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import cast

from llama_cffi._native import Handle, Pointer, ffi, lib, log, rpc
from llama_cffi._native.loading import load_model, make_load_error, suppress_disabled_debug_log
from llama_cffi._native.metadata import build_override_array, read_metadata
from llama_cffi._native.model_config import ModelConfig
from llama_cffi._native.params import (
    ContextParams,
    build_context_params,
    build_draft_context_params,
    build_engine_context_params,
    build_model_params,
)
from llama_cffi._native.placement import (
    choose_gpus,
    choose_projector_gpu,
    derive_draft_options,
    uses_gpu,
)
from llama_cffi._native.system import Device, describe_device, get_cpu_device
from llama_cffi.errors import LoadError
from llama_cffi.options import LoadOptions, validate_options
from llama_cffi.sources import ModelFiles, Source, resolve
from llama_cffi.sources.sidecars import detect_sidecar_kind

_BUFFER_TYPE_CAPACITY = 64


@dataclass
class DeviceMemoryUsage:
    device: Device
    weight_bytes: int = 0
    mappable_bytes: int = 0  # the part of weight_bytes that mmap can leave in the file
    kv_cache_bytes: int = 0
    compute_bytes: int = 0
    buffer_types: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class DeviceMemoryEstimate:
    device: Device
    required_bytes: int


@dataclass(frozen=True)
class ModelEstimate:
    usages: list[DeviceMemoryUsage]
    context_params: ContextParams
    layer_count: int
    has_experts: bool


@suppress_disabled_debug_log()
def estimate_memory(source: Source | None, options: LoadOptions) -> list[DeviceMemoryEstimate]:
    """Return the memory that `Model(source, **options)` needs on each device that it uses.

    That is the weights, the KV cache and the compute buffers, including those of a draft model,
    plus the weights of a projector. Host memory is reported under the CPU. No tensor data is read.
    """
    options = validate_options(options, LoadOptions)
    files = resolve(source)
    with rpc.connect_servers(options.get("rpc") or ()) as connections:
        estimate = estimate_model(files, options, connections.devices)
    return sum_by_device(
        estimate.usages + estimate_auxiliary_usage(options, estimate.context_params)
    )


def estimate_auxiliary_usage(
    options: LoadOptions, target: ContextParams
) -> list[DeviceMemoryUsage]:
    """Return the usage of the draft model, and the file sizes of a sidecar and a projector."""
    usages = []
    if (draft := get_draft_source(options)) is not None:
        files, draft_options = resolve(draft), derive_draft_options(options)
        if detect_sidecar_kind(files):  # its context cannot be created without the target's
            usages.append(_count_file_size(files, next(iter(choose_gpus(draft_options, ())), None)))
        else:
            draft_options = draft_options | {"metadata_overrides": {}}
            usages += estimate_model(files, draft_options, (), target).usages
    if (mmproj := options.get("mmproj")) is not None:
        files = resolve(mmproj, projector=True)
        usages.append(_count_file_size(files, choose_projector_gpu(options)))
    return usages


def get_draft_source(options: LoadOptions) -> Source | None:
    """Return the `draft` option if it is a model or a sidecar."""
    draft = options.get("draft")
    is_builtin_drafter = isinstance(draft, bool) or (isinstance(draft, str) and draft == "mtp")
    return None if is_builtin_drafter or callable(draft) else cast(Source | None, draft)


def sum_by_device(usages: list[DeviceMemoryUsage]) -> list[DeviceMemoryEstimate]:
    totals = Counter[str]()
    for usage in usages:
        totals[usage.device.name] += usage.weight_bytes + usage.kv_cache_bytes + usage.compute_bytes
    devices = {usage.device.name: usage.device for usage in usages}
    return [DeviceMemoryEstimate(devices[name], size) for name, size in totals.items() if size]


@contextmanager
def load_without_data(files: ModelFiles, params: Pointer) -> Iterator[Pointer]:
    """Yield the model loaded with `no_alloc`, or raise LoadError. `params` is not modified."""
    params = ffi.new("struct llama_model_params *", params)[0]
    params.no_alloc, params.load_mode = True, lib.LLAMA_LOAD_MODE_NONE
    params.progress_callback = ffi.NULL
    with log.capture_log():
        if pointer := load_model(files, params):
            handle = Handle("model", pointer, lib.llama_model_free, close_at_exit=True)
    if not pointer:
        raise make_load_error(files, log.pop_error_message())
    try:
        with handle.borrow() as model:
            yield model
    finally:
        handle.close()


def compute_memory_usage(model: Pointer, context_params: Pointer) -> list[DeviceMemoryUsage]:
    """Return the usage of a `no_alloc` model and one context on it, or raise LoadError."""
    interrupt_flag = ffi.new("bool *")
    with log.capture_log():
        if not (pointer := lib.shim_new_context(model, context_params, interrupt_flag)):
            reason = log.pop_error_message()
            raise LoadError(f"cannot create a context of {context_params.n_ctx} tokens: {reason}")
        with Handle("context", pointer, lib.llama_free).borrow() as context:
            return get_memory_usage(context)


def get_memory_usage(context: Pointer) -> list[DeviceMemoryUsage]:
    """Return the usage of `context` and its model on each device."""
    entries = ffi.new("struct shim_memory_usage[]", _BUFFER_TYPE_CAPACITY)
    entry_count = lib.shim_get_memory_usage(context, entries, len(entries))
    usages: dict[Pointer, DeviceMemoryUsage] = {}
    for entry in entries[0:entry_count]:
        device = entry.device or get_cpu_device()
        usage = usages.setdefault(device, DeviceMemoryUsage(describe_device(device)))
        usage.weight_bytes += entry.weight_bytes
        usage.kv_cache_bytes += entry.kv_cache_bytes
        usage.compute_bytes += entry.compute_bytes
        usage.buffer_types.add(buffer_type := ffi.string(entry.buffer_type).decode())
        if buffer_type == "CPU" or buffer_type.endswith("_Host"):
            usage.mappable_bytes += entry.weight_bytes
    return list(usages.values())


def estimate_model(
    files: ModelFiles,
    options: LoadOptions,
    rpc_devices: Sequence[Pointer],
    target: ContextParams | None = None,
) -> ModelEstimate:
    """Estimate one model with its context. A draft model has a `target`."""
    overrides = options.get("metadata_overrides") or {}
    params = build_model_params(options, rpc_devices).struct
    params.kv_overrides = _override_array = build_override_array(overrides)
    with load_without_data(files, params) as model:
        metadata = read_metadata(model, overrides)
        config = ModelConfig.from_model(model, metadata, on_gpu=uses_gpu(params))
        if target:
            context = build_draft_context_params(target, config)
        elif config.can_generate:
            context = build_engine_context_params(options, config)
        else:  # the context that embeds a text of the maximum length
            context = build_context_params(options, config, max_sequences=1, can_shift=True)
            context.struct.embeddings = True
            context.struct.n_outputs_max = context.struct.n_batch
        expert_count = metadata.get(f"{metadata['general.architecture']}.expert_count", "0")
        layer_count = config.n_layer + lib.llama_model_n_layer_nextn(model)
        usages = compute_memory_usage(model, context.struct)
        return ModelEstimate(usages, context, layer_count, has_experts=expert_count != "0")


def _count_file_size(files: ModelFiles, gpu: Pointer | None) -> DeviceMemoryUsage:
    size = sum(shard.size for shard in files.shards)
    return DeviceMemoryUsage(describe_device(gpu or get_cpu_device()), weight_bytes=size)
