"""Drafts from a sidecar: a separate file with a network that reads the target's hidden states.

llama.cpp's common/speculative.h is not used, because it must process every target batch under the
target's seq_ids. That excludes shared and offloaded prefixes, and pausing unprofitable drafts.
"""

from collections.abc import Generator
from contextlib import ExitStack

from llama_cffi._native.context import KVCacheFullError, NativeContext
from llama_cffi._native.model import NativeModel
from llama_cffi._native.mtp_context import MtpContext
from llama_cffi._native.params import build_model_params
from llama_cffi._native.sidecar_contexts import DFlashContext, Eagle3Context, create_weight_provider
from llama_cffi.engine.speculative.base import DraftToken
from llama_cffi.engine.speculative.draft_model import check_decoder_only, count_common_vocabulary
from llama_cffi.engine.speculative.draft_runner import select_greedy_token
from llama_cffi.engine.speculative.mtp import AutoregressiveHead, HiddenStateHead
from llama_cffi.errors import ArgumentError
from llama_cffi.kv_cache.sequence import SequenceState
from llama_cffi.options import LoadOptions
from llama_cffi.sources import ModelFiles


class DFlashHead(HiddenStateHead[DFlashContext]):
    """Each cell holds the target's states for the token at that position."""

    def __init__(self, native: DFlashContext, target: NativeContext) -> None:
        super().__init__(native, target)
        self.block_token_count = native.block_size - 1

    def sync_tokens(self, draft_sequence: SequenceState, sequence: SequenceState) -> bool:
        *previous_tokens, last_token = sequence.tokens
        states = self._get_common_states(sequence, sequence)
        if len(states) < len(previous_tokens) or not self.block_token_count:
            return False
        tokens = self._select_inputs(previous_tokens, states)
        return self._assign_sequence(draft_sequence, sequence, [*tokens, last_token])

    def generate_tokens(self, draft_sequence: SequenceState) -> Generator[DraftToken]:
        position = len(draft_sequence.tokens) - 1
        self._compute_tokens(draft_sequence, position)
        arguments = draft_sequence.allocated_seq_id, position, draft_sequence.tokens[-1]
        while True:
            try:
                logits = self._native.decode_block(*arguments)
                break
            except KVCacheFullError:
                if not self._free_or_add_cells(draft_sequence):
                    raise
        yield from map(select_greedy_token, logits)


def load_sidecar(
    kind: str, files: ModelFiles, options: LoadOptions, target: NativeContext
) -> AutoregressiveHead | DFlashHead:
    """Return the head in `files`, whose `kind` is a result of `detect_sidecar_kind`."""
    if kind not in ("mtp", "eagle3", "dflash"):
        raise ArgumentError(
            f"draft takes MTP, EAGLE-3 and DFlash sidecars, not {kind}: {files.name}"
        )
    check_decoder_only(target.model)
    params = build_model_params(options).struct
    params.load_mtp = kind == "mtp"
    with ExitStack() as cleanup:
        provider = None if kind == "mtp" else create_weight_provider(target)
        if provider:
            cleanup.callback(provider.close)
        model = NativeModel(files, params, parent=provider.handle if provider else None)
        cleanup.callback(model.handle.close)
        _check_same_vocabulary(model, target.model)
        head: AutoregressiveHead | DFlashHead
        if not provider:
            _check_same_architecture(model, target.model)
            head = AutoregressiveHead(MtpContext(target, model), target)
        elif kind == "eagle3":
            head = AutoregressiveHead(Eagle3Context(target, model, provider), target)
        else:
            head = DFlashHead(DFlashContext(target, model, provider), target)
        head.cleanup = cleanup.pop_all()
    return head


def _check_same_vocabulary(sidecar: NativeModel, target: NativeModel) -> None:
    count_common_vocabulary(sidecar, target)
    if sidecar.config.n_vocab != target.config.n_vocab:  # it may index the target's matrices
        raise ArgumentError(
            f"the sidecar {sidecar.name} has n_vocab={sidecar.config.n_vocab}, "
            f"but {target.name} has n_vocab={target.config.n_vocab}"
        )


def _check_same_architecture(sidecar: NativeModel, target: NativeModel) -> None:
    actual, expected = (
        f"{model.architecture} with n_embd={model.config.n_embd}" for model in (sidecar, target)
    )
    if actual != expected:
        raise ArgumentError(f"the MTP sidecar {sidecar.name} is for {actual}, not {expected}")
