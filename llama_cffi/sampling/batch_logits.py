"""The logits of a whole batch, and the reductions that sampling and logprobs need from them."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from llama_cffi.sampling.candidates import Logits

_COLUMN_DEPTH = 64


class TopTokens(NamedTuple):
    """One row for each requested row of logits, sorted by descending logit."""

    ids: NDArray[np.intp]
    logits: Logits


class BatchLogits(Protocol):
    """Valid until the next batch runs."""

    @property
    def has_nan(self) -> bool: ...

    def get_row(self, row: int) -> Logits:
        """Return the logits of the whole vocabulary. A sampler may then modify them."""

    def find_top_tokens(self, rows: Sequence[int], count: int) -> TopTokens:
        """Return `count` tokens for each of `rows`, or all tokens if there are fewer."""

    def compute_log_sum_exp(self, row: int, max_logit: float) -> float: ...


class HostLogits:
    def __init__(self, logits: Logits) -> None:
        self.logits = logits

    @property
    def has_nan(self) -> bool:
        # NaN in a hidden state reaches every logit of its row.
        return len(self.logits) > 0 and math.isnan(self.logits[:, 0].max())

    def get_row(self, row: int) -> Logits:
        logits: Logits = self.logits[row]
        return logits

    def find_top_tokens(self, rows: Sequence[int], count: int) -> TopTokens:
        return find_top_tokens([self.logits[row] for row in rows], count)

    def compute_log_sum_exp(self, row: int, max_logit: float) -> float:
        if abs(max_logit) < 60:  # float32 cannot overflow, so the subtraction is not needed
            return math.log(np.exp(self.logits[row]).sum())
        return max_logit + math.log(np.exp(self.logits[row] - max_logit).sum())


def find_top_tokens(rows: Sequence[Logits], count: int) -> TopTokens:
    """Return the `count` highest logits of each row. NaN counts as the highest."""
    count = min(count, len(rows[0]))
    ids, logits = np.empty((len(rows), count), np.intp), np.empty((len(rows), count), np.float32)
    for index, row in enumerate(rows):  # one at a time, so that the row stays in the CPU's cache
        ids[index] = top_ids = row.argmax() if count == 1 else _find_top_ids(row, count)
        logits[index] = row[top_ids]
    return TopTokens(ids, logits)


def _find_top_ids(row: Logits, count: int) -> NDArray[np.intp]:
    """Return the ids in order of descending logit, and of ascending id among equal logits."""
    column_count = len(row) // _COLUMN_DEPTH
    if column_count >= 4 * count:
        # At least `count` logits reach the count-th highest column maximum, and few others do.
        values = row[: column_count * _COLUMN_DEPTH].reshape(_COLUMN_DEPTH, -1).max(axis=0)
    else:
        values = row.copy()
    values.partition(-count)
    if math.isnan(values[-count:].max()):
        return row.argsort()[::-1][:count]
    (ids,) = (row >= values[-count]).nonzero()
    return ids[(-row[ids]).argsort(kind="stable")[:count]]
