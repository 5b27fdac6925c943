"""Corrects the defects in llama.cpp's tool call formats that no schema can work around."""

import re
from dataclasses import replace

from llama_cffi.chat.template import AnnotatedText, ParsedReply, ReplyParser, TemplateOutput

# The pattern and the replacement for each defect.
GRAMMAR_PATCHES = {
    "LFM allows undeclared tools": (r" \| tool-undeclared(?![\w-])", ""),
    "Functionary parses a call after the content header as content": (
        r'(?m)^(root ::= ".*>>>") \(.*\| tools\)$',
        r"\1 tools",
    ),
    "GLM allows whitespace that its parser rejects": (r' space ("</tool_call>")', r" \1"),
    "gpt-oss allows a content type of any length": (
        r"(\[ \]\+ \S+\? \[A-Za-z0-9_-\])\+",
        r"\1{1,16}",
    ),
    "gpt-oss allows any number of messages before a required call": (
        r"(?m)^(root ::= \((?:start \w+|.*? \| text\))\))\*",
        r"\1{0,4}",
    ),
    "Generic tags allow a list of calls, which small models repeat without end": (
        r'(?m)^(tool-call ::= "<tool_call>\\n" .*?) \(space "," space \([^()]*\)\)\*',
        r"\1",
    ),
    "Solar requires an end token's text": (r'( "<\|calls\|>")', r"\1?"),
    "Mistral Small expects [ARGS] twice": (
        r' "\[ARGS\]"\) \("\[CALL_ID\]" [\w-]+\)\?',
        r') ("[CALL_ID]" [a-zA-Z0-9]{9})?',
    ),
}


def fix_tool_format(output: TemplateOutput) -> TemplateOutput:
    grammar, parser = output.grammar, output.parser
    if '"[ARGS]") ("[CALL_ID]"' in grammar:
        parser = _MistralCallIdParser(parser)
    # Laguna has GLM's tags, but it generates that whitespace and its parser accepts it.
    has_glm_parser = '"<arg_key>' in grammar and "<assistant>" not in output.generation_prompt
    for name, (pattern, replacement) in GRAMMAR_PATCHES.items():
        if has_glm_parser or not name.startswith("GLM"):
            grammar = re.sub(pattern, replacement, grammar)
    return replace(output, grammar=grammar, parser=parser)


class _MistralCallIdParser:
    """Inserts the extra `[ARGS]` that llama.cpp's parser expects after a tool's name."""

    def __init__(self, parser: ReplyParser) -> None:
        self._parser = parser

    def parse(self, text: AnnotatedText, *, partial: bool) -> ParsedReply | None:
        rewritten = AnnotatedText()
        rewritten.append(re.sub(rb"(\[TOOL_CALLS\][^\[]+)\[", rb"\1[ARGS][", text.data))
        return self._parser.parse(rewritten, partial=partial)
