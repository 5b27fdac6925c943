"""Wraps llama.cpp's compiled chat templates and the reply parsers that it derives from them."""

import json
from array import array
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from llama_cffi._native import Pointer, ffi, lib
from llama_cffi.chat.messages import ROLES
from llama_cffi.chat.template_workers import TemplateWorkerPool, make_template_error
from llama_cffi.platforms.locks import InterruptSafeLock
from llama_cffi.tokenizer import Attribute, Tokenizer

NO_TOKEN = -2
_CONTINUATION_BYTE = -1  # LLAMA_TOKEN_NULL, for a special token's bytes after the first
_CACHED_OUTPUT_COUNT, _CACHED_REQUEST_BYTES = 48, 2**19
_DEFAULT_REQUEST = {
    "tools": [],
    "tool_choice": "none",
    "parallel_tool_calls": True,
    "enable_thinking": True,
    "arguments": {},
}

PROBE_MESSAGES: list[dict[str, Any]] = [{"role": "user", "content": "Hi"}]
_PROBE_PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "The city."}},
    "required": ["city"],
}
_PROBE_FUNCTION = {"name": "get_probe", "description": "Gets it.", "parameters": _PROBE_PARAMETERS}
PROBE_TOOLS = [{"type": "function", "function": _PROBE_FUNCTION}]


class AnnotatedText:
    """UTF-8 text, with the id of the special token that starts at each byte, or NO_TOKEN."""

    def __init__(self) -> None:
        self.data = bytearray()
        self.tokens = array("i")

    def __len__(self) -> int:
        return len(self.data)

    def append(self, data: bytes, token: int = NO_TOKEN) -> None:
        if data:
            self.data += data
            filler = NO_TOKEN if token == NO_TOKEN else _CONTINUATION_BYTE
            self.tokens.extend([token] + [filler] * (len(data) - 1))

    def extend(self, other: AnnotatedText, start: int = 0, end: int | None = None) -> None:
        self.data += other.data[start:end]
        self.tokens += other.tokens[start:end]

    def truncate(self, size: int) -> None:
        del self.data[size:], self.tokens[size:]


class ParsedToolCall(NamedTuple):
    name: str
    arguments: str
    id: str


class ParsedReply(NamedTuple):
    reasoning: str = ""
    content: str = ""
    calls: tuple[ParsedToolCall, ...] = ()


class ReplyParser(Protocol):
    """Parses a reply that is prefixed with the generation prompt. Stateless."""

    def parse(self, text: AnnotatedText, *, partial: bool) -> ParsedReply | None:
        """Return the parsed reply, or None if `text` is not in the template's format."""


class NativeReplyParser:
    def __init__(self, pointer: Pointer) -> None:
        self._pointer = ffi.gc(pointer, lib.shim_chat_free_parser)

    def parse(self, text: AnnotatedText, *, partial: bool) -> ParsedReply | None:
        tokens = ffi.from_buffer("int32_t[]", text.tokens.tobytes())
        response = lib.shim_chat_parse(self._pointer, bytes(text.data), tokens, len(text), partial)
        result = json.loads(ffi.string(response))
        if "error" in result:
            return None
        calls = tuple(ParsedToolCall(**call) for call in result["calls"])
        return ParsedReply(result["reasoning"], result["content"], calls)


@dataclass(frozen=True)
class RenderedPrompt:
    parts: list[tuple[str, bool]]  # (text, is_trusted), as Tokenizer.encode_parts takes them
    generation_prompt: str  # the suffix of the prompt that starts the assistant's message

    @cached_property
    def text(self) -> str:
        return "".join(text for text, _ in self.parts)

    def get_prefix(self, length: int) -> list[tuple[str, bool]]:
        """Return the parts of `text[:length]`."""
        prefix = []
        for text, is_trusted in self.parts:
            if length > 0:
                prefix.append((text[:length], is_trusted))
            length -= len(text)
        return prefix


@dataclass(frozen=True)
class TemplateOutput(RenderedPrompt):
    grammar: str
    triggers: list[str]  # regexes that activate the grammar; if empty, it is always active
    reasoning_start: str
    reasoning_ends: list[str]
    stops: list[str]
    parser: ReplyParser


class ChatTemplate:
    """A Jinja chat template, compiled on first use. Thread-safe."""

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        bos, eos = (
            "" if token is None else tokenizer.piece(token).decode(errors="replace")
            for token in (tokenizer.bos, tokenizer.eos)
        )
        special_tokens = [
            {"text": text, "token": token, "attributes": int(attributes)}
            for text, token in tokenizer.special_tokens.items()
            if (attributes := tokenizer.attributes(token)) != Attribute.UNKNOWN
        ]
        self._compile_request = json.dumps(
            {"source": source, "bos": bos, "eos": eos, "specials": special_tokens}
        ).encode()
        # llama.cpp parses Muse's reasoning, but does not report its tags.
        tags = {"reasoning_start": " to=self<|message|>", "reasoning_ends": ["<|eom|>"]}
        self._muse_tags = tags if "to=self<|message|>" in source else {}
        self._workers = TemplateWorkerPool(self._compile_request)
        self._outputs: dict[bytes, TemplateOutput] = {}  # by request, least recently used first
        self._lock = InterruptSafeLock()
        self._pointer: Pointer = None
        self._capabilities: dict[str, Any] = {}

    @property
    def capabilities(self) -> dict[str, Any]:
        """The features that llama.cpp detects in the template, such as `supports_tools`."""
        self._compile_once()
        return self._capabilities

    def render_prompt(self, request: dict[str, Any]) -> RenderedPrompt:
        """Render a conversation of any length, in a worker process only."""
        response = self._workers.render(_serialize_request(request), len(request["messages"]))
        result = json.loads(response)
        return RenderedPrompt(_convert_parts(result["parts"]), result["generation_prompt"])

    def render(self, request: dict[str, Any]) -> TemplateOutput:
        """Render a short conversation with its parser, which must be built in this process."""
        data = _serialize_request(request)
        output = self._outputs.pop(data, None) or self._render_here(data, len(request["messages"]))
        if len(data) <= _CACHED_REQUEST_BYTES:
            self._outputs[data] = output
            for key in list(self._outputs)[:-_CACHED_OUTPUT_COUNT]:
                self._outputs.pop(key, None)
        return output

    def close(self) -> None:
        self._workers.close()

    def _render_here(self, request: bytes, message_count: int) -> TemplateOutput:
        compiled, parser = self._compile_once(), ffi.new("shim_chat_parser **")
        self._workers.render(request, message_count)  # raises if it exceeds a limit
        result = _parse_response(lib.shim_chat_render(compiled, request, parser))
        result["parts"] = _convert_parts(result["parts"])
        if not result["reasoning_ends"]:
            result |= self._muse_tags
        return TemplateOutput(**result, parser=NativeReplyParser(parser[0]))

    def _compile_once(self) -> Pointer:
        with self._lock:
            if self._pointer is None:
                self._workers.check_compiles()
                template_pointer = ffi.new("shim_chat_template **")
                response = lib.shim_chat_compile(self._compile_request, template_pointer)
                self._capabilities = _parse_response(response)
                self._pointer = ffi.gc(template_pointer[0], lib.shim_chat_free_template)
            return self._pointer


def _serialize_request(request: dict[str, Any]) -> bytes:
    messages = [{k: v for k, v in m.items() if k != "origin"} for m in request["messages"]]
    return json.dumps(_DEFAULT_REQUEST | request | {"messages": messages}, default=dict).encode()


def _convert_parts(parts: list[dict[str, Any]]) -> list[tuple[str, bool]]:
    # Roles are trusted, because templates build marker tokens from them: `'<|' + role + '|>'`.
    return [(part["text"], not part["is_input"] or part["text"].lower() in ROLES) for part in parts]


def _parse_response(response: Pointer) -> dict[str, Any]:
    result: dict[str, Any] = json.loads(ffi.string(response))
    if "error" in result:
        raise make_template_error(result["error"])
    return result
