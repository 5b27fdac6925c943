"""Chooses the devices for a model's layers, its experts, its projector and its draft model."""

from collections.abc import Sequence
from itertools import count, takewhile
from typing import cast

from llama_cffi._native import BUILD, Pointer, ffi, lib
from llama_cffi._native.system import (
    get_cpu_device,
    get_device_name,
    is_gpu,
    list_default_gpus,
    list_local_devices,
)
from llama_cffi.errors import ArgumentError
from llama_cffi.options import MAX_DEVICES, LoadOptions

_EXPERT_TENSOR_PATTERN = r"\.ffn_\w+_(ch)?exps\."
_PLACEMENT_OPTIONS = ("devices", "rpc", "gpu_layers", "split_mode", "main_gpu", "tensor_split")


def choose_gpus(options: LoadOptions, rpc_devices: Sequence[Pointer]) -> list[Pointer]:
    """Return the offload devices. RPC devices come first, so a local GPU computes the logits."""
    gpus = [*rpc_devices, *_choose_local_gpus(options)]
    if len(gpus) > MAX_DEVICES:
        raise ArgumentError(f"a model can use at most {MAX_DEVICES} devices, not {len(gpus)}")
    _check_gpu_count(options, len(gpus))
    # Report unknown device names before the weights are loaded.
    _find_gpus_by_name("draft_devices", options.get("draft_devices") or ())
    choose_projector_gpu(options)
    return gpus


def list_model_gpus(params: Pointer) -> list[Pointer]:
    """Return the devices of a llama_model_params."""
    if not params.devices:
        return list_default_gpus()
    return list(takewhile(bool, (params.devices[index] for index in count())))


def uses_gpu(params: Pointer) -> bool:
    """Return True if a llama_model_params offloads any layer."""
    return bool(params.n_gpu_layers and list_model_gpus(params))


def build_expert_overrides(cpu_experts: bool | int | None) -> Pointer:
    """Return overrides that keep expert tensors on the CPU: all (True) or the first N layers'."""
    if not cpu_experts:
        return ffi.NULL
    layer_pattern = r"\d+" if cpu_experts is True else "|".join(map(str, range(cpu_experts)))
    pattern = ffi.new("char[]", rf"^blk\.({layer_pattern}){_EXPERT_TENSOR_PATTERN}".encode())
    entry = pattern, lib.ggml_backend_dev_buffer_type(get_cpu_device())
    array = ffi.new("struct llama_model_tensor_buft_override[2]", [entry])  # NULL-terminated
    return ffi.gc(array, lambda _: pattern)


def choose_projector_gpu(options: LoadOptions) -> Pointer | None:
    """Return `mmproj_device`, by default the model's first local GPU. None means the CPU."""
    if (name := options.get("mmproj_device")) is not None:
        gpus = _find_gpus_by_name("mmproj_device", [name])
    else:
        gpus = [] if options.get("gpu_layers") == 0 else _choose_local_gpus(options)
        if options.get("split_mode") == "none" and not options.get("rpc"):
            gpus = gpus[options.get("main_gpu") or 0 :]
    return gpus[0] if gpus else None


def derive_draft_options(options: LoadOptions) -> LoadOptions:
    """Return the draft model's options: `draft_devices` or the target's placement, without RPC."""
    if "draft_devices" not in options and not options.get("rpc"):
        return options
    derived = {name: value for name, value in options.items() if name not in _PLACEMENT_OPTIONS}
    derived["devices"] = options.get("draft_devices", options.get("devices"))
    return cast(LoadOptions, derived)


def _choose_local_gpus(options: LoadOptions) -> list[Pointer]:
    names = options.get("devices")
    return list_default_gpus() if names is None else _find_gpus_by_name("devices", names)


def _find_gpus_by_name(option_name: str, names: Sequence[str]) -> list[Pointer]:
    """Return the GPUs called `names`. For ["CPU"] that is an empty list."""
    available = {
        get_device_name(device).lower(): device
        for device in list_local_devices()
        if is_gpu(device) or device == get_cpu_device()
    }
    for name in names:
        if name.lower() not in available:
            raise ArgumentError(
                f"{option_name} contains {name!r}, but this {BUILD['backend']} build detects only "
                f"{', '.join(map(get_device_name, available.values()))}"
            )
    devices = [available[name.lower()] for name in names]
    if len(devices) > 1 and get_cpu_device() in devices:
        raise ArgumentError(
            f"{option_name} takes GPUs or the CPU, not both; use gpu_layers for partial offload"
        )
    return list(filter(is_gpu, devices))


def _check_gpu_count(options: LoadOptions, gpu_count: int) -> None:
    """Raise if an option needs more than `gpu_count` GPUs; llama.cpp would silently use the CPU."""
    required_counts = {
        "gpu_layers": int((options.get("gpu_layers") or 0) > 0),
        "split_mode": int(options.get("split_mode") in ("row", "tensor")),
        "main_gpu": (options.get("main_gpu") or -1) + 1,
        "tensor_split": len(options.get("tensor_split") or ()),
    }
    for name, required_count in required_counts.items():
        if required_count <= gpu_count:
            continue
        requirement = f"{name} needs {'a GPU' if required_count == 1 else f'{required_count} GPUs'}"
        if options.get("devices") is not None or options.get("rpc"):
            raise ArgumentError(f"{requirement}, but devices and rpc select {gpu_count or 'none'}")
        raise ArgumentError(
            f"{requirement}, but this {BUILD['backend']} build detects {gpu_count or 'none'}; "
            f"omit {name}, or reinstall with LLAMA_CFFI_BACKEND set for your GPU"
        )
