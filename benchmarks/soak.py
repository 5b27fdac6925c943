"""`python -m benchmarks.soak --seconds N`: many clients, mixed protocols, random disconnects.

The server is a child process on loopback, with two tiny models. A regex constrains each request's
output to a unique string, which exposes lost, truncated or swapped responses.
To add a protocol, add an entry to PROTOCOLS.
"""

import argparse
import asyncio
import contextlib
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import httpx2
import psutil
import websockets

from tests.models import write_tiny_model
from tests.server.harness import CHATML

MODELS = ("first.gguf", "second.gguf")
DISCONNECT_PROBABILITY = 0.25
RESPONSE_TIMEOUT_SECONDS = 120
MAX_RSS_GROWTH = 1.05  # from the second quarter of the run to the last
RSS_CHECK_MIN_SECONDS = 120  # before that, caches and malloc arenas are still growing


@dataclass(frozen=True)
class ProtocolAdapter:
    path: str
    build_body: Callable  # (model, prompt, regex, stream) -> request body
    get_response_text: Callable
    get_event_text: Callable
    streams_over_websocket: bool = False


def _build_openai_body(model, regex, stream, **fields):
    return {"model": model, "regex": regex, "stream": stream, **fields}


PROTOCOLS = {
    "completions": ProtocolAdapter(
        "/v1/completions",
        lambda model, prompt, *rest: _build_openai_body(
            model, *rest, prompt=prompt, max_tokens=None
        ),
        lambda response: response["choices"][0]["text"],
        lambda event: event["choices"][0]["text"],
    ),
    "chat": ProtocolAdapter(
        "/v1/chat/completions",
        lambda model, prompt, *rest: _build_openai_body(
            model, *rest, messages=[{"role": "user", "content": prompt}], logprobs=True
        ),
        lambda response: response["choices"][0]["message"]["content"],
        lambda event: event["choices"][0]["delta"].get("content", ""),
    ),
    "responses": ProtocolAdapter(
        "/v1/responses",
        lambda model, prompt, *rest: _build_openai_body(model, *rest, input=prompt),
        lambda response: response["output"][0]["content"][0]["text"],
        lambda event: event.get("delta", ""),
    ),
    "TGI": ProtocolAdapter(
        "/",
        lambda model, prompt, regex, stream: {
            "inputs": prompt,
            "parameters": {"grammar": {"type": "regex", "value": regex}, "return_full_text": False},
            "stream": stream,
        },
        lambda response: response[0]["generated_text"],
        lambda event: "" if event["token"]["special"] else event["token"]["text"],
    ),
    "v0": ProtocolAdapter(
        "/v0/predict",
        lambda model, prompt, regex, stream: {
            "model": model,
            "text": prompt,
            "settings": {"json_schema": {"type": "string", "pattern": f"^{regex}$"}},
        },
        lambda response: response["text"].replace('"', ""),
        lambda event: "" if event["end"] else event["text"].replace('"', ""),
        streams_over_websocket=True,
    ),
}


@dataclass
class SoakResult:
    completed_counts: Counter = field(default_factory=Counter)
    disconnect_count: int = 0
    errors: list[str] = field(default_factory=list)
    rss_samples: list[int] = field(default_factory=list)

    def compute_rss_by_quarter(self):
        size = max(1, len(self.rss_samples) // 4)
        return [statistics.median(self.rss_samples[i * size :][:size] or [0]) for i in range(4)]


async def request_text(http, protocol, body, stream):
    if stream and protocol.streams_over_websocket:
        url = str(http.base_url.copy_with(scheme="ws", path=protocol.path))
        async with websockets.connect(url, proxy=None, open_timeout=None) as socket:
            await socket.send(json.dumps(body))
            return "".join(
                [protocol.get_event_text(json.loads(message)) async for message in socket]
            )
    response = (await http.post(protocol.path, json=body)).raise_for_status()
    if not stream:
        return protocol.get_response_text(response.json())
    lines = [line[5:] for line in response.text.split("\n") if re.match(r"data: ?\{", line)]
    return "".join(protocol.get_event_text(json.loads(line)) for line in lines)


async def run_client(url, seed, deadline, result):
    rng = random.Random(seed)
    last_latency = 0.5
    async with httpx2.AsyncClient(
        base_url=url, timeout=None, trust_env=False, verify=False
    ) as http:
        while time.monotonic() < deadline:
            name, protocol = rng.choice(list(PROTOCOLS.items()))
            # Each [a-z] costs a decode step; the literal parts are unique to this request.
            regex = f"x{rng.getrandbits(40):x}[a-z]{{{rng.randint(1, 40)}}}x{seed}"
            prompt = "one two " * rng.randint(1, 30) + regex
            stream, disconnects = rng.random() < 0.5, rng.random() < DISCONNECT_PROBABILITY
            body = protocol.build_body(rng.choice(MODELS), prompt, regex, stream)
            start_time = time.monotonic()
            try:
                async with asyncio.timeout(
                    rng.uniform(0, last_latency) if disconnects else RESPONSE_TIMEOUT_SECONDS
                ):
                    text = await request_text(http, protocol, body, stream)
            except Exception as error:
                if disconnects and isinstance(error, TimeoutError):
                    result.disconnect_count += 1
                else:
                    result.errors.append(f"{name}: {error!r}")
                continue
            last_latency = time.monotonic() - start_time
            result.completed_counts[name] += 1
            if not re.fullmatch(regex, text):
                result.errors.append(f"{name}: expected a match of {regex}, got {text!r}")


async def generate_load(url, server, seconds, clients):
    result = SoakResult()
    async with httpx2.AsyncClient(
        base_url=url, timeout=RESPONSE_TIMEOUT_SECONDS, trust_env=False
    ) as http:
        chat = PROTOCOLS["chat"]
        for model in MODELS:  # load the models before the timed period
            await request_text(http, chat, chat.build_body(model, "a", "a", False), stream=False)
        deadline = time.monotonic() + seconds
        running = asyncio.gather(
            *(run_client(url, seed, deadline, result) for seed in range(clients))
        )
        while not running.done():
            result.rss_samples.append(server.memory_info().rss)
            await asyncio.wait([running], timeout=0.25)
        await running
        for _ in range(200):
            if "\nllama_cffi_admitted 0.0" in (await http.get("/metrics")).text:
                return result
            await asyncio.sleep(0.05)
    result.errors.append("llama_cffi_admitted did not return to 0 within 10 seconds")
    return result


@contextlib.contextmanager
def run_server(log):
    """Yield the server's URL and process. Its standard error lines are appended to `log`."""
    with tempfile.TemporaryDirectory() as directory:
        metadata = {"tokenizer.chat_template": CHATML, "tokenizer.ggml.add_space_prefix": False}
        for seed, name in enumerate(MODELS):
            write_tiny_model("llama", Path(directory, name), seed=seed, metadata=metadata)
        command = [sys.executable, "-m", "llama_cffi.cli", "serve", "-l", "127.0.0.1:0"]
        command += ["-m", directory, "-d", MODELS[0], "--threads", "1"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            reader = threading.Thread(target=log.extend, args=(server.stderr,))
            try:
                if not (url := re.search(r"http://\S+", first_line := server.stderr.readline())):
                    raise RuntimeError(
                        f"the server did not start: {first_line}{server.stderr.read()}"
                    )
                reader.start()
                yield url[0], psutil.Process(server.pid)
            finally:
                server.terminate()
                server.wait()
            reader.join()


def run_soak_test(seconds, clients=64):
    log = []
    with run_server(log) as (url, server):
        result = asyncio.run(generate_load(url, server, seconds, clients))
    result.errors += [f"logged: {line.rstrip()}" for line in log if " loaded " not in line]
    _, early_rss, _, late_rss = result.compute_rss_by_quarter()
    if seconds >= RSS_CHECK_MIN_SECONDS and late_rss > early_rss * MAX_RSS_GROWTH:
        result.errors.append(f"memory grew by {late_rss / early_rss - 1:.1%}")
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--clients", type=int, default=64)
    result = run_soak_test(**vars(parser.parse_args()))
    print(
        "completed:",
        ", ".join(f"{count} {name}" for name, count in result.completed_counts.items()),
    )
    print("disconnected:", result.disconnect_count)
    print("MiB by quarter:", *(f"{size / 2**20:.1f}" for size in result.compute_rss_by_quarter()))
    print(f"errors: {len(result.errors)}", *result.errors[:20], sep="\n  ")
    sys.exit(bool(result.errors))


if __name__ == "__main__":
    main()
