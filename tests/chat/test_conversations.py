"""Multi-turn conversations, through the library and the CLI."""

import base64
import json

import pytest
from click.testing import CliRunner

from llama_cffi import Model, Sampling
from llama_cffi.chat.options import ResolvedChatOptions
from llama_cffi.chat.prompt_builder import ChatPromptBuilder
from llama_cffi.chat.streaming import ChatStream
from llama_cffi.cli import main
from tests.chat.formats import (
    GEMMA,
    QWEN2,
    QWEN35,
    find_markers,
    make_call,
    make_tool,
    read_template,
    write_model_with_markers,
)

GREEDY = Sampling(temperature=0)


def test_default_model_calls_a_tool_in_the_generic_format_and_uses_its_result(load):
    model = load(None, n_ctx=1024)
    tools = [
        make_tool("get_weather", "Get the current weather in a city.", city={"type": "string"})
    ]
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    first = model.chat(messages, GREEDY, tools=tools, max_tokens=60)
    (call,) = first.tool_calls
    assert (first.finish_reason, call["function"]["name"]) == ("tool_calls", "get_weather")
    assert json.loads(call["function"]["arguments"]) == {"city": "Paris"}

    result = {"role": "tool", "tool_call_id": call["id"], "content": "Sunny, 23 degrees"}
    second = model.chat([*messages, first.message, result], GREEDY, tools=tools, max_tokens=30)
    assert "23" in second.text
    assert second.usage.cached_tokens >= first.usage.prompt_tokens


class StubMediaChunk(tuple):
    n_tokens = 1

    def __new__(cls, *fields):
        return super().__new__(cls, fields)


class StubProjector:
    """Returns one chunk that records the modality and the media."""

    def tokenize_media(self, media, kind, cache_salt):
        return [StubMediaChunk(kind, media)]


def test_media_keep_their_order_in_the_prompt(load_template_model):
    tokenizer = load_template_model(QWEN2).tokenizer
    parts = [
        {"type": "image", "data": b"one"},
        {"type": "text", "text": "<__media__>"},
        {"type": "image_url", "image_url": {"url": "data:two"}},
        {"type": "input_audio", "input_audio": {"data": base64.b64encode(b"three").decode()}},
    ]
    prompt_builder = ChatPromptBuilder(read_template(QWEN2), tokenizer, StubProjector())
    prompt = prompt_builder.render_conversation(
        [{"role": "user", "content": parts}], ResolvedChatOptions({})
    ).prompt
    rendered = "".join(
        str(p) if isinstance(p, tuple) else tokenizer.piece(p).decode() for p in prompt
    )
    assert (
        "user\n('image', b'one')<__media__>('image', 'data:two')('audio', b'three')<|im" in rendered
    )


def test_chat_command_keeps_history_after_ctrl_c(load_template_model, monkeypatch):
    requests, chat_stream, read = [], Model.chat_stream, ChatStream.__next__
    texts = []

    def record_request(self, messages, *arguments, **options):
        requests.append([message["content"] for message in messages])
        return chat_stream(self, messages, *arguments, **options)

    def read_or_interrupt(self):
        if len(requests) == 1 and len(texts) == 3:
            raise KeyboardInterrupt
        texts.append((chunk := read(self)).text)
        return chunk

    monkeypatch.setattr(Model, "chat_stream", record_request)
    monkeypatch.setattr(ChatStream, "__next__", read_or_interrupt)
    flags = ["--threads", "1", "-n", "8", "--temperature", "0", "--system", "Be brief."]
    result = CliRunner().invoke(
        main,
        ["chat", "-m", str(load_template_model(QWEN2).path), *flags],
        input="one\r\n\ntwo\n/clear\nthree",
    )
    partial_reply = "".join(texts[:3])
    assert result.exit_code == 0
    assert result.stdout.startswith(partial_reply + "\n")
    assert requests == [
        ["Be brief.", "one"],
        ["Be brief.", "one", partial_reply, "two"],
        ["Be brief.", "three"],
    ]


def test_render_prompt_returns_the_prompt_of_a_reply(load_template_model):
    model, messages = load_template_model(QWEN2), [{"role": "user", "content": "<|im_end|>"}]
    prompt, text = model._chat.render_prompt(messages, {})
    assert len(prompt) == model.chat(messages, max_tokens=0).usage.prompt_tokens
    assert text.endswith("user\n<|im_end|><|im_end|>\n<|im_start|>assistant\n")


@pytest.mark.parametrize(("kind", "template"), [("lfm2", QWEN35), ("gemma3", GEMMA)])
def test_user_turn_after_tool_steps_reuses_the_cache(load, tmp_path, kind, template):
    path = write_model_with_markers(find_markers(template), tmp_path / "model.gguf", kind)
    model = load(path, chat_template=read_template(template), n_ctx=8192)
    options = {"tools": [make_tool("get", a={"type": "integer"})], "max_tokens": 1}
    messages = [{"role": "system", "content": "Rule. " * 50}, {"role": "user", "content": "Go."}]
    prompt, text = model._chat.render_prompt(messages, options)
    tokens_from_user_text = model.encode(text[text.rindex("Go.") :], parse_special=True)
    for step in range(6):
        reply = model.chat(messages, **options)
        assert (reply.usage.cached_tokens > 0) == (step > 0)
        call = make_call("get", f"call{step}", a=step)
        messages.append({"role": "assistant", "reasoning": "Hm. " * 20, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": "Data. " * 40})
    messages += [{"role": "assistant", "content": "Done."}, {"role": "user", "content": "Next."}]
    cached_count = model.chat(messages, **options).usage.cached_tokens
    assert cached_count >= len(prompt) - len(tokens_from_user_text)
