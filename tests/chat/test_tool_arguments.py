"""A tool call's arguments satisfy its schema, or the request raises."""

import enum
import json
import re
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from llama_cffi import ToolCallError
from llama_cffi.chat.tool_validation import ToolCallValidator
from llama_cffi.constraints import schema_validation
from tests.chat import formats
from tests.chat.formats import (
    HELLO_MESSAGES,
    QWEN2,
    QWEN35,
    ForcedTextPrefixSampler,
    ForcedTextSampler,
    make_random_sampling,
    make_tool,
)


class Unit(enum.StrEnum):
    CELSIUS = "celsius"
    ESCAPED = 'é "x'


class Forecast(BaseModel):
    unit: Unit
    mode: Literal["a", "b"] | None
    days: int = Field(ge=1, le=7)
    hourly: bool


def make_tools(parameters):
    return [{"type": "function", "function": {"name": "get", "parameters": parameters}}]


def generate_arguments(model, sampling, tools):
    options = {"parallel_tool_calls": False, "reasoning_budget": 2, "max_tokens": 600}
    (call,) = model.chat(
        HELLO_MESSAGES, sampling, tools=tools, tool_choice="required", **options
    ).tool_calls
    return call["function"]["arguments"]


@pytest.mark.parametrize(
    "name",
    [QWEN2, QWEN35, formats.GEMMA, "GLM-4.7-Flash", "deepseek-ai-DeepSeek-V3.2", "MiniMax-M3"],
)
def test_arguments_satisfy_a_pydantic_schema(load_template_model, name):
    tools = make_tools(Forecast.model_json_schema())
    assert Forecast.model_validate_json(
        generate_arguments(load_template_model(name), make_random_sampling(0), tools)
    )


def test_python_call_format_enforces_enums(load_template_model):
    model = load_template_model("LFM2.5-8B-A1B")
    sampler = ForcedTextPrefixSampler(model, "<|tool_call_start|>[get(unit=")
    actual = generate_arguments(model, sampler, [make_tool("get", unit={"enum": ["c", "it's"]})])
    assert json.loads(actual)["unit"] in ("c", "it's")


def test_tag_format_accepts_null(load_template_model):
    model = load_template_model(QWEN35)
    sampler = ForcedTextPrefixSampler(
        model, "</think>\n\n<tool_call>\n<function=get>\n<parameter=a>\nn"
    )
    tools = [make_tool("get", a={"anyOf": [{"type": "string", "enum": ["x"]}, {"type": "null"}]})]
    assert json.loads(generate_arguments(model, sampler, tools)) == {"a": None}


@pytest.mark.parametrize("pattern", [r"^\d{3}-\w\s$", r'^["\\]{2}.(?:é|\n)[^\W\d]$'])
def test_patterns_are_enforced_and_print_nothing(load_template_model, capfd, pattern):
    tools = [make_tool("get", pattern={"type": "string", "pattern": pattern})]
    for seed in range(2):
        actual = json.loads(
            generate_arguments(load_template_model(QWEN2), make_random_sampling(seed), tools)
        )
        assert re.fullmatch(pattern, actual["pattern"])
    assert capfd.readouterr().err == ""


def test_invalid_call_that_the_grammar_accepts_raises(load_template_model):
    model, tools = (
        load_template_model(QWEN2),
        [make_tool("get", a={"type": "number", "maximum": 90})],
    )
    text = '<tool_call>\n{"name": "get", "arguments": {"a": 91}}\n</tool_call>'
    with pytest.raises(ToolCallError, match=r"'get' is invalid: at \$.a, 91 is greater") as raised:
        model.chat(HELLO_MESSAGES, ForcedTextSampler(model, text), tools=tools)
    assert raised.value.completion.tool_calls[0]["function"]["arguments"] == '{"a": 91}'

    stream, chunks = (
        model.chat_stream(HELLO_MESSAGES, ForcedTextSampler(model, text), tools=tools),
        [],
    )
    for read in (lambda: chunks.extend(stream), stream.result):
        with pytest.raises(ToolCallError):
            read()
    assert not formats.merge_chunks(chunks)[2][0][1].endswith("}")


BACKTRACKING_PATTERN, BACKTRACKING_INPUT = "^(a|aa)+$", "a" * 60 + "!"
PATTERN_PROPERTIES = {"patternProperties": {"^x": {"type": "null"}}, "additionalProperties": False}


@pytest.mark.parametrize(
    ("schema", "value", "expected_error"),
    [
        ({"format": "date"}, '"2023-02-30"', "not a 'date'"),
        ({"uniqueItems": True}, "[1, 1]", "non-unique"),
        ({"items": [{"const": 1}]}, "[2]", "1 was expected"),
        ({}, "1e999", "beyond the range"),
        (PATTERN_PROPERTIES, '{"x1": null}', None),
        (PATTERN_PROPERTIES, '{"x1": 1}', "not of type 'null'"),
        (PATTERN_PROPERTIES, '{"y": null}', "'y' was unexpected"),
        ({"$ref": "other.json"}, "1", "cannot be checked"),
        ({"$ref": "#/properties/a"}, "1", "cannot be checked"),
        ({"pattern": BACKTRACKING_PATTERN}, f'"{BACKTRACKING_INPUT}"', "cannot be checked"),
        (
            {"patternProperties": {BACKTRACKING_PATTERN: {}}},
            f'{{"{BACKTRACKING_INPUT}": 1}}',
            "cannot be checked",
        ),
    ],
)
def test_validation_reports_the_error(monkeypatch, schema, value, expected_error):
    monkeypatch.setattr(schema_validation, "MAX_VALIDATION_CPU_SECONDS", 0.05)
    actual = ToolCallValidator([make_tool("get", a=schema)]).get_validation_error(
        "get", f'{{"a": {value}}}'
    )
    assert actual is None if expected_error is None else expected_error in actual
