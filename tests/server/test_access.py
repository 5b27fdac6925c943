"""API keys, the Origin and Host checks, and path traversal."""

import http.client

import pytest
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from llama_cffi.errors import LlamaError
from llama_cffi.server import Settings, create_app
from tests.models import write_tiny_model

SHORT_REQUEST = {"prompt": "a", "max_tokens": 1}


def can_open_websocket(server, query="", **options):
    try:
        with connect(f"ws://127.0.0.1:{server.port}/v0/predict{query}", proxy=None, **options):
            return True
    except InvalidStatus:
        return False


def test_api_key_is_required_except_for_static_files_and_health(start_server):
    server = start_server(api_key="sesame")
    valid_headers = {"Authorization": "Bearer sesame"}
    for path, methods in server.http.get("/openapi.json").json()["paths"].items():
        for method in methods:
            status = server.http.request(method, path).status_code
            assert (status == 401) == (path != "/health"), path
    for invalid_value in ("Bearer sesam", "Basic sesame", "Bearer ", "Bearer sésame"):
        headers = {"Authorization": invalid_value.strip().encode()}
        assert server.http.get("/v1/models", headers=headers).status_code == 401
    assert server.http.get("/v1/models?api_key=sesame").status_code == 401
    assert server.http.get("/v1/models", headers=valid_headers).status_code == 200
    assert server.http.get("/").status_code == 200

    assert not can_open_websocket(server)
    assert not can_open_websocket(server, "?api_key=wrong")
    assert can_open_websocket(server, "?api_key=sesame")
    assert can_open_websocket(server, additional_headers=valid_headers)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ({"Origin": "https://elsewhere.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "elsewhere.example", "Origin": "http://elsewhere.example"}, 403),
        ({"Host": "localhost.elsewhere.example"}, 403),
        ({"Host": "["}, 403),
    ],
)
def test_origin_and_host(server, headers, status):
    response = server.http.get("/v1/models", headers=headers)
    assert response.status_code == status
    assert "access-control-allow-origin" not in response.headers


def test_cross_origin_websocket_is_refused(server):
    assert can_open_websocket(server, origin=server.url)
    assert not can_open_websocket(server, origin="https://elsewhere.example")


@pytest.mark.parametrize(
    ("address", "settings", "status"),
    [
        ("192.0.2.1", {}, 403),
        ("192.0.2.1", {"allow_unauthenticated": True}, 200),
        ("llm.example", {"allowed_hosts": ["LLM.example"]}, 200),
    ],
)
def test_app_checks_its_listening_address(model_directory, address, settings, status):
    """This client calls the app directly, with no socket."""
    client = TestClient(
        create_app(Settings(models=model_directory, **settings)), f"http://{address}"
    )
    assert client.get("/v1/models").status_code == status


@pytest.mark.parametrize(
    "header", ["Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Real-IP", "Via"]
)
def test_proxied_request_needs_a_key_or_a_waiver(model_directory, header):
    def list_models(**settings):
        app = create_app(Settings(models=model_directory, **settings))
        headers = {header: "192.0.2.1", "Authorization": "Bearer sesame"}
        return TestClient(app, "http://127.0.0.1").get("/v1/models", headers=headers)

    assert list_models().status_code == 403
    assert header.lower() in list_models().json()["error"]["message"]
    assert list_models(api_key="sesame").status_code == 200
    assert list_models(allow_unauthenticated=True).status_code == 200


def test_proxied_websocket_needs_a_key(server):
    assert not can_open_websocket(server, additional_headers={"X-Forwarded-For": "192.0.2.1"})


def test_each_of_several_keys_is_accepted(model_directory):
    app = create_app(Settings(models=model_directory, api_key=iter(["first", "second\n"])))
    client = TestClient(app, "http://127.0.0.1")
    for key, status in {"first": 200, "second": 200, "third": 401, "": 401}.items():
        response = client.get("/v1/models", headers={"Authorization": f"Bearer {key}"})
        assert response.status_code == status


@pytest.mark.parametrize(
    ("name", "value"),
    [("api_key", []), ("api_key", ["a", ""]), ("api_key", [1]), ("allow_unauthenticated", "no")],
)
def test_invalid_access_settings_are_refused(name, value):
    with pytest.raises(LlamaError, match=name):
        Settings(**{name: value})


def test_app_can_be_mounted(start_server):
    http = start_server(wrap=lambda app: Starlette(routes=[Mount("/llm", app)]), api_key="k").http
    assert http.post("/llm/v1/completions", json=SHORT_REQUEST).status_code == 401
    assert http.get("/llm/v1/models").status_code == 401
    key = {"Authorization": "Bearer k"}
    assert http.post("/llm/v1/completions", json=SHORT_REQUEST, headers=key).status_code == 200
    assert "playground.js" in http.get("/llm/").text
    assert http.get("/llm/playground.js").status_code == 200


def test_model_name_cannot_escape_the_directory(start_server, tmp_path):
    (inside := tmp_path / "inside").mkdir()
    outside = write_tiny_model("llama", tmp_path / "outside.gguf")
    write_tiny_model("llama", inside / ".hidden.gguf")
    http = start_server(models=inside, default_model=None).http
    for name in ("../outside.gguf", str(outside), ".hidden.gguf", "a\0b", "x" * 5000, "."):
        assert http.post("/v1/completions", json=SHORT_REQUEST | {"model": name}).status_code == 404
    assert "no default model" in http.post("/v1/completions", json=SHORT_REQUEST).text


def test_www_serves_only_its_own_files(start_server, tmp_path):
    (www := tmp_path / "www").mkdir()
    (www / "index.html").write_text("mine")
    (www / ".env").write_text("secret")
    (tmp_path / "secret").write_text("secret")
    (www / "link").symlink_to(tmp_path / "secret")
    server = start_server(www=www)
    assert server.http.get("/").text == "mine"
    paths = ["/../secret", "/%2e%2e/secret", f"/{tmp_path}/secret", "/link", "/.env", "/a%00"]
    for path in [*paths, "/" + "x" * 5000, "/playground.js"]:
        connection = http.client.HTTPConnection(
            "127.0.0.1", server.port
        )  # does not normalize the path
        connection.request("GET", path)
        assert connection.getresponse().status == 404, path
        connection.close()
    assert server.http.get("/v1/completions").status_code == 405
    assert server.http.post("/v1/nothing").status_code == 404


def test_an_allowed_origin_gets_cors_headers(start_server):
    origin = "http://localhost:3000"
    http = start_server(allowed_origins=[origin], api_key="key").http
    preflight = {
        "Origin": origin,
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization, x-stainless-os",
    }
    responses = [
        http.options("/v1/completions", headers=preflight),
        http.get("/v1/models", headers={"Origin": origin, "X-Api-Key": "key"}),
        http.get("/v1/models", headers={"Origin": origin, "X-Api-Key": "wrong"}),
    ]
    assert [response.status_code for response in responses] == [200, 200, 401]
    assert {response.headers["Access-Control-Allow-Origin"] for response in responses} == {origin}
    refused = http.get(
        "/v1/models", headers={"Origin": "http://localhost:3001", "X-Api-Key": "key"}
    )
    assert (refused.status_code, "--allow-origin" in refused.text) == (403, True)
    assert "Access-Control-Allow-Origin" not in refused.headers
