"""The requests that lm-eval's `local-completions` and LangChain's `OpenAIEmbeddings` send."""

import numpy as np
import pytest

from tests.server.harness import parse_events

LM_EVAL_FIELDS = {"temperature": 0, "max_tokens": 1, "logprobs": 1, "seed": 1234, "echo": True}
LANGCHAIN_FIELDS = {"model": "embedder", "encoding_format": "base64"}


@pytest.mark.parametrize("next_token_is_eos", [False, True])
def test_lm_eval_gets_the_scores_of_the_library(server, force_text, next_token_is_eos):
    model = server.get_model()
    context = model.encode("<|im_start|>user\nWell?<|im_end|>\n", add_special=True)
    expected = model.score(context, [model.encode("one"), model.encode("one two")])
    force_text("" if next_token_is_eos else "a")
    body = LM_EVAL_FIELDS | {"prompt": [context + score.tokens for score in expected]}
    choices = server.http.post("/v1/completions", json=body).json()["choices"]
    for choice, score in zip(choices, expected, strict=True):
        assert choice["finish_reason"] == ("stop" if next_token_is_eos else "length")
        continuation = slice(len(context), -1)  # lm-eval takes the last entry for the sampled token
        logprobs = choice["logprobs"]["token_logprobs"][continuation]
        assert logprobs == pytest.approx(score.logprobs, abs=0.02)
        best = [max(top.values()) for top in choice["logprobs"]["top_logprobs"][continuation]]
        assert (best == logprobs) == score.is_greedy


@pytest.mark.parametrize("text", ["", "ab"])
@pytest.mark.parametrize("stream", [False, True])
def test_end_token_has_a_logprob_entry_but_no_text(server, force_text, text, stream):
    force_text(text)
    expected = server.get_model().generate("one", logprobs=0)
    body = {"prompt": "one", "logprobs": 0, "stream": stream}
    response = server.http.post("/v1/completions", json=body)
    payloads = parse_events(response)[:-1] if stream else [response.json()]
    choices = [payload["choices"][0] for payload in payloads]

    def join_column(name):
        return [value for choice in choices for value in choice["logprobs"][name]]

    assert "".join(choice["text"] for choice in choices) == text
    assert join_column("tokens") == [*text, "</s>"]
    assert join_column("text_offset") == list(range(3, 4 + len(text)))
    assert join_column("token_logprobs")[-1] == pytest.approx(expected.end.logprob, abs=0.02)
    assert join_column("top_logprobs")[-1].keys() == {"</s>"}


@pytest.mark.parametrize("token_ids", [[[70, 71], [72]], [70, 71]])
def test_langchain_token_ids_are_refused_with_the_fix(multi_model_server, token_ids):
    body = LANGCHAIN_FIELDS | {"input": token_ids}
    response = multi_model_server.http.post("/v1/embeddings", json=body)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, "input")
    assert "check_embedding_ctx_length=False" in error["message"]


def test_embedding_token_ids_can_be_allowed(start_server):
    server = start_server(allow_embedding_token_ids=True)
    token_ids = [[1, 70, 71], [1, 72]]
    body = {"input": token_ids, "pooling": "mean"}
    data = server.http.post("/v1/embeddings", json=body).json()["data"]
    expected = server.get_model().embed(token_ids, pooling="mean")
    np.testing.assert_allclose([item["embedding"] for item in data], expected, atol=2e-3)
