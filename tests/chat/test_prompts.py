"""Prompt rendering, and the escaping of marker tokens in user text."""

import json

import pytest
from transformers import AutoTokenizer

from llama_cffi import TemplateError, Tokenizer
from llama_cffi.chat.options import ResolvedChatOptions
from llama_cffi.chat.prompt_builder import ChatPromptBuilder
from tests.chat import formats
from tests.chat.formats import (
    HELLO_MESSAGES,
    TEMPLATE_NAMES,
    find_markers,
    make_tool,
    read_template,
)
from tests.models import SMOL_135M, get_checkpoint
from tests.tokenizer import vocabularies

PLAIN_MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " What is 1 < 2, in a[0]?\n"},
    {"role": "assistant", "content": "True é."},
    {"role": "user", "content": "Why <"},
]


def make_tool_conversation(text):
    """Return messages and options with `text` in every string field."""
    arguments = json.dumps({"city": text, f"k{text}": [text, {"deep": text}]})
    call = {
        "id": "call00001",
        "type": "function",
        "function": {"name": "get", "arguments": arguments},
    }
    messages = [
        {"role": "system", "content": text},
        {"role": "user", "content": text},
        {"role": "assistant", "content": None, "reasoning_content": text, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call00001", "name": "get", "content": text},
    ]
    city = {"type": "string", "description": text}
    return messages, {"tools": [make_tool("get", text, city=city)]}


def make_text_conversation(text):
    halves = [{"type": "text", "text": half} for half in ("a" + text[:3], text[3:])]
    messages = [
        {"role": "user", "content": halves},
        {"role": "assistant", "content": text, "reasoning_content": text},
        {"role": "user", "content": text},
    ]
    arguments = {"model_identity": text, "date_string": text, "documents": [{"text": text}]}
    return messages, {"chat_template_kwargs": arguments}


def build_prompt(prompt_builder, messages, options=None):
    return prompt_builder.render_conversation(messages, ResolvedChatOptions(options or {})).prompt


@pytest.mark.parametrize("name", [name for name in TEMPLATE_NAMES if name.endswith("-tts")])
def test_text_to_speech_templates_reject_a_conversation(all_markers_tokenizer, name):
    with pytest.raises(TemplateError, match="the chat template failed"):
        build_prompt(ChatPromptBuilder(read_template(name), all_markers_tokenizer), HELLO_MESSAGES)


def test_only_the_template_produces_control_tokens(chat_prompt_builder, template_name):
    prompt_builder, name = chat_prompt_builder, template_name
    tokenizer = prompt_builder.special_token_index.tokenizer
    rendered = prompt_builder.render_conversation(PLAIN_MESSAGES[1:], ResolvedChatOptions({}))
    text = tokenizer.decode(rendered.prompt)
    assert rendered.prompt == tokenizer.encode(text, parse_special=True)
    assert rendered.prompt[0] == tokenizer.bos != rendered.prompt[1]

    special = set(tokenizer.special_tokens.values())
    marker_text = "".join(find_markers(name)) + "</s><s>"
    marker_text += marker_text.lower()
    has_tools = prompt_builder.template.capabilities["supports_tool_calls"]
    for conversation in [make_text_conversation, make_tool_conversation][: 1 + has_tools]:
        harmless, escaped = (
            build_prompt(prompt_builder, *conversation(t)) for t in ("harmless", marker_text)
        )
        assert [t for t in escaped if t in special] == [t for t in harmless if t in special]
        if "harmless" in tokenizer.decode(harmless) and conversation is make_tool_conversation:
            assert "<|im_end|>" in tokenizer.decode(escaped)


@pytest.mark.parametrize(
    "name", [None, formats.QWEN2, formats.LLAMA3, "microsoft-Phi-3.5-mini-instruct"]
)
def test_prompt_tokens_match_transformers(smol_path, name):
    reference = AutoTokenizer.from_pretrained(get_checkpoint(SMOL_135M))
    template = read_template(name) if name else reference.chat_template
    prompt_builder = ChatPromptBuilder(template, Tokenizer(smol_path))
    cases = [(PLAIN_MESSAGES, {})] + [make_tool_conversation('Say "é" <b>')] * (
        name in (formats.QWEN2, formats.LLAMA3)
    )
    for messages, options in cases:
        actual = build_prompt(
            prompt_builder, messages, options | {"chat_template_kwargs": {"date_string": "now"}}
        )
        for call in (call for message in messages for call in message.get("tool_calls", ())):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        expected = reference.apply_chat_template(
            messages,
            chat_template=template,
            add_generation_prompt=True,
            date_string="now",
            return_dict=False,
            **options,
        )
        assert actual == expected


@pytest.mark.parametrize("adds_bos", [True, False])
@pytest.mark.parametrize("template_bos_count", [0, 1, 2])
def test_prompt_has_one_bos_if_model_or_template_adds_it(adds_bos, template_bos_count):
    tokenizer = vocabularies.load_tokenizer_with_overrides("llama-spm", add_bos_token=adds_bos)
    prompt_builder = ChatPromptBuilder(
        "{{ bos_token }}" * template_bos_count + "{{ messages[0].content }}", tokenizer
    )
    prompt = build_prompt(prompt_builder, [{"role": "user", "content": "<s>Hi"}])
    assert prompt.count(tokenizer.bos) == (adds_bos or template_bos_count > 0)


def test_argument_key_cannot_complete_a_marker(all_markers_tokenizer):
    prompt_builder = ChatPromptBuilder(read_template("MiniMax-M3"), all_markers_tokenizer)
    call = {"function": {"name": "get", "arguments": {"think": "x"}}}
    prompt = build_prompt(
        prompt_builder,
        [*HELLO_MESSAGES, {"role": "assistant", "tool_calls": [call]}, *HELLO_MESSAGES],
    )
    assert "<think>x" in all_markers_tokenizer.decode(prompt, special=False)
