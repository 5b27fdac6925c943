import json
from dataclasses import replace

import pytest
from websockets.sync.client import connect

from llama_cffi import Sampling
from llama_cffi.sampling import AdaptiveP, Chain, Temperature, TopP
from tests.forcing import encode_byte_tokens
from tests.models import write_tiny_model
from tests.server.harness import add_sampler, force_output

DEFAULT_SAMPLING = Sampling(temperature=0, top_p=0.9, min_p=0, repeat_penalty=1.1)


def connect_websocket(server, path="/v0/predict", **options):
    return connect(f"ws://127.0.0.1:{server.port}{path}", proxy=None, max_queue=None, **options)


def exchange_messages(server, request, path="/v0/predict"):
    with connect_websocket(server, path) as socket:
        socket.send(request if isinstance(request, str | bytes) else json.dumps(request))
        return list(map(json.loads, socket))


@pytest.fixture(params=["post", "websocket"])
def predict(request, server):
    def predict_over_websocket(**body):
        *chunks, last = exchange_messages(server, body)
        assert last.pop("end") is True
        assert all(chunk["end"] is False and chunk["error"] == "" for chunk in chunks)
        assert "".join(chunk["text"] for chunk in chunks) == last["text"]
        assert [token for chunk in chunks for token in chunk["tokens"]] == last["tokens"]
        return last

    def predict_over_http(**body):
        response = server.http.post("/v0/predict", json=body)
        assert response.is_success == (response.json()["error"] == "")
        return response.json()

    return predict_over_http if request.param == "post" else predict_over_websocket


def test_models_are_listed(server):
    result = server.http.get("/v0/models").json()
    assert result["default"] == "llama.gguf"
    assert {"model": "other.gguf"} in result["models"]


def test_encode_adds_no_bos_and_parses_no_special_tokens(server):
    text = "one </s> 🦙"
    encoded = server.http.post("/v0/encode", json={"text": text}).json()
    assert encoded == {"error": "", "tokens": server.get_model().encode(text)}
    assert not {1, 2} & set(encoded["tokens"])
    decoded = server.http.post("/v0/decode", json={"tokens": encoded["tokens"]}).json()
    assert decoded == {"error": "", "text": text}
    assert "99999" in server.http.post("/v0/decode", json={"tokens": [99999]}).json()["error"]


def test_defaults_with_text_or_tokens(server, predict):
    model, options = server.get_model(), {"settings": {"n_predict": 30}, "stop": []}
    expected = model.generate("one two", DEFAULT_SAMPLING, max_tokens=30)
    tokens = model.encode("one two")
    for prompt in (
        {"text": "one two", "tokens": None, "model": ""},
        {"text": "", "tokens": tokens},
        {"tokens": [1, *tokens]},
    ):
        assert predict(**prompt, **options) == {
            "error": "",
            "text": expected.text,
            "tokens": expected.tokens,
        }
    assert predict(text="one two", model="other.gguf", **options)["tokens"] != expected.tokens


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({}, "a é1. 22!\n"),
        ({"stop": []}, "a é1. 22!\nb"),
        ({"stop": [r"\d\d", "b"]}, "a é1. 22"),
        ({"stop": r"[[:punct:]]$"}, "a é1."),
        ({"settings": {"stop": ["."]}}, "a é1."),
        ({"settings": {"n_predict": 2}}, "a "),
        ({"settings": {"n_predict": 0}}, ""),
    ],
)
def test_stop_conditions(predict, force_text, fields, text):
    force_text("a é1. 22!\nb")
    expected = {"error": "", "text": text, "tokens": encode_byte_tokens(text.encode())}
    assert predict(text="a", **fields) == expected


def generate_tokens(server, **settings):
    body = {"text": "one two", "stop": [], "settings": {"n_predict": 24, **settings}}
    result = server.http.post("/predict", json=body).json()
    assert result["error"] == ""
    return result["tokens"]


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.5, "seed": 7},
        {"temperature": 1, "seed": 7, "top_k": 5, "typical_p": 0.8, "min_p": 0.1},
        {"temperature": 1, "seed": 7, "mirostat": 2, "mirostat_tau": 3},
        {"presence_penalty": -3, "frequency_penalty": 0.5, "repeat_last_n": 8},
    ],
)
def test_settings_reach_the_samplers(server, settings):
    expected = server.get_model().generate(
        "one two", replace(DEFAULT_SAMPLING, **settings), max_tokens=24
    )
    assert generate_tokens(server, **settings) == expected.tokens != generate_tokens(server)


def test_sampler_order(server):
    chain = Chain(Temperature(3), TopP(0.9), seed=7)
    expected = server.get_model().generate("one two", chain, max_tokens=24).tokens
    assert (
        generate_tokens(server, temperature=3, seed=7, samplers=["temperature", "top_p"])
        == expected
    )


def test_adaptive_p(server):
    chain = Chain(Temperature(3), AdaptiveP(0.1, 0.5), seed=7)
    expected = server.get_model().generate("one two", chain, max_tokens=24).tokens
    settings = {"temperature": 3, "seed": 7, "adaptive_target": 0.1, "adaptive_decay": 0.5}
    assert generate_tokens(server, **settings, samplers=["temperature", "adaptive_p"]) == expected


def test_seed_zero_is_random(server):
    assert generate_tokens(server, temperature=2, seed=0) != generate_tokens(
        server, temperature=2, seed=0
    )


def test_no_op_settings_change_nothing(server):
    no_op_settings = {
        "tfs_z": 1.0,
        "tfsz": 1,
        "penalize_nl": True,
        "cache_prompt": True,
        "top_k": -1,
    }
    assert generate_tokens(server, **no_op_settings, grammar="", top_p=None) == generate_tokens(
        server
    )


def test_logit_bias_and_penalize_nl(server):
    [newline] = encode_byte_tokens(b"\n")
    for bias in ([[newline, 50]], {str(newline): 50}):
        assert generate_tokens(server, logit_bias=bias) == [newline] * 24
    first = generate_tokens(server)[0]
    assert first not in generate_tokens(server, logit_bias=[[first, False]])
    assert generate_tokens(server, logit_bias=[[2, 50]]) == []
    assert len(generate_tokens(server, logit_bias=[[2, 50]], ignore_eos=True)) == 24
    penalised = {"logit_bias": [[newline, 50]], "presence_penalty": 99}
    assert generate_tokens(server, **penalised).count(newline) == 1
    assert generate_tokens(server, **penalised, penalize_nl=False) == [newline] * 24


def test_constraints(predict):
    assert predict(text="a", settings={"grammar": 'root ::= "yes"'})["text"] == "yes"
    assert json.loads(predict(text="a", settings={"json_schema": {"const": 12}})["text"]) == 12


def test_the_default_stop_does_not_truncate_constrained_output(predict):
    settings = {"grammar": r'root ::= "yes\nno"'}
    assert predict(text="a", settings=settings)["text"] == "yes\nno"
    assert predict(text="a", settings=settings, stop="\n")["text"] == "yes\n"


def test_predict_appends_no_end_token_to_the_prompt(start_server, tmp_path):
    metadata = {"tokenizer.ggml.add_eos_token": True}
    write_tiny_model("llama", tmp_path / "llama.gguf", metadata=metadata)
    server = start_server(models=tmp_path)
    expected = server.get_model().generate("one two", DEFAULT_SAMPLING, max_tokens=24)
    assert generate_tokens(server) == expected.tokens


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({}, "either text or tokens"),
        ({"text": "a", "tokens": [5]}, "either text or tokens"),
        ({"tokens": [-1]}, "-1"),
        ({"text": "a", "model": "../llama.gguf"}, "no model named"),
        ({"text": "a", "stop": ["("]}, "missing )"),
        ({"text": "a", "stop": ["a"] * 65}, "up to 64"),
        ({"text": "a", "settings": {"tfs_z": 0.5}}, "tfs_z is not supported"),
        ({"text": "a", "settings": {"stream": True}}, "settings.stream"),
        ({"text": "a", "stop": ""}, "must not be empty"),
        ({"text": "a", "settings": {"adaptive_target": 0.5}}, "requires adaptive_p"),
        ({"text": "a", "settings": {"n_predict": 1, "max_tokens": 2}}, "max_tokens"),
        ({"text": "a", "settings": {"logit_bias": [[5, True]]}}, "logit_bias"),
        ({"text": "a", "settings": {"logit_bias": {"a\u2581": False}}}, "cannot represent"),
        ({"text": "a", "settings": {"top_p": 2}}, "top_p"),
        ({"text": "a " * 3000}, "no room"),
    ],
)
def test_errors(predict, body, message):
    result = predict(**body)
    assert message in result["error"]
    assert (result["text"], result["tokens"]) == ("", [])


def test_no_default_model_and_a_full_context(start_server):
    server = start_server(default_model=None, load_options={"n_ctx": 256})
    assert server.http.get("/v0/models").json()["default"] == ""
    assert "no default" in server.http.post("/v0/encode", json={"text": "a"}).json()["error"]
    body = {"model": "llama.gguf", "tokens": [1] + [9] * 249, "stop": []}
    result = server.http.post("/predict", json=body).json()
    assert "context is full" in result["error"]
    assert len(result["tokens"]) == 6


def test_the_websocket_sends_one_message_per_token(server, force_text):
    force_text("abc")
    messages = exchange_messages(server, b'{"text": "a"}', "/predict")
    assert [message["text"] for message in messages] == ["a", "b", "c", "abc"]


@pytest.mark.parametrize("request_", ["", "{", "[]", b"\xff", "[" * 500, '{"text": "\\ud800"}'])
def test_an_invalid_first_message_returns_an_error(server, request_):
    [result] = exchange_messages(server, request_)
    assert result["end"] is True
    assert result["error"]
    assert "unexpectedly" not in result["error"]


def test_a_failure_in_mid_stream_is_the_last_message(server, monkeypatch):
    def inject_nan(tokens, logits):
        if len(tokens) > 3:
            logits[:] = float("nan")

    add_sampler(monkeypatch, server.get_model(), lambda: inject_nan)
    *chunks, last = exchange_messages(server, {"tokens": [1, 9], "stop": []})
    assert len(chunks) == 2
    assert last["end"] is True
    assert "NaN" in last["error"]


def test_disconnecting_cancels_generation(server, monkeypatch):
    steps = []
    force_output(monkeypatch, server.get_model(), [9] * 2000)
    add_sampler(monkeypatch, server.get_model(), lambda: lambda tokens, logits: steps.append(1))
    with connect_websocket(server) as socket:
        socket.send('{"text": "a"}')
        socket.recv()
    server.wait_until_idle()
    assert 0 < len(steps) < 2000


def test_websocket_clients_with_different_keys_share_no_prefix(start_server):
    server, cached_token_counts = start_server(api_key=["alice", "bob"]), []
    labels = {"model": "llama.gguf", "kind": "cached"}
    for api_key in ("alice", "bob", "bob"):
        headers = {"Authorization": f"Bearer {api_key}"}
        with connect_websocket(server, additional_headers=headers) as socket:
            socket.send(json.dumps({"text": "one two " * 40, "settings": {"n_predict": 1}}))
            assert json.loads(list(socket)[-1])["error"] == ""
        registry = server.state.metrics.registry
        cached_token_counts.append(registry.get_sample_value("llama_cffi_tokens_total", labels))
    assert list(map(bool, cached_token_counts)) == [False, False, True]
