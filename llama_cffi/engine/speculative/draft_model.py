"""Drafts from a smaller model with the same vocabulary."""

from collections.abc import Generator
from contextlib import ExitStack

from llama_cffi import sources
from llama_cffi._native import ffi, lib
from llama_cffi._native.context import NativeContext
from llama_cffi._native.model import NativeModel
from llama_cffi._native.params import build_draft_context_params, build_model_params
from llama_cffi.engine.speculative.base import DraftToken
from llama_cffi.engine.speculative.draft_runner import DraftModelRunner, select_greedy_token
from llama_cffi.errors import ArgumentError
from llama_cffi.kv_cache.sequence import SequenceState
from llama_cffi.options import LoadOptions

# The sizes of one model family pad the same vocabulary differently.
_MAX_VOCABULARY_PADDING = 512


class DraftModel(DraftModelRunner):
    def __init__(self, source: sources.Source, options: LoadOptions, target: NativeContext) -> None:
        params = build_model_params(options)
        self._model = model = NativeModel(sources.resolve(source), params.struct)
        with ExitStack() as on_failure:
            on_failure.callback(model.handle.close)
            check_decoder_only(model)
            check_decoder_only(target.model)
            self._n_vocab = count_common_vocabulary(model, target.model)
            relative_step_cost = _estimate_relative_step_cost(model, target.model)
            context_params = build_draft_context_params(target.context_params, model.config)
            super().__init__(NativeContext(model, context_params, target), relative_step_cost)
            on_failure.pop_all()

    def sync_tokens(self, draft_sequence: SequenceState, sequence: SequenceState) -> bool:
        tokens = sequence.tokens
        if sequence.media or max(tokens) >= self._n_vocab:  # it drafts from the remaining text
            tokens = [token for token in tokens if 0 <= token < self._n_vocab]
        draft_sequence.cache_salt = sequence.cache_salt
        return self._assign_tokens(draft_sequence, tokens)

    def generate_tokens(self, draft_sequence: SequenceState) -> Generator[DraftToken]:
        native, branch = self._kv_cache.native, draft_sequence
        try:
            while len(branch.tokens) <= native.n_ctx:
                logits = self._compute_tokens(branch, len(branch.tokens))
                drafted = select_greedy_token(logits[0, : self._n_vocab])
                yield drafted
                if branch is draft_sequence and native.config.is_recurrent:  # it cannot roll back
                    branch = self._fork_sequence(draft_sequence)
                branch.tokens.append(drafted.token)
        finally:
            if branch is not draft_sequence:
                self._kv_cache.free_sequence(branch)

    def close(self) -> None:
        super().close()
        self._model.handle.close()

    def _fork_sequence(self, sequence: SequenceState) -> SequenceState:
        if not self._kv_cache.has_free_sequence_id:
            self._prefix_cache.evict_oldest(excluding=sequence)
        branch = sequence.clone_prefix(sequence.computed_token_count)
        self._kv_cache.copy_prefix(sequence, branch, sequence.computed_token_count)
        return branch


def check_decoder_only(model: NativeModel) -> None:
    if not model.config.can_generate or model.config.is_non_causal:
        raise ArgumentError(
            f"draft needs two decoder-only models, and {model.name} is {model.architecture}"
        )


def count_common_vocabulary(draft: NativeModel, target: NativeModel) -> int:
    """Return the number of token ids that both models have. Raise if their texts differ."""
    draft_texts, target_texts = _list_token_texts(draft), _list_token_texts(target)
    message = f"the draft model {draft.name} has another vocabulary than the model"
    if abs(len(draft_texts) - len(target_texts)) > _MAX_VOCABULARY_PADDING:
        raise ArgumentError(f"{message}: {len(draft_texts)} tokens, not {len(target_texts)}")
    for token, (actual, expected) in enumerate(zip(draft_texts, target_texts, strict=False)):
        if actual and expected and actual != expected:
            raise ArgumentError(f"{message}: token {token} is {actual!r}, not {expected!r}")
    return min(len(draft_texts), len(target_texts))


def _list_token_texts(model: NativeModel) -> list[str]:
    """Unused and control tokens give "", because each fine-tune of a model may rename them."""
    ignored_attributes = lib.LLAMA_TOKEN_ATTR_UNUSED | lib.LLAMA_TOKEN_ATTR_CONTROL
    with model.handle.borrow() as pointer:
        vocab = lib.llama_model_get_vocab(pointer)
        if lib.llama_vocab_type(vocab) == lib.LLAMA_VOCAB_TYPE_NONE:
            raise ArgumentError(f"the draft model {model.name} has no vocabulary")
        return [
            ""
            if lib.llama_vocab_get_attr(vocab, token) & ignored_attributes
            else ffi.string(lib.llama_vocab_get_text(vocab, token)).decode(errors="replace")
            for token in range(model.config.n_vocab)
        ]


def _estimate_relative_step_cost(draft: NativeModel, target: NativeModel) -> float:
    size_ratio = draft.config.n_bytes / target.config.n_bytes
    if size_ratio >= 1:
        raise ArgumentError(
            f"a draft model must be smaller than the model to save time, "
            f"but {draft.name} is {size_ratio:.0%} of its size"
        )
    return size_ratio
