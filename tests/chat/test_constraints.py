"""Chat constraints, tested on random models, whose output is valid only if constrained."""

import json

import pytest

from llama_cffi import SamplingError
from tests.chat import formats
from tests.chat.formats import (
    HELLO_MESSAGES,
    QWEN2,
    QWEN3,
    R1,
    ForcedTextPrefixSampler,
    ForcedTextSampler,
    make_random_sampling,
    make_tool,
    merge_chunks,
    summarize_reply,
)

TOOLS = [
    make_tool("get", n={"type": "integer", "enum": [1, 2]}),
    make_tool("get_more", b={"type": "boolean"}),
]
SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": [1, 2]}},
    "required": ["a"],
    "additionalProperties": False,
}
TOOL_TEMPLATES = [QWEN2, QWEN3, formats.QWEN35, formats.LLAMA3, formats.MISTRAL, formats.DEEPSEEK]
TOOL_TEMPLATES += ["GLM-4.6", "meetkai-functionary-medium-v3.2", formats.GPT_OSS]
REASONING_TEMPLATES = [QWEN3, formats.QWEN35, formats.MISTRAL, formats.GEMMA, formats.GPT_OSS, R1]


@pytest.mark.parametrize("name", TOOL_TEMPLATES)
@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "get"}}])
def test_required_tool_call_has_no_content(load_template_model, name, choice):
    options = {"tool_choice": choice, "parallel_tool_calls": False, "reasoning_budget": 3}
    for seed in range(2):
        reply = load_template_model(name).chat(
            HELLO_MESSAGES, make_random_sampling(seed), tools=TOOLS, max_tokens=400, **options
        )
        _, text, [(tool_name, arguments)] = summarize_reply(reply)
        assert (reply.finish_reason, text.strip()) == ("tool_calls", "")
        if tool_name == "get" or choice != "required":
            assert (tool_name, json.loads(arguments)) in [("get", {"n": 1}), ("get", {"n": 2})]
        else:
            assert json.loads(arguments) in [{"b": True}, {"b": False}]


def test_messages_before_a_required_call_are_bounded(load_template_model):
    model = load_template_model("muse-glimmer")
    sampler = ForcedTextSampler(model, " to=self<|message|><|eom|><|start|>assistant" * 9)
    with pytest.raises(SamplingError):
        model.chat(HELLO_MESSAGES, sampler, tools=TOOLS, tool_choice="required", max_tokens=150)


def test_lazy_grammar_enforces_the_tool_schema(load_template_model):
    model = load_template_model(QWEN3)
    sampler = ForcedTextPrefixSampler(
        model, "<think>\nNo <tool_call> yet.\n</think>\n\nNow.\n<tool_call>"
    )
    reply = model.chat(
        HELLO_MESSAGES, sampler, tools=TOOLS[:1], parallel_tool_calls=False, max_tokens=400
    )
    reasoning, text, [(_, arguments)] = summarize_reply(reply)
    assert (reasoning.strip(), text.strip()) == ("No <tool_call> yet.", "Now.")
    assert json.loads(arguments)["n"] in (1, 2)


def test_tool_choice_none_omits_tools_from_the_prompt(load_template_model):
    replies = [
        load_template_model(QWEN2).chat(
            HELLO_MESSAGES, make_random_sampling(1), max_tokens=5, **options
        )
        for options in ({}, {"tools": TOOLS, "tool_choice": "none"})
    ]
    assert replies[0].usage.prompt_tokens == replies[1].usage.prompt_tokens


@pytest.mark.parametrize("name", REASONING_TEMPLATES)
@pytest.mark.parametrize("reasoning", [True, False])
def test_schema_constrains_only_the_answer(load_template_model, name, reasoning):
    options = {"schema": SCHEMA, "reasoning": reasoning, "reasoning_budget": 6, "max_tokens": 200}
    for seed in range(3):
        chunks = list(
            load_template_model(name).chat_stream(
                HELLO_MESSAGES, make_random_sampling(seed), **options
            )
        )
        reply = chunks[-1].completion
        assert reply.parsed in [{"a": 1}, {"a": 2}]
        assert merge_chunks(chunks) == summarize_reply(reply)
        assert reasoning or not reply.reasoning


@pytest.mark.parametrize("name", [QWEN3, R1])
def test_reasoning_budget_ends_at_a_character_boundary(load_template_model, name):
    model = load_template_model(name)
    start = "<think>" if name == QWEN3 else ""
    reply = model.chat(
        HELLO_MESSAGES,
        ForcedTextPrefixSampler(model, start + "abc東"),
        reasoning_budget=4,
        regex="yes|no",
    )
    assert reply.reasoning.strip() == "abc東"
    assert reply.text in ("yes", "no")


@pytest.mark.parametrize(
    ("name", "start", "end"),
    [
        ("muse-glimmer", " to=self<|message|>", "<|eom|>"),
        ("muse-spark", " to=self<|message|>", "<|eom|>"),
        ("llm-jp-llm-jp-4.1-8b-thinking", "<|channel|> analysis<|message|>", "<|end|>"),
        (formats.GPT_OSS, "<|channel|>analysis<|message|>", "<|end|>"),
    ],
)
def test_reasoning_budget_covers_every_message_of_a_reply(load_template_model, name, start, end):
    model = load_template_model(name)
    for forced_text in (f"{start}abc", f"{start}ab{end}<|start|>assistant{start}"):
        sampler = ForcedTextPrefixSampler(model, forced_text)
        limit = len(sampler.remaining) + 1
        reply = model.chat(HELLO_MESSAGES, sampler, reasoning_budget=3, max_tokens=limit)
        assert model.decode(reply.tokens) == forced_text + end
    options = {"schema": SCHEMA, "reasoning_budget": 3, "max_tokens": 200}
    assert model.chat(HELLO_MESSAGES, make_random_sampling(0), **options).parsed in [
        {"a": 1},
        {"a": 2},
    ]


@pytest.mark.parametrize("is_call", [True, False])
def test_tools_with_a_schema_allow_a_call_or_an_answer(load_template_model, is_call):
    model = load_template_model(QWEN2)
    sampler = ForcedTextPrefixSampler(model, "<tool_call>" if is_call else "{")
    reply = model.chat(
        HELLO_MESSAGES, sampler, tools=TOOLS, schema=SCHEMA, parallel_tool_calls=False
    )
    assert reply.finish_reason == ("tool_calls" if is_call else "stop")
    assert reply.parsed in ([None] if is_call else [{"a": 1}, {"a": 2}])
