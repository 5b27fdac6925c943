"""Sends TGI requests over HTTP and parses their responses."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import httpx2

from llama_cffi import checks
from llama_cffi.client import errors
from llama_cffi.errors import ArgumentError, ArgumentTypeError, ClosedError

_MAX_EVENT_BYTES = 2**26  # the final event contains the whole generated text
_ERROR_EXCERPT_CHARACTERS = 300
_ERROR_CLASSES_BY_TYPE: dict[str, type[errors.ClientError]] = {
    "validation": errors.ValidationError,
    "overloaded": errors.OverloadedError,
    "generation": errors.GenerationError,
    "incomplete_generation": errors.IncompleteGenerationError,
}
_ERROR_TYPES_BY_STATUS = {
    413: "validation",
    422: "validation",
    424: "generation",
    429: "overloaded",
}


@dataclass(frozen=True)
class TgiGeneration:
    text: str
    generated_token_count: int
    tokens: list[str]  # starts with the prompt's tokens if `decoder_input_details` was set
    logprobs: list[float | None]
    prompt_token_count: int | None

    @classmethod
    def from_response(cls, body: Any, tokens: list[Any]) -> Self:
        details = body["details"]
        prefill = details.get("prefill") or []
        return cls(
            _require_string(body["generated_text"]),
            int(details["generated_tokens"]),
            [_require_string(token["text"]) for token in prefill + tokens],
            [token.get("logprob") for token in prefill + tokens],
            details.get("input_length") or len(prefill) or None,
        )


class TgiConnection:
    """An HTTP client that raises a `ClientError` for every failed request."""

    def __init__(self, endpoint: str, timeout: float | None, headers: Mapping[str, str]) -> None:
        self._url = _parse_endpoint(endpoint)
        # For error messages: the user information and the query may contain a credential.
        self._redacted_url = self._url.copy_with(userinfo=b"", query=None)
        self._timeout = None if timeout is None else checks.require_positive("timeout", timeout)
        self._http = httpx2.Client(timeout=self._timeout, headers=headers)

    def generate(self, prompt: str, parameters: Mapping[str, Any]) -> TgiGeneration:
        request = {"inputs": prompt, "parameters": parameters, "stream": False}
        with self._post(self._url, request) as response:
            body = json.loads(response.read())
            body = _raise_if_error(body[0] if isinstance(body, list) else body)
            return TgiGeneration.from_response(body, body["details"]["tokens"])

    def generate_stream(
        self, prompt: str, parameters: Mapping[str, Any], on_text: Callable[[str], None]
    ) -> TgiGeneration:
        """Call `on_text` with each token's text as it arrives, and return the result."""
        request = {"inputs": prompt, "parameters": parameters, "stream": True}
        # `on_text` runs outside `_post`, which would report its exceptions as protocol errors.
        for item in self._iterate_stream(request):
            if isinstance(item, TgiGeneration):
                generation = item
            else:
                on_text(item)
        return generation

    def fetch_token_end_offsets(self, text: str) -> list[int]:
        """Return the byte offset at which each token of `text` ends."""
        url = self._url.copy_with(path=self._url.path.rstrip("/") + "/tokenize")
        with self._post(url, {"inputs": text}) as response:
            return [int(token["stop"]) for token in json.loads(response.read())]

    def close(self) -> None:
        self._http.close()

    def _iterate_stream(self, request: Mapping[str, Any]) -> Iterator[str | TgiGeneration]:
        """Yield the text of each non-special token, then the result."""
        tokens, last_event = [], None
        with self._post(self._url, request) as response:
            for event in httpx2.EventSource(response, _MAX_EVENT_BYTES):
                if event.data in ("", "[DONE]"):
                    continue
                last_event = _raise_if_error(event.json())
                tokens.append(token := last_event["token"])
                if token["text"] and not token.get("special"):
                    yield _require_string(token["text"])
            if not last_event or last_event.get("generated_text") is None:
                raise errors.IncompleteGenerationError(
                    f"the stream from {self._redacted_url} ended after {len(tokens)} tokens, "
                    "without a final event"
                )
            yield TgiGeneration.from_response(last_event, tokens)

    @contextmanager
    def _post(self, url: httpx2.URL, request: Mapping[str, Any]) -> Iterator[httpx2.Response]:
        """Yield a 2xx response. A parsing error in the `with` block becomes a ProtocolError."""
        if self._http.is_closed:
            raise ClosedError("the client is closed")
        content, headers = _serialize_request(request), {"Content-Type": "application/json"}
        server = self._redacted_url
        try:
            with self._http.stream("POST", url, content=content, headers=headers) as response:
                if not response.is_success:
                    raise _parse_error_response(response)
                yield response
        except errors.ClientError:
            raise
        except httpx2.LocalProtocolError:  # its message quotes the header, possibly a credential
            raise ArgumentError(
                "each value in headers must be one line, without leading or trailing whitespace"
            ) from None
        except httpx2.TimeoutException as error:
            message = f"the request to {server} timed out after {self._timeout:g} seconds"
            raise errors.RequestTimeoutError(message) from error
        except (httpx2.ConnectError, httpx2.ProxyError) as error:
            raise errors.UnreachableError(f"cannot connect to {server}: {error}") from error
        except (httpx2.NetworkError, httpx2.RemoteProtocolError) as error:
            message = f"the connection to {server} was interrupted: {error}"
            raise errors.IncompleteGenerationError(message) from error
        except (httpx2.HTTPError, ValueError, LookupError, TypeError, AttributeError) as error:
            message = f"the response from {server} does not follow the TGI protocol: {error!r}"
            raise errors.ProtocolError(message) from error


def _parse_endpoint(endpoint: str) -> httpx2.URL:
    checks.encode_c_string("endpoint", endpoint)
    try:
        url = httpx2.URL(endpoint)
    except httpx2.InvalidURL as error:
        raise ArgumentError(f"endpoint is not a URL: {error}") from None
    if url.scheme not in ("http", "https") or not url.host:
        raise ArgumentError("endpoint must start with http:// or https:// and include a host")
    return url


def _serialize_request(request: Mapping[str, Any]) -> bytes:
    try:
        return json.dumps(request, ensure_ascii=False, allow_nan=False).encode()
    except (TypeError, ValueError) as error:
        error_class = ArgumentTypeError if isinstance(error, TypeError) else ArgumentError
        raise error_class(f"the request cannot be serialized as JSON: {error}") from None


def _require_string(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"expected a string, got {type(value).__name__}")
    return value


def _raise_if_error(body: Any) -> Any:
    if body.get("error"):
        raise _build_error(body, None)
    return body


def _parse_error_response(response: httpx2.Response) -> errors.ClientError:
    response.read()
    status = response.status_code
    try:
        return _build_error(response.json(), status)
    except ValueError, LookupError, TypeError:  # such as a proxy's HTML error page
        excerpt = " ".join(response.text[:_ERROR_EXCERPT_CHARACTERS].split())
        message = f"HTTP {status}: {excerpt or response.reason_phrase}"
        return _build_error({"error": message}, status)


def _build_error(body: Any, status: int | None) -> errors.ClientError:
    message = str(body["error"])
    error_type = body.get("error_type") or _ERROR_TYPES_BY_STATUS.get(status or 0, "")
    return _ERROR_CLASSES_BY_TYPE.get(error_type, errors.ClientError)(message, status)
