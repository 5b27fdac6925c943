"""Output that fails validation is generated again, or raises."""

import asyncio
import json
import threading
from typing import Annotated, Literal

import pytest
from pydantic import AfterValidator, Field

from llama_cffi import Sampling
from llama_cffi.engine.resampling import MAX_ATTEMPTS
from llama_cffi.errors import CancelledError, OutputError

PAIR = {"type": "array", "items": {"enum": [1, 2, 3]}, "minItems": 2, "maxItems": 2}
DISTINCT_PAIR = PAIR | {"uniqueItems": True}
NEVER_VALID = {"const": [1, 1], "uniqueItems": True}


@pytest.fixture(scope="module")
def failing_sampling(model):
    """Settings whose first attempt at DISTINCT_PAIR repeats an element."""
    samplings = (Sampling(seed=seed, temperature=5, min_p=0) for seed in range(50))
    return next(s for s in samplings if len(set(model.generate("a", s, schema=PAIR).parsed)) == 1)


def test_every_call_resamples_to_the_same_valid_value(model, failing_sampling):
    completion = model.generate("a", failing_sampling, schema=DISTINCT_PAIR, stop=iter(["x"]))
    assert len(set(json.loads(completion.text))) == 2
    assert completion.usage.completion_tokens == len(completion.tokens)
    assert completion.seed != failing_sampling.seed
    streams = [model.stream("a", failing_sampling, schema=DISTINCT_PAIR) for _ in range(2)]
    results = [
        streams[0].result(),
        asyncio.run(streams[1].result_async()),
        *model.generate_many(["a"] * 3, failing_sampling, schema=DISTINCT_PAIR),
    ]
    assert [result.parsed for result in results] == [completion.parsed] * 5


def test_an_iterated_stream_raises_in_place_of_its_last_chunk(model, failing_sampling):
    async def read_chunks(stream):
        return [chunk async for chunk in stream]

    def read_one_chunk_then_result(stream):
        return next(stream), stream.result()

    for read in (list, lambda stream: asyncio.run(read_chunks(stream)), read_one_chunk_then_result):
        stream = model.stream("a", failing_sampling, schema=DISTINCT_PAIR)
        with pytest.raises(OutputError, match=r"^the output violates the schema.*non-unique"):
            read(stream)
        with pytest.raises(OutputError):
            stream.result()


def test_greedy_resampling_leaves_the_invalid_value_and_is_repeatable(model):
    greedy = Sampling(temperature=0)
    first = model.generate("a", greedy, schema=PAIR).parsed
    schema = PAIR | {"not": {"const": first}}
    value = model.generate("a", greedy, schema=schema).parsed
    assert value != first
    assert model.generate("a", greedy, schema=schema).parsed == value


def test_the_last_failure_raises_and_the_model_stays_usable(model):
    with pytest.raises(OutputError, match=f"all {MAX_ATTEMPTS} attempts.*non-unique") as caught:
        model.generate_many(["a", "b"], schema=NEVER_VALID)
    assert caught.value.text == "[1, 1]"
    with pytest.raises(OutputError, match="attempts"):
        model.stream("a", schema=NEVER_VALID).result()
    assert model.generate("a", schema=NEVER_VALID, max_tokens=2).finish_reason == "length"


def test_a_set_type_is_generated(model, failing_sampling):
    pair_type = Annotated[set[Literal[1, 2, 3]], Field(min_length=2, max_length=2)]
    parsed = model.generate("a", failing_sampling, schema=pair_type).parsed
    assert isinstance(parsed, set)
    assert len(parsed) == 2


def test_a_pydantic_validator_runs_on_the_calling_thread_and_causes_resampling(model):
    threads = []

    def reject_twice(value):
        threads.append(threading.current_thread())
        if len(threads) <= 2:
            raise ValueError("value is rejected")
        return value

    schema = Annotated[Literal[7], AfterValidator(reject_twice)]
    assert model.generate("a", schema=schema).parsed == 7
    assert threads == [threading.current_thread()] * 3


def test_closing_a_stream_during_validation_ends_the_attempts(model):
    values = []

    def close_and_reject(value):
        values.append(value)
        stream.close()
        raise ValueError("value is rejected")

    stream = model.stream("a", schema=Annotated[Literal[7], AfterValidator(close_and_reject)])
    with pytest.raises(CancelledError):
        stream.result()
    assert values == [7]
