"""Runs lines in OpenAI's batch format through the server's application, without any socket."""

import asyncio
from collections import deque
from collections.abc import Callable, Generator, Iterable
from typing import Any

import httpx2

from llama_cffi.batch import jsonl
from llama_cffi.batch.results import RowResult, build_error_result
from llama_cffi.batch.window import MAX_PENDING_ROWS
from llama_cffi.errors import ArgumentError, BatchError, LlamaError
from llama_cffi.options import MAX_PARALLEL, LoadOptions
from llama_cffi.server import Settings, create_app
from llama_cffi.server.openai.common import generate_id

_URLS = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses")
OPENAI_KEYS = ("custom_id", "method", "url", "body")
# These say that the model is unavailable, which no line caused.
_FATAL_STATUSES = (429, 503)
# Request bodies in flight, in characters. A longer one runs alone.
_IN_FLIGHT_CHARACTERS = 2**25


def process_openai_lines[Item](
    model: str | None,
    load_options: LoadOptions,
    items: Iterable[Item],
    parse_line: Callable[[Item], tuple[dict[str, Any], RowResult | None]],
) -> Generator[RowResult]:
    """Yield one result per item, in order.

    `parse_line` returns a line's values, and its result if that is already known.
    """
    concurrency = 2 * (load_options.get("parallel") or MAX_PARALLEL)
    # The window below bounds the queue, and the file is the user's own, so token ids are trusted.
    settings = Settings(
        default_model=model,
        load_options=load_options,
        max_requests=2**30,
        allow_embedding_token_ids=True,
    )
    app = create_app(settings)
    transport = httpx2.ASGITransport(app)
    client = httpx2.AsyncClient(transport=transport, base_url="http://127.0.0.1", trust_env=False)
    pending: deque[asyncio.Task[RowResult] | RowResult] = deque()
    running: dict[asyncio.Task[RowResult], int] = {}  # with the length of each body

    def submit_item(item: Item) -> asyncio.Task[RowResult] | RowResult:
        values: dict[str, Any] = {}
        try:
            values, known_result = parse_line(item)
            if known_result:
                return known_result
            url, body = _parse_request(values)
        except LlamaError as error:
            message = build_error_result(error)["error"]
            return _build_result(values, None, {"code": "invalid_request", "message": message})
        task = runner.get_loop().create_task(_send_request(client, url, body, values))
        running[task] = len(body)
        task.add_done_callback(running.pop)
        return task

    def is_window_full() -> bool:
        return (
            len(running) >= concurrency
            or len(pending) >= MAX_PENDING_ROWS
            or sum(running.values()) >= _IN_FLIGHT_CHARACTERS
        )

    def drain_until(condition: Callable[[], bool]) -> Generator[RowResult]:
        while True:
            while pending and (isinstance(pending[0], dict) or pending[0].done()):
                oldest = pending.popleft()
                yield oldest if isinstance(oldest, dict) else oldest.result()
            if condition():
                return
            runner.run(asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED))

    try:
        with asyncio.Runner() as runner:
            for item in items:
                pending.append(submit_item(item))
                yield from drain_until(lambda: not is_window_full())
            yield from drain_until(lambda: not pending)
    finally:
        for task in pending:  # only the first error is reported
            if isinstance(task, asyncio.Task) and task.done() and not task.cancelled():
                task.exception()
        app.state.server_state.registry.close()


def _parse_request(values: dict[str, Any]) -> tuple[str, str]:
    """Return the URL and the JSON body of a line."""
    for key in values:
        if key not in OPENAI_KEYS:
            raise ArgumentError(
                f"unknown key {key[:80]!r}; an OpenAI line has {', '.join(OPENAI_KEYS)}"
            )
    if not isinstance(values.get("custom_id"), str):
        raise ArgumentError("custom_id must be a string")
    if (method := values.get("method")) != "POST":
        raise ArgumentError(f"method must be 'POST', not {method!r}")
    if (url := values.get("url")) not in _URLS:
        raise ArgumentError(f"url must be one of {', '.join(_URLS)}, not {url!r}")
    if not isinstance(body := values.get("body"), dict):
        raise ArgumentError("body must be a JSON object")
    if body.get("stream"):
        raise ArgumentError("body.stream is not supported in a batch")
    body.pop("model", None)  # the command chooses the model, and each response names it
    return url, jsonl.serialize_input("body", body)


async def _send_request(
    client: httpx2.AsyncClient, url: str, body: str, values: dict[str, Any]
) -> RowResult:
    reply = await client.post(url, content=body, headers={"content-type": "application/json"})
    content, error = reply.json(), None
    if reply.status_code in _FATAL_STATUSES:
        raise BatchError(content["error"]["message"])
    if reply.is_error:
        error = {name: content["error"][name] for name in ("code", "message")}
    response = {
        "status_code": reply.status_code,
        "request_id": generate_id("req_"),
        "body": content,
    }
    return _build_result(values, response, error)


def _build_result(
    values: dict[str, Any], response: dict[str, Any] | None, error: dict[str, Any] | None
) -> RowResult:
    custom_id = values.get("custom_id")
    return {
        "id": generate_id("batch_req_"),
        "custom_id": custom_id if isinstance(custom_id, str) else None,
        "response": response,
        "error": error,
    }
