"""Contexts for EAGLE-3 and DFlash sidecars, which read the inputs of several target layers."""

import numpy as np
from numpy.typing import NDArray

from llama_cffi._native import Pointer, ffi, lib
from llama_cffi._native.context import BatchSpan, NativeContext, view_as_matrix
from llama_cffi._native.model import NativeModel
from llama_cffi._native.mtp_context import HiddenState, HiddenStateContext
from llama_cffi._native.params import build_context_params, build_draft_context_params
from llama_cffi.errors import ArgumentError
from llama_cffi.options import ContextOptions

_DEFAULT_DFLASH_BLOCK_SIZE = 16


def create_weight_provider(target: NativeContext) -> NativeContext:
    """Return a minimal context through which a sidecar borrows the target's embedding matrices.

    llama.cpp keeps a pointer to it, and `target` is replaced whenever its KV cache grows.
    """
    options = ContextOptions(n_ctx=2, threads=target.params.n_threads)
    params = build_context_params(options, target.config, max_sequences=1, can_shift=False)
    return NativeContext(target.model, params, target)


class _LayerInputContext(HiddenStateContext):
    def __init__(self, target: NativeContext, model: NativeModel, provider: NativeContext) -> None:
        """`model.handle` must be a child of `provider.handle`."""
        with model.handle.borrow() as pointer:
            layer_count = lib.llama_model_target_layer_ids_n(pointer)
            self._layers = ffi.unpack(lib.llama_model_target_layer_ids(pointer), layer_count)
        _check_target_shape(model, target.model, self._layers)
        params = build_draft_context_params(target.context_params, model.config)
        with provider.handle.borrow() as provider_pointer:
            params.struct.ctx_other = provider_pointer
        target.enable_hidden_states(self._layers)
        target.add_initializer(self._enable_layer_inputs)
        super().__init__(model, params, target)

    def _enable_layer_inputs(self, target: Pointer) -> None:
        for layer in self._layers:
            lib.llama_set_embeddings_layer_inp(target, layer, True)

    def _copy_layer_inputs(self, n_tokens: int) -> NDArray[np.float32]:
        return np.hstack([self._target.copy_layer_input(layer, n_tokens) for layer in self._layers])


class Eagle3Context(_LayerInputContext):
    """Its encoder fuses three layer inputs into one state, which its decoder uses as MTP does."""

    row_role = lib.SHIM_ROW_EMBEDDING

    def copy_target_hidden_states(self, n_tokens: int) -> list[HiddenState]:
        layer_inputs, states = self._copy_layer_inputs(n_tokens), []
        chunk_size = min(self.micro_batch_size, self.max_outputs)
        for start in range(0, n_tokens, chunk_size):
            rows = layer_inputs[start : start + chunk_size]
            # The encoder ignores positions, but llama.cpp checks that they follow the cached ones.
            span = BatchSpan(0, self.get_max_position(0) + 1, len(rows), len(rows))
            self._process_rows(lib.LLAMA_PROCESS_TYPE_ENCODE, (), rows, lib.SHIM_ROW_ALONE, span)
            states += self._copy_output_states(self, len(rows))
        return states


class DFlashContext(_LayerInputContext):
    """Its KV cells come from layer inputs alone. One batch of mask tokens drafts a whole block."""

    row_role = lib.SHIM_ROW_ALONE

    def __init__(self, target: NativeContext, model: NativeModel, provider: NativeContext) -> None:
        with model.handle.borrow() as pointer:
            variant = lib.llama_model_dflash_variant(pointer)
            self._mask_token: int = lib.llama_vocab_mask(lib.llama_model_get_vocab(pointer))
        if variant != lib.LLAMA_DFLASH_VARIANT_DFLASH:
            name = ffi.string(ffi.cast("enum llama_dflash_variant", variant)).rpartition("_")[2]
            raise ArgumentError(f"draft cannot run {model.name}, a {name} variant of DFlash")
        if self._mask_token < 0:
            raise ArgumentError(f"the DFlash sidecar {model.name} has no mask token")
        super().__init__(target, model, provider)
        trained_size = int(model.metadata.get("dflash.block_size", _DEFAULT_DFLASH_BLOCK_SIZE))
        self.block_size = min(trained_size, self.micro_batch_size, self.max_outputs)
        is_causal = model.metadata.get("dflash.attention.causal") == "true"
        self.add_initializer(lambda context: lib.llama_set_causal_attn(context, is_causal))

    def copy_target_hidden_states(self, n_tokens: int) -> list[HiddenState]:
        """Return the layer inputs as bfloat16, since they are stored for every cached token."""
        rows = self._copy_layer_inputs(n_tokens).view(np.uint32) >> 16
        return [row.astype(np.uint16) for row in rows]

    def decode_block(self, seq_id: int, position: int, token: int) -> NDArray[np.float32]:
        """Return the logits of the `block_size - 1` tokens after `token`. No cell is kept."""
        size = self.block_size
        tokens = [token, *[self._mask_token] * (size - 1)]
        spans = [BatchSpan(seq_id, position, size, size)]
        try:
            NativeContext.process_batch(self, lib.LLAMA_PROCESS_TYPE_DECODE, tokens, spans)
            with self.handle.borrow() as context:
                logits = view_as_matrix(lib.llama_get_logits(context), size, self.config.n_vocab)
                return logits[1:].copy()
        finally:
            self.remove_positions(seq_id, position)

    def _unpack_rows(self, rows: HiddenState) -> HiddenState:
        return (rows.astype(np.uint32) << 16).view(np.float32)


def _check_target_shape(sidecar: NativeModel, target: NativeModel, layers: list[int]) -> None:
    key = f"{sidecar.architecture}.target_hidden_size"
    hidden_size, config = int(sidecar.metadata.get(key, sidecar.config.n_embd)), target.config
    if hidden_size != config.n_embd or not all(0 <= layer <= config.n_layer for layer in layers):
        raise ArgumentError(
            f"the sidecar {sidecar.name} reads layers {layers} of a model with n_embd="
            f"{hidden_size}, but {target.name} has n_layer={config.n_layer} "
            f"and n_embd={config.n_embd}"
        )
