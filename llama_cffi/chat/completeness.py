"""Checks that a rendered prompt contains every text of its conversation.

Templates trim, quote and escape text, so each text is represented by a fingerprint: its longest run
of characters that no filter changes. Reasoning is not checked, since templates drop it by design.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

_STABLE_RUN = re.compile(r"[^\W_](?:[^\W_]|[.,:!?-]| (?=[^\W_])){0,79}")
_SEARCHED_LENGTH = 512
_REASONING_SWITCH = re.compile(r"/(?:no_)?think|/system_override")  # which templates consume


def get_fingerprint(text: str) -> str:
    text = _REASONING_SWITCH.sub("\n", text[:_SEARCHED_LENGTH])
    return max(_STABLE_RUN.findall(text), key=len, default="")


def contains_text(prompt: str, text: str) -> bool:
    fingerprint = get_fingerprint(text)
    return fingerprint in prompt or _count_occurrences(prompt, fingerprint) > 0


def find_missing_text(
    messages: list[dict[str, Any]], prompt: str, tools: Sequence[dict[str, Any]] = ()
) -> str | None:
    """Return the name of a message field that is missing from `prompt`, or None.

    A fingerprint must occur as often in `prompt` as in all inputs together, so that an occurrence
    in another message, in reasoning or in a tool's description cannot hide an omission.
    """
    fields = [(f"{m['origin']}.{key}", text) for m in messages for key, text in _iterate_texts(m)]
    optional_texts = [message.get("reasoning_content", "") for message in messages]
    optional_texts += [tool["function"][key] for tool in tools for key in ("name", "description")]
    inputs = "\n".join(text for _, text in fields)
    for text in sorted(optional_texts, key=len, reverse=True):
        if text in prompt and text not in inputs:  # a substring may be in `prompt` only as such
            inputs += f"\n{text}"
    inputs = _REASONING_SWITCH.sub("\n", inputs)
    names: dict[str, str] = {}  # by fingerprint
    for name, text in fields:
        names.setdefault(get_fingerprint(text), name)
    incomplete_name = None
    for fingerprint, name in names.items():
        if fingerprint and prompt.count(fingerprint) < (expected := inputs.count(fingerprint)):
            if not (actual := _count_occurrences(prompt, fingerprint)):
                return name
            if actual < expected:
                incomplete_name = incomplete_name or name
    return incomplete_name


def find_missing_tool(tools: list[dict[str, Any]], prompt: str) -> str | None:
    """Return the name of the first tool whose definition is missing from `prompt`, or None."""
    for index, tool in enumerate(tools):
        if not all(contains_text(prompt, tool["function"][key]) for key in ("name", "description")):
            return f"tools[{index}]"
    return None


def _count_occurrences(prompt: str, fingerprint: str) -> int:
    variants = {fingerprint.lower(), json.dumps(fingerprint)[1:-1].lower()}
    return sum(map(prompt.lower().count, variants))


def _iterate_texts(message: dict[str, Any]) -> Iterator[tuple[str, str]]:
    content = message["content"]
    if message["role"] == "assistant":
        content = content.rpartition("</think>")[2]
    yield "content", content
    for call in message.get("tool_calls", ()):
        values = [call["function"]["name"], json.loads(call["function"]["arguments"])]
        for value in values:  # a worklist that the loop extends
            if isinstance(value, str):
                yield "tool_calls", value
            elif isinstance(value, dict | list):
                values += value.values() if isinstance(value, dict) else value
