"""Processes a stream of rows in a sliding window, and yields the results in input order."""

from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable
from typing import Any

from llama_cffi.batch.generation import GenerationPool
from llama_cffi.batch.results import PendingRow, RowResult, build_error_result
from llama_cffi.batch.rows import BatchRow
from llama_cffi.embeddings import Input
from llama_cffi.errors import LlamaError
from llama_cffi.kv_cache.manager import NotANumberError
from llama_cffi.model import Model
from llama_cffi.sampling import Sampling

# The window size. Results behind a slow row are buffered in memory, and lost if the job is killed.
MAX_PENDING_ROWS = 4096
# Texts to embed are accumulated up to this many tokens, which fills a few dozen batches.
_GROUP_TOKENS = 8192

type _EmbeddingGroup = list[tuple[Input, PendingRow]]


def process_rows_in_order[Item](
    model: Model,
    sampling: Sampling,
    items: Iterable[Item],
    parse_row: Callable[[Item], BatchRow | RowResult],
) -> Generator[RowResult]:
    """Yield one result per item. A new row is submitted as soon as any running row finishes.

    `parse_row` returns the item's row, or its result if that is already known.
    """
    generation_pool = GenerationPool(model, sampling)
    embedding_batcher = _EmbeddingBatcher(model)
    pending: deque[PendingRow] = deque()

    def submit_item(item: Item) -> PendingRow:
        try:
            row = parse_row(item)
            if not isinstance(row, BatchRow):
                return PendingRow(row)
            if row.kind == "embed":
                return embedding_batcher.submit_row(row)
            embedding_batcher.flush()  # otherwise one buffered text would block all later results
            return generation_pool.submit_row(row)
        except LlamaError as error:
            return PendingRow(build_error_result(error))

    def pop_oldest_result() -> RowResult:
        oldest = pending.popleft()
        if oldest.result is None:
            embedding_batcher.flush()
        while oldest.result is None:
            generation_pool.wait_for_any_row()
        return oldest.result

    try:
        for item in items:
            pending.append(submit_item(item))
            generation_pool.collect_finished_rows()
            while pending and (pending[0].result is not None or len(pending) >= MAX_PENDING_ROWS):
                yield pop_oldest_result()
        while pending:
            yield pop_oldest_result()
    finally:
        generation_pool.close()


class _EmbeddingBatcher:
    """Accumulates texts into shared batches. Each is validated separately, to fail separately."""

    def __init__(self, model: Model) -> None:
        self._model = model
        # Keyed by the embed options.
        self._groups: defaultdict[frozenset[tuple[str, Any]], _EmbeddingGroup] = defaultdict(list)
        self._token_count = 0

    def submit_row(self, row: BatchRow) -> PendingRow:
        self._model.embed([], **row.options)
        truncate = row.options.get("truncate", False)
        (text,) = self._model.embedder.tokenize([row.content], truncate=truncate)
        pending_row = PendingRow()
        self._groups[frozenset(row.options.items())].append((text, pending_row))
        self._token_count += len(text.tokens)
        if self._token_count >= _GROUP_TOKENS:
            self.flush()
        return pending_row

    def flush(self) -> None:
        for options, group in self._groups.items():
            self._embed_group(group, dict(options))
        self._groups.clear()
        self._token_count = 0

    def _embed_group(self, group: _EmbeddingGroup, options: dict[str, Any]) -> None:
        try:
            vectors = self._model.embed([text.tokens for text, _ in group], **options)
        except NotANumberError as error:  # NaN from one text can propagate to its whole batch
            if len(group) == 1:
                group[0][1].result = build_error_result(error)
            else:
                for member in group:
                    self._embed_group([member], options)
            return
        for (text, pending_row), vector in zip(group, vectors, strict=True):
            usage = {"prompt_tokens": len(text.tokens), "dropped_tokens": text.n_dropped}
            pending_row.result = {"embedding": vector, "usage": usage}
