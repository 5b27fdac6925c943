"""Rewrites a conversation into the subset that its template renders without loss.

Each rewrite runs only if the conversation needs it and a probe shows that the template drops or
rejects the original. Messages have string content, and an "origin" that names them in errors.
"""

import hashlib
import re
from collections.abc import Callable, Iterator
from itertools import groupby, pairwise
from typing import Any

from llama_cffi.chat.generic_tools import convert_tool_messages
from llama_cffi.chat.probing import Feature, TemplateProbe

type Messages = list[dict[str, Any]]

_SHORT_CALL_ID = re.compile(r"[a-zA-Z0-9]{9}")


def adapt_messages(messages: Messages, probe: TemplateProbe) -> Messages:
    messages = _merge_system_messages(messages)
    if any(m["role"] == "system" for m in messages[1:]) and not probe.supports("later_system"):
        messages[1:] = [m | {"role": "user"} if m["role"] == "system" else m for m in messages[1:]]
    has_reasoning = any("reasoning_content" in message for message in messages)
    if has_reasoning and not probe.supports("content_with_reasoning"):
        messages = [{k: v for k, v in m.items() if k != "reasoning_content"} for m in messages]
    if any(m["role"] == "tool" or "tool_calls" in m for m in messages):
        if probe.supports("tool_calls"):
            messages = _adapt_tool_messages(messages, probe)
        else:
            messages = convert_tool_messages(messages)
    for role, feature in _REPEATED_ROLE_FEATURES.items():
        is_repeated = any(a["role"] == b["role"] == role for a, b in pairwise(messages))
        if is_repeated and not probe.supports(feature):
            messages = _merge_runs(messages, _make_role_filter(role))
    return messages


_REPEATED_ROLE_FEATURES: dict[str, Feature] = {
    "user": "repeated_user",
    "assistant": "repeated_assistant",
}


def append_to_system_message(messages: Messages, text: str) -> Messages:
    if messages[0]["role"] == "system":
        return [_merge_messages([messages[0], {"content": text}]), *messages[1:]]
    return [{"role": "system", "content": text, "origin": "tools"}, *messages]


def _merge_system_messages(messages: Messages) -> Messages:
    messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
    return _merge_runs(messages, _make_role_filter("system"))


def _make_role_filter(role: str) -> Callable[[dict[str, Any]], bool]:
    return lambda message: message["role"] == role and "tool_calls" not in message


def _merge_runs(messages: Messages, is_mergeable: Callable[[dict[str, Any]], bool]) -> Messages:
    merged = []
    for is_run, group in groupby(messages, is_mergeable):
        run = list(group)
        merged += [_merge_messages(run)] if is_run else run
    return merged


def _merge_messages(messages: Messages) -> dict[str, Any]:
    merged = dict(messages[0])
    for key in ("content", "reasoning_content"):
        if texts := [message[key] for message in messages if message.get(key)]:
            merged[key] = "\n\n".join(texts)
    return merged


def _adapt_tool_messages(messages: Messages, probe: TemplateProbe) -> Messages:
    adapted: Messages = []
    for message, results in _group_results(messages):
        if "tool_calls" in message:
            _link_results(message, results, len(adapted), probe)
            adapted += _adapt_tool_step(message, results, probe)
            continue
        follows_result = bool(adapted) and adapted[-1]["role"] == "tool"
        if follows_result and message["role"] == "user" and not probe.supports("user_after_tool"):
            adapted.append({"role": "assistant", "content": " ", "origin": message["origin"]})
        adapted += [message, *results]
    return adapted


def _group_results(messages: Messages) -> list[tuple[dict[str, Any], Messages]]:
    """Return each message with the tool results that follow it."""
    groups: list[tuple[dict[str, Any], Messages]] = []
    for message in messages:
        if message["role"] == "tool" and groups:
            groups[-1][1].append(message)
        else:
            groups.append((message, []))
    return groups


def _link_results(
    message: dict[str, Any], results: Messages, message_index: int, probe: TemplateProbe
) -> None:
    """Give each call an id that the template accepts, and each result its call's id and name."""
    unlinked = list(results)
    claimed_ids = {result.get("tool_call_id") for result in results}
    positions = {}
    for call_index, call in enumerate(message["tool_calls"]):
        original_id = call["id"]
        is_accepted = original_id and (
            _SHORT_CALL_ID.fullmatch(original_id) or probe.supports("long_call_ids")
        )
        if not is_accepted:  # deterministic, so that the prefix cache matches on the next turn
            seed = original_id or f"{message_index} {call_index}"
            call["id"] = hashlib.sha256(seed.encode()).hexdigest()[:9]
        expected_id = original_id if original_id in claimed_ids else None
        if result := next((r for r in unlinked if r.get("tool_call_id") == expected_id), None):
            unlinked.remove(result)
            result["tool_call_id"] = call["id"]
            result.setdefault("name", call["function"]["name"])
            positions[id(result)] = call_index
    # Most templates render no ids, so only the order pairs a result with its call.
    results.sort(key=lambda result: positions.get(id(result), len(positions) + len(results)))


def _adapt_tool_step(
    message: dict[str, Any], results: Messages, probe: TemplateProbe
) -> Iterator[dict[str, Any]]:
    """Yield the messages for one assistant message with calls and for its results."""
    if (content := message["content"]).strip() and not probe.supports("content_with_calls"):
        if probe.supports("message_before_calls"):
            yield {"role": "assistant", "content": content, "origin": message["origin"]}
            message = message | {"content": ""}
        elif results:  # the only remaining position in such a template
            results[0]["content"] = f"(The assistant said: {content})\n\n{results[0]['content']}"
            message = message | {"content": ""}
    calls = message["tool_calls"]
    if len(calls) > 1 and not probe.supports("parallel_calls"):
        for call in calls[:-1]:
            yield message | {"tool_calls": [call]}
            while results and results[0].get("tool_call_id") == call["id"]:
                yield results.pop(0)
            message = {"role": "assistant", "content": "", "origin": message["origin"]}
        calls = calls[-1:]
    yield message | {"tool_calls": calls}
    yield from results
