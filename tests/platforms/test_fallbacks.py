"""The portable parts of the macOS and Windows code paths, run on Linux."""

import io
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from llama_cffi import Sampling, quantize
from llama_cffi.platforms import descriptors, machine, processes, sockets
from tests.subprocesses import PROJECT_ROOT

SHIM = PROJECT_ROOT / "llama_cffi" / "_native" / "shim"


@pytest.fixture
def no_descriptor_paths(monkeypatch):
    monkeypatch.setattr(descriptors, "sys", SimpleNamespace(platform="darwin"))


def generate_greedy(model):
    return model.generate([1, 5], Sampling(temperature=0), max_tokens=4).tokens


def test_an_open_file_loads_without_a_path(load, tiny, no_descriptor_paths):
    with tiny().open("rb") as file:
        model = load(file)
    assert generate_greedy(model) == generate_greedy(load(tiny()))


def test_a_copy_goes_to_a_temporary_file(tiny, tmp_path, monkeypatch, no_descriptor_paths):
    (temporary_directory := tmp_path / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temporary_directory))
    copies = []

    def list_copies(_):
        copies.extend(temporary_directory.glob("*/*"))

    buffer = io.BytesIO(tiny().read_bytes())
    copied = quantize(buffer, tmp_path / "a.gguf", "q8_0", threads=1, progress=list_copies)
    direct = quantize(tiny(), tmp_path / "b.gguf", "q8_0", threads=1)
    assert copied.read_bytes() == direct.read_bytes()
    assert copies
    assert not list(temporary_directory.iterdir())


@pytest.mark.parametrize(
    ("status", "cause"),
    [(0xC000_0005, "crash"), (0xC000_00FD, "crash"), (3, "crash"), (1, "other")],
)
def test_windows_exit_statuses_are_classified(monkeypatch, status, cause):
    monkeypatch.setattr(processes, "sys", SimpleNamespace(platform="win32"))
    assert processes.classify_exit_status(status)[0] == cause


def test_an_unknown_platform_counts_every_logical_cpu(monkeypatch):
    monkeypatch.setattr(machine, "sys", SimpleNamespace(platform="freebsd14"))
    monkeypatch.setattr("os.cpu_count", lambda: 12)
    assert machine.count_physical_cores() == 12


def test_a_socket_can_reset_its_peer():
    with socket.create_server(("127.0.0.1", 0)) as server:
        with socket.create_connection(server.getsockname()) as connection:
            peer, _ = server.accept()
            sockets.reset_on_close(connection)
        with peer, pytest.raises(ConnectionResetError):
            peer.recv(1)


def test_memory_quotas_are_found_at_every_level(tmp_path):
    files = {
        "proc/self/cgroup": "4:memory:/old\n0::/pod/app",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "100",
        "sys/fs/cgroup/pod/memory.max": "200",
        "sys/fs/cgroup/pod/app/memory.max": "max",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert sorted(machine.read_memory_quotas(tmp_path)) == [100, 200]


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs GCC on Linux")
def test_the_shim_stream_falls_back_to_a_temporary_file(tmp_path):
    source, program = Path(__file__).with_name("copied_stream.cpp"), tmp_path / "program"
    subprocess.run(
        ["g++", "-std=c++17", "-U__linux__", f"-I{SHIM}", source, "-o", program], check=True
    )
    output = subprocess.run([program], capture_output=True, check=True).stdout
    assert output == b"a real file\n0123456789\nthe input ended before its declared size\n"
