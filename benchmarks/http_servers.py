"""OpenAI-compatible servers, each in a child process on loopback.

The client shares the server's CPUs, so it reads raw sockets and parses only the final usage.
"""

import asyncio
import json
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from benchmarks.implementations import Implementation

_START_TIMEOUT_SECONDS = 120
_KV_CACHE_ALIGNMENT = 256


class HttpServer(Implementation):
    """Flags are added to the server's command line."""

    def __init__(self, workload, config, flags):
        super().__init__(workload, config)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        command = [*map(str, self.get_command(flags)), *flags]
        self.process = subprocess.Popen(command, stdout=self.log, stderr=self.log)
        self.pid = self.process.pid
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                self.opener.open(f"http://127.0.0.1:{self.port}/health").close()
                return
            except OSError:
                time.sleep(0.02)
        self.log.seek(0)
        output = self.log.read()[-2000:].decode(errors="replace")
        self.close()
        raise RuntimeError(f"{command} did not start:\n{output}")

    def generate(self, requests, concurrency=None, temperature=0, schema=None, **options):
        options |= {"temperature": temperature, "stream": True}
        options |= {"stream_options": {"include_usage": True}}
        options |= {"json_schema": schema} if schema else {}

        async def stream_request(request, timeline):
            body = self._encode_body(request._asdict() | options)
            headers = f"Host: 127.0.0.1:{self.port}\r\nContent-Type: application/json\r\n"
            headers += f"Content-Length: {len(body)}\r\nConnection: close\r\n"
            reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
            writer.write(f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n".encode() + body)
            response = bytearray()
            while not response.endswith(b"\r\n0\r\n\r\n") and (data := await reader.read(2**16)):
                if b"data: {" in data:
                    timeline.append(time.perf_counter())
                response += data
            writer.close()
            if not (counts := re.findall(rb'"completion_tokens": ?(\d+)', response[-4096:])):
                raise RuntimeError(f"the response has no usage: {bytes(response[-500:])}")
            return int(counts[-1])

        return self.run_clients(requests, concurrency, stream_request)

    def chat(self, messages, max_tokens):
        body = self._encode_body({"messages": messages, "max_tokens": max_tokens, "temperature": 0})
        url = f"http://127.0.0.1:{self.port}/v1/chat/completions"
        request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
        with self.opener.open(request) as response:
            return json.load(response)["choices"][0]["message"]["content"]

    def close(self):
        self.process.kill()
        self.process.wait()
        self.log.close()

    def _encode_body(self, fields):
        return json.dumps({"model": Path(self.config["model"]).name, **fields}).encode()


class LlamaServer(HttpServer):
    def get_command(self, flags):
        workload, config = self.workload, self.config
        # With -np and without -kvu, llama-server divides -c evenly among its slots.
        has_fixed_slots = "-np" in flags and "-kvu" not in flags
        slot_count = int(flags[flags.index("-np") + 1]) if has_fixed_slots else workload.concurrency
        slot_size = (workload.max_request_tokens // _KV_CACHE_ALIGNMENT + 1) * _KV_CACHE_ALIGNMENT
        command = [config["server"], "-m", config["model"], "-t", config["threads"]]
        command += ["-c", workload.n_ctx or slot_count * slot_size]
        return [*command, "--host", "127.0.0.1", "--port", self.port]


class LlamaCffiServer(HttpServer):
    def get_command(self, flags):
        command = [sys.executable, "-m", "llama_cffi.cli", "serve", "-l", f"127.0.0.1:{self.port}"]
        command += [
            "--models",
            Path(self.config["model"]).parent,
            "--threads",
            self.config["threads"],
        ]
        return command + (["--n-ctx", self.workload.n_ctx] if self.workload.n_ctx else [])
