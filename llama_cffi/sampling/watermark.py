"""A green-list watermark, after Kirchenbauer and others (2023), and its detector."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from llama_cffi import checks
from llama_cffi.sampling.base import MAX_SEED, Sampler
from llama_cffi.sampling.candidates import Candidates


@dataclass(frozen=True)
class Detection:
    """The result of `Watermark.detect`."""

    green: int  # pairs whose second token is in the first token's green list
    counted: int  # distinct pairs of adjacent tokens; repeats are not independent samples
    z_score: float

    @property
    def p_value(self) -> float:
        """The probability that text without the watermark has at least this z-score."""
        return math.erfc(self.z_score / math.sqrt(2)) / 2

    @property
    def watermarked(self) -> bool:
        return self.z_score > 4


class Watermark(Sampler):
    """Adds `bias` to a `fraction` of the vocabulary, derived from `key` and the previous token."""

    def __init__(self, key: int = 0, fraction: float = 0.5, bias: float = 2.0) -> None:
        self.key = checks.require_integer("key", key, 0, MAX_SEED)
        self.fraction = checks.require_number("fraction", fraction, 0.01, 0.99)
        self.bias = checks.require_number("bias", bias)
        self._previous_token: int | None = None

    def apply(self, candidates: Candidates) -> None:
        if self._previous_token is not None:
            green = self._is_green([self._previous_token], candidates.ids)
            candidates.logits += green * np.float32(self.bias)

    def observe(self, tokens: Sequence[int]) -> None:
        if tokens:
            self._previous_token = tokens[-1]

    def accept(self, token: int) -> None:
        self._previous_token = token

    def reset(self) -> None:
        self._previous_token = None

    def detect(self, tokens: Sequence[int]) -> Detection:
        """Return the test statistics for the presence of this watermark in `tokens`."""
        pairs = set(pairwise(checks.require_token_ids("tokens", tokens, checks.INT32_MAX)))
        if not pairs:
            return Detection(0, 0, 0.0)
        previous, following = zip(*pairs, strict=True)
        green = int(self._is_green(previous, np.array(following, np.int32)).sum())
        expected = len(pairs) * self.fraction
        standard_deviation = math.sqrt(expected * (1 - self.fraction))
        return Detection(green, len(pairs), (green - expected) / standard_deviation)

    def _is_green(self, previous: Sequence[int], tokens: NDArray[np.int32]) -> NDArray[np.bool_]:
        # A hash, unlike a library's random generator, gives the same lists in every version.
        key = self.key.to_bytes(8, "little")
        salts = b"".join(
            hashlib.blake2s(int(token).to_bytes(4, "little"), key=key, digest_size=4).digest()
            for token in previous
        )
        mixed = tokens.astype(np.uint32) + np.frombuffer(salts, "<u4")
        for multiplier in (0x85EBCA6B, 0xC2B2AE35):
            mixed ^= mixed >> 16
            mixed *= np.uint32(multiplier)
        green: NDArray[np.bool_] = mixed < int(self.fraction * 2**32)
        return green
