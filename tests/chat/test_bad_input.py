import functools

import pytest

from llama_cffi import LlamaError, TemplateError
from llama_cffi.chat.options import ResolvedChatOptions
from llama_cffi.chat.prompt_builder import ChatPromptBuilder
from tests.chat.formats import HELLO_MESSAGES, QWEN2, make_tool
from tests.subprocesses import run_python

DEEP_SCHEMA = functools.reduce(lambda inner, _: {"items": inner}, range(5000), {})


@pytest.fixture(autouse=True)
def use_shared_worker():
    """Override the package's fixture: these tests cover a template's own worker processes."""


def make_tool_call_messages(arguments):
    call = {"function": {"name": "get", "arguments": arguments}}
    return [*HELLO_MESSAGES, {"role": "assistant", "tool_calls": [call]}]


def make_part_messages(part):
    return [{"role": "user", "content": [part]}]


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        ("Hello", {}, "list of messages"),
        ([], {}, "empty"),
        (["Hello"], {}, r"messages\[0\] must be a dict"),
        ([{"role": "<|im_end|>", "content": ""}], {}, "role must be one of"),
        ([{"role": "user"}], {}, "content must be a string"),
        ([{"role": "user", "content": "\ud800"}], {}, "surrogate"),
        (make_part_messages({"type": "media_marker", "text": "x"}), {}, "type must be one of"),
        (make_part_messages({"type": "image", "data": b"x"}), {}, "no mmproj"),
        (
            make_part_messages({"type": "input_audio", "input_audio": {"data": "!"}}),
            {},
            "not base64",
        ),
        (make_tool_call_messages([1]), {}, "arguments must be a dict"),
        (HELLO_MESSAGES, {"continue_final_message": True}, "end with an assistant message"),
        (HELLO_MESSAGES, {"tools": [make_tool("<|im_end|>")]}, "name must be"),
        (HELLO_MESSAGES, {"tools": [make_tool("a"), make_tool("a")]}, "two tools"),
        (HELLO_MESSAGES, {"tools": [make_tool("a", x=DEEP_SCHEMA)]}, "nested"),
        (HELLO_MESSAGES, {"tools": [make_tool("a", x={"type": "strung"})]}, "strung"),
        (
            HELLO_MESSAGES,
            {"tools": [make_tool("a", x={"minimum": "1"})]},
            r"at \$.properties.x.minimum",
        ),
        (HELLO_MESSAGES, {"tool_choice": "required"}, "no tools"),
        (
            HELLO_MESSAGES,
            {"tools": [make_tool("a")], "tool_choice": {"function": {"name": "b"}}},
            "'b'",
        ),
        (HELLO_MESSAGES, {"chat_template_kwargs": {"messages": []}}, "must not set"),
        (HELLO_MESSAGES, {"chat_template_kwargs": {"x": object()}}, "JSON data"),
        (HELLO_MESSAGES, {"reasoning_budget": -1}, "at least 0"),
        (HELLO_MESSAGES, {"tool": []}, "unknown option"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_name_their_cause(load_template_model, messages, options, cause):
    with pytest.raises(LlamaError, match=cause):
        load_template_model(QWEN2).chat(messages, max_tokens=1, **options)


def test_missing_template_raises(model):
    with pytest.raises(TemplateError, match="no chat template"):
        model.chat(HELLO_MESSAGES)


@pytest.mark.parametrize(
    ("template", "options", "cause"),
    [
        ("chatml", {}, "not Jinja"),
        ("{% for %}", {}, "failed: .*nexpected"),
        ("{{ raise_exception('No greetings') }}", {}, "No greetings"),
        ("{{ messages[0].content }}", {"tools": [make_tool("a")]}, "omits messages\\[0\\].content"),
    ],
)
def test_unusable_template_error_names_the_cause(load, tiny, template, options, cause):
    model = load(tiny(), chat_template=template)
    for _ in range(2):
        with pytest.raises(TemplateError, match=cause):
            model.chat(HELLO_MESSAGES, **options)


EXPENSIVE_TEMPLATE_SCRIPT = """
import sys
from llama_cffi import Model, TemplateError
from llama_cffi.chat import template_workers

template_workers.MAX_SECONDS, template_workers.MAX_MEMORY = 0.5, 2**27
for expensive_source in sys.argv[2:]:
    template = "{% if messages[0].content == 'now' %}" + expensive_source + "{% endif %}"
    template += "{{ messages[0].content }}"
    with Model(sys.argv[1], threads=1, chat_template=template) as model:
        try:
            model.chat([{"role": "user", "content": "now"}], max_tokens=1)
        except TemplateError as error:
            print(error)
        assert model.chat([{"role": "user", "content": "later"}], max_tokens=1).tokens
"""


def test_template_over_a_resource_limit_fails_only_its_request(tiny):
    doubling = "{% set n = namespace(s='x') %}" + "{% set n.s = n.s + n.s %}" * 40
    looping = "{% set r = range(300) %}" + "{% for i in r %}" * 5 + "{% endfor %}" * 5
    memory_error, time_error = run_python(
        EXPENSIVE_TEMPLATE_SCRIPT, str(tiny()), doubling, looping
    ).splitlines()
    assert "128 MiB of memory" in memory_error
    assert "more than 0.51 seconds" in time_error


def test_worker_process_exits_with_its_template(model):
    prompt_builder = ChatPromptBuilder("{{ messages[0].content }}", model.tokenizer)
    prompt_builder.render_conversation(HELLO_MESSAGES, ResolvedChatOptions({}))
    process = prompt_builder.template._workers._workers[0]._process.process
    assert process.poll() is None
    del prompt_builder
    assert process.returncode is not None
