import importlib
import json
import re
import subprocess
import sys

import huggingface_hub
import numpy as np
import pytest

from build_support.cache import ensure_cache_directory
from llama_cffi.sampling import (
    Chain,
    Greedy,
    Penalties,
    Temperature,
    TopK,
    TopP,
    Typical,
    Watermark,
)
from tests.forcing import encode_byte_tokens
from tests.models import get_tiny_vocabulary
from tests.server.harness import add_sampler, force_output, parse_events

# Pydantic warns of the calls that text_generation makes.
pytestmark = pytest.mark.filterwarnings("ignore:The `dict` method is deprecated")

PROMPT = "one two"


@pytest.fixture(scope="module")
def text_generation():
    """Install it without huggingface_hub<1, which it requires but its `Client` does not use."""

    def install(directory):
        pip = [
            sys.executable,
            "-m",
            "pip",
            "install",
            "--quiet",
            "--no-deps",
            "--target",
            directory,
        ]
        subprocess.run([*pip, "text-generation==0.7.0"], check=True)

    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(
            ensure_cache_directory("test-clients", "text-generation-0.7.0", install)
        )
        return importlib.import_module("text_generation")


@pytest.fixture
def generate(server):
    def generate(inputs=PROMPT, **parameters):
        body = {
            "inputs": inputs,
            "parameters": {"max_new_tokens": 20, "details": True} | parameters,
        }
        response = server.http.post("/generate", json=body)
        assert response.status_code == 200, response.text
        return response.json()

    return generate


def stream_events(server, **parameters):
    body = {"inputs": PROMPT, "parameters": parameters}
    return parse_events(server.http.post("/generate_stream", json=body))


def get_token_ids(result):
    return [token["id"] for token in result["details"]["tokens"]]


def test_text_generation_client(server, force_text, text_generation):
    client = text_generation.Client(server.url)
    force_text("é!")
    result = client.generate(PROMPT, decoder_input_details=True, top_n_tokens=2)
    assert result.generated_text == "é!"
    details = result.details
    assert (details.finish_reason, details.generated_tokens, details.seed) == ("eos_token", 4, None)
    assert [token.text for token in details.tokens] == ["", "é", "!", "</s>"]
    assert [token.special for token in details.tokens] == [False, False, False, True]
    assert "".join(token.text for token in details.prefill) == "<s>" + PROMPT
    assert [len(top) for top in details.top_tokens] == [2] * 4

    events = list(client.generate_stream(PROMPT, seed=2**64 - 1, do_sample=True, top_n_tokens=2))
    assert [event.token.text for event in events] == ["", "é", "!", "</s>"]
    assert [event.generated_text for event in events] == [None, None, None, "é!"]
    assert (events[-1].details.seed, len(events[0].top_tokens)) == (2**64 - 1, 2)
    assert len(client.generate(PROMPT, best_of=3, do_sample=True).details.best_of_sequences) == 2
    with pytest.raises(text_generation.errors.ValidationError, match="do not fit"):
        client.generate(PROMPT, max_new_tokens=5000)


def test_inference_client(server, force_text):
    generate_text = huggingface_hub.InferenceClient(server.url, token="unused").text_generation
    force_text("a.\u2028b")
    assert generate_text(PROMPT) == PROMPT + "a.\u2028b"
    assert generate_text(PROMPT, stop=["."], return_full_text=False) == "a."
    assert "".join(generate_text(PROMPT, stream=True)) == "a.\u2028b</s>"
    assert generate_text(PROMPT, details=True, max_new_tokens=1).details.finish_reason == "length"
    *_, last = generate_text(PROMPT, details=True, stream=True, stop=["."])
    assert (last.index, last.details.finish_reason) == (2, "stop_sequence")
    with pytest.raises(huggingface_hub.errors.ValidationError, match="top_p"):
        generate_text(PROMPT, top_p=1.0)


def test_a_failure_is_an_http_status_or_the_final_event(server, monkeypatch, text_generation):
    length = len(server.get_model().encode(PROMPT))

    def inject_nan(tokens, logits):
        if len(tokens) > length + 2:
            logits[:] = float("nan")

    add_sampler(monkeypatch, server.get_model(), lambda: inject_nan)
    response = server.http.post("/generate", json={"inputs": PROMPT, "parameters": {}})
    assert (response.status_code, response.json()["error_type"]) == (424, "generation")
    assert [item.get("index") for item in stream_events(server)] == [1, 2, None]
    with pytest.raises(text_generation.errors.GenerationError, match="NaN"):
        list(text_generation.Client(server.url).generate_stream(PROMPT))
    hub = huggingface_hub.InferenceClient(server.url, token="unused")
    with pytest.raises(huggingface_hub.errors.GenerationError, match="NaN"):
        list(hub.text_generation(PROMPT, stream=True))


def test_response_formats(server, force_text):
    force_text("ab")
    post = server.http.post
    assert post("/", json={"inputs": "x"}).json() == [{"generated_text": "xab"}]
    assert post("/generate", json={"inputs": "x"}).json() == {"generated_text": "ab"}
    assert (
        parse_events(post("/", json={"inputs": "x", "stream": True}))[-1]["generated_text"] == "xab"
    )
    first, second, last = stream_events(server)
    assert first.keys() == last.keys() == {"index", "token", "generated_text", "details"}
    assert (second["index"], second["generated_text"], second["details"]) == (2, None, None)
    assert last["generated_text"] == "ab"
    assert last["details"] == {
        "finish_reason": "eos_token",
        "generated_tokens": 3,
        "seed": None,
        "input_length": len(server.get_model().encode(PROMPT)) + 1,
    }


@pytest.mark.parametrize(
    ("parameters", "text", "texts", "reason"),
    [
        ({}, "xabcy", ["x", "<s>", "abc", "y", "</s>"], "eos_token"),
        ({"stop": ["ab"]}, "xab", ["x", "<s>", "ab"], "stop_sequence"),
        ({"stop": ["cyz"]}, "xabcy", ["x", "<s>", "abc", "y", "</s>"], "eos_token"),
        ({"stop": ["cy"], "max_new_tokens": 4}, "xabcy", ["x", "<s>", "abc", "y"], "stop_sequence"),
        ({"max_new_tokens": 1}, "x", ["x"], "length"),
    ],
)
def test_finish_reasons_with_and_without_streaming(
    server, monkeypatch, generate, parameters, text, texts, reason
):
    force_output(
        monkeypatch,
        server.get_model(),
        list(map(get_tiny_vocabulary().index, ["x", "<s>", "abc", "y"])),
    )
    complete_result, events = generate(**parameters), stream_events(server, **parameters)
    assert [token["text"] for token in complete_result["details"]["tokens"]] == texts
    assert [event["token"]["text"] for event in events] == texts
    for result in (complete_result, events[-1]):
        assert result["generated_text"] == text
        assert result["details"]["finish_reason"] == reason
        assert result["details"]["generated_tokens"] == len(texts)
    assert generate(**parameters, details=False) == {"generated_text": text}


def apply_relative_frequency_penalty(tokens, logits):
    return logits + 2 * np.bincount(tokens, minlength=len(logits)) / len(tokens)


@pytest.mark.parametrize(
    ("parameters", "samplers"),
    [
        ({"temperature": 1}, [Greedy()]),
        ({"do_sample": True}, []),
        ({"temperature": 3, "top_p": 0.5}, [Temperature(3), TopP(0.5)]),
        ({"top_k": 9, "typical_p": 0.7}, [TopK(9), Typical(0.7)]),
        ({"repetition_penalty": 0.2}, [Penalties(0.2, last_n=2048), Greedy()]),
        ({"frequency_penalty": -2}, [apply_relative_frequency_penalty, Greedy()]),
        ({"watermark": True}, [Watermark(), Greedy()]),
    ],
)
def test_sampling_matches_the_library(server, generate, parameters, samplers):
    chain = Chain(*samplers, seed=5)
    expected = server.get_model().generate(PROMPT, chain, max_tokens=60, logprobs=0)
    result = generate(seed=5, max_new_tokens=60, **parameters)
    assert get_token_ids(result) == expected.tokens
    assert result["generated_text"] == expected.text
    logprobs = [token["logprob"] for token in result["details"]["tokens"]]
    assert logprobs == pytest.approx([item.logprob for item in expected.logprobs], abs=0.05)
    assert result["details"]["prefill"] == []


def test_a_request_without_parameters_samples(server, force_text):
    force_text("a")
    last = parse_events(server.http.post("/generate_stream", json={"inputs": "a"}))[-1]
    assert isinstance(last["details"]["seed"], int)


def test_the_watermark_is_detected(generate):
    for watermark in (True, False):
        result = generate(do_sample=True, seed=1, max_new_tokens=150, watermark=watermark)
        assert Watermark().detect(get_token_ids(result)).watermarked == watermark


def test_prefill_and_truncate(server, generate):
    expected = server.get_model().generate(PROMPT, max_tokens=0, prompt_logprobs=0).prompt_logprobs
    first, *rest = generate(details=None, decoder_input_details=True)["details"]["prefill"]
    assert first == {"id": 1, "text": "<s>", "logprob": None}
    logprobs = [item.logprob for item in expected[1:]]
    assert [token["logprob"] for token in rest] == pytest.approx(logprobs, abs=0.05)
    long = "a " * 3000 + PROMPT
    kept = generate(long, truncate=2, decoder_input_details=True)["details"]["prefill"]
    assert [token["id"] for token in kept] == server.get_model().encode(PROMPT)[-2:]


def test_an_end_token_sampled_first_has_its_logprob(server, generate, force_text):
    model = server.get_model()
    [score] = model.score(PROMPT, [[model.tokenizer.eos]])
    force_text("")
    details = generate(max_new_tokens=1, top_n_tokens=1, decoder_input_details=True)["details"]
    [event] = stream_events(server, max_new_tokens=1, top_n_tokens=1)
    assert details["tokens"] == [
        event["token"] | {"logprob": pytest.approx(score.logprob, abs=0.05)}
    ]
    assert event["token"]["logprob"] == pytest.approx(score.logprob, abs=0.05)
    assert (event["token"]["id"], details["generated_tokens"]) == (model.tokenizer.eos, 1)
    assert len(details["top_tokens"]) == len(event["top_tokens"]) == 1


def test_an_image_is_rejected_only_for_a_vision_model(multi_model_server):
    body = {"inputs": "![](data:image/png;base64,AAAA)", "parameters": {"max_new_tokens": 1}}
    response = multi_model_server.http.post("/generate?model=vision-Q8_0", json=body)
    assert (response.status_code, "has an image" in response.json()["error"]) == (422, True)
    assert multi_model_server.http.post("/generate?model=tools", json=body).status_code == 200


def test_best_of(generate):
    best = generate(best_of=4, do_sample=True)["details"]
    sequences = [best, *best["best_of_sequences"]]
    means = [np.mean([token["logprob"] for token in item["tokens"]]) for item in sequences]
    assert means == sorted(means, reverse=True)
    assert len({item["seed"] for item in sequences}) == 4


def test_grammars(generate):
    text = generate(grammar={"type": "regex", "value": r"[a-c]\d"})["generated_text"]
    assert re.fullmatch(r"[a-c]\d", text)
    schema = {"enum": ["yes", "no"]}
    for grammar_type, value in [
        ("json", schema),
        ("json_object", json.dumps(schema)),
        ("json_schema", {"name": "answer", "schema": schema}),
    ]:
        text = generate(grammar={"type": grammar_type, "value": value})["generated_text"]
        assert json.loads(text) in schema["enum"]


def test_adapters_and_other_models(server, generate):
    assert get_token_ids(generate(adapter_id="lora.gguf")) != get_token_ids(generate())
    assert server.http.get("/info?model=other").json()["model_id"] == "other.gguf"


@pytest.mark.parametrize(
    ("parameters", "reason"),
    [
        *[({name: 0}, name) for name in ("max_new_tokens", "temperature", "repetition_penalty")],
        *[({name: 0}, name) for name in ("top_k", "top_p", "typical_p", "truncate", "best_of")],
        ({"typical_p": 1}, "typical_p"),
        ({"frequency_penalty": 2.1}, "frequency_penalty"),
        ({"seed": 2**64}, "seed"),
        ({"max_new_tokens": 2048}, "do not fit"),
        ({"best_of": 2}, "needs sampling"),
        ({"best_of": 2, "top_k": 3, "seed": 0}, "seed"),
        ({"best_of": 2, "top_k": 3}, "streamed"),
        ({"decoder_input_details": True}, "streamed"),
        ({"grammar": {"type": "regex", "value": "("}}, "regex"),
        ({"grammar": {"type": "json_schema", "value": {}}}, "schema"),
        ({"adapter_id": "../lora.gguf"}, "lora.gguf"),
        ({"stop": [""]}, "stop"),
        ({"min_p": 0.1}, "min_p"),
    ],
)
def test_validation(server, parameters, reason):
    response = server.http.post("/generate_stream", json={"inputs": "a", "parameters": parameters})
    assert (response.status_code, response.json()["error_type"]) == (422, "validation")
    assert reason in response.json()["error"]


@pytest.mark.parametrize("body", ['{"inputs": ""}', "{", '{"inputs": "\\ud800"}'])
def test_invalid_bodies_are_rejected(server, body):
    response = server.http.post("/", content=body)
    assert (response.status_code, response.json()["error_type"]) == (422, "validation")


def test_tokenize_returns_byte_offsets(server):
    tokens = server.http.post("/tokenize", json={"inputs": "é two"}).json()
    assert [token["id"] for token in tokens] == server.get_model().encode("é two", add_special=True)
    assert tokens[-3] == {"id": encode_byte_tokens(b"\xc3")[0], "text": "", "start": 0, "stop": 1}
    assert (tokens[-1]["text"], tokens[-1]["start"], tokens[-1]["stop"]) == (" two", 2, 6)
    explicit_bos = server.http.post("/tokenize", json={"inputs": "<s>"}).json()
    assert explicit_bos == [{"id": 1, "text": "<s>", "start": 0, "stop": 3}]
    body = {"inputs": "é two", "parameters": {"truncate": 2}}
    assert server.http.post("/tokenize", json=body).json() == tokens[-2:]


def test_limits_and_a_full_queue(start_server):
    server = start_server(max_requests=1, load_options={"n_ctx": 256})
    assert server.http.get("/health").status_code == 200
    info = server.http.get("/info").json()
    assert (info["max_total_tokens"], info["max_input_tokens"], len(info)) == (256, 255, 14)
    body = {"inputs": "a " * 200, "parameters": {"truncate": 250, "details": True}}
    assert server.http.post("/generate", json=body).json()["details"]["generated_tokens"] == 6
    server.wait_until_idle()
    with server.state.admit_sequences(1):
        response = server.http.post("/", json=body)
        assert (response.status_code, response.json()["error_type"]) == (429, "overloaded")
        assert server.http.get("/info").status_code == 200


def test_a_corrupt_model_fails_the_health_check(start_server, tmp_path):
    (tmp_path / "llama.gguf").write_bytes(b"not a model")
    response = start_server(models=tmp_path).http.get("/health")
    assert (response.status_code, response.json()["error_type"]) == (503, "healthcheck")
