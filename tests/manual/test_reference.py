"""The API reference matches its generator's output, and lists every public name."""

import re
from importlib import import_module
from importlib.util import find_spec

import griffe
import pytest

from docs import stubs, write_reference
from llama_cffi import Tokenizer

PAGE = write_reference.PAGE.read_text("utf-8")


def get_entry(name):
    return re.search(rf"^### {name}\n(.*?)^##", PAGE, re.M | re.S)[1]


def test_reference_is_up_to_date():
    assert write_reference.render_page().splitlines() == PAGE.splitlines(), "run `make reference`"


@pytest.mark.parametrize("module", write_reference.MODULES)
def test_reference_lists_each_export(module):
    if module == "llama_cffi.ray":  # Ray takes seconds to import, and has no build for Python 3.15
        names = stubs.load_package()["ray"].exports
    else:
        names = import_module(module).__all__
    listed = re.findall(r"^### (\w+)$|^ *- `(?:[\w.]+\.)?(\w+Error)`", PAGE, re.M)
    assert set(map(str, names)) - {heading or error for heading, error in listed} == set()


def test_reference_lists_each_module_that_the_manual_imports():
    pages = "".join(page.read_text("utf-8") for page in write_reference.PAGE.parent.glob("*.md"))
    for module, names in re.findall(r"^from (llama_cffi[\w.]*) import (.*)", pages, re.M):
        for name in names.split(", "):
            is_module = module == "llama_cffi" and find_spec(f"{module}.{name}")
            shown = rf"^## llama_cffi\.{name}$" if is_module else rf"^### {name}$|`{name}`"
            assert re.search(shown, PAGE, re.M), f"{module}.{name}"


def test_reference_lists_each_attribute_of_a_live_object(model):
    context = model.context()
    objects = [model, model.tokenizer, context, context.sequence(), model.stream("a", max_tokens=0)]
    for instance in objects:
        shown = re.findall(
            r"^    (?:async )?(?:def )?(\w+)", get_entry(type(instance).__name__), re.M
        )
        public = {name for name in dir(instance) if not name.startswith("_")}
        internal = {"from_native_model"} if isinstance(instance, Tokenizer) else set()
        assert public - set(shown) == internal


@pytest.mark.parametrize(
    "declaration",
    [
        "type Item[T: int = bool, *Ts, **P] = list[T] | None",
        "def Item[T: (int, str)](value: T) -> T: ...",
        "class Item[T](list[T]):\n    def get[U](self, default: U) -> T | U: ...",
    ],
)
def test_stubs_show_type_aliases_and_type_parameters(declaration):
    with griffe.temporary_visited_module(declaration, module_name=stubs.PACKAGE) as package:
        assert stubs.format_stub(package["Item"], set()) == declaration
        assert stubs.list_referenced_types(package["Item"], set()) == []
