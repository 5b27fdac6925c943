"""Every name in the llama_cffi column of the llama-cpp-python migration page exists."""

import ast
import inspect
import re
from annotationlib import Format

import pytest

import llama_cffi
from llama_cffi import native, server
from llama_cffi.chat import ChatOptions
from llama_cffi.cli import main
from llama_cffi.embeddings import EmbedOptions
from llama_cffi.engine.input_processor import GenerateOptions
from llama_cffi.options import LoadOptions
from tests.subprocesses import PROJECT_ROOT

UNPACKED_OPTIONS = {
    f"Unpack[{options.__name__}]": options.__annotations__
    for options in (LoadOptions, GenerateOptions, ChatOptions, EmbedOptions)
}


def extract_code_spans(pattern):
    page = (PROJECT_ROOT / "docs/from-llama-cpp-python.md").read_text("utf-8")
    tables = re.findall(r"\| llama_cffi \|\n((?:\|.*\n)+)", page)
    cells = [row.split("|")[-2] for table in tables for row in table.splitlines()]
    spans = [span for cell in cells for span in re.findall(r"`(.*?)`", cell)]
    matching_spans = [span for span in spans if re.match(pattern, span)]
    assert matching_spans
    return matching_spans


@pytest.fixture
def namespace(load, tiny):
    model = load(tiny(), chat_template="{% for m in messages %}{{ m.content }}{% endfor %}")
    context = model.context()
    sequence = context.sequence()
    sequence.extend([5])
    return {
        **{name: getattr(llama_cffi, name) for name in llama_cffi.__all__},
        "model": model,
        "context": context,
        "sequence": sequence,
        "out": model.generate("a", max_tokens=1),
        "chunk": next(model.stream("a", max_tokens=1)),
        "reply": model.chat([{"role": "user", "content": "a"}], max_tokens=1),
        "server": server,
        "ffi": native.ffi,
        "lib": native.lib,
    }


def list_keywords(function):
    parameters = inspect.signature(function, annotation_format=Format.STRING).parameters
    unpacked = (
        UNPACKED_OPTIONS.get(str(parameter.annotation), ()) for parameter in parameters.values()
    )
    return set(parameters).union(*unpacked)


def test_attributes_and_keywords(namespace):
    for span in extract_code_spans(r"(?![A-Z_]+\b|/|llama-cffi |logging$)"):
        tree = ast.parse(span, mode="eval").body
        eval(ast.unparse(tree.func if isinstance(tree, ast.Call) else tree), namespace)
        for call in ast.walk(tree):
            if isinstance(call, ast.Call):
                function = eval(ast.unparse(call.func), namespace)
                for keyword in call.keywords:
                    assert keyword.arg in list_keywords(function), span


def test_commands_and_flags():
    for span in extract_code_spans("llama-cffi "):
        flags = {
            flag for parameter in main.commands[span.split()[1]].params for flag in parameter.opts
        }
        assert set(re.findall(r"--[\w-]+", span)) <= flags


def test_routes(tiny):
    routes = server.create_app(server.Settings(default_model=tiny())).openapi()["paths"]
    assert set(extract_code_spans("/")) <= set(routes)


def test_build_variables():
    source = "".join(
        path.read_text("utf-8") for path in (PROJECT_ROOT / "build_support").glob("*.py")
    )
    for span in extract_code_spans(r"[A-Z_]+\b"):
        assert f'"{span.partition("=")[0]}"' in source
