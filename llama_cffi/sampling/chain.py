"""Sequential composition of samplers."""

import copy
from collections.abc import Sequence
from typing import Self

from numpy.typing import ArrayLike

from llama_cffi import checks
from llama_cffi.errors import ArgumentError
from llama_cffi.sampling.base import MAX_SEED, Sampler, Setup, generate_seed
from llama_cffi.sampling.builtin import Random
from llama_cffi.sampling.candidates import Candidates, Logits, apply_to_copy
from llama_cffi.sampling.numpy_samplers import Processor, ProcessorFunction
from llama_cffi.tokenizer import Tokenizer


class Chain(Sampler):
    """Applies samplers, or plain functions, in order until one selects a token.

    If none does, the token is sampled from the remaining candidates. `tokenizer` supplies the
    vocabulary to the samplers that need one when the chain is used without a model.
    """

    def __init__(
        self,
        *samplers: Sampler | ProcessorFunction,
        seed: int | None = None,
        tokenizer: Tokenizer | None = None,
    ) -> None:
        self.samplers = [
            sampler if isinstance(sampler, Sampler) else Processor(sampler) for sampler in samplers
        ]
        seeds = {sampler.seed for sampler in self.samplers if isinstance(sampler, Chain)}
        seeds.add(None if seed is None else checks.require_integer("seed", seed, 0, MAX_SEED))
        seeds.discard(None)
        if len(seeds) > 1:
            raise ArgumentError(f"a Chain and its nested chains have different seeds: {seeds}")
        self.seed: int | None = seeds.pop() if seeds else None
        self._tokenizer = tokenizer
        self._fallback_sampler = Random()
        self._is_started = False

    def sample(self, logits: ArrayLike) -> int:
        """Sample, accept and return a token. `logits` is not modified."""
        token = self.choose(Candidates(logits, copy=True))
        self.accept(token)
        return token

    def transform(self, logits: ArrayLike) -> Logits:
        """Return a copy of `logits` after applying the samplers. Removed tokens are -inf."""
        candidates = Candidates(logits, copy=True)
        self.apply(candidates)
        return candidates.by_token()

    def choose(self, candidates: Candidates) -> int:
        """Apply the samplers to `candidates` and return the selected token, not yet accepted."""
        self.apply(candidates)
        if candidates.selected is None:
            self._fallback_sampler.apply(candidates)
        assert candidates.selected is not None
        return candidates.selected

    def start(self, setup: Setup) -> None:
        self._is_started = True
        for sampler in (*self.samplers, self._fallback_sampler):
            sampler.start(setup)

    def apply(self, candidates: Candidates) -> None:
        for sampler in self._get_started_samplers():
            if candidates.selected is not None:
                break
            if sampler._is_builtin:
                sampler.apply(candidates)
            else:
                apply_to_copy(sampler.apply, candidates)

    def observe(self, tokens: Sequence[int]) -> None:
        for sampler in self._get_started_samplers():
            sampler.observe(tokens)

    def accept(self, token: int) -> None:
        for sampler in self._get_started_samplers():
            sampler.accept(token)

    def forced(self) -> Sequence[int]:
        return next(filter(len, (sampler.forced() for sampler in self._get_started_samplers())), ())

    def reset(self) -> None:
        for sampler in (*self.samplers, self._fallback_sampler):
            sampler.reset()

    def _precompute(self) -> None:
        for sampler in self.samplers:
            sampler._precompute()

    def __deepcopy__(self, memo: object) -> Self:
        duplicate = copy.copy(self)
        duplicate.samplers = [sampler.copy() for sampler in self.samplers]
        duplicate._fallback_sampler = self._fallback_sampler.copy()
        return duplicate

    def _get_started_samplers(self) -> list[Sampler]:
        if not self._is_started:
            self.start(Setup(generate_seed() if self.seed is None else self.seed, self._tokenizer))
        return self.samplers
