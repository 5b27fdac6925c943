"""Each built-in sampler on a logits array, against NumPy or a closed-form result."""

import math
from dataclasses import FrozenInstanceError

import numpy as np
import pytest

from llama_cffi import ArgumentError, ArgumentTypeError, Sampling, SamplingError, Tokenizer
from llama_cffi.sampling import (
    AdaptiveP,
    Candidates,
    Chain,
    Dry,
    Greedy,
    Infill,
    LogitBias,
    MinP,
    Mirostat,
    MirostatV2,
    Penalties,
    Random,
    Temperature,
    TopK,
    TopNSigma,
    TopP,
    Typical,
    Watermark,
    Xtc,
)
from tests.models import get_tiny_vocabulary

LOGITS = np.random.default_rng(0).normal(0, 2, 200).astype(np.float32)


def softmax(logits):
    weights = np.exp(np.float64(logits) - np.max(logits))
    return weights / weights.sum()


PROBABILITIES = softmax(LOGITS)
TOKENS_BY_RANK = np.argsort(-LOGITS)
ENTROPY = -(PROBABILITIES * np.log(PROBABILITIES)).sum()


def select_cumulative_mass(order, total):
    return order[: np.searchsorted(PROBABILITIES[order].cumsum(), total) + 1]


@pytest.mark.parametrize(
    ("sampler", "kept"),
    [
        (TopK(7), TOKENS_BY_RANK[:7]),
        (TopK(0), TOKENS_BY_RANK),
        (TopP(0.8), select_cumulative_mass(TOKENS_BY_RANK, 0.8)),
        (TopP(0), TOKENS_BY_RANK[:1]),
        (MinP(0.1), np.flatnonzero(0.1 * PROBABILITIES.max() <= PROBABILITIES)),
        (TopNSigma(1.5), np.flatnonzero(LOGITS.max() - 1.5 * LOGITS.std() <= LOGITS)),
        (
            Typical(0.5),
            select_cumulative_mass(np.argsort(np.abs(-np.log(PROBABILITIES) - ENTROPY)), 0.5),
        ),
        (Xtc(1.0, 0.03), TOKENS_BY_RANK[(PROBABILITIES >= 0.03).sum() - 1 :]),
        (Xtc(0.0, 0.03), TOKENS_BY_RANK),
        (Temperature(0), TOKENS_BY_RANK[:1]),
        (Temperature(1e-30), TOKENS_BY_RANK[:1]),
    ],
    ids=lambda value: "" if isinstance(value, np.ndarray) else repr(value),
)
def test_truncation_samplers(sampler, kept):
    expected = np.full_like(LOGITS, -np.inf)
    expected[kept] = LOGITS[kept]
    np.testing.assert_array_equal(Chain(sampler).transform(LOGITS), expected)


def test_typical_ignores_masked_tokens():
    padded = Chain(Typical(0.5)).transform([*LOGITS, -np.inf, -1000])
    np.testing.assert_array_equal(padded[:-2], Chain(Typical(0.5)).transform(LOGITS))


def test_temperature():
    np.testing.assert_allclose(Chain(Temperature(0.5)).transform(LOGITS), 2 * LOGITS)
    dynamic = 0.5 + (1.5 - 0.5) * (ENTROPY / math.log(200)) ** 2
    result = Chain(Temperature(1.0, range=0.5, exponent=2)).transform(LOGITS)
    np.testing.assert_allclose(softmax(result), softmax(LOGITS / dynamic), rtol=1e-4)


def test_logit_bias():
    assert Chain(LogitBias({0: 1.5, 2: -np.inf})).transform([1, 1, 1]).tolist() == [2.5, 1, -np.inf]


def test_penalties():
    chain = Chain(Penalties(repeat=2, presence=0.5, frequency=0.25, last_n=3))
    chain.observe([3, 0])
    chain.accept(0)
    chain.accept(1)
    assert chain.transform([4, -4, 4, 4]).tolist() == [2 - 0.5 - 0.5, -8 - 0.5 - 0.25, 4, 4]


def test_dry():
    chain = Chain(Dry(multiplier=0.5, base=3, allowed_length=2, breakers=()))
    chain.observe([0, 1, 2, 3, 4, 0, 1, 2])
    assert chain.transform([0] * 5).tolist() == [0, 0, 0, -0.5 * 3 ** (3 - 2), 0]


def test_dry_breakers_need_a_vocabulary(tiny):
    with pytest.raises(ArgumentError, match="needs a vocabulary"):
        Chain(Dry(1)).transform([0, 0])
    tokenizer = Tokenizer(tiny())
    for middle, penalty in (("-", -1.75), (":", 0)):
        phrase = [3 + ord(char) for char in f"a{middle}b"]
        chain = Chain(Dry(1), tokenizer=tokenizer)
        chain.observe([*phrase, 9, *phrase])
        assert chain.transform(np.zeros(tokenizer.n_vocab))[9] == penalty


def test_infill_merges_tokens_that_share_a_prefix(tiny):
    tokenizer, pieces = Tokenizer(tiny()), get_tiny_vocabulary()
    logits = np.full(tokenizer.n_vocab, -np.inf)
    logits[[pieces.index(piece) for piece in ("a", "abc", "one")]] = np.log([0.35, 0.25, 0.4])
    result = Chain(Infill(), tokenizer=tokenizer).transform(logits)
    assert [pieces[token] for token in np.flatnonzero(result > -np.inf)] in (
        ["a", "one"],
        ["one", "a"],
    )


def test_greedy():
    assert (
        Chain(Greedy()).sample(LOGITS)
        == Chain(TopK(5), Greedy()).sample(LOGITS)
        == TOKENS_BY_RANK[0]
    )


@pytest.mark.parametrize("samplers", [[], [Random()]])
def test_random_follows_the_probabilities(samplers):
    chain, probabilities = Chain(*samplers, seed=1), np.array([0.5, 0.3, 0.2])
    counts = np.bincount([chain.sample(np.log(probabilities)) for _ in range(3000)])
    np.testing.assert_allclose(counts / 3000, probabilities, atol=0.03)


def count_mirostat_1_candidates(mu):
    ranks = np.log(np.arange(2, 101) / np.arange(1, 100))
    slope = (
        ranks * np.log(PROBABILITIES[TOKENS_BY_RANK[:99]] / PROBABILITIES[TOKENS_BY_RANK[1:100]])
    ).sum() / (ranks**2).sum()
    return max(1, int(((slope - 1) * 2**mu / (1 - 200 ** (1 - slope))) ** (1 / slope)))


@pytest.mark.parametrize(
    ("kind", "count_candidates"),
    [
        (Mirostat, count_mirostat_1_candidates),
        (MirostatV2, lambda mu: max(1, (-np.log2(PROBABILITIES) <= mu).sum())),
    ],
)
def test_mirostat_updates_mu_from_the_observed_surprisal(kind, count_candidates):
    chain, mu = Chain(kind(tau=2.5, eta=0.3), seed=1), 5.0
    for _ in range(30):
        candidates = Candidates(LOGITS.copy())
        token = chain.choose(candidates)
        kept = TOKENS_BY_RANK[: count_candidates(mu)]
        assert candidates.ids.tolist() == kept.tolist()
        mu -= 0.3 * (-math.log2(PROBABILITIES[token] / PROBABILITIES[kept].sum()) - 2.5)


def test_adaptive_p_keeps_the_mean_probability_near_its_target():
    probabilities = np.array([0.6, 0.25, 0.1, 0.05])
    for target in (0.2, 0.5):
        chain = Chain(AdaptiveP(target), seed=1)
        chosen = probabilities[[chain.sample(np.log(probabilities)) for _ in range(500)]]
        assert chosen.mean() == pytest.approx(target, abs=0.05)


def test_green_list_depends_on_the_key_and_the_previous_token():
    def get_green_mask(previous, **settings):
        chain = Chain(Watermark(**settings))
        chain.observe([previous])
        bias = chain.transform(np.zeros(20_000))
        assert set(bias) == {0, 2}
        return bias > 0

    assert get_green_mask(5, fraction=0.25).mean() == pytest.approx(0.25, abs=0.01)
    assert (get_green_mask(5) == get_green_mask(6)).mean() == pytest.approx(0.5, abs=0.02)
    assert (get_green_mask(5) == get_green_mask(5, key=1)).mean() == pytest.approx(0.5, abs=0.02)
    token = int(get_green_mask(5).argmax())
    assert Watermark().detect([5, token]).green == 1


def test_detection_requires_the_same_key(model):
    watermarked, unwatermarked = (
        model.generate("x", Sampling(processors=samplers, seed=1, temperature=1), max_tokens=150)
        for samplers in ([Watermark(key=7)], [])
    )
    assert Watermark(key=7).detect(watermarked.tokens).watermarked
    assert Watermark(key=8).detect(watermarked.tokens).p_value > 0.001
    assert Watermark(key=7).detect(unwatermarked.tokens).p_value > 0.001
    assert Watermark(key=7).detect([5, 6] * 500).counted == 2


def test_copy_and_reset():
    chain = Chain(Penalties(presence=1), Xtc(0.5, 0.02), MirostatV2(), seed=1)
    first = [chain.sample(LOGITS) for _ in range(10)]
    duplicate = chain.copy()
    assert [chain.sample(LOGITS) for _ in range(20)] == [
        duplicate.sample(LOGITS) for _ in range(20)
    ]
    chain.reset()
    assert [chain.sample(LOGITS) for _ in range(10)] == first


@pytest.mark.parametrize("sampler", [TopK(2), Typical(0.5), Greedy(), Mirostat(), Random()])
@pytest.mark.parametrize(
    ("logits", "message"),
    [([1, np.nan], "NaN"), ([1, np.inf], "infinity"), ([-np.inf] * 2, "every token is masked")],
)
def test_non_finite_logits_are_rejected(sampler, logits, message):
    with pytest.raises(SamplingError, match=message):
        Chain(sampler).sample(logits)


def test_settings_become_samplers_in_llama_servers_order():
    assert Sampling().chain().samplers == [TopK(40), TopP(0.95), MinP(0.05), Temperature(0.8)]
    all_enabled = Sampling(
        logit_bias={1: 1},
        processors=[Watermark()],
        presence_penalty=1,
        dry_multiplier=1,
        top_n_sigma=1,
        typical_p=0.5,
        xtc_probability=0.5,
    )
    assert [type(sampler) for sampler in all_enabled.chain().samplers] == [
        *(LogitBias, Watermark, Penalties, Dry, TopNSigma, TopK, Typical, TopP, MinP, Xtc),
        Temperature,
    ]
    for version, kind in ((1, Mirostat), (2, MirostatV2)):
        settings = Sampling(mirostat=version, mirostat_tau=3, dynatemp_range=0.5)
        assert settings.chain().samplers == [Temperature(0.8, 0.5), kind(3)]


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("temperature", -1, ArgumentError),
        ("temperature", math.nan, ArgumentError),
        ("temperature", math.inf, ArgumentError),
        ("temperature", "1", ArgumentTypeError),
        ("top_k", 1.5, ArgumentTypeError),
        ("top_k", 2**31, ArgumentError),
        ("min_p", 1.1, ArgumentError),
        ("repeat_penalty", 0, ArgumentError),
        ("repeat_last_n", -1, ArgumentError),
        ("dry_sequence_breakers", "ab", ArgumentTypeError),
        ("dry_sequence_breakers", [""], ArgumentError),
        ("mirostat", 3, ArgumentError),
        ("logit_bias", {1: math.inf}, ArgumentError),
        ("logit_bias", {"1": 1}, ArgumentTypeError),
        ("logit_bias", [1], ArgumentTypeError),
        ("seed", -1, ArgumentError),
        ("seed", True, ArgumentTypeError),
    ],
)
def test_error_names_the_invalid_parameter(name, value, error):
    with pytest.raises(error, match=name):
        Sampling(**{name: value})


def test_sampling_is_immutable():
    bias = {1: 1.0}
    sampling = Sampling(logit_bias=bias)
    bias[2] = 2.0
    assert {sampling} == {Sampling(logit_bias={1: 1.0})}
    with pytest.raises(FrozenInstanceError):
        sampling.seed = 1


@pytest.mark.parametrize("k", [1, 40, 500])
@pytest.mark.parametrize("masked", [0, 0.999])
def test_top_k_on_a_large_vocabulary(k, masked):
    random = np.random.default_rng(k)
    logits = random.permutation(50_021).astype(np.float32)
    logits[-1], logits[random.random(len(logits)) < masked] = 60_000, -np.inf
    expected = np.where(logits >= np.sort(logits)[-k], logits, -np.inf)
    np.testing.assert_array_equal(Chain(TopK(k)).transform(logits), expected)


@pytest.mark.parametrize("token", [0, 3000, 4999])
@pytest.mark.parametrize(("value", "cause"), [(np.nan, "NaN"), (np.inf, "infinity")])
def test_top_k_rejects_a_non_finite_logit_anywhere_in_a_large_vocabulary(token, value, cause):
    logits = np.random.default_rng(0).normal(size=5000)
    logits[token] = value
    with pytest.raises(SamplingError, match=cause):
        Sampling(top_k=40).chain().sample(logits)
