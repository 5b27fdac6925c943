import asyncio
import gc
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from llama_cffi import CancelledError, ClosedError, ContextFullError, Sampling
from llama_cffi.streaming import STREAM_LOOKAHEAD_TOKENS
from tests.forcing import ForcedOutputSampler, encode_byte_tokens
from tests.models import get_tiny_vocabulary
from tests.reference import LogitsRecorder, make_random_tokens

GREEDY = Sampling(temperature=0)


def get_token_id(text):
    return get_tiny_vocabulary().index(text)


def generate_and_compare_with_stream(model, tokens, **options):
    """Return the completion, after asserting that streaming gives the same result."""
    completion = model.generate("x", ForcedOutputSampler(tokens), **options)
    chunks = list(model.stream("x", ForcedOutputSampler(tokens), **options))
    assert "".join(chunk.text for chunk in chunks) == completion.text
    assert [token for chunk in chunks for token in chunk.tokens] == completion.tokens
    scored = [entry.token for chunk in chunks for entry in chunk.logprobs or ()]
    assert scored == (completion.tokens if options.get("logprobs") else [])
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [
        completion.finish_reason
    ]
    return completion


@pytest.mark.parametrize("logprobs", [None, 2])
def test_characters_that_span_tokens(model, logprobs):
    tokens = encode_byte_tokens("a🦊語".encode())
    completion = generate_and_compare_with_stream(model, tokens, logprobs=logprobs)
    assert (completion.text, completion.tokens, completion.finish_reason) == (
        "a🦊語",
        tokens,
        "stop",
    )
    truncated = generate_and_compare_with_stream(model, tokens, max_tokens=3, logprobs=logprobs)
    assert (truncated.text, truncated.raw, truncated.finish_reason) == (
        "a\ufffd",
        b"a\xf0\x9f",
        "length",
    )


def test_invalid_utf8_byte_is_replaced(model):
    output = generate_and_compare_with_stream(model, encode_byte_tokens(b"a\xffb"))
    assert (output.text, output.raw) == ("a\ufffdb", b"a\xffb")


@pytest.mark.parametrize(
    ("pieces", "stop", "text", "stop_text"),
    [
        (["one", "▁two"], "two!", "one two", None),
        ([".\n", "one"], ["\n"], ".", "\n"),
        (["abc"], ["c", "b"], "a", "b"),
        (["one", "▁two", "abc"], re.compile(r"\s\w"), "one", " t"),
    ],
)
def test_stops(model, pieces, stop, text, stop_text):
    output = generate_and_compare_with_stream(model, list(map(get_token_id, pieces)), stop=stop)
    assert (output.text, output.stop_text, output.finish_reason) == (text, stop_text, "stop")


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.text("aé語\n", max_size=8), st.lists(st.text("aé語\n", min_size=1, max_size=3), max_size=2)
)
def test_any_text_and_stops_split_at_every_byte(model, text, stops):
    end = min((text.index(stop) for stop in stops if stop in text), default=None)
    assert (
        generate_and_compare_with_stream(model, encode_byte_tokens(text.encode()), stop=stops).text
        == text[:end]
    )


def test_a_continuation_keeps_its_leading_space(model):
    assert generate_and_compare_with_stream(model, [get_token_id("▁two")]).text == " two"


def test_result_after_partial_iteration(model):
    stream = model.stream("x", GREEDY, max_tokens=100)
    first = next(stream)
    assert stream.result().tokens == model.generate("x", GREEDY, max_tokens=100).tokens
    assert stream.result().tokens[:1] == first.tokens
    assert list(stream) == []


def test_unread_stream_pauses_while_no_other_request_runs(model):
    recorder = LogitsRecorder()
    stream = model.stream("x", Sampling(temperature=0, processors=[recorder]))
    while model._engine.call(model._engine.core.run_step):
        pass
    assert len(recorder.records) == STREAM_LOOKAHEAD_TOKENS
    stream.close()


@pytest.mark.parametrize("method", ["close", "drop"])
def test_closed_or_garbage_collected_stream_is_cancelled(model, method):
    started, resume, calls = threading.Event(), threading.Event(), []

    def block_until_resumed(tokens, logits):
        calls.append(tokens)
        started.set()
        resume.wait()

    stream = model.stream("x", Sampling(processors=[block_until_resumed]))
    started.wait()
    if method == "close":
        stream.close()
        assert list(stream) == []
        with pytest.raises(CancelledError):
            stream.result()
    del stream
    gc.collect()
    resume.set()
    model.generate("y", GREEDY, max_tokens=9)
    assert len(calls) == 1


def test_threads_share_a_model(model):
    outputs = [make_random_tokens(60, seed) for seed in range(40)]

    def read_tokens(output):
        return [
            token
            for chunk in model.stream("x", ForcedOutputSampler(output))
            for token in chunk.tokens
        ]

    with ThreadPoolExecutor(24) as pool:
        assert list(pool.map(read_tokens, outputs)) == outputs


def test_tasks_share_a_model(model):
    outputs = [make_random_tokens(60, seed) for seed in range(40)]

    async def read_tokens(output):
        async with model.stream("x", ForcedOutputSampler(output)) as stream:
            return [token async for chunk in stream for token in chunk.tokens]

    async def main():
        return await asyncio.gather(*map(read_tokens, outputs))

    assert asyncio.run(main()) == outputs


def test_a_cancelled_task_cancels_its_stream_and_never_blocks_the_loop(model):
    resume = threading.Event()
    stream = model.stream("x", Sampling(processors=[lambda *_: resume.wait() and None]))

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(stream), 0.01)

    asyncio.run(main())
    resume.set()
    with pytest.raises(CancelledError):
        stream.result()


def test_predict_matches_generate(model):
    with model.predict("x", GREEDY) as prediction:
        tokens = [prediction.next() for _ in range(10)]
    assert tokens == model.generate("x", GREEDY, max_tokens=10).tokens
    with pytest.raises(ClosedError, match="prediction is closed"):
        prediction.next()


def test_predict_appends_added_tokens(model):
    recorder = LogitsRecorder()
    with model.predict([1, 5], Sampling(temperature=0, processors=[recorder])) as prediction:
        first = prediction.next([6])
        prediction.next([7, 8])
    assert [tokens for tokens, _ in recorder.records] == [[1, 5, 6], [1, 5, 6, first, 7, 8]]
    recorder.assert_matches_reference(model)
    assert model.generate([1, 5, 6, first, 7, 9], max_tokens=1).usage.cached_tokens == 5


def test_predict_returns_none_at_the_end_token_and_resumes_after_added_tokens(model):
    with model.predict("x", ForcedOutputSampler([9, model.tokenizer.eos, 10])) as prediction:
        assert [prediction.next() for _ in range(3)] == [9, None, None]
        assert prediction.next([5]) == 10


def test_predict_raises_when_the_context_is_full(load, tiny):
    with load(tiny(), n_ctx=8).predict([1] * 5, GREEDY) as prediction:
        with pytest.raises(ContextFullError, match=r"9 tokens .* context of 8"):
            prediction.next([5] * 4)
        assert all(prediction.next() for _ in range(3))
        with pytest.raises(ContextFullError, match=r"8 tokens .* context of 8"):
            prediction.next()
