"""llama-server's own routes."""

import pytest

from llama_cffi import Sampling
from tests.chat.formats import HELLO_MESSAGES
from tests.server.harness import CHATML, parse_events

GREEDY = Sampling(temperature=0)
GREEDY_FIELDS = {"temperature": 0, "n_predict": 6}


def post_json(server, path, **body):
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def test_completion_matches_the_library(server):
    expected = server.get_model().generate("one two", GREEDY, max_tokens=6, logprobs=2)
    body = GREEDY_FIELDS | {"prompt": "one two", "n_probs": 2, "return_tokens": True}
    result = post_json(server, "/completion", **body)
    *chunks, last = parse_events(server.http.post("/completion", json=body | {"stream": True}))
    assert result["content"] == "".join(chunk["content"] for chunk in chunks) == expected.text
    assert (
        result["tokens"]
        == [each for chunk in chunks for each in chunk["tokens"]]
        == expected.tokens
    )
    assert (last["content"], last["stop"], last["stop_type"]) == ("", True, "limit")
    first_entry = result["completion_probabilities"][0]
    assert [top["id"] for top in first_entry["top_logprobs"]] == [
        top.token for top in expected.logprobs[0].top
    ]
    assert result["tokens_evaluated"] == expected.usage.prompt_tokens


def test_mixed_and_multiple_prompts(server):
    model = server.get_model()
    prompts = [[*model.encode("one", add_special=True), 70], [1, 71]]
    expected = model.generate_many(prompts, GREEDY, max_tokens=6)
    results = post_json(server, "/completion", prompt=[["one", 70], [1, 71]], **GREEDY_FIELDS)
    assert [result["content"] for result in results] == [each.text for each in expected]
    single = post_json(server, "/completion", prompt=["one", 70], **GREEDY_FIELDS)
    assert single["content"] == expected[0].text


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, ("a\n  b\n c", "eos")),
        ({"stop": ["b"]}, ("a\n  ", "word")),
        ({"n_indent": 2}, ("a\n  b", "word")),
    ],
)
def test_stop_types_and_response_fields(server, force_text, fields, expected):
    force_text("a\n  b\n c")
    names = ["content", "stop_type", "generation_settings/n_ctx"]
    result = post_json(server, "/completion", prompt="a", response_fields=names, **fields)
    assert result == dict(zip(names, [*expected, 2048], strict=True))


def test_infill(multi_model_server):
    model = multi_model_server.get_model("coder.gguf")
    parts = [
        (
            "<|repo_name|>myproject\n<|file_sep|>a.py\none<|file_sep|>filename\n<s><|fim_prefix|>",
            True,
        ),
        ("two<|fim_middle|>x", False),
        ("<|fim_suffix|>y<|fim_middle|>", True),
    ]
    expected = model.generate(model.tokenizer.encode_parts(parts), GREEDY, max_tokens=6)
    body = {"input_prefix": "two<|fim_middle|>", "prompt": "x", "input_suffix": "y"}
    body |= {"input_extra": [{"filename": "a.py", "text": "one"}], "t_max_predict_ms": 500}
    result = post_json(multi_model_server, "/infill", model="coder", **body, **GREEDY_FIELDS)
    assert result["tokens_evaluated"] == expected.usage.prompt_tokens
    assert result["content"] == expected.text
    refused = multi_model_server.http.post("/infill", json=body | {"model": "tools"})
    assert (refused.status_code, "fill-in-the-middle" in refused.text) == (400, True)


def test_tokenize_and_detokenize(server):
    model, text = server.get_model(), "one é</s>"
    tokens = post_json(server, "/tokenize", content=text)["tokens"]
    assert tokens == model.encode(text, parse_special=True)
    assert post_json(server, "/detokenize", tokens=tokens) == {"content": model.decode(tokens)}
    pieces = post_json(server, "/tokenize", content="\u0416", add_special=True, with_pieces=True)
    assert [item["piece"] for item in pieces["tokens"]] == ["<s>", " ", [0xD0], [0x96]]


def test_apply_template(server):
    prompt = post_json(server, "/apply-template", messages=HELLO_MESSAGES)["prompt"]
    assert prompt == "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({}, "\nWell"),
        ({"add_generation_prompt": False}, "\nWell"),
        ({"continue_final_message": False}, "assistant\n"),
    ],
)
def test_a_final_assistant_message_is_continued(server, fields, ending):
    messages = [*HELLO_MESSAGES, {"role": "assistant", "content": "Well"}]
    assert post_json(server, "/apply-template", messages=messages, **fields)["prompt"].endswith(
        ending
    )


def test_props(server, multi_model_server):
    properties = server.http.get("/props").json()
    assert properties["default_generation_settings"]["n_ctx"] == server.get_model().n_ctx
    assert (properties["chat_template"], properties["model_path"]) == (CHATML, "llama.gguf")
    vision = multi_model_server.http.get("/props", params={"model": "vision-Q8_0"}).json()
    assert vision["modalities"] == {"vision": True, "audio": False}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "fields"),
    [("/completions", {"prompt": "one"}), ("/chat/completions", {"messages": HELLO_MESSAGES})],
)
def test_openai_routes_without_v1_have_timings(server, path, fields, stream):
    body = fields | {"max_tokens": 3, "ignore_eos": True, "stream": stream}
    response = server.http.post(path, json=body)
    timings = (parse_events(response)[-2] if stream else response.json())["timings"]
    assert timings["predicted_n"] == 3
    assert timings["prompt_per_second"] == pytest.approx(1000 / timings["prompt_per_token_ms"])
