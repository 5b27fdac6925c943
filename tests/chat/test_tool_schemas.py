"""Any JSON Schema works as a tool's parameters, with the arguments in any order."""

import json
import random
from contextlib import suppress
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field

from llama_cffi import SamplingError, ToolCallError
from llama_cffi.chat import format_fixes
from llama_cffi.chat.constraint_builder import build_chat_constraint
from llama_cffi.chat.options import ResolvedChatOptions
from llama_cffi.sampling import Setup
from tests.chat import formats
from tests.chat.formats import (
    HELLO_MESSAGES,
    ForcedTextPrefixSampler,
    ForcedTextSampler,
    make_random_sampling,
    make_tool,
    merge_chunks,
    summarize_reply,
)
from tests.chat.schema_examples import generate_parameters

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
GENERIC, QWEN_CODER = "microsoft-Phi-3.5-mini-instruct", "Qwen3-Coder"


def format_gemma_value(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{k}:{format_gemma_value(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(format_gemma_value, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def format_tags(pattern, arguments):
    texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
    return "".join(pattern.format(*pair) for pair in texts.items())


def format_call(template, arguments):
    """Return a call of the tool `get`, as the template's model generates it."""
    text = json.dumps(arguments)
    qwen_tags = format_tags("<parameter={}>\n{}\n</parameter>\n", arguments)
    qwen_call = f"<tool_call>\n<function=get>\n{qwen_tags}</function>\n</tool_call>"
    glm_tags = format_tags("<arg_key>{}</arg_key><arg_value>{}</arg_value>", arguments)
    return {
        formats.QWEN35: f"</think>\n{qwen_call}",
        QWEN_CODER: qwen_call,
        formats.GLM: f"</think><tool_call>get{glm_tags}</tool_call>",
        formats.GEMMA: f"<|tool_call>call:get{format_gemma_value(arguments)}<tool_call|>",
        formats.GPT_OSS: f"<|channel|>commentary to=functions.get json<|message|>{text}",
        formats.LLAMA3: f'{{"name": "get", "parameters": {text}}}',
        formats.MISTRAL: f"[TOOL_CALLS]get[ARGS]{text}",
        formats.MISTRAL_SMALL: f"[TOOL_CALLS]get[CALL_ID]abcdefghi[ARGS]{text}",
        GENERIC: f'<tool_call>\n{{"name": "get", "arguments": {text}}}\n</tool_call>',
    }[template]


TEMPLATES = [formats.QWEN35, formats.GLM, formats.GEMMA, formats.GPT_OSS, formats.LLAMA3]
TEMPLATES += [formats.MISTRAL, formats.MISTRAL_SMALL, GENERIC, QWEN_CODER]


class Leaf(BaseModel):
    kind: Literal["leaf"]
    point: tuple[int, bool]


class Branch(BaseModel):
    kind: Literal["branch"]
    children: list[Node]


type Node = Annotated[Leaf | Branch, Field(discriminator="kind")]


class Tree(BaseModel):
    root: Node
    weights: dict[str, int] = {}
    label: str | None = None


LEAF = {"point": [1, True], "kind": "leaf"}
ZOD_STYLE = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "properties": {
        "pair": {"type": "array", "prefixItems": [INTEGER, STRING], "items": False},
        "list": {"type": "array"},
        "options": {"type": "object", "properties": {}},
        "never": False,
        "start": INTEGER,
        "count": {"$ref": "#/properties/start"},
        "both": {"allOf": [{"properties": {"a": INTEGER}}, {"properties": {"b": INTEGER}}]},
        "self": {"$ref": "#"},
    },
    "additionalProperties": False,
}
EITHER_KEY = {
    "type": "object",
    "properties": {"a": INTEGER, "b": INTEGER},
    "anyOf": [{"required": ["a"]}, {"required": ["b"]}],
}
MANY_KEYS = {f"key{index}": index for index in reversed(range(20))}
MANY_REQUIRED = {
    "properties": dict.fromkeys(sorted(MANY_KEYS), INTEGER),
    "required": sorted(MANY_KEYS),
    "additionalProperties": STRING,
}
CASES = [
    (
        Tree.model_json_schema(),
        {"label": "x", "weights": {"k": 1}, "root": {"children": [LEAF], "kind": "branch"}},
    ),
    (
        ZOD_STYLE,
        {"count": 5, "start": 9, "options": {"k": 1}, "list": [1], "pair": [1, "x"]}
        | {"self": {"both": {"b": 1, "a": 2}}},
    ),
    (EITHER_KEY, {"b": 1}),
    (MANY_REQUIRED, {"other": "a"} | MANY_KEYS | {"key100": "7"}),
]


def make_tools(parameters):
    return [{"type": "function", "function": {"name": "get", "parameters": parameters}}]


def force_and_parse_call(render_conversation, template, parameters, arguments):
    """Pass the call through the grammar, and return its parsed arguments."""
    tools, text = make_tools(parameters), format_call(template, arguments)
    conversation = render_conversation(template=template, tools=tools)
    index, output = conversation.special_token_index, conversation.template_output
    sampler = build_chat_constraint(conversation, ResolvedChatOptions({"tools": tools}), None)
    sampler.start(Setup(0, index.tokenizer))
    for token in [*index.encode_markup(text), min(index.tokenizer.end_tokens)]:
        sampler.accept(token)
    reply = index.annotate_markup(output.generation_prompt + text)
    (call,) = output.parser.parse(reply, partial=False).calls
    return json.loads(call.arguments)


@pytest.mark.parametrize("template", TEMPLATES)
def test_valid_arguments_are_accepted_in_any_order(render_conversation, template):
    generator = random.Random(template)
    for parameters, arguments in [*CASES, *(generate_parameters(generator) for _ in range(3))]:
        actual = force_and_parse_call(render_conversation, template, parameters, arguments)
        assert actual == arguments


@pytest.mark.parametrize("template", TEMPLATES)
def test_grammar_enforces_required_arguments(render_conversation, template):
    with pytest.raises(SamplingError):
        force_and_parse_call(render_conversation, template, EITHER_KEY, {})


@pytest.mark.parametrize("template", [formats.QWEN35, formats.GLM])
def test_undeclared_arguments_are_streamed_in_tag_formats(load_template_model, template):
    model, arguments = load_template_model(template), {"X-Id": "a b", "größe": "1"}
    sampler = ForcedTextSampler(model, format_call(template, arguments))
    tools = make_tools({"type": "object", "additionalProperties": STRING})
    chunks = list(model.chat_stream(HELLO_MESSAGES, sampler, tools=tools))
    assert merge_chunks(chunks) == summarize_reply(chunks[-1].completion)
    _, content, [(_, text)] = merge_chunks(chunks)
    assert (content.strip(), json.loads(text)) == ("", arguments)


@pytest.mark.parametrize("template", [formats.GLM, formats.MISTRAL_SMALL, GENERIC])
@pytest.mark.parametrize("arguments", [{"a": "long text", "b": 1}, {"b": 1, "a": "long text"}])
def test_streamed_arguments_equal_the_final_ones(load_template_model, template, arguments):
    model, tools = load_template_model(template), [make_tool("get", a=STRING, b=INTEGER)]
    sampler = ForcedTextSampler(model, format_call(template, arguments))
    chunks = list(model.chat_stream(HELLO_MESSAGES, sampler, tools=tools))
    _, _, [(name, text)] = summarize_reply(chunks[-1].completion)
    assert (merge_chunks(chunks)[2], json.loads(text)) == ([(name, text)], arguments)
    if next(iter(arguments)) == "a":
        assert "long" in merge_chunks(chunks[:-1])[2][0][1]


@pytest.mark.parametrize("template", [formats.QWEN35, formats.GEMMA, formats.GPT_OSS])
def test_returned_calls_satisfy_keywords_that_no_grammar_enforces(load_template_model, template):
    digit = {"enum": [1, 2, 3]}
    parameters = {
        "properties": {
            "one": {"oneOf": [{"enum": [1, 2]}, {"enum": [2, 3]}]},
            "set": {"type": "array", "items": digit, "maxItems": 2, "uniqueItems": True},
            "other": digit | {"not": {"const": 1}, "format": "unknown"},
        },
        "propertyNames": {"maxLength": 5},
        "dependencies": {"one": ["set"]},
        "if": {"required": ["other"]},
        "then": {"required": ["one"]},
    }
    options = {"tool_choice": "required", "parallel_tool_calls": False, "reasoning": False}
    valid_count = 0
    for seed in range(4):
        with suppress(ToolCallError):
            reply = load_template_model(template).chat(
                HELLO_MESSAGES, make_random_sampling(seed), tools=make_tools(parameters), **options
            )
            (call,) = reply.tool_calls
            jsonschema.Draft7Validator(parameters).validate(
                json.loads(call["function"]["arguments"])
            )
            valid_count += 1
    assert valid_count


@pytest.mark.parametrize("template", [*TEMPLATES[:4], formats.QWEN2, GENERIC])
def test_reply_ends_with_its_only_call(load_template_model, template):
    model = load_template_model(template)
    text = format_call(GENERIC if template == formats.QWEN2 else template, {"a": 1})
    options = {"tools": [make_tool("get", a=INTEGER)], "parallel_tool_calls": False}
    sampler = ForcedTextPrefixSampler(model, text + "\n" + "\t" * 20)
    reply = model.chat(HELLO_MESSAGES, sampler, max_tokens=len(text) + 3, **options)
    assert (reply.finish_reason, model.decode(reply.tokens)) == ("tool_calls", text)


def test_generic_format_takes_one_call_per_tag_pair(load_template_model):
    model, tools = load_template_model(GENERIC), [make_tool("get"), make_tool("put")]
    call = format_call(GENERIC, {})
    reply = model.chat(HELLO_MESSAGES, ForcedTextSampler(model, f"{call}\n{call}"), tools=tools)
    assert len(reply.tool_calls) == 2
    sampler = ForcedTextSampler(model, call.replace("\n</tool_call>", ","))
    with pytest.raises(SamplingError):
        model.chat(HELLO_MESSAGES, sampler, tools=tools, max_tokens=len(sampler.remaining))


def test_allowed_tools_restrict_calls_but_not_the_prompt(load_template_model):
    model, tools = load_template_model(formats.QWEN2), [make_tool("get"), make_tool("put")]
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "put"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    options = {"tools": tools, "parallel_tool_calls": False}
    reply = model.chat(HELLO_MESSAGES, make_random_sampling(0), tool_choice=choice, **options)
    assert reply.tool_calls[0]["function"]["name"] == "put"
    unrestricted = model.chat(HELLO_MESSAGES, max_tokens=0, **options)
    assert reply.usage.prompt_tokens == unrestricted.usage.prompt_tokens


TEMPLATE_BY_PATCH = {
    "LFM": "LFM2.5-8B-A1B",
    "Functionary": "meetkai-functionary-medium-v3.2",
    "GLM": formats.GLM,
    "gpt-oss": formats.GPT_OSS,
    "Generic": GENERIC,
    "Solar": "upstage-Solar-Open-100B",
    "Mistral": formats.MISTRAL_SMALL,
}


@pytest.mark.parametrize("name", format_fixes.GRAMMAR_PATCHES)
def test_each_grammar_patch_still_matches(render_conversation, monkeypatch, name):
    def build_grammar():
        template, tools = TEMPLATE_BY_PATCH[name.split()[0]], [make_tool("get", a=INTEGER)]
        rendered = render_conversation(template=template, tools=tools, tool_choice="required")
        return rendered.template_output.grammar

    patched = build_grammar()
    monkeypatch.delitem(format_fixes.GRAMMAR_PATCHES, name)
    assert build_grammar() != patched


@pytest.mark.parametrize("template", [formats.GLM, formats.GEMMA, formats.LLAMA3])
def test_root_without_properties_builds_a_grammar(render_conversation, template):
    parameters = {"enum": [{}, {"a": 1}]}
    assert force_and_parse_call(render_conversation, template, parameters, {}) == {}
