"""Batching, disconnects, slow readers, the queue and the limits."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from llama_cffi.engine.output_queue import OutputQueue
from llama_cffi.server.connection import MAX_JSON_DEPTH, MAX_JSON_VALUES, check_json_limits
from llama_cffi.server.errors import ApiError
from tests.server.harness import add_sampler, wait_until

UNBOUNDED_REQUEST = {"prompt": "a", "max_tokens": None, "ignore_eos": True}
SHORT_REQUEST = {"prompt": "a", "max_tokens": 2}


def get_engine(server):
    return server.get_model()._engine


@pytest.fixture
def block_engine(monkeypatch):
    """`block_engine(server)` blocks each batch until the returned event is set."""
    resume = threading.Event()

    def block_engine(server):
        native = get_engine(server).native
        decode = native.decode
        monkeypatch.setattr(native, "decode", lambda *batch: (resume.wait(30), decode(*batch))[1])
        return resume

    yield block_engine
    resume.set()


def read_metric(server, name, **labels):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return sum(
        sample.value
        for family in families
        for sample in family.samples
        if sample.name == f"llama_cffi_{name}" and labels.items() <= sample.labels.items()
    )


def test_requests_share_batches(server, block_engine, monkeypatch):
    engine, batch_sizes, resume = get_engine(server), [], block_engine(server)
    add_sampler(
        monkeypatch,
        server.get_model(),
        lambda: lambda *_: batch_sizes.append(len(engine.core.batch_requests)),
    )
    with ThreadPoolExecutor(4) as pool:
        bodies = [UNBOUNDED_REQUEST | {"max_tokens": 200, "stream": i > 1} for i in range(4)]
        responses = [pool.submit(server.http.post, "/v1/completions", json=body) for body in bodies]
        wait_until(
            lambda: (
                len(engine.core.unfinished_requests) + engine._commands.qsize()
                >= 4
                == server.state.admitted_count
            )
        )
        resume.set()
    assert all('"finish_reason":"length"' in response.result().text for response in responses)
    assert max(batch_sizes) >= 3


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("phase", ["queued", "prefill"])
def test_a_disconnect_before_the_first_token(server, block_engine, monkeypatch, phase, stream):
    engine, sampled, resume = get_engine(server), [], block_engine(server)
    add_sampler(monkeypatch, server.get_model(), lambda: lambda *_: sampled.append(1))
    disconnect_count = read_metric(server, "requests_total", status="499")
    body = UNBOUNDED_REQUEST | {"prompt": [70] * 1500, "stream": stream}
    with server.send_raw_request("/v1/completions", body):
        wait_until(lambda: engine.core.batch_requests)
        if phase == "queued":
            with server.send_raw_request("/v1/completions", body):
                wait_until(lambda: server.state.admitted_count == 2)
            wait_until(lambda: server.state.admitted_count == 1)
    server.wait_until_idle()  # while the engine is still blocked
    resume.set()
    wait_until(lambda: not engine.core.unfinished_requests and engine._commands.empty())
    assert not sampled
    assert read_metric(server, "requests_total", status="499") == disconnect_count + 1 + (
        phase == "queued"
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("n", [1, 3])
def test_a_disconnect_while_generating(server, monkeypatch, stream, n):
    steps, resume = [], threading.Event()

    def block_at_tenth_token(tokens, logits):
        steps.append(1)
        if len(steps) == 10:
            resume.wait(30)

    add_sampler(monkeypatch, server.get_model(), lambda: block_at_tenth_token)
    with server.send_raw_request("/v1/completions", UNBOUNDED_REQUEST | {"stream": stream, "n": n}):
        wait_until(lambda: len(steps) == 10)
    server.wait_until_idle()
    resume.set()
    wait_until(lambda: not get_engine(server).core.unfinished_requests)
    assert len(steps) == 10


def test_the_queue_is_bounded(start_server, block_engine):
    server = start_server(max_requests=2)
    resume = block_engine(server)
    with server.send_raw_request("/v1/completions", UNBOUNDED_REQUEST | {"n": 2}):
        wait_until(lambda: server.state.admitted_count == 2)
        rejected = server.http.post("/v1/completions", json=SHORT_REQUEST)
        assert (rejected.status_code, rejected.json()["error"]["type"]) == (429, "rate_limit_error")
        assert "retry-after" in rejected.headers
        assert read_metric(server, "admitted") == 2
    server.wait_until_idle()
    resume.set()
    assert server.http.post("/v1/completions", json=SHORT_REQUEST).status_code == 200
    assert server.http.post("/v1/completions", json=SHORT_REQUEST | {"n": 3}).status_code == 400


def test_stalled_client_blocks_no_other_and_is_disconnected(start_server):
    server = start_server(patience=0.3, load_options={"parallel": 1})
    server.get_model()
    verbose_request = {
        "messages": [{"role": "user", "content": "a"}],
        "logprobs": True,
        "top_logprobs": 20,
    }
    with server.send_raw_request(
        "/v1/chat/completions", verbose_request | {"stream": True, "ignore_eos": True}
    ):
        wait_until(lambda: server.state.admitted_count == 1)
        assert server.http.post("/v1/completions", json=SHORT_REQUEST).status_code == 200
        server.wait_until_idle()
        assert read_metric(server, "requests_total", status="499") == 1

    with socket.create_connection(("127.0.0.1", server.port), timeout=20) as stalled_client:
        stalled_client.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n"
        )
        assert stalled_client.recv(100).startswith(b"HTTP/1.1 408")


def test_non_streaming_response_does_not_wake_the_loop_per_token(server, monkeypatch):
    server.get_model()
    put, items = OutputQueue.put, []
    monkeypatch.setattr(
        OutputQueue, "put", lambda *args, **kwargs: (items.append(args), put(*args, **kwargs))
    )
    response = server.http.post("/v1/completions", json=UNBOUNDED_REQUEST | {"max_tokens": 500})
    assert response.json()["usage"]["completion_tokens"] == 500
    assert len(items) < 40  # only the initial token budget, sent before the handler waits


def test_metrics_count_tokens(server):
    before = read_metric(server, "tokens_total", model="llama.gguf", kind="completion")
    for stream in (False, True):
        server.http.post(
            "/v1/completions", json=UNBOUNDED_REQUEST | {"max_tokens": 5, "stream": stream}
        )
    assert read_metric(server, "tokens_total", model="llama.gguf", kind="completion") == before + 10
    assert read_metric(server, "first_token_seconds_count") >= 2


def test_body_limit_applies_to_fixed_and_chunked_bodies(start_server):
    post = start_server(max_body_bytes=1000).http.post
    for content in (b" " * 1001, iter([b" " * 600] * 2)):
        response = post("/v1/completions", content=content)
        assert (response.status_code, response.json()["error"]["code"]) == (413, "too_large")


def test_the_number_of_values_has_a_limit(server):
    assert (
        server.http.post("/v1/completions", json={"prompt": [1] * MAX_JSON_VALUES * 2}).status_code
        == 413
    )
    commas = SHORT_REQUEST | {"user": "," * MAX_JSON_VALUES * 2}
    assert server.http.post("/v1/completions", json=commas).status_code == 200


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "required"),
        (b"{", "not JSON"),
        (b"[]", "the body"),
        (b'{"prompt": "\xff"}', "parsing the body"),
        (b'{"prompt": "\\ud800"}', "surrogate"),
        (b'{"prompt": "a", "\\ud800": 1}', "unicode"),
        (b'{"prompt": "a", "temperature": NaN}', "finite"),
        (b'{"prompt": "a", "seed": ' + b"9" * 5000 + b"}", "parsing the body"),
        (b'{"prompt": "a", "stop": [' + b'"b",' * 300 + b'"b"]}', "up to 256 stops"),
        (b"[" * 100_000, "nest"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_bodies(server, content, reason):
    response = server.http.post("/v1/completions", content=content)
    assert response.status_code == 400
    assert reason in response.json()["error"]["message"]


@given(st.text('[]{}"\\a', max_size=8), st.integers(MAX_JSON_DEPTH - 1, MAX_JSON_DEPTH + 1))
def test_nesting_is_measured_outside_strings(string, depth):
    value = string
    for _ in range(depth):
        value = [string, value]
    if depth <= MAX_JSON_DEPTH:
        check_json_limits(json.dumps(value).encode())
    else:
        with pytest.raises(ApiError):
            check_json_limits(json.dumps(value).encode())
