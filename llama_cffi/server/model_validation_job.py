"""The worker process's side of `model_validation`."""

import pickle
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

from llama_cffi import Model
from llama_cffi._native import lib
from llama_cffi._native.memory_usage import estimate_memory, load_without_data
from llama_cffi._native.metadata import build_override_array, read_metadata
from llama_cffi._native.model_config import ModelConfig
from llama_cffi._native.system import Device
from llama_cffi.errors import ArgumentError, LlamaError
from llama_cffi.options import LoadOptions
from llama_cffi.sources import resolve

# The weights stay memory-mapped and the context is minimal, so the test run allocates almost
# nothing and uses none of the memory budget. The real load then finds the file in the page cache.
_TEST_RUN_OPTIONS: LoadOptions = {
    "devices": ["CPU"],
    "mmap": True,
    "repack": False,
    "n_ctx": 16,
    "parallel": 1,
}
_INHERITED_OPTIONS = ("threads", "metadata_overrides", "flash_attention", "mmproj", "draft")


def handle_request(request: tuple[str, bytes]) -> dict[str, Any]:
    step, arguments = request
    function = _estimate_memory if step == "estimate" else _decode_one_token
    try:
        return {"result": function(*pickle.loads(arguments))}
    except LlamaError as error:
        return {"error": str(error)}


def _estimate_memory(path: Path, options: LoadOptions) -> dict[str, Any]:
    if capped_n_ctx := _cap_n_ctx(path, options):
        options["n_ctx"] = capped_n_ctx
    return {"devices": _estimate_devices(path, options), "capped_n_ctx": capped_n_ctx}


def _cap_n_ctx(path: Path, options: LoadOptions) -> int | None:
    """Return the model's number of learned positions, if `n_ctx` exceeds it."""
    if not (n_ctx := options.get("n_ctx")):
        return None
    params = lib.llama_model_default_params()
    params.n_gpu_layers = 0
    overrides = options.get("metadata_overrides") or {}
    params.kv_overrides = _override_array = build_override_array(overrides)
    with load_without_data(resolve(path), params) as model:
        config = ModelConfig.from_model(model, read_metadata(model, overrides), on_gpu=False)
    is_too_long = config.has_learned_positions and n_ctx > config.n_ctx_train
    return config.n_ctx_train if is_too_long else None


def _estimate_devices(path: Path, options: LoadOptions) -> list[dict[str, Any]]:
    return [
        asdict(estimate.device)
        | {
            "required_bytes": estimate.required_bytes,
            "uses_host_memory": _uses_host_memory(estimate.device),
        }
        for estimate in estimate_memory(path, options)
    ]


def _uses_host_memory(device: Device) -> bool:
    """Return True for the CPU and integrated GPUs. ggml does not type Metal's as integrated."""
    if not device.is_gpu or device.name.startswith("MTL"):
        return True
    pointer = lib.ggml_backend_dev_by_name(device.name.encode())
    return bool(pointer and lib.ggml_backend_dev_type(pointer) == lib.GGML_BACKEND_DEVICE_TYPE_IGPU)


def _decode_one_token(path: Path, options: LoadOptions) -> None:
    """Run the kernels: a failed assertion on one of ggml's CPU threads aborts the process."""
    inherited = {name: value for name, value in options.items() if name in _INHERITED_OPTIONS}
    with Model(path, **cast(LoadOptions, inherited) | _TEST_RUN_OPTIONS) as model:
        try:
            model.generate([0], max_tokens=1)
        except ArgumentError:  # an embedding-only model
            model.embed([0], pooling="none")
