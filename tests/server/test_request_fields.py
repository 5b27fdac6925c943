"""Every field of an OpenAI request takes effect, is harmless to ignore, or is refused by name."""

from functools import partial

import pytest

from tests.chat.formats import HELLO_MESSAGES

MINIMAL_BODIES = {
    "completions": {"prompt": "a", "max_tokens": 1},
    "chat/completions": {"messages": HELLO_MESSAGES, "max_tokens": 1},
    "responses": {"input": "a", "max_output_tokens": 1},
}
SAMPLING_VALUES = {
    **dict.fromkeys(["top_k", "repeat_last_n", "dry_allowed_length", "dry_penalty_last_n"], 7),
    **dict.fromkeys(["top_p", "min_p", "typical_p", "xtc_probability", "xtc_threshold"], 0.25),
    **dict.fromkeys(["temperature", "top_n_sigma", "dynatemp_range", "dynatemp_exponent"], 1.25),
    **dict.fromkeys(["repeat_penalty", "presence_penalty", "frequency_penalty"], 1.5),
    **dict.fromkeys(["dry_multiplier", "dry_base", "mirostat_tau", "mirostat_eta"], 2.5),
    "mirostat": 2,
    "seed": 3,
}
REASONING_ITEM = {"type": "reasoning", "id": "rs_1", "summary": []}


@pytest.fixture
def send_request(server, monkeypatch):
    """`send_request(path, fields)` returns the arguments with which the route called the model."""
    model, calls = server.get_model(), []

    def record_call(method, prompt, sampling, **options):
        calls.append({"prompt": prompt, "sampling": sampling, **options})
        return method(prompt, sampling, **options)

    for name in ("stream", "chat_stream"):
        monkeypatch.setattr(model, name, partial(record_call, getattr(model, name)))

    def send_request(path, fields):
        response = server.http.post(f"/v1/{path}", json=MINIMAL_BODIES[path] | fields)
        assert response.status_code == 200, response.text
        return calls[-1]

    return send_request


@pytest.mark.parametrize("path", MINIMAL_BODIES)
def test_sampling_fields_reach_the_model(send_request, path):
    fields = SAMPLING_VALUES | {"logit_bias": {"70": 5}, "dry_sequence_breakers": ["x"]}
    sampling = send_request(path, fields)["sampling"]
    assert {name: getattr(sampling, name) for name in SAMPLING_VALUES} == SAMPLING_VALUES
    assert (sampling.logit_bias, sampling.dry_sequence_breakers) == ({70: 5}, ("x",))


@pytest.mark.parametrize("path", MINIMAL_BODIES)
def test_constraints_and_stops_reach_the_model(send_request, path):
    for field, option, value in [
        ("stop", "stop", ["x"]),
        ("regex", "regex", "a+"),
        ("grammar", "grammar", 'root ::= "a"'),
        ("json_schema", "schema", {"type": "integer"}),
    ]:
        assert send_request(path, {field: value})[option] == value


@pytest.mark.parametrize("path", ["chat/completions", "responses"])
def test_chat_fields_reach_the_model(send_request, path):
    fields = {"parallel_tool_calls": False, "reasoning_budget": 3, "chat_template_kwargs": {"a": 1}}
    assert fields.items() <= send_request(path, fields).items()


@pytest.mark.parametrize("limits", [(2, 5), (5, 2)])
def test_the_lower_of_both_token_limits_applies(send_request, limits):
    fields = dict(zip(["max_tokens", "max_completion_tokens"], limits, strict=True))
    assert send_request("chat/completions", fields)["max_tokens"] == 2


@pytest.mark.parametrize("path", ["completions", "chat/completions"])
def test_fields_of_llama_server_and_vllm(send_request, path):
    fields = {"max_tokens": -1, "n_predict": 2, "n_probs": 3, "top_k": -1, "seed": -1}
    fields |= {"repetition_penalty": 1.5, "logit_bias": [[70, 1.5], [71, False]]}
    call = send_request(path, fields)
    sampling = call["sampling"]
    assert (call["max_tokens"], call["logprobs"]) == (2, 3)
    assert (sampling.top_k, sampling.seed, sampling.repeat_penalty) == (0, None, 1.5)
    assert sampling.logit_bias == {70: 1.5, 71: float("-inf")}
    assert send_request(path, {"max_tokens": -1, "regex": "a"})["max_tokens"] is None


def test_samplers_selects_and_orders_the_chain(send_request):
    fields = {"samplers": ["temperature", "top_k", "infill"], "seed": 3}
    chain = send_request("completions", fields)["sampling"]
    names = [type(sampler).__name__ for sampler in chain.samplers]
    assert (names, chain.seed) == (["Temperature", "TopK", "Infill"], 3)


def test_json_object_format_takes_a_schema(send_request):
    response_format = {"type": "json_object", "schema": {"type": "integer"}}
    call = send_request("chat/completions", {"response_format": response_format})
    assert call["schema"] == {"type": "integer"}


def test_reasoning_effort_is_passed_to_any_template(send_request):
    call = send_request("chat/completions", {"reasoning_effort": "high", "verbosity": "low"})
    assert call["chat_template_kwargs"] == {"reasoning_effort": "high"}


def test_message_keys_of_other_servers_reach_the_model(send_request):
    turn = {"role": "assistant", "content": "Hi", "reasoning": "Greet.", "refusal": "No."}
    messages = [*HELLO_MESSAGES, turn, *HELLO_MESSAGES]
    assert send_request("chat/completions", {"messages": messages})["prompt"] == messages


def test_response_items_keep_names_and_reasoning_summaries(send_request):
    summary = {"summary": [{"type": "summary_text", "text": "Greet."}], "encrypted_content": "x"}
    items = [
        {"role": "user", "content": "Hello", "name": "ada"},
        REASONING_ITEM | summary,
        {"role": "assistant", "content": "Hi", "id": "msg_1", "status": "completed"},
        REASONING_ITEM,
        {"role": "user", "content": "Bye"},
    ]
    greeting, reply, _ = send_request("responses", {"input": items})["prompt"]
    assert (greeting["name"], reply["reasoning_content"]) == ("ada", "Greet.")


def test_ignored_fields_change_no_argument(send_request):
    ignored = {
        **dict.fromkeys(["user", "safety_identifier", "prompt_cache_key"], "x"),
        "service_tier": "auto",
        "prompt_cache_retention": "24h",
        "prompt_cache_options": {},
        "store": True,
        "metadata": {"a": "b"},
        "reasoning": {"summary": "auto"},
        "text": {"verbosity": "low"},
        "truncation": "auto",
        "client_metadata": {"turn": {"id": 1}},
        "max_tool_calls": 3,
        "include": ["reasoning.encrypted_content", "web_search_call.action.sources"],
        "tools": [{"type": "web_search", "external_web_access": False}],
        "cache_prompt": True,
        "id_slot": -1,
        "min_keep": 0,
    }
    assert send_request("responses", ignored) == send_request("responses", {})


@pytest.mark.parametrize(
    ("path", "fields", "name"),
    [
        ("chat/completions", {"messages": [HELLO_MESSAGES[0] | {"files": ["a"]}]}, "files"),
        ("chat/completions", {"messages": [HELLO_MESSAGES[0] | {"images": ["AAAA"]}]}, "image"),
        (
            "chat/completions",
            {"messages": [{"role": "assistant", "function_call": {"name": "get"}}]},
            "function_call",
        ),
        (
            "chat/completions",
            {"reasoning_effort": "none", "chat_template_kwargs": {"reasoning_effort": "high"}},
            "chat_template_kwargs.reasoning_effort",
        ),
        ("completions", {"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "repetition_penalty"),
        ("completions", {"min_keep": 5}, "min_keep"),
        ("completions", {"max_tokens": -2}, "max_tokens"),
        (
            "chat/completions",
            {"add_generation_prompt": True, "continue_final_message": True},
            "add_generation_prompt",
        ),
        (
            "responses",
            {"tools": [{"type": "web_search"}], "tool_choice": "required"},
            "tool_choice",
        ),
        (
            "responses",
            {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}},
            "tool_choice",
        ),
        ("completions", {"cache_salt": "a" * 1025}, "cache_salt"),
        ("responses", {"input": [HELLO_MESSAGES[0] | {"images": ["AAAA"]}]}, "images"),
        (
            "responses",
            {"input": [REASONING_ITEM | {"encrypted_content": "x"}]},
            "encrypted_content",
        ),
        ("responses", {"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        ("responses", {"reasoning": {"context": "all_turns"}}, "reasoning.context"),
        ("responses", {"reasoning": {"max_tokens": 5}}, "reasoning.max_tokens"),
    ],
)
def test_input_that_would_be_dropped_is_refused(server, path, fields, name):
    response = server.http.post(f"/v1/{path}", json=MINIMAL_BODIES[path] | fields)
    assert response.status_code == 400
    assert name in response.json()["error"]["message"]
