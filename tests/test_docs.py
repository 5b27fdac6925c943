"""The examples, and every Python block in the README and the docs, run as written."""

import re
import runpy
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

from llama_cffi import Model
from tests import models
from tests.subprocesses import PROJECT_ROOT

PAGES = [
    PROJECT_ROOT / "README.md",
    PROJECT_ROOT / "CHANGELOG.md",
    *sorted((PROJECT_ROOT / "docs").glob("*.md")),
]

# A pattern that each example's output must match.
EXAMPLES = {
    "beam_search.py": r"\A *-\d+\.\d+ 'The capital of France is Paris",
    "custom_sampler.py": r"\A[^eE]{30,}\Z",
    "guidance.py": r"delicious|amazing|excellent|incredible|exceptional|superb|fantastic",
    "tokenizer_property_test.py": r"All properties hold",
}


# The files that the docs use, each with a function that creates it.
FILES = {
    "model.gguf": lambda path: path.symlink_to(
        models.get_converted_model(models.SMOL_135M, "q8_0")
    ),
    "embedder.gguf": lambda path: path.symlink_to(models.get_embedding_model()),
    "reranker.gguf": lambda path: path.symlink_to(models.get_reranker_model()),
    "vision.gguf": lambda path: path.symlink_to(models.get_vision_model()),
    "projector.gguf": lambda path: path.symlink_to(models.get_small_vision_projector()),
    "photo.jpg": models.write_photo,
    "text.txt": lambda path: path.write_text("Once upon a time"),
    "tokenizer.json": lambda path: shutil.copy(
        models.get_checkpoint(models.SMOL_135M) / path.name, path
    ),
}


def create_referenced_files(code, directory):
    for name, create_file in FILES.items():
        if name in code:
            create_file(directory / name)


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """A temporary working directory. Models that a page leaves open are closed afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("llama_cffi._native.params.count_usable_cpus", lambda: 1)
    opened_models, initialize = [], Model.__init__

    def initialize_and_record(model, *arguments, **options):
        initialize(model, *arguments, **options)
        opened_models.append(model)

    monkeypatch.setattr(Model, "__init__", initialize_and_record)
    yield tmp_path
    for model in opened_models:
        model.close()


def extract_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text("utf-8"), re.M | re.S)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if extract_code_blocks(p, "python")], ids=lambda p: p.name
)
def test_python_blocks(page, scratch):
    code = "\n".join(extract_code_blocks(page, "python"))
    create_referenced_files(code, scratch)
    exec(compile(code, page.name, "exec"), {"__name__": "__main__"})


def extract_commands(page):
    """Return the commands that terminate and download nothing. The others are tested elsewhere."""
    lines = "".join(extract_code_blocks(page, "sh")).splitlines()
    return [
        line for line in lines if re.match(r"llama-cffi (?!serve|service|dev|pull|rm|chat)", line)
    ]


@pytest.mark.parametrize("page", list(filter(extract_commands, PAGES)), ids=lambda page: page.name)
def test_commands(page, scratch):
    script = "\n".join(extract_commands(page))
    create_referenced_files(script, scratch)
    shell = ["sh", "-ec", f'PATH="{Path(sys.executable).parent}:$PATH"\n{script}']
    process = subprocess.run(shell, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def strip_code_blocks(page):
    return re.sub(r"^```.*?^```$", "", page.read_text("utf-8"), flags=re.M | re.S)


def list_anchors(page):
    """Return the anchors that a Git host generates for the page's headings."""
    headings = re.findall(r"^#+ (.*)", re.sub(r"\]\(.*?\)", "", strip_code_blocks(page)), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    linked_anchors = defaultdict(set)
    for target, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", strip_code_blocks(page)
    ):
        linked_anchors[page.parent / (target or page.name)].update([anchor] if anchor else [])
    assert [target for target in linked_anchors if not target.exists()] == []
    for target in filter(linked_anchors.get, linked_anchors):
        assert linked_anchors[target] - list_anchors(target) == set(), target


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"{page.name})" not in readme] == []


@pytest.mark.parametrize(
    "path", sorted((PROJECT_ROOT / "examples").glob("*.py")), ids=lambda p: p.name
)
def test_examples(path, scratch, monkeypatch, capsys):
    create_referenced_files("model.gguf", scratch)
    monkeypatch.setattr(sys, "argv", [path.name, "model.gguf"])
    runpy.run_path(str(path), run_name="__main__")
    assert re.search(EXAMPLES[path.name], capsys.readouterr().out)
    source = path.read_text("utf-8")
    assert len(source.splitlines()) < 50
    assert not re.search(r"\._[a-z]", source)
