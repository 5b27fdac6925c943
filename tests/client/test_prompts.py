import sys

import pytest

from llama_cffi import ArgumentError, LlamaError, TemplateError
from llama_cffi.client import TextGenClient
from tests.subprocesses import run_python

HISTORY = [{"role": "user", "content": "Hi"}, {"role": "bot", "content": "$1"}]
FORMATTED_HISTORY = "user:\n\nHi\n\nbot:\n\n$1\n\n"
INSTRUCTION = "### Instruction:\n\nQ\n\n### Response:"
TEMPLATES = {"qa": "$context|$question|${tone}é", "plain": "Hello. "}


@pytest.mark.parametrize(
    ("arguments", "prompt"),
    [
        ({}, INSTRUCTION),
        (
            {"context": "It is $5. ", "history": HISTORY},
            f"It is $5. {FORMATTED_HISTORY}{INSTRUCTION}",
        ),
        ({"context": "$5 $x $question", "history": HISTORY}, "user:Hi\nbot:$1\n$5 $x Q"),
        ({"template_name": "qa", "context": "$question", "tone": 1}, "$question|Q|1é"),
        ({"context": "$$x$$ "}, f"$$x$$ {INSTRUCTION}"),
        (
            {"history": [{**message, "tool_calls": None} for message in HISTORY]},
            FORMATTED_HISTORY + INSTRUCTION,
        ),
        ({"template_name": "plain", "context": "C"}, f"Hello. C{INSTRUCTION}"),
        ({"question": None, "full_prompt": "$question\0", "context": ""}, "$question\0"),
        ({"question": None, "full_prompt": HISTORY}, FORMATTED_HISTORY),
    ],
)
def test_prompt_formats(ask, arguments, prompt):
    answer, request = ask({"template": TEMPLATES}, **{"question": "Q", **arguments})
    assert (request["inputs"], answer.warning) == (prompt, None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"template_name": "no_question", "context": "C"}, r"no \$question"),
        ({"context": "Be $tone.", "tone": "brief"}, r"no \$question"),
        ({"template_name": "no_context", "context": "C"}, r"no \$context"),
        ({"temprature": 0.5}, "temprature is not a parameter of ask_call"),
        ({"template_name": "no_context", "max_tokens": 0}, "max_tokens is not a parameter"),
        ({"history": [{**HISTORY[0], "images": ["a.png"]}]}, r"history\[0\] has the key 'images'"),
        ({"full_prompt": "P"}, "question cannot be combined with full_prompt"),
        ({"question": None, "full_prompt": "P", "history": HISTORY}, "history cannot be combined"),
        ({"question": None, "full_prompt": "P", "stop": ["."]}, "stop cannot be combined"),
    ],
)
def test_an_argument_that_would_be_dropped_raises(ask, mock_server, arguments, message):
    templates = {"no_question": "Summarize $context", "no_context": "$question"}
    with pytest.raises(LlamaError, match=message):
        ask({"template": templates}, **{"question": "Q", **arguments})
    assert mock_server.requests == []


def test_falling_back_to_the_default_template_is_reported(ask, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)  # so that "m" is not downloaded
    options = {"template": {"m.default.nocontext": "$question?"}, "model_name": "m"}
    answer, request = ask(options, "Q", template_name="typo")
    assert (request["inputs"], "'typo'" in answer.warning) == ("Q?", True)
    assert ask(options, "Q")[0].warning is None


def test_a_failed_write_keeps_the_template_file(tmp_path):
    (path := tmp_path / "templates.json").write_text(original := '{"a": "$question"}')
    code = """
import resource, sys
from llama_cffi import TemplateError
from llama_cffi.client import TextGenClient

client = TextGenClient("http://127.0.0.1", sys.argv[1])
client.add_template("large", "x" * 1000)
resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
try:
    client.write_templates()
except TemplateError as error:
    print(error)
"""
    assert "File too large" in run_python(code, path)
    assert (path.read_text(), list(tmp_path.iterdir())) == (original, [path])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"question": "Q", "template_name": "qa"}, TemplateError, "tone"),
        ({"question": "Q", "template_name": "nope"}, TemplateError, "qa, plain"),
        ({"question": "Q", "history": [{"role": "user"}]}, ArgumentError, r"history\[0\]"),
        ({"question": "\ud800"}, ArgumentError, "surrogate"),
        ({}, ArgumentError, "question"),
    ],
)
def test_invalid_arguments_raise(ask, arguments, error, message):
    with pytest.raises(error, match=message):
        ask({"template": TEMPLATES}, **arguments)


def test_lookup_order_and_files(mock_server, tmp_path):
    client = TextGenClient(mock_server.url, model_name="m")
    assert client.get_template("t") is None
    for name in ("m.default.nocontext", "m.default.context", "t"):
        client.add_template(name, f"{name} é $x")
        assert client.fill_template("t", x=1) == (f"{name} é 1", True)
    client.write_templates(path := tmp_path / "templates.json")
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes())
    assert TextGenClient(mock_server.url, path).templates == client.templates
    for text in ("[]", "{", '{"a": "1", "a": "2"}'):
        path.write_text(text)
        with pytest.raises(TemplateError, match=r"templates\.json"):
            TextGenClient(mock_server.url, path)


@pytest.mark.parametrize(
    ("limits", "expected_prompt", "max_new_tokens", "warning_count"),
    [
        ({}, "abcéxyz", 1000, 0),
        ({"max_tokens": 2000}, "abcéxyz", 1000, 0),
        ({"max_tokens": 100}, "abcéxyz", 86, 1),
        ({"max_input_tokens": 6}, "éxyz", 1000, 1),
        ({"max_input_tokens": 5, "max_tokens": 100}, "xyz", 91, 2),
        ({"max_tokens": 4}, "yz", 1, 2),
    ],
)
def test_token_limits(ask, limits, expected_prompt, max_new_tokens, warning_count):
    answer, request = ask(limits, full_prompt="abcéxyz")
    assert (request["inputs"], request["parameters"]["max_new_tokens"]) == (
        expected_prompt,
        max_new_tokens,
    )
    assert answer.prompt_tokens == len(expected_prompt.encode()) + 1
    assert (answer.warning or "").count(".") == warning_count
