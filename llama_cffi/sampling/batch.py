"""Samples many rows at once in NumPy, for the `Sampling` fields that need only the top tokens.

The filters, their order and the random stream are those of `Sampling.chain()`, so the two paths
choose the same token for a seed, apart from rounding.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Self

import numpy as np
from numpy.random import RandomState
from numpy.typing import NDArray

from llama_cffi import checks
from llama_cffi.errors import SamplingError
from llama_cffi.sampling.batch_logits import BatchLogits, TopTokens, find_top_tokens
from llama_cffi.sampling.builtin import MIN_TEMPERATURE
from llama_cffi.sampling.candidates import Logits, check_max_logit
from llama_cffi.sampling.native import to_native_seed
from llama_cffi.sampling.settings import Sampling

_LARGEST_TOP_K = 1024
_RANDOM_BLOCK_SIZE = 128


class BatchedSampler:
    """One request's parameters and random stream, for `sample_rows`."""

    def __init__(self, sampling: Sampling, seed: int, bias: Mapping[int, float]) -> None:
        self.is_greedy = sampling.temperature < MIN_TEMPERATURE
        self.top_k = 1 if self.is_greedy else sampling.top_k
        self.filters = (
            self.top_k,
            sampling.top_p if sampling.top_p < 1 else math.inf,
            sampling.min_p,
            1 if self.is_greedy else sampling.temperature,
        )
        self._sampling = sampling
        self._seed = seed
        self._generator: RandomState | None = None
        self._random_numbers: list[float] = []
        penalties = sampling.repeat_penalty, sampling.presence_penalty, sampling.frequency_penalty
        self._history_length = sampling.repeat_last_n if penalties != (1, 0, 0) else 0
        self._bias = dict(bias)
        self.has_adjustments = bool(bias or self._history_length)
        self._can_raise_logits = max(bias.values(), default=0) > 0 or bool(
            self._history_length and (penalties[0] < 1 or min(penalties) < 0)
        )
        # Each lowered token can displace one of the top tokens.
        self.candidate_count = self.top_k + min(len(bias) + self._history_length, 64)

    @classmethod
    def from_sampling(
        cls, sampling: Sampling, seed: int, n_vocab: int, banned_tokens: Sequence[int]
    ) -> Self | None:
        """Return None if `sampling` needs the per-row path."""
        needs_all_tokens = sampling.temperature != 0 and (
            not 0 < sampling.top_k <= _LARGEST_TOP_K
            or sampling.typical_p < 1
            or sampling.top_n_sigma
            or sampling.xtc_probability
            or sampling.dynatemp_range
            or sampling.mirostat
        )
        if needs_all_tokens or sampling.processors or sampling.dry_multiplier:
            return None
        tokens = checks.require_token_ids("logit_bias", list(sampling.logit_bias), n_vocab)
        bias = dict(zip(tokens, map(float, sampling.logit_bias.values()), strict=True))
        return cls(sampling, seed, bias | dict.fromkeys(banned_tokens, -math.inf))

    def draw_random_number(self) -> float:
        if self.is_greedy:
            return 0.0
        if not self._random_numbers:
            # std::uniform_real_distribution<double> on std::mt19937, which llama.cpp uses.
            self._generator = self._generator or RandomState(to_native_seed(self._seed))
            words = self._generator.randint(2**32, size=(_RANDOM_BLOCK_SIZE, 2), dtype=np.uint32)
            self._random_numbers = (words[::-1] @ [2.0**-64, 2.0**-32]).tolist()
        return self._random_numbers.pop()

    def adjust_top_tokens(
        self, top: TopTokens, index: int, logits: BatchLogits, row: int, tokens: list[int]
    ) -> None:
        """Apply the bias and the penalties to row `index` of `top`, which is `row` of `logits`."""
        counts = self._count_recent_tokens(tokens)
        ids, values = top.ids[index], top.logits[index]
        if not self._can_raise_logits:
            id_list = ids.tolist()
            if self._bias.keys().isdisjoint(id_list) and counts.keys().isdisjoint(id_list):
                return
        if self._can_raise_logits or (
            len(ids) - self._adjust_logits(id_list, values, counts) < self.top_k
        ):  # a token outside `top` can be in the result
            adjusted_ids = list(self._bias.keys() | counts.keys())
            all_logits = logits.get_row(row).copy()
            adjusted_logits = all_logits[adjusted_ids]
            self._adjust_logits(adjusted_ids, adjusted_logits, counts)
            all_logits[adjusted_ids] = adjusted_logits
            (ids[:],), (values[:],) = find_top_tokens([all_logits], len(ids))
        else:
            order = (-values).argsort(kind="stable")
            ids[:], values[:] = ids[order], values[order]

    def _count_recent_tokens(self, tokens: list[int]) -> dict[int, int]:
        counts: dict[int, int] = {}
        if length := self._history_length:
            recent = tokens[-length:]
            if min(recent) < 0:  # media
                recent = [token for token in tokens if token >= 0][-length:]
            for token in recent:
                counts[token] = counts.get(token, 0) + 1
        return counts

    def _adjust_logits(self, ids: list[int], logits: Logits, counts: Mapping[int, int]) -> int:
        """Modify `logits` in place, and return how many of them were affected."""
        sampling, bias = self._sampling, self._bias
        indexes = [index for index, token in enumerate(ids) if token in counts or token in bias]
        values = []
        for index, logit in zip(indexes, logits[indexes].tolist(), strict=True):
            logit += bias.get(ids[index], 0)
            if count := counts.get(ids[index]):
                penalty = sampling.repeat_penalty
                logit = logit * penalty if logit <= 0 else logit / penalty
                logit -= count * sampling.frequency_penalty + sampling.presence_penalty
            values.append(logit)
        with np.errstate(over="ignore"):  # float32 overflow to -inf bans the token
            logits[indexes] = values
        return len(indexes)


def sample_rows(top: TopTokens, samplers: Sequence[BatchedSampler]) -> list[int | SamplingError]:
    """Return a token for each row of `top`, or the error of a row that has none to choose."""
    max_logits = top.logits[:, :1]
    if all(sampler.is_greedy for sampler in samplers):
        chosen = top.ids[:, 0]
    elif len(samplers) == 1:
        chosen = top.ids[:, _choose_index(top.logits[0].tolist(), samplers[0])]
    else:
        with np.errstate(invalid="ignore", over="ignore"):
            indexes = _choose_indexes(top.logits - max_logits, samplers)
        chosen = top.ids[np.arange(len(samplers)), indexes]
    tokens: list[int | SamplingError] = chosen.tolist()
    for index, max_logit in enumerate(max_logits.ravel().tolist()):
        if not math.isfinite(max_logit):
            try:
                check_max_logit(max_logit)
            except SamplingError as error:
                tokens[index] = error
    return tokens


def _choose_index(logits: list[float], sampler: BatchedSampler) -> int:
    """`_choose_indexes` for one row, where NumPy's calls would cost more than the arithmetic."""
    top_k, top_p, min_p, temperature = sampler.filters
    if not math.isfinite(max_logit := logits[0]):
        return 0
    weights = [math.exp(logit - max_logit) for logit in logits[:top_k]]
    cumulative = list(accumulate(weights))
    count = bisect_left(cumulative, top_p * cumulative[-1]) + 1
    kept = (weight ** (1 / temperature) for weight in weights[:count] if weight >= min_p)
    cumulative = list(accumulate(kept))
    return bisect_left(cumulative, sampler.draw_random_number() * cumulative[-1])


def _choose_indexes(logits: Logits, samplers: Sequence[BatchedSampler]) -> NDArray[np.intp]:
    """Apply top-k, top-p, min-p and temperature to sorted logits whose maximum is 0, and sample."""
    parameters = np.array([(*each.filters, each.draw_random_number()) for each in samplers])
    top_k, top_p, min_p, temperature, random_numbers = parameters.T[:, :, None]
    is_kept = np.arange(logits.shape[1]) < top_k
    weights = np.exp(logits, dtype=np.float64) * is_kept
    cumulative = weights.cumsum(axis=1)
    is_kept &= cumulative - weights < top_p * cumulative[:, -1:]
    is_kept &= weights >= min_p
    is_kept[:, 0] = True
    cumulative = (np.exp(logits / temperature) * is_kept).cumsum(axis=1)
    indexes: NDArray[np.intp] = (cumulative >= random_numbers * cumulative[:, -1:]).argmax(axis=1)
    return indexes
