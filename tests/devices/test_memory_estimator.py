"""Models and contexts that do not fit."""

import json
import pickle
from pathlib import Path

import pytest

from llama_cffi import LoadError, OutOfMemoryError
from llama_cffi.platforms.host_memory import get_free_host_memory
from tests.devices.models import write_sparse_model
from tests.models import write_tiny_model
from tests.models.tiny import HEAD_SIZE, LAYER_COUNT
from tests.subprocesses import run_python

MIB, GIB = 2**20, 2**30
KV_BYTES_PER_TOKEN = LAYER_COUNT * 2 * HEAD_SIZE * 2

# The address space may grow by 400 MiB, and the model must stay usable after each failure.
LOAD_UNDER_LIMIT = """
import json, re, resource, sys
from pathlib import Path
from llama_cffi import Model, OutOfMemoryError

tiny, large = map(Path, sys.argv[1:])
cpu = {"threads": 1, "devices": ["CPU"]}
model = Model(tiny, **cpu)
model.generate([1], max_tokens=1)
size = int(re.search(r"VmSize:\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024
resource.setrlimit(resource.RLIMIT_AS, (size + 400 * 2**20,) * 2)
attempts = {
    "cache": lambda: Model(tiny, n_ctx=2**20, **cpu),
    "context": lambda: model.context(n_ctx=2**20),
    "compute": lambda: model.context(n_ctx=2**15, micro_batch_size=2**13, flash_attention=False),
    "buffer": lambda: Model(tiny.read_bytes(), n_ctx=2**20, **cpu),
    "copied": lambda: Model(large, mmap=False, **cpu),
    "mapped": lambda: Model(large, **cpu),
}
errors = {}
for name, attempt in attempts.items():
    try:
        attempt()
    except OutOfMemoryError as error:
        errors[name] = str(error), error.device, error.needed, error.free
assert len(model.generate([1], max_tokens=2).tokens) == 2
print(json.dumps(errors))
"""


@pytest.fixture(scope="module")
def memory_errors(tiny, tmp_path_factory):
    large = write_sparse_model(tmp_path_factory.mktemp("large") / "large.gguf", GIB)
    return json.loads(run_python(LOAD_UNDER_LIMIT, tiny(), large, env={"MALLOC_ARENA_MAX": "1"}))


@pytest.mark.parametrize(
    ("attempt", "minimum_bytes", "expected_text"),
    [
        ("cache", KV_BYTES_PER_TOKEN * 2**20, "(512.0 MiB of KV cache"),
        ("context", KV_BYTES_PER_TOKEN * 2**20, "or quantise the KV cache with cache_type_k"),
        ("compute", 2**15 * 2**13 * 4, "lower n_ctx or micro_batch_size"),
        ("buffer", KV_BYTES_PER_TOKEN * 2**20, "needs at least 512.0 MiB on CPU"),
        ("copied", GIB, "large.gguf need 1.0 GiB on CPU"),
        ("mapped", GIB, "use a smaller quantisation"),
    ],
)
def test_a_host_allocation_failure_reports_the_sizes(
    memory_errors, attempt, minimum_bytes, expected_text
):
    message, device, required_bytes, free = memory_errors[attempt]
    assert expected_text in message
    assert f"which has only {free / MIB:.1f} MiB free" in message
    assert (device, free <= 400 * MIB < minimum_bytes <= required_bytes) == ("CPU", True)


def test_a_kv_cache_is_rejected_before_the_os_can_overcommit(load, tiny, monkeypatch):
    monkeypatch.setattr("llama_cffi._native.system.get_free_host_memory", lambda _: 6 * MIB)
    with pytest.raises(
        OutOfMemoryError, match=r"8.0 MiB of KV cache.* only 6.0 MiB free"
    ) as raised:
        load(tiny(), devices=["CPU"], n_ctx=2**14)
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)
    # The upper estimate for this context is 8 MiB, but the exact size is 4 MiB.
    assert load(tiny(), devices=["CPU"], n_ctx=2**13).n_ctx == 2**13


def test_a_failed_load_holds_no_weights_during_a_retry(load, tmp_path, monkeypatch):
    path = write_tiny_model("llama", tmp_path / "model.gguf")
    monkeypatch.setattr("llama_cffi._native.system.get_free_host_memory", lambda _: 6 * MIB)
    for options in ({"n_ctx": 2**14}, {"cache_type_v": "q8_0", "flash_attention": False}):
        with pytest.raises(LoadError) as raised:
            load(path, devices=["CPU"], **options)
        assert raised.tb
        assert str(path) not in Path("/proc/self/maps").read_text()


def test_only_weights_that_are_copied_must_fit(load, tiny, monkeypatch):
    monkeypatch.setattr("llama_cffi._native.system.get_free_host_memory", lambda _: MIB // 2)
    assert load(tiny(), devices=["CPU"], n_ctx=256).n_ctx == 256
    with pytest.raises(OutOfMemoryError, match=r"the weights of .* only 0.5 MiB free"):
        load(tiny(), devices=["CPU"], n_ctx=256, mmap=False)


@pytest.mark.parametrize("change", ["removed", "replaced"])
def test_a_changed_file_is_not_used_for_an_estimate(load, tmp_path, monkeypatch, change):
    model = load(path := write_tiny_model("llama", tmp_path / "model.gguf"), devices=["CPU"])
    path.unlink()
    if change == "replaced":
        write_tiny_model("gpt2", path)  # its cache is twice as large
    monkeypatch.setattr("llama_cffi._native.system.get_free_host_memory", lambda _: 6 * MIB)
    model.context(n_ctx=2**13).close()


SWAP = {"proc/meminfo": "MemFree: 1 kB\nMemAvailable: 30 kB\nSwapFree: 2 kB\n"}
V1 = "sys/fs/cgroup/memory/memory"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 7),
        (SWAP, 32 * 1024),
        ({"sys/fs/cgroup/memory.max": "max\n"}, 7),
        ({"sys/fs/cgroup/memory.max": "5120\n"}, 4096),
        ({"sys/fs/cgroup/memory.max": "100\n"}, 0),
        ({"sys/fs/cgroup/memory.max": "5120", "sys/fs/cgroup/memory.current": "5120"}, 4096),
        (SWAP | {"sys/fs/cgroup/memory.max": "5120"}, 4096 + 2048),
        (SWAP | {"sys/fs/cgroup/memory.max": "5120", "sys/fs/cgroup/memory.swap.max": "0"}, 4096),
        (SWAP | {f"{V1}.limit_in_bytes": "5120"}, 4096 + 2048),
        (SWAP | {f"{V1}.limit_in_bytes": "5120", f"{V1}.memsw.limit_in_bytes": "5121"}, 4097),
        (SWAP | {"proc/spl/kstat/zfs/arcstats": "c_min   4   400\nsize   4   900\n"}, 33268),
        ({"proc/self/limits": "Max address space   unlimited  unlimited  bytes\n"}, 7),
        ({"proc/self/limits": "Max address space   9000  unlimited  bytes\n"}, 9000 - 2048),
    ],
)
def test_get_free_host_memory(tmp_path, files, expected):
    process = {
        "proc/self/status": "VmSize: 2 kB\nRssAnon: 1 kB\n",
        "proc/self/cgroup": "4:memory:/\n0::/\n",
    }
    for name, text in (files | process).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert get_free_host_memory(7, tmp_path) == expected


def test_a_process_name_with_invalid_utf8_is_tolerated(tmp_path):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/status").write_bytes(b"Name: \xe6\xa8\nVmSize: 2 kB\n")
    (tmp_path / "proc/self/limits").write_text("Max address space 9000 unlimited bytes\n")
    assert get_free_host_memory(7, tmp_path) == 9000 - 2048


# Many layers keep each tensor below the device's maximum buffer size.
@pytest.mark.gpu
def test_a_kv_cache_larger_than_the_gpu_is_rejected(load, gpu, tmp_path):
    path = write_sparse_model(tmp_path / "deep.gguf", 4 * MIB, layers=256, head_size=256)
    n_ctx = 3 * gpu.total_bytes // 2 // (256 * 2 * 256 * 2)
    with pytest.raises(OutOfMemoryError, match="lower n_ctx or gpu_layers") as raised:
        load(path, n_ctx=n_ctx, devices=[gpu.name], gpu_layers=999, batch_size=1)
    assert raised.value.device == gpu.name
    assert raised.value.needed == pytest.approx(1.5 * gpu.total_bytes, rel=0.05)
    assert 0 < raised.value.free <= gpu.total_bytes


@pytest.mark.gpu
def test_weights_larger_than_the_gpu_are_rejected(load, gpu, tmp_path):
    path = write_sparse_model(
        tmp_path / "large.gguf", 3 * gpu.total_bytes // 2, layers=256, width=1024
    )
    with pytest.raises(OutOfMemoryError, match="lower gpu_layers, set cpu_experts") as raised:
        load(path, devices=[gpu.name], gpu_layers=999)
    assert raised.value.device == gpu.name
    assert raised.value.needed == pytest.approx(1.5 * gpu.total_bytes, rel=0.1)
