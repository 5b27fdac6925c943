import contextlib
import logging
import re
import socket
import subprocess
import sys
import time
from collections import Counter

import pytest

from llama_cffi import system_info
from tests.devices.models import write_moe_model, write_one_layer_model
from tests.subprocesses import PROJECT_ROOT

# GPUs multiply in half precision. A wrong token in the history changes the logits by more.
GPU_TOLERANCE = 0.07


@pytest.fixture(scope="session")
def gpu():
    return next(device for device in system_info().devices if device.is_gpu)


@pytest.fixture(scope="session")
def moe(tmp_path_factory):
    return write_moe_model(tmp_path_factory.mktemp("moe") / "moe.gguf")


@pytest.fixture(scope="session")
def draft(tmp_path_factory):
    return write_one_layer_model(tmp_path_factory.mktemp("draft") / "draft.gguf")


@pytest.fixture
def load_with_buffer_sizes(load, caplog):
    """Return a loader that also returns the MiB of weights that llama.cpp logs per buffer type."""

    def load_and_parse_log(path, **options):
        caplog.clear()
        with caplog.at_level(logging.INFO, "llama_cffi.native"):
            model = load(path, **options)
        sizes = Counter()
        for name, size in re.findall(r"(\S+) model buffer size = +([\d.]+)", caplog.text):
            sizes[name] += float(size)
        return model, sizes

    return load_and_parse_log


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class RpcServer:
    """`llama-cffi rpc-server` on the CPU. `memory_bytes` limits the growth of its address space."""

    def __init__(self, port=None, devices=("CPU",), memory_bytes=None):
        self.port = port or find_free_port()
        self.address = f"127.0.0.1:{self.port}"
        command = [sys.executable, "-m", "llama_cffi.cli", "rpc-server", "--threads=1"]
        command += [f"--port={self.port}", *(f"--device={name}" for name in devices)]
        self.process = subprocess.Popen(command, cwd=PROJECT_ROOT, stdout=subprocess.DEVNULL)
        self._memory_bytes = memory_bytes

    def wait_until_listening(self):
        import psutil

        process = psutil.Process(self.process.pid)
        while self.process.poll() is None:
            if "rpc-server" in process.name() and process.net_connections("tcp4"):
                break
            time.sleep(0.02)
        assert self.process.poll() is None
        if self._memory_bytes:
            limit = process.memory_info().vms + self._memory_bytes
            process.rlimit(psutil.RLIMIT_AS, (limit, limit))
        return self

    def stop(self):
        self.process.kill()
        self.process.wait()


@contextlib.contextmanager
def manage_servers():
    with contextlib.ExitStack() as cleanup:

        def start(**options):
            server = RpcServer(**options)
            cleanup.callback(server.stop)
            return server.wait_until_listening()

        yield start


@pytest.fixture(scope="module")
def servers():
    """The addresses of two servers."""
    with manage_servers() as start:
        yield [start().address, start().address]


@pytest.fixture
def start_server():
    """Request it before `load`, so that the models close before their servers stop."""
    with manage_servers() as start:
        yield start
