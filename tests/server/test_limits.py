"""Oversized requests are refused before any expensive work."""

import pydantic
import pytest

from llama_cffi.server.openai.chat import ChatRequest
from llama_cffi.server.protocol import MAX_FIELDS, MAX_TEXT_CHARACTERS
from llama_cffi.server.v0.routes import PredictRequest
from llama_cffi.tokenizer import Tokenizer

OVERSIZED_TEXT = "a" * (MAX_TEXT_CHARACTERS + 1)
USER_MESSAGE = {"role": "user", "content": "Hi"}
TOOL = {"type": "function", "name": "get", "description": OVERSIZED_TEXT}
HALF_LIMIT_TEXT = OVERSIZED_TEXT[: len(OVERSIZED_TEXT) // 2 + 1]


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/v0/encode", {"text": OVERSIZED_TEXT}, 413),
        ("/v0/predict", {"text": OVERSIZED_TEXT}, 400),
        ("/v0/predict", {"tokens": [5], "settings": {"logit_bias": [[OVERSIZED_TEXT, 1]]}}, 413),
        ("/generate", {"inputs": OVERSIZED_TEXT}, 422),
        ("/generate_stream", {"inputs": OVERSIZED_TEXT, "parameters": {"truncate": 8}}, 413),
        (
            "/v1/chat/completions",
            {"messages": [USER_MESSAGE | {"reasoning_content": OVERSIZED_TEXT}]},
            413,
        ),
        ("/v1/responses", {"input": "Hi", "tools": [TOOL]}, 413),
        ("/v1/embeddings", {"input": OVERSIZED_TEXT}, 413),
        ("/v1/embeddings", {"input": [HALF_LIMIT_TEXT, HALF_LIMIT_TEXT], "truncate": True}, 413),
        ("/v1/rerank", {"query": HALF_LIMIT_TEXT, "documents": ["a", "b"]}, 413),
        ("/v1/rerank", {"query": "a", "documents": [{"text": OVERSIZED_TEXT}]}, 413),
    ],
)
def test_huge_text_is_not_tokenized(server, monkeypatch, path, body, status):
    server.get_model()
    monkeypatch.delattr(Tokenizer, "encode")
    response = server.http.post(path, json=body)
    assert response.status_code == status
    assert "characters" in response.text


@pytest.mark.parametrize("invalid_items", [[None] * 100, {str(key): None for key in range(100)}])
def test_validation_stops_at_the_first_invalid_item(invalid_items):
    for request_class, body in [
        (ChatRequest, {"messages": [], "logit_bias": invalid_items, "metadata": invalid_items}),
        (
            PredictRequest,
            {
                "tokens": invalid_items,
                "stop": invalid_items,
                "settings": {"logit_bias": invalid_items},
            },
        ),
    ]:
        with pytest.raises(pydantic.ValidationError) as caught:
            request_class.model_validate(body)
        assert caught.value.error_count() < 10


@pytest.mark.parametrize("path", ["/v0/predict", "/generate"])
def test_too_many_fields_is_one_error(server, path):
    response = server.http.post(path, json=dict.fromkeys(range(MAX_FIELDS + 1), 1))
    assert f"more than {MAX_FIELDS} fields" in response.json()["error"]
