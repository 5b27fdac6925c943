"""Parses a streamed reply into reasoning, content and tool calls, in linear time.

llama.cpp's parser restarts from the first byte on every call. So it is given a compacted copy of
the reply, without the spans that it has already copied verbatim into one field: removing such a
span leaves the parser's state unchanged.
"""

import json
import re
import secrets
import string
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from llama_cffi.chat.special_tokens import SpecialTokenIndex
from llama_cffi.chat.template import AnnotatedText, ParsedReply, TemplateOutput

_STRING_BODY = r'(?:[^"\\]|\\.)*+'
_WITHIN_STRING = re.compile(_STRING_BODY, re.DOTALL)
_ENDS_IN_STRING = re.compile(rf'(?:[^"]|"{_STRING_BODY}")*+"{_STRING_BODY}', re.DOTALL)
# Text that cannot be compacted, such as a long array, is reparsed only after it has grown by this
# fraction of its size above _ALWAYS_REPARSE_BYTES.
_REPARSE_GROWTH_RATIO = 1 / 64
_ALWAYS_REPARSE_BYTES = 1024
_CHECKPOINT_INTERVAL = 64  # in characters; longer than any markup sequence


@dataclass
class MessageDelta:
    reasoning: str = ""
    text: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)


class IncrementalReplyParser:
    """Converts the chunks of one reply to message deltas."""

    def __init__(self, output: TemplateOutput, special_tokens: SpecialTokenIndex) -> None:
        self._parser = output.parser
        self._special_tokens = special_tokens
        # What the generation prompt contributes to each field: whitespace, or a continued message.
        self._prompt_fields = _parse_generation_prompt(output, special_tokens)
        self._generation_prompt = output.generation_prompt
        self._emitted_fields: list[list[str]] = []  # indexed like the result of _get_stable_fields
        self._call_ids: list[str] = []
        self.reset_input()

    def reset_input(self) -> None:
        """Discard all input. The emitted deltas and call ids are kept, so none is repeated."""
        self._decoder = self._special_tokens.tokenizer.decoder(continuation=True)
        self._full_text = self._special_tokens.annotate_markup(self._generation_prompt)
        self._compacted = self._special_tokens.annotate_markup(self._generation_prompt)
        # Offsets in _full_text, which runs past _released_end while text could match a stop.
        self._reply_start = self._released_end = self._parsed_end = len(self._full_text)
        self._last_parse = ParsedReply()
        self._checkpoint = len(self._compacted), self._last_parse

    def push(self, text: str, tokens: Iterable[int]) -> MessageDelta:
        self._append_chunk(text, tokens)
        threshold = (len(self._compacted) - _ALWAYS_REPARSE_BYTES) * _REPARSE_GROWTH_RATIO
        if self._released_end - self._parsed_end <= threshold or not text:
            return MessageDelta()
        self._compacted.extend(self._full_text, self._parsed_end, self._released_end)
        self._parsed_end = self._released_end
        parsed = self._parse(self._compacted, partial=True)
        if parsed is None:
            return MessageDelta()
        suffixes = _diff_fields(_get_stable_fields(self._last_parse), _get_stable_fields(parsed))
        if suffixes is None:
            return MessageDelta()
        self._last_parse = parsed
        self._compact()
        return self._emit_delta(suffixes, parsed)

    def finish(
        self, text: str, tokens: Iterable[int], *, is_truncated: bool
    ) -> tuple[MessageDelta, dict[str, Any], bool]:
        """Return the last delta, the message, and whether the last tool call is incomplete."""
        self._append_chunk(text, tokens)
        self._full_text.append(self._decoder.flush().encode())
        self._full_text.truncate(self._released_end)
        final = self._parse_full_text(is_truncated)
        has_incomplete_call = bool(final.calls) and (
            is_truncated or not _is_json(final.calls[-1].arguments)
        )
        fields = _get_stable_fields(final, is_complete=not has_incomplete_call)
        emitted = ["".join(deltas) for deltas in self._emitted_fields] + [""] * len(fields)
        suffixes = [
            value[len(prefix) :] if value.startswith(prefix) else ""
            for prefix, value in zip(emitted, fields, strict=False)
        ]
        delta = self._emit_delta(suffixes, final)
        complete_calls = final.calls[:-1] if has_incomplete_call else final.calls
        calls = [
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for call_id, (name, arguments, _) in zip(self._call_ids, complete_calls, strict=False)
        ]
        message: dict[str, Any] = {"role": "assistant", "content": final.content}
        if final.reasoning:
            message["reasoning_content"] = final.reasoning
        if calls:
            message |= {"content": final.content or None, "tool_calls": calls}
        return delta, message, has_incomplete_call

    def _append_chunk(self, text: str, tokens: Iterable[int]) -> None:
        self._released_end += len(text.encode())
        for token in tokens:
            data = self._decoder.push(token).encode()
            piece = self._special_tokens.tokenizer.piece(token)
            piece_start = len(data) - len(piece) if data.endswith(piece) else len(data)
            self._full_text.append(data[:piece_start])
            self._full_text.append(data[piece_start:], self._special_tokens.get_annotation(token))

    def _parse(self, text: AnnotatedText, *, partial: bool) -> ParsedReply | None:
        if parsed := self._parser.parse(text, partial=partial):
            return parsed._replace(
                reasoning=_remove_prefix(parsed.reasoning, self._prompt_fields.reasoning),
                content=_remove_prefix(parsed.content, self._prompt_fields.content),
            )
        return None

    def _compact(self) -> None:
        """Truncate to the checkpoint if all text after it was copied verbatim into one field."""
        checkpoint_size, checkpoint_parse = self._checkpoint
        text = self._compacted.data[checkpoint_size:].decode()
        old_fields = _get_stable_fields(checkpoint_parse)
        suffixes = _diff_fields(old_fields, _get_stable_fields(self._last_parse)) or []
        changed_indexes = [index for index, suffix in enumerate(suffixes) if suffix]
        if len(changed_indexes) == 1 and changed_indexes[0] < len(old_fields):
            (index,) = changed_indexes
            if _is_verbatim_copy(text, old_fields[index], suffixes[index], is_arguments=index >= 2):
                self._compacted.truncate(checkpoint_size)
                self._last_parse = checkpoint_parse
                return
        if len(text) > _CHECKPOINT_INTERVAL:
            self._checkpoint = len(self._compacted), self._last_parse

    def _parse_full_text(self, is_truncated: bool) -> ParsedReply:
        complete = self._parse(self._full_text, partial=False)
        parsed = None if is_truncated else complete
        parsed = parsed or self._parse(self._full_text, partial=True) or ParsedReply()
        if parsed.calls:
            return parsed
        text = self._full_text.data[self._reply_start :].decode()
        reasoning_end = max(text.find(parsed.reasoning), 0) + len(parsed.reasoning)
        raw_content = text[max(text.find(parsed.content, reasoning_end), reasoning_end) :]
        # In formats where a bare "{" opens a call, the parser also stops at a "{" in prose.
        unparsed = raw_content.removeprefix(parsed.content)
        if complete is None or (not is_truncated and unparsed.startswith("{")):
            return parsed._replace(content=raw_content)
        return parsed

    def _emit_delta(self, suffixes: list[str], parsed: ParsedReply) -> MessageDelta:
        self._emitted_fields += [[] for _ in suffixes[len(self._emitted_fields) :]]
        for deltas, suffix in zip(self._emitted_fields, suffixes, strict=False):
            deltas.append(suffix)
        delta = MessageDelta(reasoning=suffixes[0], text=suffixes[1])
        for index, (call, suffix) in enumerate(zip(parsed.calls, suffixes[2:], strict=False)):
            if index == len(self._call_ids):
                # Some formats embed the tool's name in the id, and expect that id in the history.
                keeps_id = call.name in call.id and call.id not in self._call_ids
                self._call_ids.append(call_id := call.id if keeps_id else _generate_call_id())
                function = {"name": call.name, "arguments": suffix}
                delta.tool_calls.append(
                    {"index": index, "id": call_id, "type": "function", "function": function}
                )
            elif suffix:
                delta.tool_calls.append({"index": index, "function": {"arguments": suffix}})
        return delta


def _parse_generation_prompt(
    output: TemplateOutput, special_tokens: SpecialTokenIndex
) -> ParsedReply:
    text = special_tokens.annotate_markup(output.generation_prompt + "x")  # flushes withheld text
    parsed = output.parser.parse(text, partial=True) or ParsedReply()
    if parsed.content.endswith("x"):
        return parsed._replace(content=parsed.content[:-1])
    return parsed._replace(reasoning=parsed.reasoning.removesuffix("x"))


def _remove_prefix(text: str, prefix: str) -> str:
    """Like str.removeprefix, but a partial parse can still withhold the end of `prefix`."""
    return "" if prefix.startswith(text) else text.removeprefix(prefix)


def _get_stable_fields(parsed: ParsedReply, *, is_complete: bool = False) -> list[str]:
    """Return the reasoning, content and call arguments, without the text that can still change."""
    fields = [parsed.reasoning, parsed.content, *(call.arguments for call in parsed.calls)]
    if parsed.calls and not is_complete:
        if _is_json(arguments := fields.pop()):  # a partial parse closes open strings and braces
            arguments = arguments.rstrip('"}')
        if len(arguments) > 1:  # before that, the tool's name can be a prefix of another name
            fields.append(arguments)
    return fields


def _diff_fields(old_fields: list[str], new_fields: list[str]) -> list[str] | None:
    """Return the suffix appended to each field, or None if a field changed in another way."""
    is_extension = all(map(str.startswith, new_fields, old_fields, strict=False))
    if not is_extension or len(new_fields) < len(old_fields):
        return None
    suffixes = [new[len(old) :] for old, new in zip(old_fields, new_fields, strict=False)]
    return suffixes + new_fields[len(old_fields) :]


def _is_verbatim_copy(text: str, old_field: str, suffix: str, *, is_arguments: bool) -> bool:
    """Return True if parsing `text` only appended it to `old_field`, as `suffix`."""
    if not is_arguments:
        return suffix == text and bool(old_field.strip())
    return (
        suffix in (text, json.dumps(text, ensure_ascii=False)[1:-1])
        and bool(_WITHIN_STRING.fullmatch(suffix))
        and bool(_ENDS_IN_STRING.fullmatch(old_field))
    )


def _is_json(text: str) -> bool:
    try:
        json.loads(text, strict=False, parse_int=str)
    except ValueError, RecursionError:
        return False
    return True


def _generate_call_id() -> str:
    """Return nine random alphanumeric characters, the only form that Mistral's templates accept."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
