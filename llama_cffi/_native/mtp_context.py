"""Contexts for draft networks that read the target model's hidden states, and the MTP head's."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from llama_cffi._native import ffi, lib
from llama_cffi._native.context import BatchSpan, NativeContext, view_as_matrix
from llama_cffi._native.model import NativeModel
from llama_cffi._native.params import ContextParams
from llama_cffi.errors import ArgumentError, LoadError

type HiddenState = NDArray[np.generic]

# Their MTP head is one attention layer with a standard KV cache. Many other architectures store
# such a layer, but llama.cpp has no graph for it.
_SUPPORTED_ARCHITECTURES = (
    *("bailingmoe3", "cohere2moe", "deepseek2", "deepseek32", "glm-dsa", "glm4moe", "hy_v3"),
    *("mellum", "nemotron_h_moe", "qwen35", "qwen35moe", "qwen3next", "xing4_0"),
)


class HiddenStateContext(NativeContext):
    """Processes one sequence at a time, with a hidden state for each of its positions."""

    row_role: int  # a shim_row_role
    initial_state: HiddenState | None = None  # for the first token, which follows no other

    def __init__(self, model: NativeModel, params: ContextParams, target: NativeContext) -> None:
        super().__init__(model, params, target)
        self.hidden_states: list[HiddenState] = []  # by position, for the next batch's sequence
        self._target = target
        with model.handle.borrow() as pointer:
            self.hidden_size: int = lib.llama_model_n_embd_out(pointer)
        # Only for tokens with logits.
        self.add_initializer(lambda context: lib.llama_set_embeddings_nextn(context, True, True))

    def copy_target_hidden_states(self, n_tokens: int) -> list[HiddenState]:
        """Return this network's input for each token in the target context's last batch."""
        raise NotImplementedError

    def copy_draft_hidden_state(self) -> HiddenState:
        """Return the prediction of the next input, after a one-token batch."""
        return self._copy_output_states(self, 1)[0]

    def process_batch(
        self, process_type: int, tokens: Sequence[int], spans: Sequence[BatchSpan]
    ) -> None:
        (span,) = spans
        rows = np.stack(self.hidden_states[span.position : span.position + span.n_tokens])
        self._process_rows(process_type, tokens, self._unpack_rows(rows), self.row_role, span)

    def _unpack_rows(self, rows: HiddenState) -> HiddenState:
        """Return stored hidden states as float32."""
        return rows

    def _process_rows(
        self,
        process_type: int,
        tokens: Sequence[int],
        rows: HiddenState,
        role: int,
        span: BatchSpan,
    ) -> None:
        data = ffi.from_buffer("float[]", rows)
        with self._batch.borrow() as batch:
            arguments = process_type, batch, tokens, data, rows.shape[1], role, *span
            self.run_batch(lambda context: lib.shim_process_hidden_states(context, *arguments))

    def _copy_output_states(self, source: NativeContext, row_count: int) -> list[HiddenState]:
        with source.handle.borrow() as context:
            pointer = lib.llama_get_embeddings_nextn(context)
            return [row.copy() for row in view_as_matrix(pointer, row_count, self.hidden_size)]


class MtpContext(HiddenStateContext):
    """Runs the multi-token-prediction (MTP) head of `model`: the target's own, or a sidecar."""

    row_role = lib.SHIM_ROW_STATE

    def __init__(self, target: NativeContext, model: NativeModel) -> None:
        with model.handle.borrow() as pointer:
            _check_head_supported(model.architecture, lib.llama_model_n_layer_nextn(pointer))
        params = ffi.new("struct llama_context_params *", target.params)[0]
        params.ctx_type = lib.LLAMA_CONTEXT_TYPE_MTP
        params.n_outputs_max = target.max_sequences
        params.swa_full = True
        params.n_rs_seq = 0
        try:
            super().__init__(model, replace(target.context_params, struct=params), target)
        except LoadError as error:  # converters can omit the head's tensors
            raise LoadError(f"cannot run the MTP head of {model.name}: {error}") from None
        self.config = replace(self.config, is_recurrent=False)
        self.initial_state = np.zeros(self.hidden_size, np.float32)
        target.add_initializer(lambda context: lib.llama_set_embeddings_nextn(context, True, False))

    def copy_target_hidden_states(self, n_tokens: int) -> list[HiddenState]:
        return self._copy_output_states(self._target, n_tokens)


def _check_head_supported(architecture: str, head_count: int) -> None:
    if not head_count:
        raise ArgumentError(
            f'draft="mtp" needs a multi-token-prediction head, and this {architecture} model '
            "has none"
        )
    if head_count > 1:
        raise ArgumentError(
            f'draft="mtp" runs a single head, but this {architecture} model chains {head_count}'
        )
    if architecture not in _SUPPORTED_ARCHITECTURES:
        raise ArgumentError(
            f'draft="mtp" cannot run the head of {architecture} models, '
            f"only of {', '.join(_SUPPORTED_ARCHITECTURES)}"
        )
