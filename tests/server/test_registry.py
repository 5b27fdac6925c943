"""Loading, unloading and finding models."""

import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from llama_cffi.errors import ArgumentError, ClosedError, LoadError
from llama_cffi.server import Settings, model_validation
from llama_cffi.server.catalog import ModelCatalog, find_projector
from llama_cffi.server.memory_budget import MemoryEstimate
from tests.models import write_tiny_model
from tests.server.harness import add_sampler, wait_until

MIB = 2**20


def request_completion(server, name):
    return server.http.post("/v1/completions", json={"model": name, "prompt": "a", "max_tokens": 1})


@pytest.fixture
def create_models(model_directory, tmp_path, monkeypatch):
    """`create_models(name={device: MiB})` returns settings for models with those estimates.

    Each GPU reports 30 MiB free, which makes its budget 27 MiB.
    """

    def create_models(**sizes_by_model):
        def validate_model(path, options, check_estimate):
            sizes = {device: size * MIB for device, size in sizes_by_model[path.stem].items()}
            estimate = MemoryEstimate(
                Counter(sizes), dict.fromkeys(sizes.keys() - {"CPU"}, 30 * MIB)
            )
            check_estimate(estimate)
            return estimate

        monkeypatch.setattr(model_validation, "validate_model", validate_model)
        for name in sizes_by_model:
            shutil.copy(model_directory / "llama.gguf", tmp_path / f"{name}.gguf")
        return {"models": tmp_path, "default_model": None}

    return create_models


@pytest.fixture
def three_models(create_models):
    return create_models(a={"CPU": 10}, b={"CPU": 10}, c={"CPU": 10})


def test_the_least_recently_used_is_unloaded(start_server, three_models):
    server = start_server(**three_models, memory_budget=25 * MIB)
    assert not server.get_loaded_models()
    request_completion(server, "a")
    evicted = server.get_model("b.gguf")
    assert [request_completion(server, name).status_code for name in "ac"] == [200, 200]
    assert sorted(server.get_loaded_models()) == ["a.gguf", "c.gguf"]
    with pytest.raises(ClosedError):
        evicted.generate("a")


def test_a_model_in_use_stays(start_server, three_models, monkeypatch):
    server = start_server(**three_models, memory_budget=15 * MIB, patience=0.2)
    started, released = [], []

    def wait(tokens, logits):
        started.append(1)
        wait_until(lambda: released)

    add_sampler(monkeypatch, server.get_model("a.gguf"), lambda: wait)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(request_completion, server, "a")
        wait_until(lambda: started)
        assert request_completion(server, "b").status_code == 429
        released.append(1)
        assert first.result().status_code == 200
    assert request_completion(server, "b").status_code == 200
    assert list(server.get_loaded_models()) == ["b.gguf"]


def test_overlapping_requests_do_not_starve_another_model(start_server, three_models, monkeypatch):
    server = start_server(**three_models, memory_budget=15 * MIB)
    first_model, started, resume = server.get_model("a.gguf"), [], threading.Event()

    def block_first_model(tokens, logits):
        started.append(1)
        resume.wait(30)

    add_sampler(monkeypatch, first_model, lambda: block_first_model)
    [entry] = server.state.registry.loaded_models
    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(request_completion, server, "a")]
        wait_until(lambda: started)
        futures.append(pool.submit(request_completion, server, "b"))
        wait_until(lambda: entry.is_draining)
        futures.append(pool.submit(request_completion, server, "a"))
        wait_until(lambda: server.state.admitted_count == 3)
        resume.set()
    assert [future.result().status_code for future in futures] == [200] * 3
    assert len(started) == 1  # the second request for a ran after b, on a reloaded model
    assert list(server.get_loaded_models()) == ["a.gguf"]


def test_cache_growth_counts_against_the_budget(start_server, three_models):
    server = start_server(**three_models, memory_budget=20 * MIB + 1024)
    body = {"model": "a", "prompt": [5] * 400, "max_tokens": 1}
    server.http.post("/v1/completions", json=body)
    server.http.post("/v1/completions", json=body | {"seed": 1})  # offloads the cached prefix
    [entry] = server.state.registry.loaded_models
    assert entry.get_memory_usage()["CPU"] > 10 * MIB + 1024
    request_completion(server, "b")
    assert list(server.get_loaded_models()) == ["b.gguf"]


def test_usage_and_metrics_show_the_cache_tiers(start_server, three_models, tmp_path):
    def get_cache_usage(server, **fields):
        body = {"model": "a", "prompt": list(range(5, 205)) * 5, "max_tokens": 1} | fields
        return server.http.post("/v1/completions", json=body).json()["usage"][
            "prompt_tokens_details"
        ]

    options = {"prefix_cache_directory": tmp_path / "cache"}
    server = start_server(**three_models, memory_budget=15 * MIB, load_options=options)
    assert get_cache_usage(server) == dict.fromkeys(
        ["cached_tokens", "host_cached_tokens", "disk_cached_tokens", "recomputed_tokens"], 0
    )
    request_completion(server, "b")  # unloads a
    usage = get_cache_usage(server)
    assert usage["disk_cached_tokens"] == usage["cached_tokens"] > 900
    sample = f'kind="disk_cached",model="a.gguf"}} {usage["cached_tokens"]}.0'
    assert sample in server.http.get("/metrics").text


def test_n_ctx_is_capped_for_a_model_with_learned_positions(multi_model_server):
    assert multi_model_server.get_model("learned-positions.gguf").n_ctx == 64


def test_model_options_override_the_load_options(start_server, three_models):
    options = {"load_options": {"n_ctx": 256}, "model_options": {"b": {"n_ctx": 512}}}
    server = start_server(**three_models, **options)
    assert [server.get_model(f"{name}.gguf").n_ctx for name in "ab"] == [256, 512]


def test_the_only_model_is_served_under_any_name(start_server, create_models):
    server = start_server(**create_models(a={"CPU": 1}))
    for name in ("gpt-3.5-turbo", None):
        assert request_completion(server, name).json()["model"] == "a.gguf"
    # Its response would not name the model that was used.
    assert server.http.post("/v0/encode", json={"model": "b", "text": ""}).status_code == 404


def test_aliases(start_server, three_models):
    server = start_server(**three_models, aliases={"gpt-4o": "b"})
    assert request_completion(server, "gpt-4o").json()["model"] == "b.gguf"
    assert server.http.get("/v1/models").json()["data"][-1]["id"] == "gpt-4o"
    response = request_completion(server, "gpt-3.5-turbo")
    assert response.status_code == 404
    assert "a.gguf, b.gguf, c.gguf, gpt-4o" in response.text
    catalog = ModelCatalog(Settings(**three_models, aliases={"*": "c"}))
    assert [catalog.find_model_or_substitute(name).stem for name in ("a", "x")] == ["a", "c"]


def test_each_device_has_its_own_budget(start_server, create_models):
    settings = create_models(
        host={"CPU": 10},
        first={"CPU": 1, "GPU0": 20},
        second={"CPU": 1, "GPU1": 20},
        third={"CPU": 1, "GPU1": 10},
        oversized={"CPU": 1, "GPU0": 40},
    )
    server = start_server(**settings, memory_budget=15 * MIB)

    def load_model(name):
        assert request_completion(server, name).status_code == 200
        return {name.removesuffix(".gguf") for name in server.get_loaded_models()}

    load_model("host")
    load_model("first")
    assert load_model("second") == {"host", "first", "second"}
    assert load_model("third") == {"host", "first", "third"}  # older models on other devices stay
    assert load_model("oversized") == {"host", "third", "oversized"}


def test_a_model_over_the_budget_is_refused(start_server, three_models):
    response = request_completion(start_server(**three_models, memory_budget=5 * MIB), "a")
    assert response.status_code == 503
    assert "needs 10 MiB of host memory, but memory_budget is 5 MiB" in response.text


def test_waiters_share_one_load_even_if_the_first_disconnects(start_server, monkeypatch):
    validated_paths, resume = [], threading.Event()

    def validate_model(path, *_):
        validated_paths.append(path)
        resume.wait(30)
        return MemoryEstimate(Counter(), {})

    monkeypatch.setattr(model_validation, "validate_model", validate_model)
    server = start_server()
    with ThreadPoolExecutor(1) as pool:
        with server.send_raw_request("/v1/completions", {"prompt": "a"}):
            wait_until(lambda: validated_paths)
            second = pool.submit(request_completion, server, "llama")
            wait_until(lambda: server.state.admitted_count == 2)
        wait_until(lambda: server.state.admitted_count == 1)
        resume.set()
    assert (second.result().status_code, len(validated_paths)) == (200, 1)


def test_estimate_includes_the_kv_cache(model_directory):
    n_ctx, bytes_per_token = 2**22, 4 * 2 * 32 * 2  # layers, keys and values, width, f16
    options = {"threads": 1, "n_ctx": n_ctx, "devices": ["CPU"]}
    estimate = model_validation.validate_model(model_directory / "llama.gguf", options, id)
    assert estimate.required_bytes.keys() == {"CPU"}
    assert estimate.required_bytes["CPU"] > n_ctx * bytes_per_token


def test_integrated_gpus_count_as_host_memory():
    keys = ("name", "uses_host_memory", "required_bytes", "free_bytes", "total_bytes")
    devices = [("CPU", True, 1, 9, 9), ("MTL0", True, 2, 9, 9), ("CUDA0", False, 4, 7, 9)]
    estimate = model_validation._parse_estimate(
        [dict(zip(keys, row, strict=True)) for row in devices]
    )
    assert estimate == MemoryEstimate(Counter(CPU=3, CUDA0=4), {"CUDA0": 7})


def test_validation_catches_a_crash_that_only_decoding_causes(tmp_path):
    """The CPU's RoPE kernel asserts an even dimension count, which the loader does not check."""
    path = write_tiny_model(
        "gemma3", tmp_path / "odd.gguf", metadata={"gemma3.rope.dimension_count": 7}
    )
    estimates = []
    with pytest.raises(LoadError, match=r"crashes llama\.cpp"):
        model_validation.validate_model(path, {"threads": 2}, estimates.append)
    assert estimates


def test_failures_and_crashes_leave_the_server_running(
    start_server, model_directory, tmp_path, monkeypatch
):
    server = start_server(models=tmp_path, default_model=None)
    content = (model_directory / "llama.gguf").read_bytes()
    (tmp_path / "model.gguf").write_bytes(content[: len(content) // 2])
    failed = request_completion(server, "model")
    assert (failed.status_code, failed.json()["error"]["code"]) == (503, "model_unavailable")
    assert str(tmp_path) not in failed.text

    (crash := tmp_path / "crash.py").write_text("import os; os.abort()")
    with monkeypatch.context() as patch:
        patch.setattr(model_validation, "_JOB", crash)
        assert "crashes llama.cpp (Abort" in request_completion(server, "model").text

    write_tiny_model("llama", tmp_path / "model.gguf")
    assert request_completion(server, "model").status_code == 200


@pytest.mark.parametrize(
    ("model", "others", "expected"),
    [
        ("Gemma-4b-Q4_K_M", "mmproj-gemma-4b-f16 mmproj-gemma-12b-f16", "mmproj-gemma-4b-f16"),
        ("llava.Q8_0", "llava.mmproj-Q8_0 other", "llava.mmproj-Q8_0"),
        ("llava_q4_0", "llava_mmproj_f16 other", "llava_mmproj_f16"),
        ("vl-Q8_0", "vl-UD-IQ4_XS mmproj-model-F16", "mmproj-model-F16"),
        ("vl-Q8_0", "text-Q8_0 mmproj-F16", None),
        ("vl-Q8_0", "mtp-vl-Q4_0 eagle3-vl imatrix mmproj-F16", "mmproj-F16"),
        ("qwen-7b", "mmproj-qwen-vl-7b", None),
    ],
)
def test_which_projector_belongs_to_a_model(tmp_path, model, others, expected):
    for name in [model, *others.split()]:
        (tmp_path / f"{name}.gguf").touch()
    found = find_projector(tmp_path / f"{model}.gguf")
    assert (found and found.stem) == expected


def test_draft_sidecars_are_not_listed(tmp_path):
    for prefix in ("", "mtp-", "dflash-", "eagle3-", "dspark-"):
        (tmp_path / f"{prefix}model-Q8_0.gguf").touch()
    assert list(ModelCatalog(Settings(models=tmp_path)).list_models()) == ["model-Q8_0.gguf"]


def test_default_model_cannot_hide_a_model_of_the_directory(model_directory, tmp_path):
    ModelCatalog(Settings(models=model_directory, default_model=model_directory / "llama.gguf"))
    namesake = shutil.copy(model_directory / "other.gguf", tmp_path / "llama.gguf")
    with pytest.raises(ArgumentError, match="would hide"):
        ModelCatalog(Settings(models=model_directory, default_model=namesake))


def test_a_split_model_is_listed_once(tmp_path):
    for name in ("a-00001-of-00002", "a-00002-of-00002", "a", "b", "mmproj-b"):
        (tmp_path / f"{name}.gguf").touch()
    (tmp_path / "directory.gguf").mkdir()
    names = ModelCatalog(Settings(models=tmp_path)).list_models()
    assert list(names) == ["a-00001-of-00002.gguf", "a.gguf", "b.gguf"]
