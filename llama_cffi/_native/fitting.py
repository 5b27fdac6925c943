"""Splits a model between the GPUs and the CPU when it does not fit the GPUs.

llama.cpp's common_fit_params is not used: it replaces the global logger, which is not thread-safe,
and it accepts only paths.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress

from llama_cffi._native import Pointer, log
from llama_cffi._native.memory_estimator import allows_host_fallback
from llama_cffi._native.memory_usage import (
    ModelEstimate,
    estimate_auxiliary_usage,
    estimate_model,
    get_draft_source,
    sum_by_device,
)
from llama_cffi._native.placement import choose_gpus
from llama_cffi._native.system import describe_device
from llama_cffi.errors import ArgumentError, ArgumentTypeError, LoadError
from llama_cffi.options import LoadOptions
from llama_cffi.sources import ModelFiles, resolve

RESERVED_KV_CACHE_TOKENS = 8192  # unless n_ctx or kv_cache_tokens is given
_RESERVED_BYTES = 512 * 2**20  # on each GPU, for the backend's own allocations
# A model needs less than twice its file size plus this, for each RESERVED_KV_CACHE_TOKENS.
_CONTEXT_BYTES_UPPER_ESTIMATE = 4 * 2**30


def fit_to_gpus(
    files: ModelFiles, options: LoadOptions, rpc_devices: Sequence[Pointer]
) -> LoadOptions:
    """Return `options` with `cpu_experts` or `gpu_layers` set, if that is needed to fit."""
    if not (_is_placement_automatic(options) and (gpus := choose_gpus(options, rpc_devices))):
        return options
    token_count = options.get("kv_cache_tokens") or options.get("n_ctx") or RESERVED_KV_CACHE_TOKENS
    sized_options = options | {"kv_cache_tokens": token_count}
    if options.get("split_mode") == "none":
        gpus = gpus[options.get("main_gpu") or 0 :][:1]

    def estimate(placement: LoadOptions) -> ModelEstimate:
        return estimate_model(files, sized_options | placement, rpc_devices)

    with suppress(ArgumentError, ArgumentTypeError, LoadError):  # the real load reports these
        free_bytes = sum(describe_device(gpu).free_bytes for gpu in gpus)
        if _estimate_upper_bound(files, options, token_count) < free_bytes:
            return options  # without the cost of an exact estimate
        full_offload = estimate({})
        auxiliary_usages = estimate_auxiliary_usage(options, full_offload.context_params)

        def fits(placement: LoadOptions) -> bool:
            usages = (estimate(placement) if placement else full_offload).usages
            return all(
                each.required_bytes + _RESERVED_BYTES <= each.device.free_bytes
                for each in sum_by_device(usages + auxiliary_usages)
                if each.device.is_gpu and each.device.total_bytes  # 0 if it is unknown
            )

        can_move_experts = full_offload.has_experts and "cpu_experts" not in options
        placement = _choose_placement(fits, full_offload.layer_count, can_move_experts)
        if placement:
            log.logger.warning(
                "%s and a KV cache of %d tokens do not fit the free GPU memory; using %s",
                files.name,
                token_count,
                ", ".join(f"{name}={value}" for name, value in placement.items()),
            )
        return options | placement
    return options


def _is_placement_automatic(options: LoadOptions) -> bool:
    if options.get("split_mode") in ("row", "tensor") or allows_host_fallback():
        return False
    if (gpu_layers := options.get("gpu_layers")) is not None:
        return gpu_layers == -1
    return options.get("cpu_experts") is None and options.get("tensor_split") is None


def _estimate_upper_bound(files: ModelFiles, options: LoadOptions, token_count: int) -> float:
    all_files = [files]
    if (draft := get_draft_source(options)) is not None:
        all_files.append(resolve(draft))
    if (mmproj := options.get("mmproj")) is not None:
        all_files.append(resolve(mmproj, projector=True))
    file_bytes = sum(shard.size for each in all_files for shard in each.shards)
    scale = max(1, token_count / RESERVED_KV_CACHE_TOKENS)
    return file_bytes + (file_bytes + _CONTEXT_BYTES_UPPER_ESTIMATE) * scale


def _choose_placement(
    fits: Callable[[LoadOptions], bool], layer_count: int, can_move_experts: bool
) -> LoadOptions:
    """Return the options that keep the most on the GPUs. Experts move first: few run per token."""
    if fits({}):
        return {}
    base = LoadOptions(cpu_experts=True) if can_move_experts else LoadOptions()
    if can_move_experts and fits(base):
        counts = range(1, layer_count + 1)
        index = bisect_left(counts[:-1], True, key=lambda count: fits({"cpu_experts": count}))
        return {"cpu_experts": counts[index]}
    counts = range(layer_count, -1, -1)
    index = bisect_left(counts[:-1], True, key=lambda count: fits(base | {"gpu_layers": count}))
    return base | {"gpu_layers": counts[index]}
