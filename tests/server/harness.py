"""A real server on loopback, on a thread of this process, so tests can inspect its state."""

import contextlib
import json
import socket
import threading
import time
from dataclasses import dataclass

import httpx2

from llama_cffi.server import Settings, create_app
from llama_cffi.server.runner import create_uvicorn_server
from llama_cffi.server.state import ServerState
from tests.forcing import ForcedOutputSampler

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass
class LoopbackServer:
    port: int
    state: ServerState
    http: httpx2.Client

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def get_model(self, name="llama.gguf"):
        """Return the server's `Model` instance, loading it if necessary."""
        if name not in self.get_loaded_models():
            self.http.post("/v1/completions", json={"model": name, "prompt": "a", "max_tokens": 1})
        return self.get_loaded_models()[name]

    def get_loaded_models(self):
        return {entry.path.name: entry.model for entry in self.state.registry.loaded_models}

    def send_raw_request(self, path, body):
        """Send a request and return its socket, for tests that read slowly or disconnect."""
        data = json.dumps(body).encode()
        client = socket.create_connection(("127.0.0.1", self.port), timeout=20)
        headers = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
        client.sendall(headers.encode() + data)
        return client

    def wait_until_idle(self):
        wait_until(lambda: self.state.admitted_count == 0)


@contextlib.contextmanager
def run_test_server(wrap=lambda app: app, **settings):
    settings["load_options"] = {"threads": 1, **settings.get("load_options", {})}
    app = create_app(Settings(**settings))
    state = app.state.server_state
    server = create_uvicorn_server(wrap(app), state.settings, drain_seconds=1)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        listener.setsockopt(
            socket.SOL_SOCKET, socket.SO_SNDBUF, 2**15
        )  # small, so it fills quickly
        port = listener.getsockname()[1]
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            wait_until(lambda: server.started)
            base_url = f"http://127.0.0.1:{port}"
            with httpx2.Client(base_url=base_url, timeout=60, trust_env=False) as http:
                yield LoopbackServer(port, state, http)
        finally:
            server.should_exit = True
            thread.join()
            state.registry.close()


def wait_until(condition, timeout_seconds=30):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"condition still false after {timeout_seconds} s"
        time.sleep(0.005)


def parse_events(response):
    """Return the data of each server-sent event, parsed unless it is `[DONE]`."""
    lines = [line[5:].strip() for line in response.text.split("\n") if line.startswith("data:")]
    return [line if line == "[DONE]" else json.loads(line) for line in lines]


def add_sampler(monkeypatch, model, create_sampler):
    """Make every request to `model` run `create_sampler()` before its own samplers."""
    from llama_cffi.sampling import Chain, Sampling

    requests = model._input_processor
    original = requests._create_sampling_state

    def create_sampling_state(sampling, *rest):
        sampling = model.default_sampling if sampling is None else sampling
        request_sampler = sampling.chain() if isinstance(sampling, Sampling) else sampling
        return original(
            Chain(create_sampler(), request_sampler, seed=getattr(request_sampler, "seed", None)),
            *rest,
        )

    monkeypatch.setattr(requests, "_create_sampling_state", create_sampling_state)


def force_output(monkeypatch, model, tokens):
    """Make every request to `model` generate `tokens`, then the end token."""
    add_sampler(monkeypatch, model, lambda: ForcedOutputSampler(tokens))
