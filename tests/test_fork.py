"""A fork while another thread makes the first call of its kind, which imports modules."""

import os

import pytest

from tests.chat.formats import QWEN3, find_markers, read_template, write_model_with_markers
from tests.models import write_photo, write_tiny_projector
from tests.subprocesses import run_python

# Prints each module that is imported while a fork could proceed.
REPORT_UNLOCKED_IMPORTS = """
import re, sys
from pathlib import Path
from llama_cffi import Model, quantize, sources
from llama_cffi.platforms.threads import lazy_import_lock

class ImportReporter:
    def find_spec(self, name, *_):
        if not lazy_import_lock._is_owned():
            print(name)

path, projector, photo = map(Path, sys.argv[1:])
sys.meta_path.insert(0, ImportReporter())
sources.inspect(path)
quantize(path.read_bytes(), path.with_name("quantized.gguf"), "q8_0", threads=1)
model = Model(path, mmproj=projector, threads=1, n_ctx=2048)
model.tokenizer.encode_batch(["one two " * 40_000] * 2, threads=2)
model.tokenizer.encode_with_offsets("one")
model.embed("a", pooling="mean")
for options in (
    {"schema": {"type": "boolean"}},
    {"regex": "a"},
    {"grammar": 'root ::= "a"'},
    {"stop": re.compile("a+"), "logprobs": 1},
):
    model.generate("a", max_tokens=2, **options)
content = [{"type": "image", "data": photo}]
tool = {"type": "function", "function": {"name": "run", "parameters": {"type": "object"}}}
model.chat([{"role": "user", "content": content}], tools=[tool], max_tokens=1)
sequence = model.context().sequence()
sequence.extend([5])
sequence.save(path.with_name("sequence.state"))
del sys.meta_path[0]
"""


def test_a_fork_waits_for_every_lazy_import(tmp_path):
    """A child that is forked during an import deadlocks when it imports the same module."""
    metadata = {"tokenizer.chat_template": read_template(QWEN3)}
    write_model_with_markers(find_markers(QWEN3), path := tmp_path / "model.gguf", **metadata)
    projector = write_tiny_projector("gemma3", tmp_path / "projector.gguf")
    photo = write_photo(tmp_path / "photo.jpg")
    assert run_python(REPORT_UNLOCKED_IMPORTS, path, projector, photo).split() == []


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_an_import_can_create_a_logger_while_a_fork_waits():
    code = """
        import os, signal, threading, warnings
        from llama_cffi.platforms.threads import lazy_import_lock
        import logging

        def import_module():
            with lazy_import_lock:
                import_started.set()
                fork_started.wait()
                logging.getLogger("module")

        warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
        signal.alarm(30)
        import_started, fork_started = threading.Event(), threading.Event()
        os.register_at_fork(before=lambda: threading.Timer(0.05, fork_started.set).start())
        threading.Thread(target=import_module).start()
        import_started.wait()
        if not os.fork():
            os._exit(0)
        print(os.wait()[1])
    """
    assert run_python(code) == "0"
