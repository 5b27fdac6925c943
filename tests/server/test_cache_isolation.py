"""Each API key, and each `cache_salt` under it, has its own prefix cache."""

import pytest

from llama_cffi.server.request_context import RequestContext
from tests.server.harness import run_test_server

PROMPT = "one two " * 40
REQUESTS = {
    "/v1/completions": {"prompt": PROMPT, "max_tokens": 1},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": 1},
    "/v1/responses": {"input": PROMPT, "max_output_tokens": 1},
    "/v1/messages": {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": 1},
    "/completion": {"prompt": PROMPT, "n_predict": 1},
    "/generate": {"inputs": PROMPT, "parameters": {"max_new_tokens": 1}},
    "/v0/predict": {"text": PROMPT, "settings": {"n_predict": 1}},
}


@pytest.fixture(scope="module")
def keyed_server(model_directory):
    api_keys = [f"{user}{path}" for user in ("alice", "bob") for path in REQUESTS]
    with run_test_server(default_model=model_directory / "llama.gguf", api_key=api_keys) as server:
        yield server


def hits_cache(server, path, api_key=None, **fields):
    def count_cached_tokens():
        labels = {"model": "llama.gguf", "kind": "cached"}
        registry = server.state.metrics.registry
        return registry.get_sample_value("llama_cffi_tokens_total", labels) or 0

    before = count_cached_tokens()
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    assert server.http.post(path, json=REQUESTS[path] | fields, headers=headers).status_code == 200
    return count_cached_tokens() > before


@pytest.mark.parametrize("path", REQUESTS)
def test_api_keys_share_no_prefix(keyed_server, path):
    users = ["alice", "alice", "bob", "bob"]
    hits = [hits_cache(keyed_server, path, f"{user}{path}") for user in users]
    assert hits == [False, True, False, True]


@pytest.mark.parametrize("path", REQUESTS)
def test_cache_salt_separates_the_clients_of_a_keyless_server(server, path):
    salts = [f"{name}{path}" for name in "aab"]
    assert [hits_cache(server, path, cache_salt=salt) for salt in salts] == [False, True, False]


def test_cache_salt_cannot_select_the_cache_of_another_key(keyed_server):
    path = "/v1/completions"
    context = RequestContext(keyed_server.state)
    context.api_key = f"alice{path}"
    hits_cache(keyed_server, path, context.api_key)
    assert not hits_cache(keyed_server, path, context.api_key, cache_salt="shared")
    for salt in ("shared", context.api_key, context.derive_cache_salt()):
        assert not hits_cache(keyed_server, path, f"bob{path}", cache_salt=salt)
