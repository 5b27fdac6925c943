"""Samplers that operate on the dense logits row, where NumPy is faster than llama.cpp."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from llama_cffi import checks
from llama_cffi.errors import SamplingError
from llama_cffi.sampling.base import Sampler, Setup
from llama_cffi.sampling.candidates import Candidates, Logits

type ProcessorFunction = Callable[[list[int], Logits], ArrayLike | None]


class Greedy(Sampler):
    """Selects the token with the highest logit."""

    def apply(self, candidates: Candidates) -> None:
        candidates.highest_logit()
        candidates.select(int(candidates.by_token().argmax()))


class LogitBias(Sampler):
    """Adds a bias to the logits of the given tokens. A bias of -inf bans a token."""

    def __init__(self, bias: Mapping[int, float]) -> None:
        if not isinstance(bias, Mapping):
            raise checks.make_type_error("logit_bias", "a mapping of token ids to numbers", bias)
        self._tokens = [checks.require_integer("a token id in logit_bias", token) for token in bias]
        values = [
            checks.require_number("a value in logit_bias", v, -math.inf) for v in bias.values()
        ]
        self._biases = np.array(values)

    def start(self, setup: Setup) -> None:
        if setup.tokenizer:
            checks.require_token_ids("logit_bias", self._tokens, setup.tokenizer.n_vocab)

    def apply(self, candidates: Candidates) -> None:
        tokens = checks.require_token_ids("logit_bias", self._tokens, candidates.n_vocab)
        with np.errstate(over="ignore"):  # float32 overflow to -inf bans the token
            candidates.by_token()[tokens] += self._biases


class Processor(Sampler):
    """Calls `function(tokens, logits)`, which modifies the logits in place or returns new ones."""

    def __init__(self, function: ProcessorFunction) -> None:
        if not callable(function) or isinstance(function, type):
            raise checks.make_type_error(
                "a processor", "a function or a Sampler instance", function
            )
        self.function = function
        self._tokens: list[int] = []

    def apply(self, candidates: Candidates) -> None:
        logits = candidates.by_token()
        private_logits = logits.copy()  # the function can store it
        result = self.function(self._tokens.copy(), private_logits)
        new_logits = private_logits if result is None else np.asarray(result)
        # A boolean mask would convert to logits of 0 and 1, which masks nothing.
        if new_logits.shape != logits.shape or new_logits.dtype == bool:
            raise SamplingError(
                f"a processor returned shape {new_logits.shape} and dtype {new_logits.dtype}; "
                f"it must return None or numeric logits of shape {logits.shape}"
            )
        logits[:] = new_logits

    def observe(self, tokens: Sequence[int]) -> None:
        self._tokens += tokens

    def accept(self, token: int) -> None:
        self._tokens.append(token)

    def reset(self) -> None:
        self._tokens = []

    def __deepcopy__(self, memo: object) -> Self:
        duplicate = copy.copy(self)  # requests share the user's function object
        duplicate._tokens = self._tokens.copy()
        return duplicate
