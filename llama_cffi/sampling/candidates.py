"""The candidate tokens of one sampling step."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from llama_cffi import checks
from llama_cffi._native import Pointer, ffi, lib
from llama_cffi.errors import ArgumentError, SamplingError

type Logits = NDArray[np.float32]

_TOKEN_DATA = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


class Candidates:
    """Token ids with their logits. Samplers modify the logits, filter the tokens or select one.

    Initially it is the whole vocabulary in id order, backed by the given array. After filtering it
    is a subset in any order: `logits[i]` is the logit of token `ids[i]`.
    """

    def __init__(self, logits: ArrayLike, *, copy: bool = False) -> None:
        try:
            self._row: Logits = np.array(logits, np.float32, copy=copy or None, order="C")
        except TypeError, ValueError:
            raise checks.make_type_error("logits", "an array of numbers", logits) from None
        if self._row.ndim != 1 or not self._row.size:
            raise ArgumentError(
                f"logits must be one row of numbers, not of shape {self._row.shape}"
            )
        self._table: NDArray[Any] | None = None  # llama_token_data records, for native samplers
        self._is_sorted = False
        self._selected: int | None = None
        self._can_reuse_row = True

    def __len__(self) -> int:
        return len(self._row if self._table is None else self._table)

    @property
    def n_vocab(self) -> int:
        return len(self._row)

    @property
    def ids(self) -> NDArray[np.int32]:
        ids = np.arange(self.n_vocab, dtype=np.int32) if self._table is None else self._table["id"]
        ids.flags.writeable = False
        return ids

    @property
    def logits(self) -> Logits:
        self._is_sorted = False  # the caller can modify the array
        return self._row if self._table is None else self._table["logit"]

    @logits.setter
    def logits(self, values: ArrayLike) -> None:
        self.logits[:] = values

    @property
    def selected(self) -> int | None:
        """The token that a sampler has selected, or None."""
        return self._selected

    def select(self, token: int) -> None:
        """Select `token` as the result of this step. Later samplers are skipped."""
        self._selected = checks.require_integer("the selected token", token, 0, self.n_vocab - 1)

    def keep(self, which: ArrayLike) -> None:
        """Keep only the candidates that `which` selects: a boolean mask, or indices into `ids`."""
        index = np.ravel(which)
        self._table = self._get_table()[index if index.size else slice(0)]
        self._is_sorted = False

    def prefilter_top_k(self, k: int) -> None:
        """Remove, without sorting, most of the tokens that cannot be in the top `k`."""
        column_count = max(256, 4 * k)
        if self._table is not None or self.n_vocab < 8 * column_count or not k:
            return
        # At least k logits are >= the k-th largest column maximum. NaN is kept, and raises later.
        maxima = (
            self._row[: self.n_vocab // column_count * column_count]
            .reshape(-1, column_count)
            .max(0)
        )
        maxima.partition(-k)
        self._table = self._get_table(min_logit=maxima.item(-k)).copy()  # frees unused capacity

    def by_token(self) -> Logits:
        """Return the whole vocabulary's logits, indexed by token id. Removed tokens are -inf."""
        if self._table is not None:
            if not self._can_reuse_row:
                self._row = np.empty_like(self._row)
            self._row.fill(-np.inf)
            self._row[self._table["id"]] = self._table["logit"]
            self._table, self._is_sorted = None, False
        return self._row

    def probabilities(self) -> Logits:
        """Return the softmax of `logits`."""
        weights: Logits = np.exp(self.logits - self.highest_logit())
        weights /= weights.sum()
        return weights

    def highest_logit(self) -> float:
        """Return the maximum logit. Raise SamplingError if it is NaN or infinite."""
        logits = self._row if self._table is None else self._table["logit"]
        return check_max_logit(float(logits.max(initial=-np.inf)))

    @contextmanager
    def raw(self) -> Iterator[Pointer]:
        """Yield a `llama_token_data_array *`, and read its changes back after the block."""
        # Sorting NaN is undefined in llama.cpp, and it would silently select a masked token.
        self.highest_logit()
        table = self._get_table()
        data = ffi.from_buffer("llama_token_data[]", table)
        array = ffi.new("llama_token_data_array *", [data, len(table), -1, self._is_sorted])
        yield array
        start = array.data - data
        self._table, self._is_sorted = table[start : start + array.size], array.sorted
        if array.selected >= 0:
            self._selected = array.data[array.selected].id

    def _get_table(self, min_logit: float = -math.inf) -> NDArray[Any]:
        if self._table is None:
            table = np.empty(self.n_vocab, _TOKEN_DATA)
            data = ffi.from_buffer("llama_token_data[]", table)
            row = ffi.from_buffer("float[]", self._row)
            self._table = table[: lib.shim_fill_candidates(data, row, len(row), min_logit)]
        return self._table


def check_max_logit(max_logit: float) -> float:
    """Return `max_logit`, or raise SamplingError if it is NaN or infinite."""
    if max_logit == -math.inf:
        raise SamplingError("every token is masked: all logits are -inf")
    if not math.isfinite(max_logit):
        raise SamplingError(f"the logits contain {'NaN' if math.isnan(max_logit) else 'infinity'}")
    return max_logit


def apply_to_copy(apply: Callable[[Candidates], None], candidates: Candidates) -> None:
    """Call `apply` on a private copy of `candidates`, and copy its changes back.

    `apply` can then store its arrays: neither a later sampler nor the next batch overwrites them.
    """
    row, table = candidates._row, candidates._table
    private = Candidates(row.copy() if table is None else np.empty_like(row))
    private._table = None if table is None else table.copy()
    private._is_sorted, private._can_reuse_row = candidates._is_sorted, False
    apply(private)
    if private._table is None:
        row[:] = private._row
    candidates._table = None if private._table is None else private._table.copy()
    candidates._is_sorted, candidates._selected = private._is_sorted, private._selected
