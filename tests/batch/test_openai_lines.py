"""Input and output in OpenAI's batch format."""

import re

import numpy as np
import pytest
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion

from llama_cffi import Sampling
from tests.chat.formats import HELLO_MESSAGES
from tests.subprocesses import PROJECT_ROOT

GREEDY = {"max_tokens": 4, "temperature": 0}


@pytest.fixture
def job(job):
    job.generation_flags = []
    return job


def make_line(route, custom_id="a", **body):
    body = {"model": "gpt-4o-mini", **body}
    return {"custom_id": custom_id, "method": "POST", "url": f"/v1/{route}", "body": body}


def test_responses_match_the_library_and_the_openai_types(job, load):
    job.write_input(
        make_line("chat/completions", "chat", messages=HELLO_MESSAGES, **GREEDY) | {"label": 7},
        make_line("completions", "text", prompt="one", **GREEDY),
        make_line("embeddings", "vector", input="one"),
    )
    records = job.run_and_read_records("--pass-through=label")
    assert [record["custom_id"] for record in records] == ["chat", "text", "vector"]
    assert {(r["response"]["status_code"], r["error"]) for r in records} == {(200, None)}
    assert records[0]["input"] == {"label": 7}
    chat, text, vector = (record["response"]["body"] for record in records)
    model, sampling = load(job.model), Sampling(temperature=0)
    expected = model.chat(HELLO_MESSAGES, sampling, max_tokens=4).text
    assert ChatCompletion.model_validate(chat).choices[0].message.content == expected
    expected = model.generate("one", sampling, max_tokens=4).text
    assert Completion.model_validate(text).choices[0].text == expected
    embedding = CreateEmbeddingResponse.model_validate(vector).data[0].embedding
    np.testing.assert_allclose(embedding, model.embed("one"), atol=1e-4)


def test_bad_lines_fail_alone_and_the_job_resumes(job):
    valid = make_line("completions", prompt="a", max_tokens=1)
    causes = {
        "not valid JSON": b"{",
        "max_token": make_line("completions", prompt="a", max_token=1),
        "url must be one of": make_line("models"),
        "method must be": valid | {"method": "GET"},
        "unknown key 'prompt'": valid | {"prompt": "a"},
        "stream is not supported": make_line("completions", prompt="a", stream=True),
    }
    job.write_input(*causes.values(), *[valid] * 5)
    records = job.run_and_read_records("--parallel=1", status=3)
    for cause, record in zip(causes, records, strict=False):
        assert cause in record["error"]["message"]
    assert (records[0]["response"], records[1]["response"]["status_code"]) == (None, 400)
    job.output.write_bytes(job.output.read_bytes()[:-9])
    assert job.run().stderr.endswith("5 succeeded, 6 failed\n")
    assert job.read_records()[:-1] == records[:-1]


def test_generation_flags_are_rejected_instead_of_ignored(job):
    job.write_input(make_line("completions", prompt="a"))
    assert "set max_tokens in each line's body" in job.run_and_read_error("-n4")
    assert "set top_k in each line's body" in job.run_and_read_error("--top-k=4")


def test_a_model_that_does_not_load_stops_the_job(job, tmp_path):
    (truncated := tmp_path / "truncated.gguf").write_bytes(job.model.read_bytes()[:-5000])
    job.write_input(*[make_line("completions", prompt="a")] * 3)
    assert "truncated.gguf" in job.run_and_read_error("-m", truncated)


def test_the_manuals_example(job):
    page = (PROJECT_ROOT / "docs" / "scaling.md").read_text("utf-8")
    job.source.write_text(re.search(r"^```jsonl openai\n(.*?)^```$", page, re.M | re.S)[1])
    (record,) = job.run_and_read_records()
    assert record["response"]["body"]["object"] == "chat.completion"
