"""The default model is downloaded and converted once, atomically."""

import signal
import socket
import subprocess
import sys

import pytest
from huggingface_hub import hf_hub_download

from llama_cffi import DownloadError, sources
from llama_cffi.sources.convert import convert_checkpoint
from llama_cffi.sources.remote import DEFAULT_MODEL
from tests.sources.servers import list_downloads

NAME = "SmolLM2-360M-Instruct"
RESOLVE = "import sys; from llama_cffi import sources; sources.resolve(None); print(*sys.modules)"
KILL_MID_CONVERSION = """
import itertools, signal, gguf
calls, quantize = itertools.count(), gguf.quantize
gguf.quantize = lambda *a: signal.raise_signal(9) if next(calls) == 5 else quantize(*a)
"""


@pytest.fixture
def expected_bytes(checkpoint_files, hub, tmp_path):
    """Serve a tiny checkpoint as the default model, and return the expected GGUF bytes."""
    hub.repo = DEFAULT_MODEL.repo
    hub.files |= checkpoint_files
    for name, content in checkpoint_files.items():
        (tmp_path / name).write_bytes(content)
    convert_checkpoint(tmp_path, tmp_path / "expected", "Q8_0", name=NAME)
    return (tmp_path / "expected").read_bytes()


def run_child(code):
    return subprocess.run([sys.executable, "-B", "-c", code], capture_output=True, text=True)


def test_first_use_converts_without_pytorch_or_warnings(hub, expected_bytes):
    child = run_child(RESOLVE)
    assert child.stderr == f"Downloading {DEFAULT_MODEL.name}\n"
    assert not {"torch", "transformers"} & set(child.stdout.split())
    (model,) = sources.cached()
    assert (model.name, model.path.name) == (f"hf:HuggingFaceTB/{NAME}", f"{NAME}-Q8_0.gguf")
    assert model.path.read_bytes() == expected_bytes
    hub.requests.clear()
    assert (sources.resolve(None).path, hub.requests) == (model.path, [])


def test_interrupt_leaves_no_files(expected_bytes, cache, monkeypatch):
    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("gguf.quantize", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        sources.resolve(None)
    assert list(cache.glob("[0-9a-f]" * 16 + "/*")) == []


def test_killed_conversion_is_recovered(hub, expected_bytes, cache):
    assert run_child(KILL_MID_CONVERSION + RESOLVE).returncode == -signal.SIGKILL
    assert (sources.cached(), list(cache.rglob("*.gguf"))) == ([], [])
    assert sources.resolve(None).path.read_bytes() == expected_bytes
    assert list_downloads(hub).count("model.safetensors") == 1
    assert list(cache.rglob("partial")) == []


def test_full_disk_leaves_no_model(hub, expected_bytes):
    def run_with_file_size_limit(size):
        limit = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({size}, {size}))\n"
        assert "cannot store the model (File too large)" in run_child(limit + RESOLVE).stderr
        assert sources.cached() == []

    run_with_file_size_limit(20_000)  # smaller than the download
    for name in hub.files:
        hf_hub_download(hub.repo, name)
    run_with_file_size_limit(len(expected_bytes) - 1)


def test_connection_error_is_one_line(hub, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", endpoint)
        with pytest.raises(DownloadError, match=r"^cannot download hf:.*check the connection.*$"):
            sources.resolve(None)


def test_unusable_cache_error_names_the_variable(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("LLAMA_CFFI_CACHE", str(tmp_path / "file"))
    with pytest.raises(DownloadError, match="set LLAMA_CFFI_CACHE"):
        sources.resolve(None)
