import contextlib
import functools
from pathlib import Path

import pytest

from llama_cffi import Model, Tokenizer
from llama_cffi.chat import template_workers
from llama_cffi.chat.options import ResolvedChatOptions
from llama_cffi.chat.prompt_builder import ChatPromptBuilder
from llama_cffi.isolation import WorkerProcess
from tests.chat.formats import (
    HELLO_MESSAGES,
    QWEN3,
    TEMPLATE_NAMES,
    find_markers,
    read_template,
    write_model_with_markers,
)
from tests.chat.shared_worker import SharedWorkerHandle


@pytest.fixture(scope="package")
def shared_worker():
    with WorkerProcess(Path(__file__).with_name("shared_worker.py")) as worker:
        yield worker


@pytest.fixture(autouse=True)
def use_shared_worker(shared_worker, monkeypatch):
    monkeypatch.setattr(
        template_workers, "WorkerProcess", lambda job: SharedWorkerHandle(shared_worker)
    )


@pytest.fixture(scope="package")
def load_template_model(tmp_path_factory):
    """A function that loads a tiny model with the named llama.cpp template."""
    directory = tmp_path_factory.mktemp("template_models")
    with contextlib.ExitStack() as models:

        @functools.cache
        def load(name):
            metadata = {"tokenizer.chat_template": read_template(name)}
            path = write_model_with_markers(
                find_markers(name), directory / f"{name}.gguf", **metadata
            )
            return models.enter_context(Model(path, threads=1, n_ctx=16384))

        yield load


@pytest.fixture(scope="package")
def all_markers_tokenizer(tmp_path_factory):
    path = tmp_path_factory.mktemp("all_markers") / "model.gguf"
    with Tokenizer(write_model_with_markers(find_markers(*TEMPLATE_NAMES), path)) as tokenizer:
        yield tokenizer


# Text-to-speech templates accept no conversation.
@pytest.fixture(scope="package", params=[n for n in TEMPLATE_NAMES if not n.endswith("-tts")])
def template_name(request):
    return request.param


@pytest.fixture(scope="package")
def chat_prompt_builder(all_markers_tokenizer, template_name):
    builder = ChatPromptBuilder(read_template(template_name), all_markers_tokenizer)
    yield builder
    builder.close()


class StubProjector:
    """Tokenizes media as its own description."""

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer

    def tokenize_media(self, media, modality, cache_salt):
        return self.tokenizer.encode(f"{cache_salt or ''}[{modality} {media!r}]")


@pytest.fixture(scope="package")
def render_conversation(all_markers_tokenizer):
    """A function that renders `history`, by default one user message, followed by `messages`."""

    @functools.cache
    def get_builder(template):
        projector = StubProjector(all_markers_tokenizer)
        return ChatPromptBuilder(read_template(template), all_markers_tokenizer, projector)

    def render(*messages, template=QWEN3, history=HELLO_MESSAGES, **options):
        resolved = ResolvedChatOptions(options)
        return get_builder(template).render_conversation([*history, *messages], resolved)

    return render


@pytest.fixture
def render_prompt(render_conversation, all_markers_tokenizer):
    """Like `render_conversation`, but the function returns the prompt's text."""
    return lambda *messages, **options: all_markers_tokenizer.decode(
        render_conversation(*messages, **options).prompt
    )
