"""The `Sampler` interface."""

import copy
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from llama_cffi.errors import ArgumentError
from llama_cffi.sampling.candidates import Candidates
from llama_cffi.tokenizer import Tokenizer

MAX_SEED = 2**64 - 1


def generate_seed() -> int:
    return random.SystemRandom().getrandbits(32)


@dataclass(frozen=True)
class Setup:
    """The per-request values that `Sampler.start` receives."""

    seed: int = field(default_factory=generate_seed)
    tokenizer: Tokenizer | None = None

    def tokenizer_for(self, purpose: str) -> Tokenizer:
        """Return the tokenizer, or raise an ArgumentError that says `purpose` requires one."""
        if self.tokenizer is None:
            raise ArgumentError(f"{purpose} needs a vocabulary: pass tokenizer= to Chain")
        return self.tokenizer


class Sampler:
    """Base class of samplers. Implement `apply`; the other methods are for stateful samplers."""

    _is_builtin = False  # built-in samplers keep no reference to the candidates' arrays

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        cls._is_builtin = cls.__module__.startswith("llama_cffi.")

    def apply(self, candidates: Candidates) -> None:
        """Modify the candidates' logits, filter the candidates, or select one."""
        raise NotImplementedError

    def start(self, setup: Setup) -> None:
        """Initialize the request's copy of the sampler. Called before any other method."""

    def observe(self, tokens: Sequence[int]) -> None:
        """Record tokens that were not generated: the prompt, and any appended to it later."""

    def accept(self, token: int) -> None:
        """Record a generated token. Called once for each."""

    def forced(self) -> Sequence[int]:
        """Return the tokens that must come next. They may be accepted without calling `apply`."""
        return ()

    def reset(self) -> None:
        """Clear the token history."""

    def _precompute(self) -> None:
        """Do work that the next `apply` needs, while the device computes its logits."""

    def copy(self) -> Self:
        """Return an independent copy. Called once for each request."""
        return copy.deepcopy(self)
