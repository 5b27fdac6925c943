"""Layers on ggml-rpc-servers, all on loopback."""

import socket
import subprocess
import sys
import threading

import pytest

from llama_cffi import ArgumentError, LoadError, OutOfMemoryError, Sampling, system_info
from tests.devices.conftest import find_free_port
from tests.devices.models import write_sparse_model
from tests.reference import MEMORY_KINDS, assert_close, compute_reference_logits, make_random_tokens
from tests.subprocesses import PROJECT_ROOT, run_python

pytestmark = pytest.mark.rpc

TOKENS = make_random_tokens(40)
GREEDY = Sampling(temperature=0)
CPU = {"devices": ["CPU"]}


def generate_greedy(model):
    prompts = [TOKENS, TOKENS[:20], TOKENS[10:]]
    return [output.tokens for output in model.generate_many(prompts, GREEDY, max_tokens=8)]


@pytest.fixture
def short_handshake_timeout(monkeypatch):
    monkeypatch.setattr("llama_cffi._native.rpc.HANDSHAKE_TIMEOUT_SECONDS", 0.5)


@pytest.mark.parametrize("kind", MEMORY_KINDS)
def test_layers_on_two_servers_produce_the_local_output(
    load_with_buffer_sizes, load, tiny, servers, kind
):
    model, sizes = load_with_buffer_sizes(tiny(kind), rpc=servers, tensor_split=[1, 1], **CPU)
    assert model.devices == tuple(servers)
    for address in servers:
        assert sizes[f"RPC0[{address}]"] > 0.25 * tiny(kind).stat().st_size / 2**20
    local = load(tiny(kind), **CPU)
    assert_close(compute_reference_logits(model, TOKENS), compute_reference_logits(local, TOKENS))
    assert generate_greedy(model) == generate_greedy(local)


def test_a_server_is_used_only_by_loads_that_list_it(load_with_buffer_sizes, tiny, servers):
    names = [device.name for device in system_info().devices]
    first, _ = load_with_buffer_sizes(tiny(), rpc=servers, **CPU)
    second, one_server_sizes = load_with_buffer_sizes(tiny(), rpc=servers[1:], **CPU)
    _, baseline = load_with_buffer_sizes(tiny())
    assert [name for name in one_server_sizes if "RPC" in name] == [f"RPC0[{servers[1]}]"]
    assert [name for name in baseline if "RPC" in name] == []
    assert [device.name for device in system_info().devices] == names
    assert generate_greedy(first) == generate_greedy(second)


def test_two_host_names_resolve_to_one_server(load, tiny, servers):
    alias = servers[0].replace("127.0.0.1", "localhost")
    assert generate_greedy(load(tiny(), rpc=servers[:1], **CPU)) == generate_greedy(
        load(tiny(), rpc=[alias], **CPU)
    )
    with pytest.raises(ArgumentError, match="same server twice"):
        load(tiny(), rpc=[servers[0], alias])


def test_a_draft_model_stays_local(load_with_buffer_sizes, tiny, draft, servers):
    options = {"rpc": servers, "tensor_split": [1, 1], "gpu_layers": -1, **CPU}
    (baseline, baseline_sizes), (model, sizes) = (
        load_with_buffer_sizes(tiny(), **options),
        load_with_buffer_sizes(tiny(), draft=draft, **options),
    )
    assert [sizes[name] for name in baseline_sizes if "RPC" in name] == [
        size for name, size in baseline_sizes.items() if "RPC" in name
    ]
    assert generate_greedy(model) == generate_greedy(baseline)


@pytest.mark.gpu
def test_a_server_and_a_local_gpu_share_the_layers(load_with_buffer_sizes, tiny, servers, gpu):
    model, sizes = load_with_buffer_sizes(
        tiny(), rpc=servers[:1], devices=[gpu.name], tensor_split=[1, 1]
    )
    assert model.devices == (servers[0], gpu.name)
    assert min(sizes[gpu.name], sizes[f"RPC0[{servers[0]}]"]) > 0
    assert len(model.generate(TOKENS, GREEDY, max_tokens=4).tokens) == 4


def test_a_refused_connection_raises_load_error(load, tiny, servers):
    address = f"127.0.0.1:{find_free_port()}"
    with pytest.raises(LoadError, match=f"RPC server {address}: Connection refused"):
        load(tiny(), rpc=[servers[0], address])


@pytest.mark.parametrize(
    ("response", "message"),
    [
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", "not a ggml-rpc-server"),
        (b"", "not a ggml-rpc-server"),
        ((28).to_bytes(8, "little") + b"\x0a", "not a ggml-rpc-server"),
        (None, "timed out after 0.5 seconds"),
    ],
)
def test_a_failed_handshake_raises_load_error(
    load, tiny, short_handshake_timeout, response, message
):
    def send_response():
        with listener.accept()[0] as connection:
            connection.recv(100)
            connection.sendall(response)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        if response is not None:
            threading.Thread(target=send_response).start()
        with pytest.raises(LoadError, match=message):
            load(tiny(), rpc=[f"127.0.0.1:{listener.getsockname()[1]}"])


def test_a_restarted_server_can_be_reconnected(start_server, load, tiny):
    server = start_server()
    with load(tiny(), rpc=[server.address], **CPU) as model:
        expected = generate_greedy(model)
    server.stop()
    with pytest.raises(LoadError, match="Connection refused"):
        load(tiny(), rpc=[server.address])
    server = start_server(port=server.port, devices=["CPU", "CPU"])
    with pytest.raises(LoadError, match="had 1 devices earlier and has 2"):
        load(tiny(), rpc=[server.address])
    server.stop()
    start_server(port=server.port)
    assert generate_greedy(load(tiny(), rpc=[server.address], **CPU)) == expected


DEFINE_LOAD = """
import sys
from llama_cffi import LoadError, Model, _native
_native.rpc.HANDSHAKE_TIMEOUT_SECONDS = 0.5

def load():
    try:
        return Model(sys.argv[1], rpc=[sys.argv[2]], threads=1, devices=["CPU"])
    except LoadError as error:
        print(error, flush=True)
"""


def test_a_server_takes_one_process_at_a_time(load, tiny, servers):
    with load(tiny(), rpc=servers[:1], **CPU):
        assert "serving another process" in run_python(f"{DEFINE_LOAD}load()", tiny(), servers[0])
    assert run_python(f"{DEFINE_LOAD}print(load().devices[0])", tiny(), servers[0]) == servers[0]


def test_a_forked_child_is_refused_the_connection(tiny, servers):
    code = "import os\nmodel = load()\nos.wait() if os.fork() else load()"
    output = run_python(DEFINE_LOAD + code, tiny(), servers[0], env={"PYTHONWARNINGS": "ignore"})
    assert "connected before this process forked" in output


def test_a_lost_server_rejects_loads_and_aborts_the_open_model(tiny, start_server):
    """New loads raise LoadError, and using the open model aborts, as documented."""
    server = start_server()
    code = "model = load()\nprint(flush=True)\nfor _ in sys.stdin: load()\nmodel.generate([1])"
    command = [sys.executable, "-c", DEFINE_LOAD + code, tiny(), server.address]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=PROJECT_ROOT, text=True, **pipes) as child:

        def load_again():
            print(file=child.stdin, flush=True)
            return child.stdout.readline()

        child.stdout.readline()
        server.stop()
        assert "Connection refused" in load_again()
        start_server(port=server.port)
        assert "has restarted" in load_again()
        assert "RPC server crashed" in child.communicate(timeout=60)[1]
    assert child.returncode < 0


def test_a_server_out_of_memory_raises_out_of_memory_error(start_server, load, tiny, tmp_path):
    options = {"rpc": [start_server(memory_bytes=300 * 2**20).address], **CPU}
    with pytest.raises(
        OutOfMemoryError, match=r"need 1.0 GiB .* failed.*lower gpu_layers"
    ) as weights_error:
        load(write_sparse_model(tmp_path / "large.gguf", 2**30), **options)
    with pytest.raises(
        OutOfMemoryError, match=r"512.0 MiB of KV cache.*lower n_ctx"
    ) as context_error:
        load(tiny(), n_ctx=2**20, **options)
    assert [weights_error.value.device, context_error.value.device] == 2 * options["rpc"]
    assert generate_greedy(load(tiny(), **options)) == generate_greedy(load(tiny(), **CPU))


def test_the_server_listens_on_loopback_and_reports_a_port_in_use(start_server):
    import psutil

    server = start_server()
    (listener,) = psutil.Process(server.process.pid).net_connections()
    assert listener.laddr.ip == "127.0.0.1"
    command = [sys.executable, "-m", "llama_cffi.cli", "rpc-server", f"--port={server.port}"]
    second = subprocess.run(command, cwd=PROJECT_ROOT, capture_output=True, text=True, timeout=60)
    assert (second.returncode, "already in use" in second.stderr) == (1, True)
