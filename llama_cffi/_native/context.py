"""A llama_context with its thread pool and batch. It is not thread-safe."""

import re
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from llama_cffi import checks
from llama_cffi._native import BUILD, Handle, Pointer, ffi, lib, log
from llama_cffi._native.memory_usage import DeviceMemoryUsage, get_memory_usage
from llama_cffi._native.model import NativeModel
from llama_cffi._native.params import CacheSize, ContextParams
from llama_cffi._native.thread_pools import ThreadPool, acquire_thread_pool
from llama_cffi.errors import (
    ArgumentError,
    CancelledError,
    ContextFullError,
    InferenceError,
    LoadError,
)

ALL_SEQUENCES = -1
_STATUS_KV_CACHE_FULL, _STATUS_ABORTED = 1, 2
_LAYOUT_PARAMS = (
    *("type_k", "type_v", "flash_attn_type", "rope_scaling_type", "rope_freq_base"),
    *("rope_freq_scale", "yarn_ext_factor", "yarn_attn_factor", "yarn_beta_fast"),
    *("yarn_beta_slow", "yarn_orig_ctx"),
)


class BatchSpan(NamedTuple):
    """Consecutive tokens of one sequence in a batch. The last `n_outputs` produce logits."""

    seq_id: int
    position: int
    n_tokens: int
    n_outputs: int


class KVCacheFullError(Exception):
    """The KV cache has too few free cells for the batch."""


@dataclass(eq=False)
class _ExportedBuffer:
    context_reference: object


class NativeContext:
    """Identifies sequences by seq_id. The caller must keep seq_ids and token ids in range."""

    def __init__(
        self, model: NativeModel, context_params: ContextParams, parent: NativeContext | None = None
    ) -> None:
        """Create a context, which shares the interrupt flag and thread pool of `parent` if given.

        The two must not run concurrently, and this one may run only while `parent` is open. A
        separate idle pool would busy-wait on the cores that the other context uses.
        """
        self.model = model
        self.config = model.config
        self.n_ctx = context_params.n_ctx
        self.batch_size = context_params.batch_size
        self.recreation_count = 0  # incremented whenever the llama_context is replaced
        self.device_top_k: Handle | None = None
        self._initializers: list[Callable[[Pointer], object]] = []
        self._interrupt_flag: Pointer = parent._interrupt_flag if parent else ffi.new("bool *")
        self._reader_lock = model.create_reader_lock()
        with model.handle.borrow():  # keeps the RPC connections open
            model.memory_estimator.check_kv_cache_fits(context_params.struct, self.config)
        self._pool: ThreadPool = (
            parent._pool.borrow()
            if parent
            else acquire_thread_pool(context_params.struct.n_threads, on_gpu=model.on_gpu)
        )
        self._pool_handle = Handle("thread pool", self._pool.pointer, self._pool.free, model.handle)
        with log.capture_log() as log_lines:
            is_created = self._create_context(context_params)
        if not is_created:
            self._pool_handle.close()  # otherwise the traceback keeps the model allocated
            raise self._make_creation_error(context_params, log_lines)

    def _create_context(self, context_params: ContextParams) -> bool:
        params = context_params.struct
        # With custom YaRN parameters, creating a context writes to the model.
        context = self.model.call_exclusively(
            lambda pointer: lib.shim_new_context(pointer, params, self._interrupt_flag)
        )
        if not context:
            return False
        self.handle = Handle("context", context, lib.llama_free, self._pool_handle)
        self.context_params, self.params = context_params, params
        self.max_sequences: int = params.n_seq_max
        self._allocated_output_count: int = params.n_seq_max
        self._exported_logits_buffers: weakref.WeakSet[_ExportedBuffer] = weakref.WeakSet()
        with self.handle.borrow(), self._pool_handle.borrow() as pool:
            lib.llama_attach_threadpool(context, pool, pool)
            batch = lib.llama_batch_ext_init(context)
            self._batch = Handle("context", batch, lib.llama_batch_ext_free, self.handle)
            self.size = CacheSize(lib.llama_n_ctx(context), params.n_seq_max)
            self.micro_batch_size: int = lib.llama_n_ubatch(context)
            self.snapshot_count: int = lib.llama_n_rs_seq(context)  # of each recurrent state
            # llama.cpp also reports that models without RoPE and recurrent models can shift, but
            # for those it changes only the position labels.
            self.can_shift: bool = (
                lib.llama_memory_can_shift(lib.llama_get_memory(context))
                and lib.llama_model_rope_type(lib.llama_get_model(context))
                != lib.LLAMA_ROPE_TYPE_NONE
                and not self.config.is_recurrent
            )
            self.allocated_bytes = {  # by device name; any thread may read it
                usage.device.name: usage.weight_bytes + usage.kv_cache_bytes + usage.compute_bytes
                for usage in get_memory_usage(context)
            }
            for initialize in self._initializers:
                initialize(context)
        return True

    def recreate(self, size: CacheSize) -> bool:
        """Replace the context with an empty one of `size`.

        Return False if that cannot be allocated; the new context then has the previous size.
        """
        previous_params = self.context_params
        self.set_device_top_k(0)
        self._batch.close()
        self.handle.close()
        self.recreation_count += 1
        with log.capture_log() as log_lines:
            if self._create_context(previous_params.with_size(size)):
                return True
            log.pop_error_message()
            if self._create_context(previous_params):
                return False
        raise self._make_creation_error(previous_params, log_lines)

    def add_initializer(self, initialize: Callable[[Pointer], object]) -> None:
        """Call `initialize` on the llama_context, and on each one that replaces it."""
        self._initializers.append(initialize)
        with self.handle.borrow() as context:
            initialize(context)

    def set_device_top_k(self, k: int) -> bool:
        """Have the device return the top `k` logits of each row, or all for 0. False if refused."""
        if self.device_top_k and not k:
            self.device_top_k.close()
            self.device_top_k = None
        elif k and not self.device_top_k:
            if self._exported_logits_buffers:  # attaching reallocates the logits buffer
                return True
            with self.handle.borrow() as context:
                if not (pointer := lib.shim_attach_top_k(context, min(k, self.config.n_vocab))):
                    return False
                self.device_top_k = Handle("context", pointer, lib.shim_detach_top_k, self.handle)
        return True

    def measure_memory(self) -> list[DeviceMemoryUsage]:
        with self.handle.borrow() as context:
            return get_memory_usage(context)

    @property
    def max_outputs(self) -> int:
        """The maximum number of logits rows in the next batch."""
        # More rows would reallocate the logits buffer while an array still points to it.
        if self._exported_logits_buffers:
            return self._allocated_output_count
        return int(self.params.n_outputs_max)

    def decode(
        self,
        tokens: Sequence[int],
        spans: Sequence[BatchSpan],
        overlapped_work: Callable[[], object] | None = None,
    ) -> NDArray[np.float32]:
        """Run a batch and return one row of logits per output. The next batch overwrites them.

        `overlapped_work` is called while the device runs. With `device_top_k` there are no rows.
        """
        if overlapped_work:
            self._submit_batch(lib.LLAMA_PROCESS_TYPE_DECODE, tokens, spans)
            overlapped_work()
            self.run_batch(lib.shim_synchronize)
        else:
            self.process_batch(lib.LLAMA_PROCESS_TYPE_DECODE, tokens, spans)
        row_count = sum(span.n_outputs for span in spans)
        n_vocab = self.config.n_vocab
        if not row_count or self.device_top_k:
            return np.empty((0, n_vocab), np.float32)
        self._allocated_output_count = max(self._allocated_output_count, row_count)
        with self.handle.borrow() as context:
            logits = lib.llama_get_logits(context)
            if self.config.decoder_start_token is not None:  # encode() reallocates the buffer
                return view_as_matrix(logits, row_count, n_vocab).copy()
            return view_as_matrix(self._export_logits_buffer(logits), row_count, n_vocab)

    def encode(self, seq_id: int, position: int, tokens: Sequence[int]) -> None:
        """Run the encoder. Its output replaces the previous one for every seq_id.

        llama.cpp requires `position` to follow the cached positions of `seq_id`. The model uses
        only relative positions, so the value does not affect the output.
        """
        span = BatchSpan(seq_id, position, len(tokens), len(tokens))
        self.process_batch(lib.LLAMA_PROCESS_TYPE_ENCODE, tokens, [span])

    def require_encoder_input(self, tokens: object) -> tuple[int, ...]:
        """Return `tokens` as token ids, or raise if the encoder cannot process them in one pass."""
        token_ids = checks.require_token_ids("the encoder's input", tokens, self.config.n_vocab)
        if not token_ids:
            raise ArgumentError("the encoder's input is empty")
        if len(token_ids) > self.n_ctx:
            raise ContextFullError(len(token_ids), self.n_ctx)
        if len(token_ids) > self.micro_batch_size:
            raise ArgumentError(
                f"the encoder's input has {len(token_ids)} tokens, "
                f"but micro_batch_size is {self.micro_batch_size}"
            )
        return tuple(token_ids)

    def check_can_shift(self) -> None:
        if not self.can_shift:
            raise ArgumentError(f"{self.model.architecture} models cannot shift their context")

    def set_interrupt(self, interrupt: bool) -> None:
        """Set the flag that aborts a CPU batch with CancelledError. This method is thread-safe."""
        self._interrupt_flag[0] = interrupt

    def remove_positions(self, seq_id: int, start: int = 0, stop: int = -1) -> bool:
        """Remove a position range, and return True on success. A full range always succeeds."""
        return bool(self._call_memory_function(lib.llama_memory_seq_rm, seq_id, start, stop))

    def copy_sequence(
        self, source_id: int, target_id: int, start: int = -1, stop: int = -1
    ) -> None:
        """Make `target_id` share the KV cells of `source_id`, in positions where it has none."""
        self._call_memory_function(lib.llama_memory_seq_cp, source_id, target_id, start, stop)

    def shift_positions(self, seq_id: int, start: int, delta: int) -> None:
        """Add `delta` to the positions from `start` on, in every sequence sharing those cells."""
        self._call_memory_function(lib.llama_memory_seq_add, seq_id, start, -1, delta)

    def get_min_position(self, seq_id: int) -> int:
        return self._call_memory_function(lib.llama_memory_seq_pos_min, seq_id)

    def get_max_position(self, seq_id: int) -> int:
        return self._call_memory_function(lib.llama_memory_seq_pos_max, seq_id)

    def describe_cache_layout(self) -> dict[str, object]:
        """Return what must be equal for another context of this model to import its states."""
        settings = {name: getattr(self.params, name) for name in _LAYOUT_PARAMS}
        if threshold := self.config.long_rope_threshold:
            settings["uses_long_rope_factors"] = self.size.cell_count > threshold
        return {"llama.cpp": BUILD["commit"], "overrides": self.model.overrides, **settings}

    def clear_cache(self, *, zero_data: bool = False) -> None:
        self._call_memory_function(lib.llama_memory_clear, zero_data)

    def get_state_size(self, seq_id: int, *, partial: bool = False) -> int:
        with self.handle.borrow() as context:
            if seq_id == ALL_SEQUENCES:
                return int(lib.llama_state_get_size(context))
            return int(lib.llama_state_seq_get_size_ext(context, seq_id, _get_state_flags(partial)))

    def export_state(self, seq_id: int, *, partial: bool = False) -> memoryview:
        """Return the state of `seq_id`; if `partial`, only its recurrent state and window."""
        state = np.empty(self.get_state_size(seq_id, partial=partial), np.uint8).data
        with self.handle.borrow() as context:
            arguments = context, ffi.from_buffer("uint8_t[]", state), len(state)
            if not (
                lib.llama_state_get_data(*arguments)
                if seq_id == ALL_SEQUENCES
                else lib.llama_state_seq_get_data_ext(*arguments, seq_id, _get_state_flags(partial))
            ):
                raise InferenceError(f"cannot export the sequence state: {log.pop_error_message()}")
        return state

    def import_state(self, seq_id: int, state: memoryview, *, partial: bool = False) -> bool:
        """Load `state` into `seq_id`. After False, the caller must clear `seq_id`."""
        with self.handle.borrow() as context:
            data, flags = ffi.from_buffer("uint8_t[]", state), _get_state_flags(partial)
            if lib.shim_set_state(context, data, len(state), seq_id, flags) == len(state):
                return True
        log.pop_error_message()
        return False

    def set_adapters(
        self, loras: Sequence[tuple[Handle, float]], control_vector: NDArray[np.float32] | None
    ) -> None:
        """Replace the active adapters. `control_vector` has a row for each layer but the first."""
        pointers = []
        for handle, _ in loras:
            with handle.borrow() as lora:  # valid until the model is freed
                pointers.append(lora)
        scales = [scale for _, scale in loras]
        data = ffi.NULL if control_vector is None else ffi.from_buffer("float[]", control_vector)
        size = 0 if control_vector is None else control_vector.size
        with self.handle.borrow() as context, self._reader_lock:
            lib.llama_set_adapters_lora(context, pointers, len(loras), scales)
            if lib.llama_set_adapter_cvec(
                context, data, size, self.config.n_embd, 1, self.config.n_layer
            ):
                raise InferenceError(f"cannot apply the control vector: {log.pop_error_message()}")

    def enable_hidden_states(self, layers: Sequence[int]) -> None:
        """Make later batches store the inputs of `layers` for `copy_layer_input`."""
        with self.handle.borrow() as context:
            for layer in layers:
                lib.llama_set_embeddings_layer_inp(context, layer, True)
        try:  # only a decode reveals whether the architecture supports this
            self.decode([0], [BatchSpan(0, 0, 1, 1)])
        except InferenceError:
            raise ArgumentError(
                f"llama.cpp provides no hidden states for layers {list(layers)} "
                f"of {self.model.architecture} models"
            ) from None
        self.clear_cache()

    def copy_layer_input(self, layer: int, n_tokens: int) -> NDArray[np.float32]:
        """Return the input of `layer` for each of the `n_tokens` tokens of the last batch."""
        with self.handle.borrow() as context:
            hidden_states = lib.llama_get_embeddings_layer_inp(context, layer)
            return view_as_matrix(hidden_states, n_tokens, self.config.n_embd).copy()

    def close(self) -> None:
        self.set_device_top_k(0)
        self._batch.close()
        self.handle.close()
        self._pool_handle.close()

    def process_batch(
        self, process_type: int, tokens: Sequence[int], spans: Sequence[BatchSpan]
    ) -> None:
        """Fill the batch with `tokens` and run it. `process_type` is a llama_process_type."""
        self._submit_batch(process_type, tokens, spans)
        if self.config.on_gpu:
            self.run_batch(lib.shim_synchronize)

    def _submit_batch(
        self, process_type: int, tokens: Sequence[int], spans: Sequence[BatchSpan]
    ) -> None:
        with self._batch.borrow() as batch:
            arguments = process_type, batch, tokens, spans, len(spans)
            self.run_batch(lambda context: lib.shim_process(context, *arguments))

    def run_batch(self, process: Callable[[Pointer], int]) -> None:
        """Call `process(context)`, and raise if the llama_process status it returns is not 0."""
        with self.handle.borrow() as context, self._reader_lock, self._pool.batch_lock:
            status = process(context)
        if not status:
            return
        reason = log.pop_error_message()
        if status == _STATUS_KV_CACHE_FULL:
            raise KVCacheFullError
        if status == _STATUS_ABORTED:
            raise CancelledError("the batch was interrupted")
        raise InferenceError(f"llama.cpp could not evaluate a batch (code {status}): {reason}")

    def _call_memory_function(self, function: Pointer, *arguments: int) -> int:
        with self.handle.borrow() as context:
            result: int = function(lib.llama_get_memory(context), *arguments)
        return result

    def _export_logits_buffer(self, pointer: Pointer) -> Pointer:
        """Return a pointer that keeps the buffer allocated: a traceback can hold its array."""
        self._exported_logits_buffers.add(export := _ExportedBuffer(self.handle.borrow()))
        return ffi.gc(pointer, lambda _: export)

    def _make_creation_error(self, params: ContextParams, log_lines: Sequence[str]) -> LoadError:
        reason = log.pop_error_message()
        if match := re.search(r"tensor \(cache_.* in a buffer \((.*)\) that cannot run", reason):
            reason = (
                f"{match[1]} does not support a KV cache of that size or type; "
                "lower n_ctx, or change cache_type_k and cache_type_v"
            )
        estimator = self.model.memory_estimator
        return estimator.diagnose_context_failure(
            params.struct, self.config, log_lines
        ) or LoadError(f"cannot create a context of {self.n_ctx} tokens: {reason}")


def _get_state_flags(partial: bool) -> int:
    return int(lib.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY if partial else 0)


def view_as_matrix(pointer: Pointer, row_count: int, column_count: int) -> NDArray[np.float32]:
    """Return an array over the floats at `pointer`, without copying them."""
    buffer = ffi.buffer(pointer, row_count * column_count * ffi.sizeof("float"))
    return np.frombuffer(buffer, np.float32).reshape(row_count, column_count)
