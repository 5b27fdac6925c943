import io
import logging
from pathlib import Path

import numpy as np
import pytest

from llama_cffi import ArgumentError, ArgumentTypeError, LoadError, Sampling, system_info
from llama_cffi.native import lib
from llama_cffi.sources import resolve
from llama_cffi.sources.identity import compute_content_hash
from tests.models import write_tiny_model
from tests.reference import assert_close, compute_reference_logits, make_random_tokens
from tests.subprocesses import run_python

TOKENS = make_random_tokens(40)


def test_metadata_matches_the_model(model):
    assert model.metadata["general.architecture"] == "llama"
    assert int(model.metadata["llama.block_count"]) == model.n_layer
    assert model.n_ctx == model.n_ctx_train == 2048


def test_an_overridden_sampling_key_changes_the_default(load, tiny):
    model = load(tiny(), metadata_overrides={"general.sampling.temp": 0.25})
    assert model.default_sampling.temperature == 0.25


def test_n_ctx_defaults_to_the_trained_length(load, tiny):
    model = load(tiny(), metadata_overrides={"llama.context_length": 100_000})
    assert (model.n_ctx_train, model.n_ctx) == (100_000, 100_000)
    assert model.metadata["llama.context_length"] == "100000"


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 1},
        {"batch_size": 16, "micro_batch_size": 3},
        {"parallel": 256, "n_ctx": 50},
        {"flash_attention": False},
        {"cache_type_k": "F32", "cache_type_v": "f32"},
        {"mmap": False},
        {"mlock": True},
        {"gpu_layers": -1},
        {"gpu_layers": 0, "split_mode": "none", "threads": 2},
    ],
    ids=str,
)
def test_options_that_preserve_the_logits(load, tiny, model, options):
    changed = load(tiny(), **options)
    assert_close(compute_reference_logits(changed, TOKENS), compute_reference_logits(model, TOKENS))
    expected = model.generate(TOKENS, Sampling(temperature=0), max_tokens=5).tokens
    assert changed.generate(TOKENS, Sampling(temperature=0), max_tokens=5).tokens == expected


@pytest.mark.parametrize(
    "options",
    [
        {"cache_type_k": "q4_0"},
        {"cache_type_v": "q8_0"},
        {"rope_freq_base": 500.0},
        {"rope_scaling": "linear", "rope_freq_scale": 0.5},
        {"rope_scaling": "yarn", "rope_freq_scale": 0.25, "yarn_orig_ctx": 64},
        {"metadata_overrides": {"llama.rope.freq_base": 500.0}},
    ],
    ids=str,
)
def test_options_that_change_the_logits(load, tiny, model, options):
    changed_logits = compute_reference_logits(load(tiny(), **options), TOKENS)
    difference = changed_logits - compute_reference_logits(model, TOKENS)
    assert 0.01 < np.abs(difference).max() < np.inf


def test_sizes_and_threads_reach_llama_cpp(load, tiny):
    model = load(tiny(), threads=3, batch_size=128, micro_batch_size=32)
    with model.context(parallel=5) as context, context.raw() as raw:
        getters = (lib.llama_n_threads, lib.llama_n_batch, lib.llama_n_ubatch, lib.llama_n_seq_max)
        assert [getter(raw) for getter in getters] == [3, 128, 32, 5]


@pytest.mark.parametrize("mmap", [True, False])
def test_the_mmap_option_controls_file_mapping(load, tiny, tmp_path, mmap):
    path = tmp_path / "mödel 語.gguf"
    path.write_bytes(tiny().read_bytes())
    load(path, mmap=mmap)
    assert (str(path) in Path("/proc/self/maps").read_text()) == mmap


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"n_ctx": 0}, ArgumentError, "n_ctx must be at least"),
        ({"threads": 10**4}, ArgumentError, "threads must be at most"),
        ({"parallel": 257}, ArgumentError, "parallel must be at most"),
        ({"batch_size": 8, "micro_batch_size": 9}, ArgumentError, "at most batch_size"),
        ({"cache_type_k": "q2_k"}, ArgumentError, "must be one of"),
        ({"rope_freq_base": float("nan")}, ArgumentError, "NaN"),
        ({"mmap": 1}, ArgumentTypeError, "True or False"),
        ({"n_gpu_layers": 1}, ArgumentTypeError, "unknown option 'n_gpu_layers'.*gpu_layers"),
        ({"metadata_overrides": {"llama.nothing": 1}}, ArgumentError, "does not read"),
        ({"metadata_overrides": {"general.sampling.tmp": 0.5}}, ArgumentError, "does not read"),
        ({"metadata_overrides": {"llama.rope.freq_base": "x"}}, ArgumentError, "expected float"),
        ({"metadata_overrides": {"k" * 200: 1}}, ArgumentError, "127 bytes"),
        ({"cache_type_v": "q8_0", "flash_attention": False}, LoadError, "requires flash_attn"),
    ],
    ids=str,
)
def test_invalid_options_are_rejected(load, tiny, options, error, message):
    with pytest.raises(error, match=message):
        load(tiny(), **options)


@pytest.mark.skipif(any(d.is_gpu for d in system_info().devices), reason="there is a GPU")
@pytest.mark.parametrize("options", [{"gpu_layers": 1}, {"tensor_split": [1, 1]}, {"main_gpu": 1}])
def test_gpu_options_are_rejected_without_a_gpu(load, tiny, options):
    with pytest.raises(ArgumentError, match=r"needs .* GPU.* build detects none"):
        load(tiny(), **options)


@pytest.mark.parametrize(
    "make_source",
    [Path, Path.read_bytes, lambda path: io.BytesIO(path.read_bytes())],
    ids=["path", "buffer", "file object"],
)
def test_the_content_hash_identifies_the_loaded_bytes(load, tiny, tmp_path, make_source):
    path = write_tiny_model("llama", tmp_path / "model.gguf")
    model = load(make_source(path))
    write_tiny_model("llama", tmp_path / "other.gguf", seed=1).replace(path)
    assert model._native_model.content_hash == compute_content_hash(resolve(tiny()))
    assert model._native_model.content_hash != compute_content_hash(resolve(path))
    assert model._native_model.legacy_fingerprint == resolve(tiny()).fingerprint()


def test_closing_a_model_closes_its_file(load, tmp_path):
    def is_open():
        return any(link.resolve() == path for link in Path("/proc/self/fd").iterdir())

    model = load(path := write_tiny_model("llama", tmp_path / "model.gguf"))
    assert is_open()
    model.close()
    assert not is_open()


def test_progress_increases_to_one(load, tiny):
    fractions = []
    load(tiny(), progress=fractions.append)
    assert fractions == sorted(fractions)
    assert (len(fractions) > 5, fractions[-1]) == (True, 1)


@pytest.mark.parametrize("error", [OSError("from the callback"), KeyboardInterrupt()])
@pytest.mark.parametrize("threshold", [0, 1])
def test_an_exception_in_the_progress_callback_reaches_the_caller(load, tiny, error, threshold):
    def progress(fraction):
        if fraction >= threshold:
            raise error

    with pytest.raises(type(error)) as raised:
        load(tiny(), progress=progress)
    assert raised.value is error


def test_native_logs_go_to_logging(load, tiny, caplog):
    with caplog.at_level(logging.INFO, "llama_cffi"):
        load(tiny())
    assert any("n_layer" in record.message for record in caplog.records)
    assert {record.name for record in caplog.records} == {"llama_cffi.native"}


def test_loading_is_silent_and_hides_no_other_output(tiny):
    code = """
        import os, sys
        from llama_cffi import Model
        model = Model(sys.argv[1], n_ctx=4096, threads=1, progress=lambda _: os.write(1, b"."))
        model.generate("x", max_tokens=3)
    """
    assert set(run_python(code, tiny())) == {"."}


def test_corrupt_files_raise_load_error_with_the_cause(tiny, tmp_path):
    data = tiny().read_bytes()
    for size in (10, 2000, len(data) - 100):
        (tmp_path / f"truncated-{size}.gguf").write_bytes(data[:size])
    (tmp_path / "unknown-architecture.gguf").write_bytes(data.replace(b"llama", b"xxxxx"))
    code = """
        import pathlib, sys
        from llama_cffi import LoadError, Model
        cases = [(path, {}) for path in sorted(pathlib.Path(sys.argv[2]).iterdir())]
        cases += [(sys.argv[1], {"llama.block_count": count}) for count in (0, 10**6)]
        cases += [(sys.argv[1], {"llama.expert_count": 10**6})]
        for path, overrides in cases:
            try:
                Model(path, metadata_overrides=overrides)
            except LoadError as error:
                print(error)
        print(Model(sys.argv[1], threads=1).generate("x", max_tokens=1).finish_reason)
    """
    *errors, last = run_python(code, tiny(), tmp_path).splitlines()
    assert (len(errors), last) == (7, "length")
    assert "it is truncated" in errors[2]
    assert "unknown model architecture: 'xxxxx'" in errors[3]
    assert not any("no reason" in error for error in errors)


def test_importing_the_package_imports_no_large_dependency():
    code = """
        import sys, llama_cffi
        print([name for name in ("numpy", "llama_cffi._native") if name in sys.modules])
        llama_cffi.Model
        dependencies = ("asyncio", "regex", "gguf", "huggingface_hub", "PIL", "llguidance", "click")
        print([name for name in dependencies if name in sys.modules])
    """
    assert run_python(code).split() == ["[]", "[]"]
