import signal
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
from click.testing import CliRunner

from build_support.source import PIN
from llama_cffi import Sampling
from llama_cffi.cli import main
from llama_cffi.cli.options import read_input_text
from llama_cffi.cli.predict import predict
from tests.forcing import encode_byte_tokens

COMMAND = str(Path(sys.executable).with_name("llama-cffi"))


def run_cli(*arguments, stdin=None):
    return CliRunner().invoke(main, list(map(str, arguments)), input=stdin)


def test_the_installed_command_streams_from_the_default_model():
    arguments = ["predict", "--temperature=0", "--threads=1", "-n4", "The", "capital of France is"]
    process = subprocess.run([COMMAND, *arguments], capture_output=True, text=True, check=True)
    assert process.stdout.startswith(" Paris")


def test_predict_matches_the_library(model):
    sampling = Sampling(seed=3, temperature=1.2, top_k=9, repeat_penalty=1.3, logit_bias={70: 4})
    expected = model.generate("one\ntwo", sampling, max_tokens=20, stop="zz").text + "\n"
    flags = "--seed 3 --temperature 1.2 --top-k 9 --repeat-penalty 1.3 --logit-bias 70 4"
    command = ["predict", "-m", model.path, "--threads=1", "-n20", "--stop=zz", *flags.split()]
    assert run_cli(*command, "one\ntwo").stdout_bytes.decode() == expected
    for stdin in (b"one\ntwo", b"one\r\ntwo", b"\xef\xbb\xbfone\ntwo"):
        assert run_cli(*command, stdin=stdin).stdout_bytes.decode() == expected


def test_predict_joins_its_arguments_and_standard_input(model):
    command = ["predict", "-m", model.path, "--threads=1", "-n8", "--temperature=0", "Summarize:"]
    expected = model.generate("Summarize:\ntext\n", Sampling(temperature=0), max_tokens=8).text
    assert run_cli(*command, stdin="text\n").stdout_bytes.decode() == expected + "\n"
    assert run_cli(*command).stdout_bytes.decode() != expected + "\n"


def test_encode_and_decode_join_their_arguments_and_standard_input(model):
    tokens = model.encode("one two\nthree")
    output = run_cli("encode", "-m", model.path, "one", "two", stdin="three").stdout
    assert output.split() == list(map(str, tokens))
    rest = " ".join(map(str, tokens[1:]))
    assert run_cli("decode", "-m", model.path, tokens[0], stdin=rest).stdout == "one two\nthree\n"


def test_chat_accepts_every_line_ending(tiny, tmp_path):
    (template := tmp_path / "template.jinja").write_text(
        "{% for message in messages %}{{ message.content }}{% endfor %}"
    )
    command = ["chat", "-m", tiny(), "--threads=1", "--chat-template", template, "-n1"]
    command += ["--logit-bias", encode_byte_tokens(b"!")[0], 99]
    assert run_cli(*command, stdin=b"\xef\xbb\xbf\none\rtwo\r\nthree\n").stdout == "!\n" * 3
    assert "not UTF-8" in run_cli(*command, stdin=b"\xe9\n").stderr


def test_a_closed_standard_input_is_not_read(monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    assert read_input_text(["one", "two"]) == "one two"


@pytest.mark.parametrize("command", ["predict", "chat"])
def test_output_truncated_by_the_context_length_is_reported(tiny, tmp_path, command):
    (template := tmp_path / "template.jinja").write_text("{{ messages[-1].content }}")
    arguments = [command, "-m", tiny(), "--threads=1", "--n-ctx=32", "--logit-bias", 70, 99]
    arguments += ["--chat-template", template] if command == "chat" else []
    assert "the context is full at 32 tokens" in run_cli(*arguments, stdin="one").stderr
    result = run_cli(*arguments, "--max-tokens=4", stdin="one")
    assert (result.exit_code, result.stderr) == (0, "")


def test_every_sampling_setting_has_a_flag():
    settings = {field.name for field in fields(Sampling)} - {"processors"}
    assert settings <= {parameter.name for parameter in predict.params}


def test_info_describes_the_build_and_the_model(tiny):
    plain, with_model = run_cli("info").stdout, run_cli("info", "-m", tiny()).stdout
    for expected in (PIN["commit"], "backend", "device", "CPU : "):
        assert expected in plain
    assert "llama.block_count" in with_model
    assert "llama.block_count" not in plain


@pytest.mark.parametrize(
    ("arguments", "stdin", "message"),
    [
        (["predict", "-m", "missing.gguf", "x"], None, "no such file"),
        (["predict", "--top-p", "2", "x"], None, "top_p must be at most 1"),
        (["predict", "--seed", "x", "x"], None, "'x' is not a valid integer"),
        (["predict"], b"\xff\xfea\0", "not UTF-8"),
        (["info", "-m", __file__], None, "not a GGUF file"),
        (["predcit"], None, "No such command"),
    ],
)
def test_errors_are_one_line(arguments, stdin, message):
    result = run_cli(*arguments, stdin=stdin)
    assert (result.exit_code > 0, result.stdout) == (True, "")
    (line,) = result.stderr.splitlines()
    assert message in line


@pytest.mark.parametrize("cause", ["Ctrl-C", "closed pipe"])
def test_an_interrupted_command_exits_without_a_traceback(smol_path, cause):
    command = [
        COMMAND,
        "predict",
        "-m",
        smol_path,
        "--threads=1",
        "--logit-bias",
        "2",
        "-inf",
        "Hi",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.read(1)
        if cause == "Ctrl-C":
            child.send_signal(signal.SIGINT)
        else:
            child.stdout.close()
        assert child.wait(60) == (130 if cause == "Ctrl-C" else 1)
        assert child.stderr.read() == b""
