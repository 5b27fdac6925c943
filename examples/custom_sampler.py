"""Two ways to write a sampler. Usage: python custom_sampler.py [MODEL]"""

import sys

import numpy as np

from llama_cffi import Model
from llama_cffi.sampling import Candidates, Chain, Sampler, Temperature, TopK


class NoRepeatedBigrams(Sampler):
    """Bans every token that would repeat a bigram."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.previous: int | None = None
        self.successors: dict[int | None, list[int]] = {}

    def apply(self, candidates: Candidates) -> None:
        candidates.keep(~np.isin(candidates.ids, self.successors.get(self.previous, [])))

    def accept(self, token: int) -> None:
        self.successors.setdefault(self.previous, []).append(token)
        self.previous = token


with Model(*sys.argv[1:2]) as model:
    contains_e = [b"e" in model.tokenizer.piece(token).lower() for token in range(model.n_vocab)]
    banned_tokens = np.flatnonzero(contains_e)

    def ban_letter_e(tokens: list[int], logits: np.ndarray) -> None:
        logits[banned_tokens] = -np.inf

    chain = Chain(ban_letter_e, TopK(40), NoRepeatedBigrams(), Temperature(0.7), seed=1)
    print(model.generate("A short story:", chain, max_tokens=24).text)
