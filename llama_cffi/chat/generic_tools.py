"""A tool call format for templates that have none: JSON between tags, inside ordinary messages."""

import json
from itertools import groupby
from typing import Any

from llama_cffi.chat.template import AnnotatedText, ParsedReply, ReplyParser

# llama.cpp derives the format's parser and grammar from this template. It renders no prompt.
FORMAT_TEMPLATE = """
{%- for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{%- for message in messages %}
    {{- '<|turn|>' + message.role + '\\n' + (message.content or '') }}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>\\n{"name": "' + call.function.name + '", "arguments": ' }}
        {{- call.function.arguments | tojson + '}\\n</tool_call>' }}
    {%- endfor %}
    {{- '<|end|>' }}
{%- endfor %}
"""


def describe_tools(tools: list[dict[str, Any]]) -> str:
    """Return the system message text that defines `tools` and the format of a call."""
    definitions = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    return (
        "# Tools\n\nYou can call these functions to answer the user:\n"
        f"<tools>\n{definitions}\n</tools>\n\n"
        "To call a function, reply with a JSON object with its name and arguments, inside "
        "<tool_call></tool_call> tags:\n"
        '<tool_call>\n{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call>'
    )


def convert_tool_messages(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return `messages` with calls as assistant content, and results as user messages."""
    converted: list[dict[str, Any]] = []
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        if not is_result:
            converted += map(_convert_calls, group)
            continue
        results = list(group)
        content = "\n".join(f"<tool_response>\n{r['content']}\n</tool_response>" for r in results)
        converted.append({"role": "user", "content": content, "origin": results[0]["origin"]})
    return converted


class GenericToolParser:
    """Finds calls in the content that the template's own parser extracts."""

    def __init__(self, reply_parser: ReplyParser, call_parser: ReplyParser) -> None:
        self._reply_parser = reply_parser
        self._call_parser = call_parser

    def parse(self, text: AnnotatedText, *, partial: bool) -> ParsedReply | None:
        if (reply := self._reply_parser.parse(text, partial=partial)) is None:
            return None
        content = AnnotatedText()
        content.append(reply.content.encode())
        parsed = self._call_parser.parse(content, partial=partial)
        return parsed and parsed._replace(reasoning=reply.reasoning)


def _convert_calls(message: dict[str, Any]) -> dict[str, Any]:
    converted = dict(message)
    if calls := converted.pop("tool_calls", None):
        texts = (_format_call(c["function"]["name"], c["function"]["arguments"]) for c in calls)
        converted["content"] += "\n".join(texts)
    return converted


def _format_call(name: str, arguments: str) -> str:
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'
