"""Logits that stay on the device, which returns only the top tokens of each row."""

import math
from collections.abc import Sequence

import numpy as np

from llama_cffi._native import Handle, ffi, lib
from llama_cffi.errors import InferenceError
from llama_cffi.sampling.batch_logits import TopTokens, find_top_tokens
from llama_cffi.sampling.candidates import Logits

# Enough for the default top_k after penalties on the last 64 tokens.
DEVICE_TOP_K = 128


class DeviceLogits:
    """`top_k` is the context's `shim_top_k`, and the batch must have been one micro-batch."""

    def __init__(self, top_k: Handle, row_count: int, n_vocab: int) -> None:
        self._top_k, self._n_vocab = top_k, n_vocab
        shape = row_count, min(DEVICE_TOP_K, n_vocab)
        ids, (logits, probabilities) = np.empty(shape, np.int32), np.empty((2, *shape), np.float32)
        outputs = [ffi.from_buffer("float[]", each) for each in (logits, probabilities)]
        with top_k.borrow() as pointer:
            if not lib.shim_read_top_k(
                pointer, row_count, ffi.from_buffer("int32_t[]", ids), *outputs
            ):
                raise InferenceError(f"cannot read {row_count} rows of logits from the device")
        order = np.lexsort((ids, -logits))  # a backend returns equal logits in any order
        self._ids = np.take_along_axis(ids, order, axis=1).astype(np.intp)
        self._logits = np.take_along_axis(logits, order, axis=1)
        self._max_probabilities: list[float] = probabilities.max(axis=1).tolist()
        self._fetched_rows: dict[int, Logits] = {}

    @property
    def has_nan(self) -> bool:
        return math.isnan(sum(self._max_probabilities))

    def get_row(self, row: int) -> Logits:
        if row not in self._fetched_rows:
            logits = np.empty(self._n_vocab, np.float32)
            data = ffi.from_buffer("float[]", logits)
            with self._top_k.borrow() as pointer:
                if not lib.shim_read_logits(pointer, row, data, self._n_vocab):
                    raise InferenceError(f"cannot read row {row} of the logits from the device")
            self._fetched_rows[row] = logits
        return self._fetched_rows[row]

    def find_top_tokens(self, rows: Sequence[int], count: int) -> TopTokens:
        if min(count, self._n_vocab) > self._ids.shape[1]:
            return find_top_tokens([self.get_row(row) for row in rows], count)
        return TopTokens(self._ids[rows, :count], self._logits[rows, :count])

    def compute_log_sum_exp(self, row: int, max_logit: float) -> float:
        return max_logit - math.log(self._max_probabilities[row])
