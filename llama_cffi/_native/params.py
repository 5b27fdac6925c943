"""Converts options to llama.cpp's parameter structs, with defaults that depend on the model."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from llama_cffi._native import Pointer, ffi, lib
from llama_cffi._native.model_config import ModelConfig
from llama_cffi._native.placement import build_expert_overrides, choose_gpus
from llama_cffi._native.system import get_device_name
from llama_cffi.cpus import count_usable_cpus
from llama_cffi.errors import ArgumentError
from llama_cffi.options import MAX_N_CTX, MAX_PARALLEL, ContextOptions, LoadOptions

# The default size of a context that cannot grow: a manual one, an embedder's or an encoder's.
FIXED_DEFAULT_N_CTX = 8192
CELL_ALIGNMENT = 256  # llama.cpp rounds a KV cache up to a multiple of this
# A growing KV cache starts with about this many bytes, and within this range of cells.
_INITIAL_CPU_CACHE, _INITIAL_GPU_CACHE = (192 * 2**20, 512, 8192), (2**30, 2048, 16384)
_RECURRENT_SNAPSHOT_COUNT = 3  # each is another copy of every sequence's recurrent state
MAX_OUTPUTS = 128  # logits rows per batch; each takes 4 * n_vocab bytes


@dataclass(frozen=True)
class ModelParams:
    struct: Pointer
    devices: tuple[str, ...]  # names of the devices that the layers are split across


class CacheSize(NamedTuple):
    cell_count: int
    sequence_count: int


@dataclass(frozen=True)
class ContextParams:
    struct: Pointer
    # The limits that this package enforces. Those in `struct` may be higher.
    n_ctx: int
    batch_size: int
    max_size: CacheSize = field(default=CacheSize(0, 0))  # that the KV cache may grow to

    def with_size(self, size: CacheSize) -> Self:
        struct = ffi.new("struct llama_context_params *", self.struct)[0]
        _set_cache_size(struct, size, self.batch_size)
        return replace(self, struct=struct)


def build_model_params(options: LoadOptions, rpc_devices: Sequence[Pointer] = ()) -> ModelParams:
    """Return the llama_model_params. `rpc_devices` are those of the servers in option `rpc`."""
    gpus = choose_gpus(options, rpc_devices)
    params = lib.llama_model_default_params()
    params.devices = device_array = ffi.new("ggml_backend_dev_t[]", [*gpus, ffi.NULL])
    params.tensor_buft_overrides = overrides = build_expert_overrides(options.get("cpu_experts"))
    if (gpu_layers := options.get("gpu_layers")) is not None:
        params.n_gpu_layers = gpu_layers
    if split_mode := options.get("split_mode"):
        params.split_mode = _get_enum_value("LLAMA_SPLIT_MODE", split_mode)
    params.main_gpu = options.get("main_gpu") or 0
    tensor_split = ffi.new(f"float[{lib.llama_max_devices()}]", options.get("tensor_split") or [])
    params.tensor_split = tensor_split
    params.use_extra_bufts = options.get("repack") is not False
    params.load_mtp = isinstance(draft := options.get("draft"), str) and draft == "mtp"
    mmap, mlock = options.get("mmap"), options.get("mlock")
    if mlock:
        load_mode = "mlock" if mmap is False else "mmap_mlock"
        params.load_mode = _get_enum_value("LLAMA_LOAD_MODE", load_mode)
    elif mmap is not None:
        params.load_mode = _get_enum_value("LLAMA_LOAD_MODE", "mmap" if mmap else "none")
    if mmap is False:
        params.lazy_mode = lib.LLAMA_LAZY_MODE_OFF
    if split_mode == "none":
        gpus = gpus[params.main_gpu :][:1]
    device_names = tuple(map(get_device_name, gpus)) if gpus and params.n_gpu_layers else ("CPU",)
    # The closure keeps the arrays that the struct points to alive.
    struct = ffi.gc(params, lambda _: (device_array, overrides, tensor_split))
    return ModelParams(struct, device_names)


def choose_max_running_requests(options: LoadOptions, config: ModelConfig) -> int:
    """Return the number of requests that the engine runs concurrently."""
    if config.decoder_start_token is not None:  # a context stores one encoder output
        return 1
    # On a CPU, a larger batch adds latency but no throughput. Recurrent states are large.
    default = MAX_PARALLEL if config.on_gpu else 64
    return options.get("parallel") or (default // 4 if config.is_recurrent else default)


def build_engine_context_params(options: LoadOptions, config: ModelConfig) -> ContextParams:
    """Return the parameters of the engine's context, at its initial size."""
    n_ctx, pool_size = options.get("n_ctx"), options.get("kv_cache_tokens")
    if n_ctx and pool_size and pool_size < n_ctx:
        raise ArgumentError(f"kv_cache_tokens must be at least n_ctx ({n_ctx}), not {pool_size}")
    pool_size = pool_size or n_ctx
    if not (n_ctx or config.is_non_causal):
        n_ctx = min(config.n_ctx_train or FIXED_DEFAULT_N_CTX, pool_size or MAX_N_CTX)
    elif not n_ctx and pool_size:
        n_ctx = min(config.n_ctx_train or FIXED_DEFAULT_N_CTX, FIXED_DEFAULT_N_CTX, pool_size)
    # The other seq_ids hold cached prefixes and paused requests, and one is for temporary use.
    max_running = choose_max_running_requests(options, config)
    max_sequences = min(2 * max_running + 1, MAX_PARALLEL)
    # A seq_id costs memory only if it has its own recurrent state or sliding window.
    has_state = config.is_recurrent or config.sliding_window
    sequence_count = min(max_sequences, 5 if has_state else max(max_running + 1, 33))
    params = build_context_params(
        options | {"n_ctx": n_ctx},
        config,
        max_sequences=sequence_count,
        can_shift=bool(options.get("context_shift")),
    )
    # A draft of this length can then be rolled back in every sequence. llama.cpp sets it to 0 for
    # an architecture without snapshots, and aborts if a micro-batch is too short for them.
    uses_snapshots = config.is_recurrent and max_running > 1 and "draft" in options
    if uses_snapshots and options["draft"] is not False:
        has_capacity = (
            min(params.struct.n_ubatch, params.batch_size) > _RECURRENT_SNAPSHOT_COUNT + 1
        )
        params.struct.n_rs_seq = _RECURRENT_SNAPSHOT_COUNT if has_capacity else 0
    if config.is_non_causal:
        pool_size = pool_size or params.n_ctx
    max_size = CacheSize(pool_size or min(MAX_N_CTX, params.n_ctx * max_sequences), max_sequences)
    return _start_at_initial_size(params, config, max_size, is_fixed=bool(pool_size))


def build_draft_context_params(target: ContextParams, config: ModelConfig) -> ContextParams:
    """Return a draft model's parameters, without the target's KV cache type and RoPE options."""
    options = ContextOptions(
        n_ctx=min(target.n_ctx, config.n_ctx_train or target.n_ctx),
        threads=target.struct.n_threads,
        batch_size=min(target.struct.n_ubatch, target.struct.n_batch),
    )
    sequence_count = min(max(2, target.struct.n_seq_max), 8 if config.is_recurrent else 32)
    params = build_context_params(options, config, max_sequences=sequence_count, can_shift=True)
    max_size = CacheSize(target.max_size.cell_count, sequence_count)
    return _start_at_initial_size(params, config, max_size, is_fixed=False)


def build_context_params(
    options: ContextOptions, config: ModelConfig, *, max_sequences: int, can_shift: bool
) -> ContextParams:
    n_ctx = options.get("n_ctx") or min(
        config.n_ctx_train or FIXED_DEFAULT_N_CTX, FIXED_DEFAULT_N_CTX
    )
    if config.has_learned_positions and n_ctx > config.n_ctx_train:
        raise ArgumentError(
            f"n_ctx is {n_ctx}, but this model has only {config.n_ctx_train} learned positions"
        )
    thread_count = options.get("threads") or count_usable_cpus()
    if config.is_non_causal:
        default_batch_size = n_ctx
    elif config.on_gpu or options.get("mmproj") is not None:
        default_batch_size = 512
    else:  # on few cores, a larger batch adds no throughput and delays running streams
        default_batch_size = min(512, 128 * thread_count)
    batch_size, micro_batch_size = _choose_batch_sizes(options, default_batch_size)
    if config.sliding_window or config.is_recurrent:
        # When it splits a batch, llama.cpp can evict cells that are still in a sliding window.
        # Recurrent state cannot be rolled back after an interrupt between micro-batches.
        batch_size = micro_batch_size
    params = lib.llama_context_default_params()
    params.n_threads = params.n_threads_batch = thread_count
    params.n_ubatch = micro_batch_size
    _set_cache_size(params, CacheSize(n_ctx, max_sequences), min(batch_size, n_ctx))
    params.kv_unified = True
    params.swa_full = can_shift

    params.type_k = _get_enum_value("GGML_TYPE", options.get("cache_type_k") or "f16")
    params.type_v = _get_enum_value("GGML_TYPE", options.get("cache_type_v") or "f16")
    # llama.cpp's flash attention fails an assertion on T5's attention bias.
    default_flash_attention = None if config.decoder_start_token is None else False
    flash_attention = options.get("flash_attention", default_flash_attention)
    flash_attention_type = {None: "auto", True: "enabled", False: "disabled"}[flash_attention]
    params.flash_attn_type = _get_enum_value("LLAMA_FLASH_ATTN_TYPE", flash_attention_type)
    if rope_scaling := options.get("rope_scaling"):
        params.rope_scaling_type = _get_enum_value("LLAMA_ROPE_SCALING_TYPE", rope_scaling)
    for name, value in options.items():
        if name.startswith(("rope_freq_", "yarn_")):
            setattr(params, name, value)
    return ContextParams(params, n_ctx, min(batch_size, n_ctx))


def _set_cache_size(params: Pointer, size: CacheSize, batch_size: int) -> None:
    # llama.cpp aborts unless one batch can hold an output for every sequence.
    params.n_seq_max = size.sequence_count
    params.n_batch = max(batch_size, size.sequence_count)
    params.n_ctx = max(size.cell_count, params.n_batch)
    params.n_outputs_max = min(params.n_batch, max(size.sequence_count, MAX_OUTPUTS))


def _start_at_initial_size(
    params: ContextParams, config: ModelConfig, max_size: CacheSize, *, is_fixed: bool
) -> ContextParams:
    cell_count = max_size.cell_count
    if not is_fixed:
        cell_count = min(cell_count, _choose_initial_cell_count(config, params.n_ctx))
    aligned_limit = max_size.cell_count + -max_size.cell_count % CELL_ALIGNMENT
    params = replace(params, max_size=max_size._replace(cell_count=aligned_limit))
    return params.with_size(CacheSize(cell_count, params.struct.n_seq_max))


def _choose_initial_cell_count(config: ModelConfig, n_ctx: int) -> int:
    byte_count, low, high = _INITIAL_GPU_CACHE if config.on_gpu else _INITIAL_CPU_CACHE
    cell_count = min(max(byte_count // max(1, 2 * config.kv_element_count), low), high)
    if 0 < config.long_rope_threshold < n_ctx:  # growing past it would invalidate the cells
        cell_count = max(cell_count, config.long_rope_threshold + CELL_ALIGNMENT)
    return cell_count - cell_count % CELL_ALIGNMENT


def _choose_batch_sizes(options: ContextOptions, default: int) -> tuple[int, int]:
    """Return the batch size and the micro-batch size."""
    batch_size = options.get("batch_size")
    micro_batch_size = options.get("micro_batch_size") or min(default, batch_size or default)
    if batch_size and micro_batch_size > batch_size:
        raise ArgumentError(
            f"micro_batch_size must be at most batch_size ({batch_size}), not {micro_batch_size}"
        )
    return batch_size or micro_batch_size, micro_batch_size


def _get_enum_value(prefix: str, name: str) -> int:
    value: int = getattr(lib, f"{prefix}_{name.upper()}")
    return value
