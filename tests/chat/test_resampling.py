"""A reply that fails validation against `schema` is generated again, or raises."""

import asyncio

import pytest

from llama_cffi import Sampling
from llama_cffi.errors import OutputError

DIGIT = {"type": "integer", "minimum": 1, "maximum": 4}


@pytest.mark.parametrize(
    ("template", "options"),
    [
        ("Qwen-Qwen2.5-7B-Instruct", {}),
        ("Qwen-Qwen3-0.6B", {"reasoning": True, "reasoning_budget": 3}),
    ],
)
def test_an_invalid_reply_is_resampled_unless_it_is_streamed(
    load_template_model, template, options
):
    model, messages = load_template_model(template), [{"role": "user", "content": "Hi"}]
    sampling = Sampling(seed=0, temperature=5, min_p=0)
    first = model.chat(messages, sampling, schema=DIGIT, **options).parsed
    options = options | {"schema": DIGIT | {"not": {"const": first}}}
    value = model.chat(messages, sampling, **options).parsed
    assert value in {1, 2, 3, 4} - {first}
    assert model.chat_stream(messages, sampling, **options).result().parsed == value
    result = asyncio.run(model.chat_stream(messages, sampling, **options).result_async())
    assert result.parsed == value
    with pytest.raises(OutputError, match="violates the schema"):
        list(model.chat_stream(messages, sampling, **options))
