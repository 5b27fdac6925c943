import numpy as np
import pytest

from llama_cffi import ContextFullError, Sampling, Tokenizer
from llama_cffi._native.context import NativeContext
from llama_cffi.engine.logprobs import LogSoftmax
from llama_cffi.sampling.batch_logits import HostLogits
from tests.forcing import ForcedOutputSampler
from tests.reference import MEMORY_KINDS, assert_close, compute_reference_logits, make_random_tokens


def compute_reference_logprobs(model, tokens):
    logits = np.float64(compute_reference_logits(model, tokens))
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


@pytest.mark.parametrize("prompt", [[1, 5, 6, 7, 8], [9], make_random_tokens(300)], ids=len)
def test_logprobs_come_from_the_previous_position_before_samplers_apply(model, prompt):
    model.generate(prompt, max_tokens=1)  # the prefix cache stores no logits
    sampling = Sampling(seed=None, logit_bias={40: 3}, repeat_penalty=2)
    output = model.generate(prompt, sampling, max_tokens=4, logprobs=3, prompt_logprobs=3)
    tokens = prompt + output.tokens
    first, *scored = output.prompt_logprobs + output.logprobs
    assert first is None
    assert [entry.token for entry in scored] == tokens[1:]
    for entry, row in zip(scored, compute_reference_logprobs(model, tokens), strict=False):
        assert_close(entry.logprob, row[entry.token])
        assert_close([alternative.logprob for alternative in entry.top], np.sort(row)[:-4:-1])
        assert_close([row[alternative.token] for alternative in entry.top], np.sort(row)[:-4:-1])


@pytest.mark.parametrize("count", [2, 5, 1000])
@pytest.mark.parametrize("decimals", [0, 4], ids=["ties", "distinct"])
def test_top_logprobs_of_a_large_vocabulary_are_sorted_by_logit_then_token_id(
    smol_path, count, decimals
):
    with Tokenizer(smol_path) as tokenizer:
        logits = np.float32(np.random.default_rng(0).normal(size=tokenizer.n_vocab).round(decimals))
        batch = HostLogits(logits[None])
        top = (
            LogSoftmax(batch, 0, batch.find_top_tokens([0], count))
            .create_logprob(0, count, tokenizer)
            .top
        )
    expected = sorted(range(len(logits)), key=lambda token: (-logits[token], token))
    assert [entry.token for entry in top] == expected[:count]


def test_logprob_of_an_immediate_end_token(model):
    output = model.generate([1, 5], ForcedOutputSampler([]), logprobs=1)
    assert (output.tokens, output.logprobs, output.prompt_logprobs) == ([], [], None)
    assert_close(
        output.end.logprob, compute_reference_logprobs(model, [1, 5])[-1, model.tokenizer.eos]
    )


@pytest.mark.parametrize("kind", MEMORY_KINDS)
def test_score(load, tiny, kind):
    model, prompt = load(tiny(kind)), make_random_tokens(50)
    greedy = model.generate(prompt, Sampling(temperature=0), max_tokens=3).tokens
    continuations = [
        greedy,
        [*greedy[:1], 9],
        [],
        *(make_random_tokens(4, seed) for seed in range(20)),
    ]
    scores = model.score(prompt, continuations)
    assert [score.tokens for score in scores] == continuations
    assert [score.greedy for score in scores[:3]] == [[True] * 3, [True, False], []]
    for score in scores[:6]:
        rows = compute_reference_logprobs(model, prompt + score.tokens)[len(prompt) - 1 : -1]
        assert_close(score.logprobs, rows[np.arange(len(rows)), score.tokens])
        assert score.logprob == pytest.approx(sum(score.logprobs))


@pytest.mark.parametrize("kind", MEMORY_KINDS)
def test_score_prefills_the_prompt_once(load, tiny, kind, monkeypatch):
    computed_tokens, decode = [], NativeContext.decode
    monkeypatch.setattr(
        NativeContext,
        "decode",
        lambda self, tokens, *rest: computed_tokens.extend(tokens) or decode(self, tokens, *rest),
    )
    load(tiny(kind)).score(make_random_tokens(200), [[5, 6], [7, 8], [9, 10], [11, 12]])
    assert len(computed_tokens) <= 199 + 4 * 3


@pytest.mark.parametrize(
    ("prompt", "continuation"), [("one", " two"), ("ab", "c"), ("one ", "two"), ([1, 5], "abc")]
)
def test_a_continuation_adds_exactly_its_text(model, prompt, continuation):
    (score,) = model.score(prompt, [continuation])
    assert b"".join(map(model.tokenizer.piece, score.tokens)) == continuation.encode()


def test_continuation_that_exceeds_the_context_is_rejected(load, tiny):
    model = load(tiny(), n_ctx=10)
    assert len(model.score([5] * 6, [[6] * 4])[0].logprobs) == 4
    with pytest.raises(ContextFullError, match="11 tokens"):
        model.score([5] * 6, [[6] * 5])
