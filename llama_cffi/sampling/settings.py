"""Sampling parameters, with llama-server's names and defaults."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from llama_cffi import checks
from llama_cffi.sampling import builtin
from llama_cffi.sampling.base import Sampler
from llama_cffi.sampling.chain import Chain
from llama_cffi.sampling.default_values import DefaultDict, DefaultValue, mark_defaults
from llama_cffi.sampling.numpy_samplers import Greedy, LogitBias, ProcessorFunction

# Maps the GGUF metadata keys under "general.sampling." to fields of Sampling.
_FIELDS_BY_METADATA_KEY = {
    "temp": "temperature",
    "penalty_last_n": "repeat_last_n",
    "penalty_repeat": "repeat_penalty",
    **{name: name for name in ("top_k", "top_p", "min_p", "xtc_probability", "xtc_threshold")},
    **{name: name for name in ("mirostat", "mirostat_tau", "mirostat_eta")},
}


@dataclass(frozen=True, kw_only=True)
@mark_defaults
class Sampling:
    """Sampling parameters. `temperature=0` is greedy; `seed=None` draws a random seed.

    In a request, the fields that were not given take their values from `model.default_sampling`.
    """

    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    typical_p: float = 1.0
    top_n_sigma: float = 0.0
    repeat_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repeat_last_n: int = 64
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = 64
    dry_sequence_breakers: Sequence[str] = builtin.DRY_BREAKERS
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    dynatemp_range: float = 0.0
    dynatemp_exponent: float = 1.0
    mirostat: int = 0
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1
    logit_bias: Mapping[int, float] = field(default_factory=DefaultDict, hash=False)
    processors: Sequence[Sampler | ProcessorFunction] = ()
    seed: int | None = None

    def __post_init__(self) -> None:
        # Copy the containers, so that the caller's later mutations have no effect.
        for name, item_type in (("processors", "functions"), ("dry_sequence_breakers", "strings")):
            if self._is_given(name):
                items = checks.require_list(name, getattr(self, name), item_type)
                object.__setattr__(self, name, tuple(items))
        self.chain()  # each sampler validates its own arguments
        if self._is_given("logit_bias"):
            object.__setattr__(self, "logit_bias", dict(self.logit_bias))

    @classmethod
    def recommended(cls, metadata: Mapping[str, str]) -> Self:
        """Return the defaults, overridden by the valid values in a model's GGUF `metadata`."""
        sampling = cls()
        for key, name in _FIELDS_BY_METADATA_KEY.items():
            with suppress(KeyError, ValueError):
                text = metadata[f"general.sampling.{key}"]
                value: Any = int(text) if isinstance(getattr(cls, name), int) else float(text)
                if name == "top_k":
                    value = max(value, 0)  # llama.cpp also disables top-k for a negative value
                sampling = replace(sampling, **{name: value})
        return sampling

    def with_defaults(self, defaults: Sampling) -> Self:
        """Return these parameters, with each field that was not given taken from `defaults`."""
        inherited = {
            name: getattr(defaults, name)
            for name in _FIELD_NAMES
            if defaults._is_given(name) and not self._is_given(name)
        }
        return replace(self, **inherited) if inherited else self

    def chain(self) -> Chain:
        """Return the samplers for these parameters in llama-server's order, without the no-ops."""
        penalties = builtin.Penalties(
            self.repeat_penalty, self.presence_penalty, self.frequency_penalty, self.repeat_last_n
        )
        dry = builtin.Dry(
            self.dry_multiplier,
            self.dry_base,
            self.dry_allowed_length,
            self.dry_penalty_last_n,
            self.dry_sequence_breakers,
        )
        return Chain(
            *_filter_enabled((LogitBias(self.logit_bias), bool(self.logit_bias))),
            *self.processors,
            *_filter_enabled(
                (
                    penalties,
                    (penalties.repeat, penalties.presence, penalties.frequency) != (1, 0, 0),
                ),
                (dry, dry.multiplier > 0),
            ),
            *self._build_final_samplers(),
            seed=self.seed,
        )

    def _is_given(self, name: str) -> bool:
        value = getattr(self, name)
        if isinstance(value, DefaultValue):
            # It can be another field's default, or the empty logit_bias after a mutation.
            return bool(value != getattr(Sampling, name, {}))
        return value is not None or name != "seed"

    def _build_final_samplers(self) -> list[Sampler]:
        temperature = builtin.Temperature(
            self.temperature, self.dynatemp_range, self.dynatemp_exponent
        )
        truncations = _filter_enabled(
            (builtin.TopNSigma(self.top_n_sigma), self.top_n_sigma > 0),
            (builtin.TopK(self.top_k), self.top_k > 0),
            (builtin.Typical(self.typical_p), self.typical_p < 1),
            (builtin.TopP(self.top_p), self.top_p < 1),
            (builtin.MinP(self.min_p), self.min_p > 0),
            (builtin.Xtc(self.xtc_probability, self.xtc_threshold), self.xtc_probability > 0),
        )
        version = checks.require_integer("mirostat", self.mirostat, 0, 2)
        mirostat = (builtin.Mirostat if version == 1 else builtin.MirostatV2)(
            self.mirostat_tau, self.mirostat_eta
        )
        if self.temperature == 0:
            return [Greedy()]
        return [temperature, mirostat] if version else [*truncations, temperature]


_FIELD_NAMES = tuple(sampling_field.name for sampling_field in fields(Sampling))


def _filter_enabled(*samplers: tuple[Sampler, bool]) -> list[Sampler]:
    return [sampler for sampler, is_enabled in samplers if is_enabled]
