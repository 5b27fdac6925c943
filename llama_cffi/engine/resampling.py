"""Generates a request again when its finished output fails validation."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from llama_cffi.engine.request import GenerationRequest
from llama_cffi.errors import IncompleteOutputError, OutputError
from llama_cffi.results import Completion
from llama_cffi.sampling import Candidates, Sampler

MAX_ATTEMPTS = 6

type OutputValidator = Callable[[Completion], object]
"""Raises OutputError for invalid output. IncompleteOutputError is ignored."""


def derive_seed(seed: int, attempt_index: int) -> int:
    """Return the seed of an attempt. It is far from `seed`, whose neighbours other choices use."""
    return (seed + attempt_index * 0x9E3779B9) % 2**32 if attempt_index else seed


class GumbelNoise(Sampler):
    """Adds noise to the logits, which makes a greedy choice a sample at temperature 1."""

    def __init__(self, seed: int) -> None:
        self._generator = np.random.default_rng(seed)

    def apply(self, candidates: Candidates) -> None:
        logits = candidates.by_token()
        logits += self._generator.gumbel(size=len(logits))


@dataclass(eq=False)
class Resampler:
    """The attempts at one request. Validation can be slow, so never use it on the engine thread."""

    validator: OutputValidator
    # Takes the index of the attempt, and a sampler that must precede the caller's.
    create_request: Callable[[int, Sampler | None], GenerationRequest]
    _rejected_texts: list[str] = field(default_factory=list)

    def validate_output(self, completion: Completion) -> None:
        """Raise OutputError if `completion` is complete and invalid."""
        with suppress(IncompleteOutputError):
            self.validator(completion)

    def create_retry(self, completion: Completion) -> GenerationRequest | None:
        """Return the next attempt, or None if `completion` is valid. The last failure raises."""
        try:
            self.validate_output(completion)
        except OutputError as error:
            self._rejected_texts.append(completion.text)
            if (attempt_count := len(self._rejected_texts)) == MAX_ATTEMPTS:
                message = f"all {attempt_count} attempts failed; in the last, {error}"
                raise OutputError(message, error.text) from error
        else:
            return None
        # A new seed does not change greedy output. Seeded noise does, and is repeatable.
        has_repeated = len(set(self._rejected_texts)) < attempt_count
        noise = GumbelNoise(attempt_count) if has_repeated else None
        request = self.create_request(attempt_count, noise)
        request.resampler = self
        return request
