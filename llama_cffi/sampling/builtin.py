"""llama.cpp's samplers, with argument validation."""

from collections.abc import Sequence
from dataclasses import dataclass

from llama_cffi import checks
from llama_cffi._native import Pointer, ffi, lib
from llama_cffi.errors import ArgumentError
from llama_cffi.sampling.base import Setup
from llama_cffi.sampling.candidates import Candidates
from llama_cffi.sampling.native import NativeSampler, TokenHistorySampler, to_native_seed

MAX_LAST_N = 2**20
DRY_BREAKERS = ("\n", ":", '"', "*")

_MIN_KEEP = 1
MIN_TEMPERATURE = 1e-6  # a smaller divisor would overflow the logits


def _remove_zero_probability_tokens(candidates: Candidates) -> None:
    """Remove tokens whose probability underflows to 0, since llama.cpp's `p * log(p)` is NaN."""
    candidates.keep(candidates.logits > candidates.highest_logit() - 80)


@dataclass
class Random(NativeSampler):
    """Samples a token from the softmax of the logits."""

    def create(self, setup: Setup, n_vocab: int) -> Pointer:
        return lib.llama_sampler_init_dist(to_native_seed(setup.seed))


@dataclass
class TopK(NativeSampler):
    """Keeps the `k` most probable tokens; 0 keeps all."""

    k: int

    def __post_init__(self) -> None:
        checks.require_integer("top_k", self.k)

    def create(self, setup: Setup, n_vocab: int) -> Pointer:
        return lib.llama_sampler_init_top_k(self.k)

    def apply(self, candidates: Candidates) -> None:
        candidates.prefilter_top_k(self.k)
        super().apply(candidates)


@dataclass
class TopP(NativeSampler):
    """Keeps the smallest set of most probable tokens whose cumulative probability reaches `p`."""

    p: float

    def __post_init__(self) -> None:
        checks.require_number("top_p", self.p, 0, 1)

    def create(self, setup: Setup, n_vocab: int) -> Pointer:
        return lib.llama_sampler_init_top_p(self.p, _MIN_KEEP)


@dataclass
class MinP(NativeSampler):
    """Keeps the tokens whose probability is at least `p` times the maximum probability."""

    p: float

    def __post_init__(self) -> None:
        checks.require_number("min_p", self.p, 0, 1)

    def create(self, setup: Setup, n_vocab: int) -> Pointer:
        return lib.llama_sampler_init_min_p(self.p, _MIN_KEEP)


@dataclass
class Typical(NativeSampler):
    """Keeps the tokens whose surprisal is closest to the entropy, up to cumulative mass `p`."""

    p: float

    def __post_init__(self) -> None:
        checks.require_number("typical_p", self.p, 0, 1)

    def create(self, setup: Setup, n_vocab: int) -> Pointer:
        return lib.llama_sampler_init_typical(self.p, _MIN_KEEP)

    def apply(self, candidates: Candidates) -> None:
        _remove_zero_probability_tokens(candidates)
        super().apply(candidates)


@dataclass
class TopNSigma(NativeSampler):
    """Masks the logits more than `n` standard deviations below the highest; 0 masks none."""

    n: float

    def __post_init__(self) -> None:
        checks.require_number("top_n_sigma", self.n, 0)

    def create(self, setup: Setup, n_vocab: int) -> Pointer:
        return lib.llama_sampler_init_top_n_sigma(self.n)


@dataclass
class Temperature(NativeSampler):
    """Divides the logits by `value`, which varies by up to `range` with the entropy."""

    value: float
    range: float = 0.0
    exponent: float = 1.0

    def __post_init__(self) -> None:
        checks.require_number("temperature", self.value, 0)
        checks.require_number("dynatemp_range", self.range, 0)
        checks.require_number("dynatemp_exponent", self.exponent, 0)

    def create(self, setup: Setup, n_vocab: int) -> Pointer:
        value = self.value if self.value >= MIN_TEMPERATURE else 0.0
        return lib.llama_sampler_init_temp_ext(value, self.range, self.exponent)

    def apply(self, candidates: Candidates) -> None:
        if self.range:  # the divisor can be near 0; a maximum logit of 0 cannot overflow
            candidates.logits -= candidates.highest_logit()
        super().apply(candidates)


@dataclass
class Xtc(NativeSampler):
    """With `probability`, removes all tokens above `threshold` except the least probable one."""

    probability: float
    threshold: float = 0.1

    def __post_init__(self) -> None:
        checks.require_number("xtc_probability", self.probability, 0, 1)
        checks.require_number("xtc_threshold", self.threshold, 0, 1)

    def create(self, setup: Setup, n_vocab: int) -> Pointer:
        seed = to_native_seed(setup.seed + 2**31)  # independent of the final sampler's stream
        return lib.llama_sampler_init_xtc(self.probability, self.threshold, _MIN_KEEP, seed)


@dataclass
class Penalties(TokenHistorySampler):
    """Applies repetition, presence and frequency penalties over the last `last_n` tokens."""

    repeat: float = 1.0
    presence: float = 0.0
    frequency: float = 0.0
    last_n: int = 64

    def __post_init__(self) -> None:
        checks.require_positive("repeat_penalty", self.repeat)
        checks.require_number("presence_penalty", self.presence)
        checks.require_number("frequency_penalty", self.frequency)
        checks.require_integer("repeat_last_n", self.last_n, 0, MAX_LAST_N)

    def create(self, setup: Setup, n_vocab: int) -> Pointer:
        return lib.llama_sampler_init_penalties(
            n_vocab, self.last_n, self.repeat, self.frequency, self.presence
        )


@dataclass
class Dry(TokenHistorySampler):
    """Penalizes tokens that would extend a repeated sequence. No sequence spans a breaker."""

    multiplier: float
    base: float = 1.75
    allowed_length: int = 2
    last_n: int = 64
    breakers: Sequence[str] = DRY_BREAKERS

    def __post_init__(self) -> None:
        checks.require_number("dry_multiplier", self.multiplier, 0)
        checks.require_number("dry_base", self.base, 1)
        checks.require_integer("dry_allowed_length", self.allowed_length)
        checks.require_integer("dry_penalty_last_n", self.last_n, 0, MAX_LAST_N)
        self.breakers = tuple(
            checks.require_list("dry_sequence_breakers", self.breakers, "strings")
        )
        byte_counts = [
            len(checks.encode_c_string("an item of dry_sequence_breakers", text))
            for text in self.breakers
        ]
        if len(byte_counts) > lib.LLAMA_DRY_MAX_SEQ_BREAKERS or not all(
            0 < n <= 40 for n in byte_counts
        ):
            raise ArgumentError(
                f"dry_sequence_breakers takes up to {lib.LLAMA_DRY_MAX_SEQ_BREAKERS} strings "
                f"of 1 to 40 bytes, not {len(byte_counts)} of {min(byte_counts)} to "
                f"{max(byte_counts)} bytes"
            )

    def create(self, setup: Setup, n_vocab: int) -> Pointer:
        parameters = (self.multiplier, self.base, self.allowed_length, self.last_n)
        if not self.breakers:
            return lib.llama_sampler_init_dry(ffi.NULL, *parameters, ffi.NULL, 0)
        breakers = [ffi.new("char[]", text.encode()) for text in self.breakers]
        with setup.tokenizer_for("Dry with breakers").raw() as vocab:
            return lib.llama_sampler_init_dry(vocab, *parameters, breakers, len(breakers))


@dataclass
class MirostatV2(NativeSampler):
    """Samples tokens so that their mean surprisal is `tau` bits, with learning rate `eta`."""

    tau: float = 5.0
    eta: float = 0.1

    def __post_init__(self) -> None:
        checks.require_number("mirostat_tau", self.tau, 0)
        checks.require_number("mirostat_eta", self.eta, 0)

    def create(self, setup: Setup, n_vocab: int) -> Pointer:
        return lib.llama_sampler_init_mirostat_v2(to_native_seed(setup.seed), self.tau, self.eta)


class Mirostat(MirostatV2):
    """Mirostat version 1, which fits a Zipf distribution to the 100 most probable tokens."""

    def create(self, setup: Setup, n_vocab: int) -> Pointer:
        seed = to_native_seed(setup.seed)
        return lib.llama_sampler_init_mirostat(n_vocab, seed, self.tau, self.eta, 100)

    def apply(self, candidates: Candidates) -> None:
        _remove_zero_probability_tokens(candidates)
        super().apply(candidates)


@dataclass
class AdaptiveP(TokenHistorySampler):
    """Samples tokens whose probability averages `target`, over about 1 / (1 - decay) steps."""

    target: float
    decay: float = 0.9

    def __post_init__(self) -> None:
        checks.require_number("target", self.target, 0, 1)
        checks.require_number("decay", self.decay, 0, 0.99)

    def create(self, setup: Setup, n_vocab: int) -> Pointer:
        return lib.llama_sampler_init_adaptive_p(
            self.target, self.decay, to_native_seed(setup.seed)
        )


@dataclass
class Infill(NativeSampler):
    """For fill-in-the-middle: merges tokens that share a prefix, and favours end tokens.

    Its time is quadratic in the candidate count, so it keeps the 100 most probable tokens.
    """

    def create(self, setup: Setup, n_vocab: int) -> Pointer:
        with setup.tokenizer_for("Infill").raw() as vocab:
            return lib.llama_sampler_init_infill(vocab)

    def apply(self, candidates: Candidates) -> None:
        setup = self._setup or Setup()
        tokenizer = setup.tokenizer_for("Infill")
        candidates.keep(candidates.logits.argsort()[-100:])
        with tokenizer.raw():  # the native sampler holds a pointer to the vocabulary
            super().apply(candidates)
