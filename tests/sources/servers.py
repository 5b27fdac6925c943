"""A web server with fault injection, and a mock Hub. Both listen on loopback."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


@contextlib.contextmanager
def run_server(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.files, server.faults, server.requests = {}, [], []
        server.release_event = threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.005]).start()
        yield server
        server.release_event.set()
        server.shutdown()


class BaseHandler(BaseHTTPRequestHandler):
    def send_reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            with contextlib.suppress(ConnectionError):
                self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class WebHandler(BaseHandler):
    """Each request pops one of `server.faults`, called as fault(handler, status, body, headers)."""

    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        content = self.server.files.get(urlsplit(self.path).path[1:])
        status, body, headers = (
            (404, b"", {}) if content is None else self.build_range_reply(content)
        )
        fault = self.server.faults.pop(0) if self.server.faults else WebHandler.send_reply
        fault(self, status, body, headers)

    def build_range_reply(self, content):
        etag = f'"{hashlib.sha256(content).hexdigest()}"'
        byte_range = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not byte_range or self.headers.get("If-Range", etag) != etag:
            return 200, content, {"ETag": etag}
        start, last = int(byte_range[1]), int(byte_range[2] or len(content) - 1)
        if start >= len(content):
            return 416, b"", {}
        content_range = f"bytes {start}-{last}/{len(content)}"
        return 206, content[start : last + 1], {"ETag": etag, "Content-Range": content_range}


def truncate_at(byte_count, header_overrides=None):
    def fault(handler, status, body, headers):
        handler.send_reply(
            status,
            body[:byte_count],
            {"Content-Length": len(body), **headers, **(header_overrides or {})},
        )

    return fault


def stall_at(byte_count):
    def fault(handler, *reply):
        truncate_at(byte_count)(handler, *reply)
        handler.server.release_event.wait()

    return fault


def reply_with(status, headers=None):
    return lambda handler, *_: handler.send_reply(status, b"", headers)


class HubHandler(BaseHandler):
    """Serves the routes and headers that `model_info` and `hf_hub_download` use.

    `server.files` holds the one repository. A revision's commit is a hash of all its files.
    Requests that match `server.rejected_requests` get `server.rejection` as their reply.
    """

    def do_GET(self):
        server, path = self.server, unquote(urlsplit(self.path).path)
        server.requests.append((self.command, path, self.headers.get("Authorization")))
        route = re.fullmatch(r"/api/models/(.+?/.+?)/revision/(.+)()", path) or re.fullmatch(
            r"/(.+?/.+?)/resolve/(.+?)/(.+)", path
        )
        if server.rejection and re.search(server.rejected_requests, f"{self.command} {path}"):
            return self.send_reply(*server.rejection)
        if not route or route[1] != server.repo:
            return self.send_reply(404, headers={"X-Error-Code": "RepoNotFound"})
        _, revision, name = route.groups()
        files = server.revisions.get(revision)
        if files is None:
            return self.send_reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        if not name:
            siblings = [{"rfilename": file} for file in files]
            listing = {"id": server.repo, "sha": commit, "siblings": siblings}
            return self.send_reply(200, json.dumps(listing).encode())
        if name not in files:
            return self.send_reply(404, headers={"X-Error-Code": "EntryNotFound"})
        headers = {
            "ETag": f'"{hashlib.sha256(files[name]).hexdigest()}"',
            "X-Repo-Commit": commit,
            "X-HF-Warning": "unauthenticated; Set a token for higher rate limits.",
            **server.file_headers,
        }
        fault = (
            server.faults.pop(0)
            if server.faults and self.command == "GET"
            else HubHandler.send_reply
        )
        return fault(self, 200, files[name], headers)

    do_HEAD = do_GET


def list_downloads(hub):
    return [
        path.split("/", 5)[5]
        for method, path, _ in hub.requests
        if method == "GET" and "/resolve/" in path
    ]
