"""The `settings` of a /v0 request: llama-server's option names with llm-go's defaults."""

import dataclasses
from typing import Annotated, Any, Self

from pydantic import AliasChoices, Field, model_validator

from llama_cffi import sampling
from llama_cffi.sampling import Candidates, Chain, Sampler, Sampling, Setup
from llama_cffi.server.protocol import FailFastDict, FailFastList
from llama_cffi.server.sampler_fields import (
    SAMPLER_CLASSES,
    Bias,
    BiasPair,
    SamplerFields,
    build_logit_bias,
    order_samplers,
)
from llama_cffi.tokenizer import Tokenizer

_SAMPLING_FIELDS = {field.name for field in dataclasses.fields(Sampling)}
_RANDOM_SEEDS = (0, -1)

type SamplerName = Annotated[str, Field(pattern=f"^({'|'.join(SAMPLER_CLASSES)}|adaptive_p)$")]


class PredictSettings(SamplerFields):
    """A field with no default here takes the default of `Sampling`."""

    n_predict: int = Field(
        default=-1, ge=-1, validation_alias=AliasChoices("n_predict", "max_tokens")
    )
    temperature: float = 0.0
    top_k: int = 40
    top_p: float = 0.9
    min_p: float = 0.0
    typical_p: float = 1.0
    top_n_sigma: float = 0.0
    repeat_penalty: float = 1.1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    penalize_nl: bool = True
    mirostat: int = 0
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1
    seed: int = 0
    adaptive_target: float = -1.0
    adaptive_decay: float = 0.9
    samplers: FailFastList[SamplerName] | None = Field(default=None, max_length=32)
    logit_bias: FailFastList[BiasPair] | FailFastDict[str, Bias] = Field(default_factory=list)
    ignore_eos: bool = False
    grammar: str = ""
    json_schema: dict[str, Any] | None = None
    stop: FailFastList[str] | None = None  # literal strings, as in llama-server

    @model_validator(mode="before")
    @classmethod
    def _drop_no_op_settings(cls, settings: Any) -> Any:
        if not isinstance(settings, dict):
            return settings
        return cls.drop_no_op_fields(
            {name: value for name, value in settings.items() if value is not None}
        )

    @model_validator(mode="after")
    def _check_adaptive_target(self) -> Self:
        if self.adaptive_target >= 0 and (
            self.mirostat or "adaptive_p" not in (self.samplers or ())
        ):
            raise ValueError("adaptive_target requires adaptive_p in samplers, and mirostat 0")
        return self

    def build_chain(self, tokenizer: Tokenizer) -> Chain:
        settings = self.model_dump(include=_SAMPLING_FIELDS - {"logit_bias"}, exclude_none=True)
        settings |= {
            "top_k": max(self.top_k, 0),  # llama-server disables it with -1
            "top_n_sigma": max(self.top_n_sigma, 0),
            "seed": None if self.seed in _RANDOM_SEEDS else self.seed,
        }
        logit_bias = build_logit_bias(self.logit_bias, tokenizer, ignore_eos=self.ignore_eos)
        chain = Sampling(**settings, logit_bias=logit_bias).chain()
        samplers = self._order_samplers(chain.samplers)
        return Chain(
            *(samplers if self.penalize_nl else map(_exempt_newline, samplers)), seed=chain.seed
        )

    def _order_samplers(self, samplers: list[Sampler]) -> list[Sampler]:
        if self.samplers is None or self.mirostat:  # Mirostat uses a fixed order
            return samplers
        ordered = order_samplers(samplers, self.samplers)
        if "adaptive_p" in self.samplers and self.adaptive_target >= 0:
            ordered.append(sampling.AdaptiveP(self.adaptive_target, self.adaptive_decay))
        return ordered


class _NewlineExemptPenalties(sampling.Penalties):
    def start(self, setup: Setup) -> None:
        super().start(setup)
        self._newline_tokens = setup.tokenizer_for("penalize_nl").encode("\n")[-1:]

    def apply(self, candidates: Candidates) -> None:
        original_logits = candidates.by_token()[self._newline_tokens]
        super().apply(candidates)
        candidates.by_token()[self._newline_tokens] = original_logits


def _exempt_newline(sampler: Sampler) -> Sampler:
    if isinstance(sampler, sampling.Penalties):
        return _NewlineExemptPenalties(*dataclasses.astuple(sampler))
    return sampler
