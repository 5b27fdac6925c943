"""The real `openai` package against a running server. It validates each response's types."""

import base64
import io
import json
import math
import socket
import wave
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest

from llama_cffi import Sampling
from tests.chat.formats import HELLO_MESSAGES, make_tool
from tests.models import draw_shape
from tests.server.harness import add_sampler, parse_events
from tests.server.samples import TOOL_CALL_OUTPUT, WEATHER_TOOL, make_image_url

# The client has deprecated the completions route.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

GREEDY = Sampling(temperature=0)


class Verdict(pydantic.BaseModel):
    answer: Literal["yes", "no"]


def create_client(server, strict=True):
    return openai.OpenAI(
        base_url=f"{server.url}/v1",
        api_key="none",
        max_retries=0,
        http_client=server.http,
        _strict_response_validation=strict,
    )


@pytest.fixture
def client(server):
    return create_client(server)


@pytest.fixture
def completions(server):
    """Not validated: OpenAI's types lack the nulls that OpenAI itself sends on this route."""
    return create_client(server, strict=False).completions


@pytest.fixture
def force_tool_model_text(multi_model_server, force_tool_model_output):
    def force_tool_model_text(text):
        force_tool_model_output(text)
        return create_client(multi_model_server)

    return force_tool_model_text


def test_models(client):
    assert [model.id for model in client.models.list()][::2] == ["llama.gguf", "other.gguf"]
    assert client.models.retrieve("other").id == "other.gguf"
    with pytest.raises(openai.NotFoundError) as raised:
        client.models.retrieve("gpt-4")
    assert raised.value.code == "model_not_found"


def test_completions_match_the_library(server, completions):
    prompts = ["one two", "abc"]
    expected = [server.get_model().generate(prompt, GREEDY, max_tokens=16) for prompt in prompts]
    texts = [item.text for item in expected for _ in range(2)]
    request = {"model": "llama", "prompt": prompts, "temperature": 0, "n": 2}
    response = completions.create(**request)
    assert [(item.index, item.text) for item in response.choices] == list(enumerate(texts))
    assert {item.finish_reason for item in response.choices} == {"length"}
    assert response.usage.prompt_tokens == sum(item.usage.prompt_tokens for item in expected)

    *chunks, last = completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    parts = [chunk.choices[0] for chunk in chunks]
    assert ["".join(p.text for p in parts if p.index == i) for i in range(4)] == texts
    assert (last.choices, last.usage.completion_tokens) == ([], 64)


def test_choices_differ_and_a_seed_repeats_them(completions):
    def generate_texts(**fields):
        response = completions.create(model="llama", prompt="one", seed=-5, temperature=2, **fields)
        return [choice.text for choice in response.choices]

    assert generate_texts() == generate_texts()
    assert len(set(generate_texts(n=3))) == 3


def test_best_of_keeps_the_highest_mean_logprob(completions):
    request = {"model": "llama", "prompt": "a", "seed": 1, "max_tokens": 4}
    candidates = completions.create(**request, n=4, logprobs=0).choices
    best = max(candidates, key=lambda choice: sum(choice.logprobs.token_logprobs))
    [selected] = completions.create(**request, best_of=4).choices
    assert (selected.text, selected.logprobs) == (best.text, None)


def test_echo_scores_the_prompt(server, completions):
    [score] = server.get_model().score([1], ["one two"])
    [choice] = completions.create(
        model="llama", prompt=[1, *score.tokens], echo=True, logprobs=1, max_tokens=0
    ).choices
    assert choice.logprobs.token_logprobs == pytest.approx([None, *score.logprobs], abs=0.02)


def test_text_offsets_and_partial_characters(completions, force_text):
    force_text("é!")
    request = {"model": "llama", "prompt": "one two", "logprobs": 2}
    [choice] = completions.create(**request, echo=True).choices
    assert choice.text == "one twoé!"
    assert choice.logprobs.tokens == [
        "<s>",
        " ",
        "one",
        " two",
        r"bytes:\xc3",
        r"bytes:\xa9",
        "!",
        "</s>",
    ]
    assert choice.logprobs.text_offset == [0, 0, 0, 3, 7, 7, 8, 9]
    parts = [chunk.choices[0].logprobs for chunk in completions.create(**request, stream=True)]
    assert [offset for part in parts for offset in part.text_offset] == [7, 7, 8, 9]


def test_stops_and_bias(completions, force_text):
    biased = completions.create(model="llama", prompt="a", logit_bias={"2": 100})
    assert (biased.choices[0].text, biased.choices[0].finish_reason) == ("", "stop")
    ignore_eos = {"extra_body": {"ignore_eos": True}, "logit_bias": {"2": 100}}
    assert completions.create(model="llama", prompt="a", **ignore_eos).usage.completion_tokens == 16
    force_text("abc END def")
    assert completions.create(model="llama", prompt="a", stop="END").choices[0].text == "abc "


def test_chat_matches_the_library(server, client):
    expected = server.get_model().chat(HELLO_MESSAGES, GREEDY, max_tokens=40, logprobs=2)
    request = {"model": "llama", "messages": HELLO_MESSAGES, "temperature": 0, "n": 2}
    request |= {"max_completion_tokens": 40, "logprobs": True, "top_logprobs": 2}
    response = client.chat.completions.create(**request)
    chunks = list(client.chat.completions.create(**request, stream=True))
    assert response.usage.total_tokens == expected.usage.prompt_tokens + 80
    for choice in response.choices:
        parts = [c.choices[0] for c in chunks if c.choices[0].index == choice.index]
        assert choice.message.content == expected.text
        assert "".join(part.delta.content or "" for part in parts) == expected.text
        assert (parts[0].delta.role, parts[-1].finish_reason) == ("assistant", "length")
        for entries in (choice.logprobs.content, [e for p in parts for e in p.logprobs.content]):
            expected_logprobs = [item.logprob for item in expected.logprobs]
            assert [item.logprob for item in entries] == pytest.approx(expected_logprobs, abs=0.05)
            assert all(item.bytes == item.top_logprobs[0].bytes for item in entries)


def test_response_formats(client):
    request = {"model": "llama", "seed": 1}
    response = client.chat.completions.parse(
        **request, messages=HELLO_MESSAGES, response_format=Verdict
    )
    assert isinstance(response.choices[0].message.parsed, Verdict)
    json_mode = {"response_format": {"type": "json_object"}, "max_tokens": 5}
    assert (
        client.chat.completions.create(**request, messages=HELLO_MESSAGES, **json_mode)
        .choices[0]
        .message.content[0]
        == "{"
    )
    response = client.responses.parse(model="llama", input="Hello", text_format=Verdict)
    assert isinstance(response.output_parsed, Verdict)


def test_tool_calls(force_tool_model_text):
    chat = force_tool_model_text(TOOL_CALL_OUTPUT).chat.completions
    request = {"model": "tools", "messages": HELLO_MESSAGES, "tools": [WEATHER_TOOL]}
    with chat.stream(**request) as stream:
        responses = [chat.create(**request), stream.get_final_completion()]
    for [choice] in (response.choices for response in responses):
        calls = choice.message.tool_calls
        assert choice.finish_reason == "tool_calls"
        assert choice.message.reasoning_content.strip() == "Look it up."
        assert [json.loads(c.function.arguments)["city"] for c in calls] == ["Paris", "Zürich"]
        tool_results = [{"role": "tool", "tool_call_id": c.id, "content": "Rain"} for c in calls]
        follow_up = chat.create(
            **request | {"messages": [*HELLO_MESSAGES, choice.message, *tool_results]}, max_tokens=1
        )
        assert follow_up.usage.prompt_tokens > responses[0].usage.total_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_tool_call_that_violates_its_schema_is_an_error(force_tool_model_text, stream):
    chat = force_tool_model_text(
        '<tool_call>\n{"name": "get", "arguments": {"a": 91}}\n</tool_call>'
    ).chat
    tools = [make_tool("get", a={"type": "number", "maximum": 90})]
    with pytest.raises(openai.APIError, match="91 is greater") as caught:
        list(
            chat.completions.create(
                model="tools", messages=HELLO_MESSAGES, tools=tools, stream=stream
            )
        )
    assert caught.value.code == "invalid_tool_call"


def test_responses_match_chat(client):
    request = {"model": "llama", "temperature": 0}
    messages = [{"role": "system", "content": "Be brief"}, *HELLO_MESSAGES]
    chat = client.chat.completions.create(**request, messages=messages, max_tokens=12)
    request |= {"input": "Hello", "instructions": "Be brief", "max_output_tokens": 12}
    response = client.responses.create(**request, top_logprobs=2)
    assert response.output_text == chat.choices[0].message.content
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    assert response.usage.total_tokens == chat.usage.total_tokens
    assert len(response.output[0].content[0].logprobs) == 12

    events = list(client.responses.create(**request, stream=True))
    assert [item.sequence_number for item in events] == list(range(len(events)))
    assert list(dict.fromkeys(item.type.removeprefix("response.") for item in events)) == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *("output_text.delta", "output_text.done", "content_part.done", "output_item.done"),
        "incomplete",
    ]
    assert "".join(getattr(item, "delta", "") for item in events) == response.output_text
    assert events[-1].response.output_text == response.output_text


def test_responses_with_tools_and_reasoning(force_tool_model_text):
    client = force_tool_model_text(TOOL_CALL_OUTPUT)
    request = {"model": "tools", "tools": [{"type": "function", **WEATHER_TOOL["function"]}]}
    with client.responses.stream(**request, input=HELLO_MESSAGES) as stream:
        responses = [
            client.responses.create(**request, input=HELLO_MESSAGES),
            stream.get_final_response(),
        ]
    for response in responses:
        reasoning, *calls = response.output
        assert (response.status, reasoning.content[0].text.strip()) == ("completed", "Look it up.")
        assert [json.loads(call.arguments)["city"] for call in calls] == ["Paris", "Zürich"]

    tool_results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": "Rain"} for c in calls
    ]
    follow_up = client.responses.create(
        **request, input=[*HELLO_MESSAGES, *response.output, *tool_results]
    )
    chat = {"model": "tools", "tools": [WEATHER_TOOL]}
    assistant_message = (
        client.chat.completions.create(**chat, messages=HELLO_MESSAGES).choices[0].message
    )
    tool_results = [
        {"role": "tool", "tool_call_id": c.id, "content": "Rain"}
        for c in assistant_message.tool_calls
    ]
    chat_follow_up = client.chat.completions.create(
        **chat, messages=[*HELLO_MESSAGES, assistant_message, *tool_results]
    )
    assert follow_up.usage.input_tokens == chat_follow_up.usage.prompt_tokens


def test_images_and_audio_through_the_projector_beside_the_model(multi_model_server):
    client = create_client(multi_model_server)

    def send_chat(model, *parts):
        messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]}]
        return client.chat.completions.create(
            model=model, messages=messages, max_tokens=8, temperature=0, logprobs=True
        )

    red, blue = (
        send_chat(
            "vision-Q8_0", {"type": "image_url", "image_url": {"url": make_image_url(colour)}}
        )
        for colour in ("red", "blue")
    )
    assert red.choices[0].logprobs != blue.choices[0].logprobs
    parts = [
        {"type": "input_image", "image_url": make_image_url("red")},
        {"type": "input_text", "text": "What?"},
    ]
    response = client.responses.create(
        model="vision-Q8_0",
        input=[{"role": "user", "content": parts}],
        max_output_tokens=8,
        temperature=0,
    )
    assert response.output_text == red.choices[0].message.content

    with wave.open(file := io.BytesIO(), "wb") as wav_file:
        wav_file.setparams((1, 2, 16000, 0, "NONE", ""))
        wav_file.writeframes((np.sin(np.arange(8000) / 9) * 9000).astype("<i2").tobytes())
    audio = {"data": base64.b64encode(file.getvalue()).decode(), "format": "wav"}
    assert (
        send_chat("audio", {"type": "input_audio", "input_audio": audio}).usage.prompt_tokens > 750
    )


def test_ollama_images_match_image_parts(multi_model_server):
    def generate(**fields):
        body = {"model": "vision-Q8_0", "max_tokens": 8, "temperature": 0}
        body["messages"] = [{"role": "user", **fields}]
        payload = multi_model_server.http.post("/v1/chat/completions", json=body).json()
        return payload["choices"][0]["message"], payload["usage"]["prompt_tokens"]

    url = make_image_url("red")
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
    assert generate(content="What?", images=[url.partition(",")[2]]) == generate(content=parts)


def test_an_image_is_never_fetched_or_read_from_a_file(multi_model_server, tmp_path):
    draw_shape("red", "circle", 32).save(file := tmp_path / "own.png")
    with socket.create_server(("127.0.0.1", 0)) as mock:
        for url in (f"http://127.0.0.1:{mock.getsockname()[1]}/a.png", file.as_uri(), str(file)):
            for part in (
                {"type": "image_url", "image_url": {"url": url}},
                {"type": "image", "data": url},
            ):
                with pytest.raises(openai.BadRequestError, match="URLs are not fetched"):
                    create_client(multi_model_server).chat.completions.create(
                        model="vision-Q8_0", messages=[{"role": "user", "content": [part]}]
                    )
        mock.setblocking(False)
        with pytest.raises(BlockingIOError):
            mock.accept()


def test_embeddings(multi_model_server):
    texts = [f"one two {number} " * 10 for number in range(60)]  # several batches
    model, create = (
        multi_model_server.get_model("embedder.gguf"),
        create_client(multi_model_server, False).embeddings.create,
    )
    expected = model.embed(texts)
    for encoding in ({}, {"encoding_format": "float"}):  # the client defaults to base64
        response = create(model="embedder", input=texts, **encoding)
        np.testing.assert_allclose([item.embedding for item in response.data], expected, atol=2e-3)
    assert response.usage.total_tokens == sum(len(i.tokens) for i in model.embedder.tokenize(texts))
    [truncated] = create(model="embedder", input="one two", dimensions=8).data
    assert (len(truncated.embedding), math.hypot(*truncated.embedding)) == (8, pytest.approx(1))
    with pytest.raises(openai.BadRequestError, match="only 64"):
        create(model="embedder", input="a", dimensions=65)


def test_rerank(multi_model_server):
    documents = [f"abc {'one ' * number}" for number in range(20)]
    expected = multi_model_server.get_model("reranker.gguf").rerank("two", documents, top_n=19)
    request = {"model": "reranker", "query": "two", "top_n": 19, "return_documents": True}
    results = multi_model_server.http.post(
        "/v1/rerank", json=request | {"documents": documents}
    ).json()["results"]
    scores = [item["relevance_score"] for item in results]
    assert scores == pytest.approx([item.score for item in expected], abs=5e-3)
    assert all(item["document"]["text"] == documents[item["index"]] for item in results)
    refused = multi_model_server.http.post(
        "/v1/rerank", json=request | {"documents": [*documents, "z" * 3000]}
    )
    assert "documents[20]" in refused.json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        ("completions", {"prompt": "a", "suffix": "b"}, "suffix"),
        ("completions", {"prompt": "a", "max_tokens": "3"}, "max_tokens"),
        ("completions", {"prompt": "a", "n": 3, "best_of": 2}, "best_of"),
        ("completions", {"prompt": []}, "prompt"),
        ("chat/completions", {"messages": HELLO_MESSAGES, "functions": []}, "functions"),
        ("chat/completions", {"messages": HELLO_MESSAGES, "modalities": ["audio"]}, "modalities.0"),
        ("chat/completions", {"messages": HELLO_MESSAGES, "top_logprobs": 2}, "top_logprobs"),
        ("chat/completions", {"messages": [{"role": "wizard"}]}, "messages.0.role"),
        ("responses", {"input": "a", "previous_response_id": "resp_1"}, "previous_response_id"),
        ("responses", {"input": "a", "tools": [{"type": "function"}]}, "tools.0.name"),
    ],
)
def test_unsupported_field_is_refused_by_name(server, path, fields, param):
    response = server.http.post(f"/v1/{path}", json=fields)
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (
        400,
        "invalid_request_error",
        param,
    )


def test_null_is_the_default_even_when_not_supported(server):
    body = {"messages": HELLO_MESSAGES, "max_tokens": 1, "functions": None, "temperature": None}
    assert server.http.post("/v1/chat/completions", json=body).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_prompt_over_the_context_length(completions, stream):
    with pytest.raises(openai.BadRequestError) as raised:
        completions.create(model="llama", prompt=[70] * 3000, stream=stream)
    assert raised.value.code == "context_length_exceeded"


def test_a_huge_text_is_refused_before_it_is_tokenized(server):
    text = "one two " * 20_000
    parts = [{"role": "user", "content": [{"type": "text", "text": text}]}]
    bodies = {
        "completions": {"prompt": text},
        "chat/completions": {"messages": parts},
        "responses": {"input": text},
    }
    for path, body in bodies.items():
        assert "160,000 characters" in server.http.post(f"/v1/{path}", json=body).text


def test_an_error_in_a_stream_is_its_last_event(server, client, monkeypatch, caplog):
    def raise_error(tokens, logits):
        raise RuntimeError(secret)

    secret = "a private prompt"
    add_sampler(monkeypatch, server.get_model(), lambda: raise_error)
    with pytest.raises(openai.APIError, match="failed unexpectedly"):
        list(
            client.chat.completions.create(model="llama", messages=HELLO_MESSAGES, stream=True, n=2)
        )
    last = parse_events(server.http.post("/v1/responses", json={"input": "a", "stream": True}))[-1]
    assert last["type"] == "response.failed"
    assert "RuntimeError" in caplog.text
    assert secret not in caplog.text
