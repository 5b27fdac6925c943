import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from llama_cffi.client import TextGenClient
from tests.client.responses import DETAILS, TOKEN


class MockTgiHandler(BaseHTTPRequestHandler):
    """A mock TGI server with one token per byte. `server.handle_generate` can override it."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path.endswith("/tokenize"):
            end_offsets = range(len(body["inputs"].encode()) + 1)  # the first is BOS
            self.send_body(self.server.tokenize_status, [{"stop": stop} for stop in end_offsets])
            return
        self.server.requests.append(body)
        if self.server.handle_generate:
            self.server.handle_generate(self)
        else:
            self.send_body(200, [{"generated_text": "a", "details": DETAILS | {"tokens": [TOKEN]}}])

    def send_body(self, status, content, content_type="application/json", **headers):
        self.send_response(status)
        for name, value in {"Content-Type": content_type, **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write((content if isinstance(content, str) else json.dumps(content)).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def mock_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), MockTgiHandler) as server:
        server.requests, server.handle_generate, server.tokenize_status = [], None, 200
        server.url = f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=(0.005,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.fixture
def ask(mock_server):
    """Return a function that makes one call, and returns its answer and its request body."""

    def ask(client_options, *args, **call_options):
        with TextGenClient(mock_server.url, **client_options) as client:
            return client.ask_call(
                *args, **{"stream": False, **call_options}
            ), mock_server.requests[-1]

    return ask
