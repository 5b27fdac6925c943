"""Runs tokenized texts through the model in packed batches, on contexts that grow on demand."""

from collections.abc import Callable, Sequence
from itertools import accumulate, chain

import numpy as np
from numpy.typing import NDArray

from llama_cffi._native import Pointer, ffi, lib
from llama_cffi._native.context import BatchSpan, NativeContext
from llama_cffi._native.model import NativeModel
from llama_cffi._native.params import ContextParams, build_context_params
from llama_cffi.embeddings.inputs import Tokens
from llama_cffi.embeddings.packing import pack_batches
from llama_cffi.errors import ClosedError, InferenceError
from llama_cffi.kv_cache.manager import NotANumberError
from llama_cffi.options import LoadOptions
from llama_cffi.platforms.locks import InterruptSafeLock

type Vectors = NDArray[np.float32]
type EmbeddingLookup = Callable[[Tokens], Vectors]

POOLING_TYPES: dict[str, int] = {
    "mean": lib.LLAMA_POOLING_TYPE_MEAN,
    "cls": lib.LLAMA_POOLING_TYPE_CLS,
    "last": lib.LLAMA_POOLING_TYPE_LAST,
    "none": lib.LLAMA_POOLING_TYPE_NONE,
    "rank": lib.LLAMA_POOLING_TYPE_RANK,
}
# On a CPU, larger batches only add masked attention and cache misses.
_CPU_BATCH_SIZE, _GPU_BATCH_SIZE = 256, 1024
_MAX_TEXTS = 64


class EmbeddingRunner:
    """Owns one context per pooling type. It is thread-safe, and holds its lock for one batch."""

    def __init__(self, model: NativeModel, options: LoadOptions) -> None:
        self._model = model
        self._options = options
        self._lock = InterruptSafeLock()
        self._contexts: dict[str, NativeContext] = {}
        # The poolings whose last batch failed or was interrupted, and may have left NaN in the KV
        # cache. NaN propagates even from masked cells, so those caches must be zeroed.
        self._dirty_poolings: set[str] = set()
        self._closed = False
        self._batch_size = (
            options.get("micro_batch_size")
            or options.get("batch_size")
            or (_GPU_BATCH_SIZE if model.on_gpu else _CPU_BATCH_SIZE)
        )
        # llama.cpp runs each recurrent sequence in its own pass, and allocates a large state each.
        self._max_texts = 1 if model.config.is_recurrent else min(_MAX_TEXTS, self._batch_size)
        self._is_non_causal = model.config.is_non_causal
        params = build_context_params(options, model.config, max_sequences=1, can_shift=True)
        self.max_tokens = params.n_ctx
        with model.handle.borrow() as pointer:
            self.embedding_size: int = lib.llama_model_n_embd_out(pointer)
            self.label_count: int = lib.llama_model_n_cls_out(pointer)
            has_encoder = lib.llama_model_has_encoder(pointer)
        self._process_type = (
            lib.LLAMA_PROCESS_TYPE_ENCODE if has_encoder else lib.LLAMA_PROCESS_TYPE_DECODE
        )

    def compute_embeddings(
        self, texts: Sequence[Tokens], pooling: str, lookup: EmbeddingLookup | None = None
    ) -> list[Vectors]:
        """Return one vector per text, or with `pooling="none"` one row per token.

        `lookup` returns a text's input embeddings, and replaces the model's embedding table.
        """
        self.check_open()
        embeddings: dict[Tokens, Vectors] = {}
        for batch in pack_batches(dict.fromkeys(texts), self._batch_size, self._max_texts):
            with self._lock:
                context = self._get_context(pooling, sum(map(len, batch)))
                context.clear_cache(zero_data=pooling in self._dirty_poolings)
                self._dirty_poolings.add(pooling)
                if len(batch[0]) > context.micro_batch_size:
                    results = [self._run_in_chunks(context, batch[0], pooling)]
                else:
                    results = self._run_batch(context, batch, pooling, lookup)
                self._dirty_poolings.remove(pooling)
            embeddings.update(zip(batch, results, strict=True))
        return [embeddings[text] for text in texts]

    def check_open(self) -> None:
        self._model.handle.check_open()  # raises in a forked child, where the lock may stay held
        if self._closed:
            raise ClosedError("the model is closed")

    def close(self) -> None:
        self._closed = True
        contexts, self._contexts = self._contexts, {}
        for context in list(contexts.values()):
            context.close()

    def _get_context(self, pooling: str, token_count: int) -> NativeContext:
        """Return the context for `pooling`, reallocating it if `token_count` does not fit."""
        contexts = self._contexts  # after a concurrent close, a new context is freed with this dict
        self.check_open()
        if pooling in contexts and contexts[pooling].n_ctx >= token_count:
            return contexts[pooling]
        if pooling in contexts:
            contexts.pop(pooling).close()
        n_ctx = max(self._batch_size, min(1 << (token_count - 1).bit_length(), self.max_tokens))
        context = NativeContext(self._model, self._build_params(pooling, n_ctx))
        if not self._is_non_causal:
            # Some architectures are non-causal although their metadata does not say so.
            with context.handle.borrow() as pointer:
                is_causal = lib.llama_get_causal_attn(pointer) and lib.llama_get_memory(pointer)
            if not is_causal:
                self._is_non_causal = True
                context.close()
                return self._get_context(pooling, token_count)
        contexts[pooling] = context
        return context

    def _build_params(self, pooling: str, n_ctx: int) -> ContextParams:
        struct = build_context_params(
            self._options, self._model.config, max_sequences=self._max_texts, can_shift=True
        ).struct
        struct.embeddings, struct.pooling_type = True, POOLING_TYPES[pooling]
        struct.n_ctx = n_ctx
        struct.n_batch = n_ctx if self._is_non_causal else self._batch_size
        struct.n_ubatch = struct.n_outputs_max = struct.n_batch
        return ContextParams(struct, n_ctx, struct.n_batch)

    def _run_in_chunks(self, context: NativeContext, text: Tokens, pooling: str) -> Vectors:
        """Embed a long text with chunked prefill, which saves memory but needs a causal model."""
        size = context.micro_batch_size
        chunks = {start: text[start : start + size] for start in range(0, len(text), size)}
        results = [
            self._run_batch(context, [chunk], pooling, None, start)[0]
            for start, chunk in chunks.items()
        ]
        if pooling == "none":
            return np.concatenate(results)
        if pooling == "mean":
            weights = np.array([len(chunk) / len(text) for chunk in chunks.values()], np.float32)
            mean: Vectors = (np.stack(results) * weights[:, None]).sum(axis=0)
            return mean
        return results[0 if pooling == "cls" else -1]

    def _run_batch(
        self,
        context: NativeContext,
        batch: list[Tokens],
        pooling: str,
        lookup: EmbeddingLookup | None,
        position: int = 0,
    ) -> list[Vectors]:
        lengths = [len(text) for text in batch]
        if lookup:
            rows = np.concatenate([lookup(text) for text in batch])
            arguments = ffi.from_buffer("float[]", rows), rows.shape[1], lengths, len(batch)
            context.run_batch(lambda pointer: lib.shim_process_rows(pointer, *arguments))
        else:
            spans = [BatchSpan(seq_id, position, n, n) for seq_id, n in enumerate(lengths)]
            context.process_batch(self._process_type, list(chain.from_iterable(batch)), spans)
        size = self.label_count if pooling == "rank" else self.embedding_size
        with context.handle.borrow() as pointer:
            if pooling == "none":
                rows = _copy_output(lib.llama_get_embeddings(pointer), sum(lengths) * size)
                return np.split(rows.reshape(-1, size), list(accumulate(lengths[:-1])))
            return [
                _copy_output(lib.llama_get_embeddings_seq(pointer, seq_id), size)
                for seq_id in range(len(batch))
            ]


def _copy_output(floats: Pointer, count: int) -> Vectors:
    if not floats:
        raise InferenceError("llama.cpp returned no embeddings for this model")
    values = np.frombuffer(ffi.buffer(floats, count * ffi.sizeof("float")), np.float32).copy()
    if not np.isfinite(values).all():
        raise NotANumberError("the model's output is not finite; its file may be corrupt")
    return values
