"""llama-server's sampler fields, which the OpenAI, llama-server and /v0 routes share."""

import math
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from llama_cffi import sampling
from llama_cffi.sampling import Sampler
from llama_cffi.server.protocol import FailFastList, RequestBody, check_text_length
from llama_cffi.tokenizer import Tokenizer

SAMPLER_CLASSES: dict[str, type[Sampler]] = {
    "penalties": sampling.Penalties,
    "dry": sampling.Dry,
    "top_n_sigma": sampling.TopNSigma,
    "top_k": sampling.TopK,
    "typ_p": sampling.Typical,
    "top_p": sampling.TopP,
    "min_p": sampling.MinP,
    "xtc": sampling.Xtc,
    "temperature": sampling.Temperature,
}

# Unsupported fields, and the no-op values at which they are accepted.
NO_OP_VALUES: dict[str, list[Any]] = {
    "tfs_z": [1],
    "tfsz": [1],
    "min_keep": [0, 1],
    "n_keep": [0],
    "n_discard": [0],
    "n_indent": [0],
    "n_probs": [0],
    "n_cmpl": [1],
    "t_max_predict_ms": [0, -1],
    "lora": [[]],
    "post_sampling_probs": [False],
}
CACHE_HINTS = ("cache_prompt", "id_slot", "n_cache_reuse")  # ignored: they change no output

type Bias = float | Literal[False]
type BiasPair = Annotated[tuple[int | str, Bias], Field(strict=False)]


class SamplerFields(RequestBody):
    """Each maps to the `Sampling` field of the same name. None keeps its default."""

    repeat_last_n: int | None = None
    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: int | None = None
    dry_penalty_last_n: int | None = None
    dry_sequence_breakers: FailFastList[str] | None = None
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    dynatemp_range: float | None = None
    dynatemp_exponent: float | None = None

    @classmethod
    def drop_no_op_fields(cls, data: dict[str, Any]) -> dict[str, Any]:
        """Return `data` without cache hints and unsupported fields, which must be no-ops."""
        data = {name: value for name, value in data.items() if name not in CACHE_HINTS}
        for name, values in NO_OP_VALUES.items():
            if name not in cls.model_fields and data.pop(name, None) not in (None, *values):
                raise ValueError(f"{name} is not supported, so it can only be {values[0]}")
        return data


def build_logit_bias(
    pairs: list[BiasPair] | Mapping[str, Bias], tokenizer: Tokenizer, *, ignore_eos: bool
) -> dict[int, float]:
    """Return the bias per token. A text key biases each of its tokens; `false` bans them."""
    if isinstance(pairs, Mapping):
        pairs = [(int(k) if k.isdecimal() and len(k) < 11 else k, v) for k, v in pairs.items()]
    check_text_length(sum(len(key) for key, _ in pairs if isinstance(key, str)), "logit_bias")
    biases = dict.fromkeys(tokenizer.end_tokens if ignore_eos else (), -math.inf)
    for key, bias in pairs:
        for token in _encode_bias_key(key, tokenizer) if isinstance(key, str) else [key]:
            biases[token] = biases.get(token, 0) + (-math.inf if bias is False else bias)
    return biases


def order_samplers(samplers: list[Sampler], names: Iterable[str]) -> list[Sampler]:
    """Return the `samplers` that `names` lists, in its order, between logit bias and greedy."""

    def filter_by_class(sampler_class: type[Sampler] | None) -> list[Sampler]:
        return [sampler for sampler in samplers if type(sampler) is sampler_class]

    ordered = filter_by_class(sampling.LogitBias)
    for name in names:
        is_infill = name == "infill"  # it has no parameters, so only its name enables it
        ordered += [sampling.Infill()] if is_infill else filter_by_class(SAMPLER_CLASSES.get(name))
    return ordered + filter_by_class(sampling.Greedy)


def _encode_bias_key(text: str, tokenizer: Tokenizer) -> list[int]:
    # Without `strict`, an unrepresentable character would bias its replacement's tokens.
    return tokenizer.encode(text, strict=not tokenizer.normalises)
