"""Schemathesis on the OpenAPI document, which covers every protocol."""

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode

from llama_cffi.server.app import PROTOCOLS
from tests.server.harness import run_test_server

EXAMPLE_COUNT = 10
OPERATIONS = [
    (route.path, method)
    for protocol in PROTOCOLS
    for route in protocol.router.routes
    for method in getattr(route, "methods", ())
    if route.include_in_schema
]


@pytest.fixture(scope="module")
def server_and_schema(model_directory):
    """The context is short, since a request may generate until it is full."""
    with run_test_server(
        models=model_directory, default_model="llama", load_options={"n_ctx": 96}
    ) as server:
        schema = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())
        yield server, schema


@pytest.mark.parametrize(("path", "method"), OPERATIONS)
def test_no_server_error(server_and_schema, path, method, caplog):
    server, schema = server_and_schema
    operation = schema[path][method]
    modes = GenerationMode if method == "POST" else [GenerationMode.POSITIVE]
    cases = st.one_of([operation.as_strategy(generation_mode=mode) for mode in modes])

    @given(cases)
    @settings(
        max_examples=EXAMPLE_COUNT, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
    )
    def check_case(case):
        if isinstance(case.body, dict):
            case.body.pop("model", None)  # a random name would always get a 404
        response = case.call(base_url=server.url, proxies={"http": ""})
        assert response.status_code < 500, (case.body, response.text)

    check_case()
    assert "unexpected" not in caplog.text  # catches failures in mid-stream
