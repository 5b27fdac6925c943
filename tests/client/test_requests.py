import socket

import pytest

from llama_cffi import ArgumentError, ClosedError, client
from llama_cffi.client import TextGenClient
from tests.client.responses import FINAL_EVENT, TOKEN_EVENT, format_events
from tests.forcing import encode_byte_tokens
from tests.server.harness import force_output, run_test_server
from tests.subprocesses import run_python

EVENT_STREAM_TYPE = "text/event-stream"


def test_the_client_works_with_the_real_server(tiny, monkeypatch, capsys):
    key = {"Authorization": "Bearer key"}
    with run_test_server(default_model=tiny(), api_key="key") as server:
        server.http.headers.update(key)
        model = server.get_model()
        force_output(monkeypatch, model, encode_byte_tokens("é!".encode()))
        with TextGenClient(server.url, headers=key, max_tokens=100) as text_client:
            for stream in (True, False):
                answer = text_client.ask(
                    full_prompt="one", max_new_tokens=9, prefix=">", stream=stream
                )
                assert answer == {
                    "response": "é!",
                    "numberOfTokensInPrompt": len(model.encode("one", add_special=True)),
                    "numberOfTokensInResponse": 4,
                }
                answer = text_client.ask_call(
                    full_prompt="é " * 500, stream=stream, include_logprobs=True
                )
                assert answer.prompt_tokens in range(96, 100)
                assert answer.tokens == [""]
                assert answer.logprobs[0] < 0
            assert capsys.readouterr().out == ">é>!"
            answer = text_client.ask_call(full_prompt="one", decoder_input_details=True)
            assert ("".join(answer.tokens), answer.logprobs[0]) == ("<s>oneé!</s>", None)
            with pytest.raises(client.ValidationError, match="top_p"):
                text_client.ask("Q", top_p=3)
        with pytest.raises(ClosedError):
            text_client.ask("Q")


def test_parameters_are_sent_under_their_own_names(ask):
    parameters = {"do_sample": True, "repetition_penalty": 1.2, "return_full_text": True, "seed": 0}
    parameters |= {"temperature": 0.5, "top_k": 3, "top_p": 0.4, "truncate": 5, "typical_p": 0.3}
    answer, request = ask({}, "Q", **parameters, watermark=True)
    assert request["parameters"].items() >= (parameters | {"watermark": True}).items()
    assert answer.prompt_tokens == 5


def test_a_server_with_comments_done_and_no_tokenize(ask, mock_server):
    mock_server.tokenize_status = 404
    text = ": ping\n\n" + format_events(TOKEN_EVENT, FINAL_EVENT) + "data: [DONE]\n\n"
    mock_server.handle_generate = lambda handler: handler.send_body(200, text, EVENT_STREAM_TYPE)
    answer, _ = ask({}, "Q", stream=True)
    assert (answer.response, answer.prompt_tokens) == ("aa", 7)


@pytest.mark.parametrize(
    ("status", "content", "error", "message"),
    [
        (429, {"error": "busy", "error_type": "overloaded"}, client.OverloadedError, "busy"),
        (424, {"error": "died"}, client.GenerationError, "died"),
        (502, "<h1>Bad\ngateway</h1>", client.ClientError, "HTTP 502: <h1>Bad gateway"),
        (200, "<html>", client.ProtocolError, "TGI"),
        (200, [], client.ProtocolError, "TGI"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_error_responses_raise(ask, mock_server, status, content, error, message, stream):
    mock_server.handle_generate = lambda handler: handler.send_body(status, content)
    with pytest.raises(error, match=message) as caught:
        ask({}, "Q", stream=stream)
    assert caught.value.status == (None if status == 200 else status)


@pytest.mark.parametrize(
    ("remainder", "headers", "error"),
    [
        (format_events({"error": "died", "error_type": "generation"}), {}, client.GenerationError),
        ("", {}, client.IncompleteGenerationError),
        ("", {"Content-Length": "9999"}, client.IncompleteGenerationError),
        ("data: {\n\n", {}, client.ProtocolError),
    ],
)
def test_failures_in_mid_stream(ask, mock_server, capsys, remainder, headers, error):
    mock_server.handle_generate = lambda handler: handler.send_body(
        200, format_events(TOKEN_EVENT) + remainder, EVENT_STREAM_TYPE, **headers
    )
    with pytest.raises(error):
        ask({}, "Q", stream=True)
    assert capsys.readouterr().out == "a"


@pytest.mark.parametrize("has_started", [False, True])
def test_timeouts(ask, mock_server, has_started):
    def stall(handler):
        if has_started:
            handler.send_body(200, format_events(TOKEN_EVENT), EVENT_STREAM_TYPE)
        handler.rfile.read()  # blocks until the client disconnects

    mock_server.handle_generate = stall
    with pytest.raises(client.RequestTimeoutError, match=r"0\.2 seconds"):
        ask({"timeout": 0.2}, "Q", stream=True)


def test_a_refused_connection_raises_without_the_password():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(client.UnreachableError) as caught:
            TextGenClient(f"http://me:secret@127.0.0.1:{reserved.getsockname()[1]}").ask("Q")
    assert "secret" not in str(caught.value)


def test_the_client_imports_no_native_code(mock_server):
    code = """
import sys
from llama_cffi.client import TextGenClient
TextGenClient(sys.argv[1]).ask("Q", stream=False)
print({"llama_cffi._native", "numpy", "cffi", "tokenizers"} & sys.modules.keys())
"""
    assert run_python(code, mock_server.url).strip() == "set()"


def test_a_malformed_header_is_not_quoted():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with (
            TextGenClient(url, headers={"Authorization": "Bearer secret\n"}) as client,
            pytest.raises(ArgumentError, match="one line") as caught,
        ):
            client.ask(full_prompt="a")
    assert "secret" not in str(caught.value)
    assert caught.value.__suppress_context__
