"""`serve` and `dev`, in subprocesses."""

import contextlib
import re
import signal
import socket
import subprocess
import sys

import httpx2
import pytest
from click.testing import CliRunner

from llama_cffi.cli import main
from llama_cffi.server import Settings
from tests.server.harness import wait_until


@contextlib.contextmanager
def launch_command(*arguments):
    command = [sys.executable, "-m", "llama_cffi.cli", *arguments, "--threads", "1"]
    with subprocess.Popen(
        [*command, "-l", "localhost:0"], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


def read_listening_port(process):
    return next(
        int(m[1]) for line in process.stderr if (m := re.search(r"serving on .*:(\d+)", line))
    )


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_sigterm_drains_and_no_prompt_is_logged(model_directory):
    body = {"prompt": "my secret", "max_tokens": 400, "n": 4, "ignore_eos": True, "stream": True}
    with launch_command("service", "-d", model_directory / "llama.gguf") as process:
        port = read_listening_port(process)
        with httpx2.Client(
            base_url=f"http://localhost:{port}", trust_env=False, timeout=60
        ) as http:
            assert http.post("/v1/completions", json=body | {"n": "my secret"}).status_code == 400
            with http.stream("POST", "/v1/completions", json=body) as response:
                process.send_signal(signal.SIGTERM)
                wait_until(lambda: not is_listening(port))
                text = response.read().decode()
        assert text.count('"finish_reason":"length"') == 4
        assert process.wait(30) == 0
        assert "secret" not in process.stderr.read()


def test_dev_restarts_when_a_file_changes(model_directory, tmp_path):
    with launch_command("dev", "-m", model_directory, "--watch", tmp_path) as process:
        read_listening_port(process)
        (tmp_path / "edited.py").write_text("")
        port = read_listening_port(process)
        assert httpx2.get(f"http://localhost:{port}/v1/models", trust_env=False).is_success
    wait_until(lambda: not is_listening(port))


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["-l", "0.0.0.0:0"], "pass --api-key"),
        (["-l", ":0"], "pass --api-key"),
        (["-l", "7272"], "HOST:PORT"),
        (["-l", "localhost:99999"], "HOST:PORT"),
        (["-l", "localhost:0", "-d", "missing"], "no such file"),
        (["--api-key", " "], "api_key is empty"),
        (["--allow-host", "llm.example:8080"], "without a scheme, port"),
        (["--allow-host", "*.example"], "without a scheme, port"),
        (["--allow-origin", "http://localhost:3000/"], "without a path"),
        (["--allow-origin", "*"], "pass --api-key"),
        (["--port", "0", "--alias", "gpt=missing"], "the models are: llama.gguf"),
        (["--port", "0", "--alias", "other=llama"], "already the name of a model"),
        (["--n-ctx", "0"], "n_ctx must be at least"),
    ],
)
def test_invalid_arguments(model_directory, arguments, reason):
    result = CliRunner().invoke(main, ["serve", "-m", str(model_directory), *arguments])
    assert result.exit_code == 1
    assert reason in result.output


@pytest.fixture
def parse_flags(monkeypatch):
    """`parse_flags(*arguments)` returns what `serve` passes to `run_server`."""
    calls = []
    monkeypatch.setattr("llama_cffi.server.runner.run_server", lambda *call: calls.append(call))

    def parse_flags(*arguments, **environment):
        result = CliRunner().invoke(main, ["serve", *map(str, arguments)], env=environment)
        assert result.exit_code == 0, result.output
        return calls.pop()

    return parse_flags


def test_every_flag_reaches_the_server(parse_flags, model_directory, tmp_path):
    flags = """-l [::1]:5 -d llama --api-key a --api-key b --allow-unauthenticated --allow-host h
        --allow-embedding-token-ids --memory-budget 2 --max-requests 3 --max-body 4 --drain 6
        --parallel 7 --n-ctx 8 --gpu-layers 0"""
    expected = Settings(
        models=model_directory,
        default_model="llama",
        www=tmp_path,
        load_options={"parallel": 7, "n_ctx": 8, "gpu_layers": 0},
        memory_budget=2 * 2**20,
        api_key=("a", "b"),
        allow_unauthenticated=True,
        allowed_hosts=("h",),
        allow_embedding_token_ids=True,
        max_requests=3,
        max_body_bytes=4 * 2**20,
    )
    arguments = ["-m", model_directory, "-w", tmp_path, *flags.split()]
    assert parse_flags(*arguments) == (expected, "[::1]:5", 6)


def test_model_and_cache_flags(parse_flags, model_directory, tmp_path):
    (template := tmp_path / "chat.jinja").write_text("{{ messages }}")
    (model_options := tmp_path / "models.toml").write_text("[llama]\nn_ctx = 64\n")
    path = str(model_directory / "llama.gguf")
    flags = """--port 9 --alias gpt=llama --allow-origin http://localhost:3000 --kv-cache-tokens 512
        --prefix-cache-bytes 0 --prefix-cache-directory cache --prefix-cache-directory-bytes 2GiB"""
    expected = Settings(
        default_model=path,
        aliases={"gpt": "llama"},
        allowed_origins=["http://localhost:3000"],
        model_options={"llama": {"n_ctx": 64}},
        load_options={
            "chat_template": "{{ messages }}",
            "kv_cache_tokens": 512,
            "prefix_cache_bytes": 0,
            "prefix_cache_directory": "cache",
            "prefix_cache_directory_bytes": 2**31,
        },
    )
    arguments = ["-m", path, "--chat-template", template, "--model-options", model_options]
    assert parse_flags(*arguments, *flags.split()) == (expected, "localhost:9", 30)


def test_api_key_variable_has_one_key_per_line(parse_flags):
    settings, *_ = parse_flags(LLAMA_CFFI_API_KEY="open sesame\nsecond\n")
    assert settings.api_keys == ("open sesame", "second")


def test_port_in_use(server, model_directory):
    arguments = ["serve", "-m", str(model_directory), "-l", f"127.0.0.1:{server.port}"]
    assert "already in use" in CliRunner().invoke(main, arguments).output


def test_missing_server_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "llama_cffi.server.runner")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "pip install '.[server]'" in CliRunner().invoke(main, ["serve"]).output
