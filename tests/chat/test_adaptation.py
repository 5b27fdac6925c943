"""Conversations and tools that a template cannot render as given."""

import threading

import pytest

from llama_cffi import ArgumentError, TemplateError
from llama_cffi.chat import template_workers
from llama_cffi.chat.options import ResolvedChatOptions
from llama_cffi.chat.prompt_builder import ChatPromptBuilder
from tests.chat import formats
from tests.chat.formats import (
    HELLO_MESSAGES,
    ForcedTextSampler,
    make_call,
    make_tool,
    merge_chunks,
    summarize_reply,
)

TOOL = make_tool("get", city={"type": "string"})
PREFILL = [*HELLO_MESSAGES, {"role": "assistant", "content": "It is"}]


def make_tool_step(*calls):
    results = [{"role": "tool", "tool_call_id": c["id"], "content": f"R{c['id']}"} for c in calls]
    return [{"role": "assistant", "content": None, "tool_calls": list(calls)}, *results]


@pytest.mark.parametrize("template", [formats.GLM, formats.MISTRAL, formats.GEMMA])
def test_one_text_part_renders_like_a_string(render_prompt, template):
    def render(wrap):
        call, result = make_tool_step(make_call("get", "call00001"))
        system = {"role": "system", "content": wrap("Be brief.")}
        history = [system, *HELLO_MESSAGES, call, result | {"content": wrap("Dry.")}]
        return render_prompt(history=history, template=template, tools=[TOOL])

    assert render(lambda text: [{"type": "text", "text": text}]) == render(str)


def test_omitted_text_is_named(model):
    builder = ChatPromptBuilder("{{ messages[-1].content }}", model.tokenizer)
    messages = [*PREFILL, *HELLO_MESSAGES]
    with pytest.raises(TemplateError, match=r"omits messages\[1\].content"):
        builder.render_conversation(messages, ResolvedChatOptions({}))


@pytest.mark.parametrize("keys", [{"content": "Stop now."}, {"content": "A", "reasoning": "Stop!"}])
def test_omitted_text_that_occurs_in_another_message_is_named(model, keys):
    source = "{% for m in messages[1:] %}{{ m.reasoning_content }} {{ m.content }}{% endfor %}"
    builder = ChatPromptBuilder(source, model.tokenizer)
    messages = [{"role": "system", "content": "Stop"}, {"role": "assistant", **keys}]
    with pytest.raises(TemplateError, match=r"omits messages\[0\].content"):
        builder.render_conversation([*messages, *HELLO_MESSAGES], ResolvedChatOptions({}))


def test_dropped_reasoning_that_quotes_a_message_is_no_omission(render_prompt):
    turn = [{"role": "assistant", "content": "A", "reasoning": "Hello?"}, *HELLO_MESSAGES]
    call, result = make_tool_step(make_call("get", "a"))
    assert render_prompt(*turn, call | {"reasoning": "Hello? Hm."}, result).count("Hello") == 3


def test_omitted_tools_are_named(render_prompt):
    history = [{"role": "system", "content": "Hi"}]  # Mistral puts tools before a user message
    with pytest.raises(TemplateError, match=r"omits tools\[0\]"):
        render_prompt(history=history, template=formats.MISTRAL_SMALL, tools=[TOOL])


@pytest.mark.parametrize("name", ["description", "type"])
def test_parameter_named_like_a_keyword_reaches_gemma(render_prompt, name):
    tool = make_tool("get")
    tool["function"]["parameters"]["properties"][name] = {"type": "integer"}
    assert f'"{name}": {{"type": "integer"}}' in render_prompt(template=formats.GEMMA, tools=[tool])


@pytest.mark.parametrize("template", [formats.GEMMA, formats.GPT_OSS, formats.QWEN35])
def test_fully_rendered_tools_are_defined_once(render_prompt, template):
    assert render_prompt(template=template, tools=[TOOL]).count("Does it.") == 1


def test_results_follow_the_order_of_their_calls(render_prompt):
    call, first, second = make_tool_step(make_call("get", "a"), make_call("get", "b"))
    assert render_prompt(call, second, first) == render_prompt(call, first, second)


def test_any_call_id_renders_on_mistral(render_prompt):
    step = make_tool_step(make_call("get", "call_0123456789abcdef"))
    prompts = [render_prompt(*step, template=formats.MISTRAL_SMALL) for _ in range(2)]
    assert prompts[0] == prompts[1]
    assert prompts[0].count(prompts[0].partition("[CALL_ID]")[2][:9]) == 2


@pytest.mark.parametrize("arguments", ['{"city": "Ro', "[" * 100_000, "[1]"], ids=len)
def test_truncated_call_in_the_history_is_rendered(render_prompt, arguments):
    call = {"id": "a", "function": {"name": "get", "arguments": arguments}}
    assert arguments in render_prompt(*make_tool_step(call), template=formats.QWEN35)


def test_earlier_reasoning_is_preserved_where_the_template_can(render_prompt):
    turn = [{"role": "assistant", "content": "A", "reasoning": "Mulling"}, *HELLO_MESSAGES]
    assert "Mulling" in render_prompt(*turn, template=formats.GLM)
    kwargs = {"preserve_reasoning": False}
    assert "Mulling" not in render_prompt(*turn, template=formats.GLM, chat_template_kwargs=kwargs)


def test_deepseek_renders_the_response_schema(load_template_model):
    model = load_template_model("deepseek-ai-DeepSeek-V4")
    schema = {"type": "string", "description": "A fruit."}
    reply = model.chat(HELLO_MESSAGES, schema=schema, max_tokens=0, prompt_logprobs=0)
    assert "A fruit." in model.decode([entry.token for entry in reply.prompt_logprobs[1:]])


@pytest.mark.parametrize(
    "template", [formats.QWEN3, formats.QWEN35, formats.GEMMA, formats.GPT_OSS]
)
@pytest.mark.parametrize("tools", [None, [TOOL]])
def test_continued_reply_contains_only_new_text(load_template_model, template, tools):
    model = load_template_model(template)
    messages = [*HELLO_MESSAGES, {"role": "assistant", "content": "1 <", "reasoning": "Hm."}]
    chunks = list(model.chat_stream(messages, ForcedTextSampler(model, " 2."), tools=tools))
    assert merge_chunks(chunks) == summarize_reply(chunks[-1].completion) == ("", " 2.", [])


def test_unfinished_reasoning_is_continued(load_template_model):
    model = load_template_model(formats.QWEN35)
    messages = [*HELLO_MESSAGES, {"role": "assistant", "reasoning": "First"}]
    reply = model.chat(messages, ForcedTextSampler(model, " this.\n</think>\n\nDone."))
    assert summarize_reply(reply) == (" this.", "Done.", [])


@pytest.mark.parametrize("options", [{"continue_final_message": False}, {"regex": "a"}])
def test_final_assistant_message_can_precede_a_new_turn(render_prompt, options):
    prompt = render_prompt(history=PREFILL, template=formats.QWEN2, **options)
    assert prompt.endswith("It is<|im_end|>\n<|im_start|>assistant\n")


def test_explicit_continuation_rejects_a_constraint(render_prompt):
    with pytest.raises(ArgumentError, match="requires a reply without schema"):
        render_prompt(history=PREFILL, regex="a", continue_final_message=True)


def test_long_conversation_is_rendered_once_and_blocks_no_other(load_template_model, monkeypatch):
    model, call_worker = load_template_model(formats.GEMMA), template_workers._call_worker
    long_renders, is_rendering, may_finish = [], threading.Event(), threading.Event()

    def pause_long_render(process, request, seconds):
        if b"Turn7" in request:
            long_renders.append(request)
            is_rendering.set()
            assert may_finish.wait(60)
        return call_worker(process, request, seconds)

    monkeypatch.setattr(template_workers, "_call_worker", pause_long_render)
    messages = [{"role": ["user", "assistant"][i % 2], "content": f"Turn{i}"} for i in range(61)]
    options = {"tools": [TOOL], "max_tokens": 0}
    thread = threading.Thread(target=model.chat, args=[messages], kwargs=options)
    thread.start()
    assert is_rendering.wait(60)
    assert model.chat(HELLO_MESSAGES, max_tokens=1).usage.prompt_tokens
    may_finish.set()
    thread.join()
    assert len(long_renders) == 1
