"""The `parameters` of a TGI request, and the sampler chain that they configure."""

from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from llama_cffi import checks, sampling
from llama_cffi.engine.input_processor import GenerateOptions
from llama_cffi.sampling import Candidates, Chain, Sampler, Setup
from llama_cffi.sampling.base import MAX_SEED
from llama_cffi.sampling.builtin import MAX_LAST_N
from llama_cffi.server.protocol import FailFastList, RequestBody
from llama_cffi.stops import MAX_STOPS

MAX_BEST_OF = 16
MAX_TOP_N_TOKENS = 32


class TgiGrammar(RequestBody):
    type: Literal["regex", "json", "json_object", "json_schema"]
    value: str | dict[str, Any]

    @model_validator(mode="after")
    def _check_value(self) -> Self:
        if self.type == "regex" and not isinstance(self.value, str):
            raise ValueError("value must be a string when type is regex")
        has_schema = isinstance(self.value, dict) and isinstance(
            self.value.get("schema"), dict | str
        )
        if self.type == "json_schema" and not has_schema:
            raise ValueError("value must be an object with a schema key when type is json_schema")
        return self

    def build_options(self) -> GenerateOptions:
        if self.type == "regex":
            return {"regex": str(self.value)}
        if self.type == "json_schema" and isinstance(self.value, dict):
            return {"schema": self.value["schema"]}
        return {"schema": self.value}


class TgiParameters(RequestBody):
    """A null value is equivalent to an omitted key."""

    max_new_tokens: int | None = Field(default=None, gt=0, le=checks.INT32_MAX)
    do_sample: bool | None = None
    temperature: float | None = Field(default=None, gt=0)
    top_k: int | None = Field(default=None, gt=0)
    top_p: float | None = Field(default=None, gt=0, lt=1)
    typical_p: float | None = Field(default=None, gt=0, lt=1)
    repetition_penalty: float | None = Field(default=None, gt=0)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    seed: int | None = Field(default=None, ge=0, le=MAX_SEED)
    watermark: bool | None = None
    stop: FailFastList[str] | None = Field(default=None, max_length=MAX_STOPS)
    truncate: int | None = Field(default=None, gt=0)
    return_full_text: bool | None = None
    best_of: int | None = Field(default=None, gt=0, le=MAX_BEST_OF)
    details: bool | None = None
    decoder_input_details: bool | None = None
    top_n_tokens: int | None = Field(default=None, ge=0, le=MAX_TOP_N_TOKENS)
    grammar: TgiGrammar | None = None
    adapter_id: str | None = None

    @model_validator(mode="after")
    def _check_best_of(self) -> Self:
        if self.sequence_count > 1 and not self.is_sampling:
            raise ValueError("best_of above 1 needs sampling; set do_sample")
        if self.sequence_count > 1 and self.seed is not None:
            raise ValueError("best_of above 1 cannot be combined with seed")
        return self

    @property
    def sequence_count(self) -> int:
        return self.best_of or 1

    @property
    def is_sampling(self) -> bool:
        has_truncation = self.top_k or self.top_p or self.typical_p
        return bool(self.do_sample or has_truncation or self.temperature not in (None, 1))

    @property
    def includes_details(self) -> bool:
        return bool(self.details or self.decoder_input_details)

    def build_chain(self, n_ctx: int) -> Chain:
        """Return the samplers in TGI's order, which applies temperature before truncation."""
        repetition, temperature = self.repetition_penalty or 1, self.temperature or 1
        samplers = [
            self.watermark and sampling.Watermark(),
            repetition != 1 and sampling.Penalties(repetition, last_n=min(n_ctx, MAX_LAST_N)),
            self.frequency_penalty and RelativeFrequencyPenalty(self.frequency_penalty),
            temperature != 1 and sampling.Temperature(temperature),
            self.top_k and sampling.TopK(self.top_k),
            self.top_p and sampling.TopP(self.top_p),
            self.typical_p and sampling.Typical(self.typical_p),
            not self.is_sampling and sampling.Greedy(),
        ]
        return Chain(*(item for item in samplers if isinstance(item, Sampler)), seed=self.seed)


class RelativeFrequencyPenalty(Sampler):
    """TGI's frequency penalty, which scales with a token's count divided by the text's length."""

    def __init__(self, penalty: float) -> None:
        self._penalty = penalty

    def start(self, setup: Setup) -> None:
        self._counts = np.zeros(setup.tokenizer_for("frequency_penalty").n_vocab, np.float32)

    def apply(self, candidates: Candidates) -> None:
        candidates.by_token()[:] -= self._counts * (self._penalty / self._counts.sum())

    def observe(self, tokens: Sequence[int]) -> None:
        np.add.at(self._counts, np.array(tokens, np.intp), 1)

    def accept(self, token: int) -> None:
        self._counts[token] += 1
