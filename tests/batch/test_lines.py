"""The accepted input lines and their results."""

import base64
import dataclasses
import gzip
import io
import json
import re
from pathlib import Path
from typing import Literal
from unittest.mock import ANY

import numpy as np
import pydantic
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from llama_cffi import Model, Sampling
from llama_cffi.batch import jsonl
from llama_cffi.batch.rows import OPTIONS_BY_KIND, BatchRow
from llama_cffi.batch.window import process_rows_in_order
from llama_cffi.cli import main
from llama_cffi.sources import resolve
from llama_cffi.sources.header import read_header
from tests.chat.formats import (
    HELLO_MESSAGES,
    QWEN2,
    find_markers,
    make_tool,
    read_template,
    write_model_with_markers,
)
from tests.forcing import ForcedOutputSampler, encode_byte_tokens
from tests.models import draw_shape, write_tiny_model, write_tiny_projector
from tests.subprocesses import PROJECT_ROOT

GREEDY = Sampling(temperature=0)


def test_each_kind_matches_the_library_call(job, load):
    job.write_input(
        {"id": "a", "prompt": "one"},
        {"id": {"page": [2]}, "messages": HELLO_MESSAGES},
        {"id": None, "embed": "three"},
        {"prompt": [5, 6], "max_tokens": 2, "logprobs": 2, "prompt_logprobs": 0},
    )
    first, second, third, fourth = job.run_and_read_records()
    model = load(job.model)
    expected = model.generate("one", GREEDY, max_tokens=4)
    assert first == {
        "line": 1,
        "job": second["job"],
        "line_hash": ANY,
        "id": "a",
        "text": expected.text,
        "finish_reason": "length",
        "usage": {"prompt_tokens": expected.usage.prompt_tokens, "completion_tokens": 4},
    }
    assert second["message"] == model.chat(HELLO_MESSAGES, GREEDY, max_tokens=4).message
    np.testing.assert_allclose(third["embedding"], model.embed("three"), atol=1e-5)
    assert (second["id"], third["id"], "id" in fourth) == ({"page": [2]}, None, False)
    assert [len(token["top"]) for token in fourth["logprobs"]] == [2, 2]
    assert [token and token["token"] for token in fourth["prompt_logprobs"]] == [None, 6]


def test_a_line_overrides_the_flags_and_the_defaults(job):
    a, b = 3 + ord("a"), 3 + ord("b")
    job.write_input(
        {"prompt": "x"},
        {"prompt": "x", "max_tokens": None, "messages": None},
        {"prompt": "x", "max_tokens": 2.0, "logit_bias": {b: 100}},
        {"prompt": "x", "schema": {"const": [7]}, "max_tokens": 9},
        {"embed": "x"},
    )
    defaults = json.dumps({"regex": "[ab]+", "normalize": False})
    *texts, vector = job.run_and_read_records("--logit-bias", a, 100, "--defaults", defaults)
    assert [item["text"] for item in texts] == ["aaaa", "aaaa", "bb", "[7]"]
    assert texts[-1]["parsed"] == [7]
    assert np.linalg.norm(vector["embedding"]) > 2


def test_tools_with_a_template_from_a_file(job, tmp_path):
    job.model = write_model_with_markers(find_markers(QWEN2), tmp_path / "tools.gguf")
    (template := tmp_path / "qwen.jinja").write_text(read_template(QWEN2))
    tools = [make_tool("f", x={"const": 1})]
    choice = {"type": "function", "function": {"name": "f"}}
    whitespace_bias = {3 + byte: -20 for byte in b" \t\n"}
    job.write_input(
        {
            "messages": HELLO_MESSAGES,
            "tools": tools,
            "tool_choice": choice,
            "logit_bias": whitespace_bias,
        }
    )
    (result,) = job.run_and_read_records("--chat-template", template, "-n200", "--n-ctx=2048")
    (call,) = result["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"x": 1}


def test_an_image(job, tmp_path):
    image_file = io.BytesIO()
    draw_shape("red", "circle").save(image_file, "PNG")
    url = "data:image/png;base64," + base64.b64encode(image_file.getvalue()).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}]
    job.write_input({"messages": [{"role": "user", "content": parts}]})
    (result,) = job.run_and_read_records(
        "--mmproj", write_tiny_projector("gemma3", tmp_path / "mmproj.gguf")
    )
    assert result["usage"]["completion_tokens"] == 4


def test_a_long_text_is_truncated_only_on_request(job):
    job.write_input({"embed": "a" * 100}, {"embed": "a" * 100, "truncate": True})
    rejected, truncated = job.run_and_read_records("--n-ctx=64", status=3)
    assert rejected["error"].startswith("the text has 102 tokens")
    assert truncated["usage"] == {"prompt_tokens": 64, "dropped_tokens": 38}


BAD_LINES = {
    b'{"prompt": "a"': "not valid JSON",
    b'{"prompt": "caf\xe9"}': "not UTF-8 at column 16",
    b'["a"]': "must be a JSON object",
    b'{"text": "a"}': "one of prompt, messages and embed; it has 'text'",
    b'{"prompt": "a", "embed": "a"}': "it has 'prompt', 'embed'",
    b'{"prompt": "a", "prompt": "b"}': "repeats the key 'prompt'",
    b'{"prompt": "a", "max_token": 1}': "did you mean 'max_tokens'?",
    b'{"prompt": "a", "tools": []}': "applies only to messages",
    b'{"prompt": "a", "top_p": 2}': "top_p must be at most 1",
    b'{"prompt": "a", "logit_bias": {"a": 1}}': "must be token ids",
    b'{"prompt": "a", "logit_bias": {"1_0": 1}}': "must be token ids, not '1_0'",
    b'{"prompt": "a", "seed": 1e17}': "seed must be an integer",
    b'{"prompt": "a", "schema": {"const": [1, 2, 3]}}': "finish_reason is 'length'",
    b'{"messages": [{"role": "user", "content": "a"}], "schema": {"const": [1, 2, 3]}}': "'length'",
    b'{"prompt": "a", "regex": "("}': "regex",
    b'{"prompt": "\\ud800"}': "surrogate",
    b'{"prompt": "%b"}' % (b"a" * 3000): "leave no room",
    b'{"messages": [{"role": "%b"}]}' % (b"a" * 3000): "aaa...",
    b'{"embed": ["a", "b"]}': "token ids",
    b'{"embed": "a", "pooling": []}': "pooling must be one of",
    b'{"id": NaN, "prompt": "a"}': "not finite",
    b'{"id": "%b", "prompt": "a"}' % (b"a" * 2**16): "more than 65,536 characters",
    b'{"id": %b}' % (b"1" * 5000): "digits",
    b'{"id": %b}' % (b"[" * 128 + b"]" * 128): "more than 128 levels",
    b"[" * 10**6: "more than 128 levels",
    b"a" * (2**24 + 1): "more than 16,777,216 characters",
}


def test_bad_lines_are_reported_by_number_and_the_job_continues(job):
    outcome = job.write_input(*(item for bad in BAD_LINES for item in (bad, {"prompt": "a"}))).run()
    records = job.read_records()
    *reports, summary = outcome.stderr.splitlines()
    for index, cause in enumerate(BAD_LINES.values()):
        bad, good = records[2 * index : 2 * index + 2]
        assert cause in bad["error"]
        assert reports[index] == f"line {2 * index + 1}: {bad['error']}"
        assert (good["line"], good["finish_reason"]) == (2 * index + 2, "length")
    assert (outcome.exit_code, summary) == (
        3,
        f"{len(BAD_LINES)} succeeded, {len(BAD_LINES)} failed",
    )


def test_a_parsed_number_that_json_cannot_represent_fails_only_its_row(model):
    sampling = Sampling(processors=[ForcedOutputSampler(encode_byte_tokens(b"1e999"))])
    rows = [BatchRow("prompt", "a", {"schema": {"type": "number"}})]
    (result,) = process_rows_in_order(model, sampling, rows, lambda row: row)
    assert "1e999" in result["error"]


@pytest.mark.parametrize("make_class", [dataclasses.dataclass, pydantic.dataclasses.dataclass])
def test_a_python_type_as_schema_yields_plain_json(model, make_class):
    @make_class
    class Order:
        count: Literal[3]

    rows = [BatchRow("prompt", "a", {"schema": Order, "max_tokens": 99})]
    (result,) = process_rows_in_order(model, GREEDY, rows, lambda row: row)
    assert result["parsed"] == {"count": 3}


def test_output_that_violates_its_schema_is_resampled(model):
    pair = {"items": {"enum": [1, 2, 3]}, "minItems": 2, "maxItems": 2}
    schemas = [{"type": "array", **pair}] * 8 + [{"const": [1, 1]}]
    rows = [
        BatchRow("prompt", "a", {"schema": schema | {"uniqueItems": True}, "seed": seed})
        for seed, schema in enumerate(schemas)
    ]
    *results, impossible = process_rows_in_order(model, GREEDY, rows, lambda row: row)
    assert [len(set(result["parsed"])) for result in results] == [2] * 8
    assert "attempts failed" in impossible["error"]


def test_a_text_that_computes_nan_does_not_fail_the_others(load, tmp_path):
    path = write_tiny_model("llama", tmp_path / "model.gguf")
    with path.open("r+b") as file:
        header = read_header(resolve(path).shards[0])
        table = next(item for item in header.tensors if item.name == "token_embd.weight")
        file.seek(table.offset + 7 * table.shape[0] * 4)
        file.write(np.full(table.shape[0], np.nan, "<f4").tobytes())
    model, texts = load(path), [[5], [6, 7, 7, 7], [8]]
    expected = model.embed(texts[::2], pooling="mean")
    rows = [BatchRow("embed", text, {"pooling": "mean"}) for text in texts]
    first, bad, last = process_rows_in_order(model, GREEDY, rows, lambda row: row)
    assert "not finite" in bad["error"]
    np.testing.assert_allclose([first["embedding"], last["embedding"]], expected, atol=1e-3)


def test_any_json_value_yields_a_result_or_an_error(multipurpose_model_path):
    words = st.sampled_from(["role", "user", "content", "type", "function", "name", "1", "mean"])
    values = st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats() | words | st.text(max_size=3),
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(words, inner, max_size=2),
        max_leaves=4,
    )
    valid_content = {"prompt": "a", "messages": HELLO_MESSAGES, "embed": "a"}
    kinds_and_keys = [
        (kind, name) for kind in OPTIONS_BY_KIND for name in sorted({kind, *OPTIONS_BY_KIND[kind]})
    ]

    @settings(max_examples=15)
    @given(values)
    def check_value(value):
        lines = [{kind: valid_content[kind], name: value} for kind, name in kinds_and_keys]
        results = list(
            process_rows_in_order(
                model, GREEDY, lines, lambda line: BatchRow.from_mapping(line, {"max_tokens": 0})
            )
        )
        assert len(results) == len(lines)
        for result in results:
            assert len(json.loads(jsonl.serialize(result)).keys() & {"error", "usage"}) == 1

    with Model(multipurpose_model_path, threads=1, n_ctx=128) as model:
        check_value()


@pytest.mark.parametrize(
    ("content", "numbers"),
    [
        (b"A\r\nB\r\n", [1, 2]),
        (b"A\rB\r", [1, 2]),
        (b"\xef\xbb\xbfA\n\xef\xbb\xbfB", [1, 2]),
        (b"\n A \n\t\n\nB\n\n", [2, 5]),
    ],
)
def test_line_endings_boms_and_blank_lines(job, content, numbers):
    ids = ["é\u2028\x85", "\ud800"]
    first, second = (jsonl.serialize({"id": item, "embed": "a"}).encode() for item in ids)
    first = first.replace(b"\\u2028", "\u2028".encode())
    job.source.write_bytes(content.replace(b"A", first).replace(b"B", second))
    results = job.run_and_read_records()
    assert [item["line"] for item in results] == numbers
    assert [item["id"] for item in results] == ids


def test_extra_keys_are_passed_through_on_request(job):
    job.write_input(
        {"prompt": "a", "text": "gold", "label": [1]},
        {"prompt": "b"},
        {"prompt": "c", "label": 2, "max_token": 1},
        {"prompt": "d", "label": float("nan")},
    )
    flags = [f"--pass-through={key}" for key in ("text", "label", "prompt")]
    first, second, typo, nan = job.run_and_read_records(*flags, status=3)
    assert first["input"] == {"text": "gold", "label": [1], "prompt": "a"}
    assert first["usage"]["completion_tokens"] == 4
    assert second["input"] == {"prompt": "b"}
    assert (typo["input"]["label"], "'max_token'" in typo["error"]) == (2, True)
    assert "not finite" in nan["error"]
    assert "differs in its options" in job.run_and_read_error()


def test_an_empty_input_gives_an_empty_output(job):
    assert job.write_input().run_and_read_records() == []


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"prompt": "a"}\n'.encode("utf-16"), "is not UTF-8 text"),
        (gzip.compress(b"{}", mtime=0), "is not UTF-8 text"),
        (json.dumps([{"prompt": "a"}], indent=1).encode(), "is a JSON array"),
    ],
    ids=["UTF-16", "gzip", "array"],
)
def test_a_file_in_another_format_is_rejected_with_one_error(job, content, cause):
    job.source.write_bytes(content)
    assert cause in job.run_and_read_error()


def test_the_manuals_example(job, smol_path, monkeypatch):
    page = (PROJECT_ROOT / "docs" / "scaling.md").read_text("utf-8")
    blocks = dict(re.findall(r"^```(.*?)\n(.*?)^```$", page, re.M | re.S))
    monkeypatch.chdir(job.source.parent)
    Path("model.gguf").symlink_to(smol_path)
    job.source.write_text(blocks["jsonl"])
    assert CliRunner().invoke(main, [*blocks["sh batch"].split()[1:], "--threads=1"]).exit_code == 0
    assert job.read_records()[0] | {"job": "…", "line_hash": "…"} == json.loads(blocks["json"])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-n", "-1"], "max_tokens must be at least 0"),
        (["--logit-bias", 9999, 1], "token id 9999"),
        (["--defaults", "{'a': 1}"], "--defaults is not valid JSON"),
        (["--defaults", '{"shema": {}}'], "did you mean 'schema'"),
        (["--defaults", '{"regex": "("}'], "regex"),
        (["--defaults", '{"tools": 1}'], "tools must be a list"),
        (["--defaults", '{"pooling": "max"}'], "pooling must be one of"),
        (["--defaults", '{"temperature": 1}'], "both by its flag and in --defaults"),
        (["--chat-template", "missing.jinja"], "'missing.jinja' does not exist"),
    ],
)
def test_a_bad_flag_stops_the_job_before_it_fails_every_line(job, flags, cause):
    assert cause in job.write_input({"prompt": "a"}).run_and_read_error(*flags)
