"""`prefix_cache_directory`: restarts, corrupt entries, a full disk and concurrent processes."""

import errno
import os
import signal
import subprocess
import sys

import pytest

from llama_cffi import ArgumentError, Model, Sampling
from llama_cffi.kv_cache.disk_tier import DiskTier
from tests.models import write_tiny_model
from tests.reference import MEMORY_KINDS, LogitsRecorder, make_random_tokens
from tests.subprocesses import run_python

PROMPT = make_random_tokens(700)


def run_request(path, directory, prompt=PROMPT, **options):
    """Load the model, check one request's logits against a cold run, and return its usage."""
    recorder = LogitsRecorder()
    with Model(path, threads=1, prefix_cache_directory=directory, **options) as model:
        output = model.generate(
            prompt, Sampling(temperature=0, processors=[recorder]), max_tokens=3
        )
        recorder.assert_matches_reference(model)
    return output.usage


def list_entries(directory):
    return sorted(directory.rglob("*.kv"))


@pytest.mark.parametrize("kind", MEMORY_KINDS)
def test_a_prefix_survives_a_restart(tiny, tmp_path, kind):
    assert run_request(tiny(kind), tmp_path).cached_tokens == 0
    usage = run_request(tiny(kind), tmp_path, [*PROMPT[:-2], 5, 6, 7])
    assert usage.cached_tokens == usage.disk_cached_tokens >= 696
    assert {path.stat().st_mode & 0o077 for path in tmp_path.rglob("*")} == {0}


def test_a_program_that_exits_without_closing_keeps_its_prefix(tiny, tmp_path):
    run_python(f"""
        from llama_cffi import Model
        model = Model({str(tiny())!r}, threads=1, prefix_cache_directory={str(tmp_path)!r})
        model.generate({PROMPT}, max_tokens=1)
    """)
    assert run_request(tiny(), tmp_path).disk_cached_tokens == 699


def test_another_model_or_cache_layout_misses(tiny, tmp_path):
    run_request(tiny(), tmp_path)
    other_model = write_tiny_model("llama", tmp_path / "other.gguf", seed=1)
    assert run_request(other_model, tmp_path).cached_tokens == 0
    assert run_request(tiny(), tmp_path, rope_freq_base=500.0).cached_tokens == 0


def flip_byte(offset):
    return lambda data, _: data[:offset] + bytes([data[offset] ^ 1]) + data[offset:][1:]


CORRUPTIONS = {
    "empty": lambda data, _: b"",
    "truncated": lambda data, _: data[: len(data) // 2],
    "size": flip_byte(47),
    "tokens": flip_byte(65),
    "state": flip_byte(-1),
    "another entry": lambda _, other: other,
}


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_a_corrupt_entry_is_a_miss(tiny, tmp_path, kind, corruption):
    run_request(tiny(kind), tmp_path)
    contents = [path.read_bytes() for path in list_entries(tmp_path)]
    for index, path in enumerate(list_entries(tmp_path)):
        path.write_bytes(CORRUPTIONS[corruption](contents[index], contents[index - 1]))
    assert run_request(tiny(kind), tmp_path).cached_tokens == 0


def test_a_corrupt_entry_is_rewritten(tiny, tmp_path):
    run_request(tiny(), tmp_path, PROMPT[:100])
    (path,) = list_entries(tmp_path)
    path.write_bytes(CORRUPTIONS["state"](path.read_bytes(), None))
    assert [run_request(tiny(), tmp_path, PROMPT[:100]).cached_tokens for _ in "12"] == [0, 99]


def test_a_full_disk_loses_only_the_cache(tiny, tmp_path, monkeypatch, caplog):
    def fail_as_full_disk(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tiny()
    monkeypatch.setattr(os, "fsync", fail_as_full_disk)
    assert run_request(path, tmp_path).completion_tokens == 3
    assert "No space left" in caplog.text
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_the_size_limit_evicts_only_the_oldest_entries(tiny, tmp_path):
    prompts = [make_random_tokens(200, seed) for seed in range(10, 15)]
    run_request(tiny(), tmp_path, prompts[0])
    (first,) = list_entries(tmp_path)
    limit = int(first.stat().st_size * 3.5)
    (foreign_file := first.with_name("notes.kv")).write_text("not an entry")
    os.utime(foreign_file, (0, 0))
    for prompt in prompts[1:]:
        run_request(tiny(), tmp_path, prompt, prefix_cache_directory_bytes=limit)
    assert foreign_file.exists()
    assert sum(path.stat().st_size for path in list_entries(tmp_path)) <= limit
    assert [run_request(tiny(), tmp_path, prompts[i]).cached_tokens for i in (4, 0)] == [199, 0]


def test_a_process_that_shares_the_directory_can_be_killed(tiny, tmp_path):
    script = f"""
from llama_cffi import Model
model = Model({str(tiny())!r}, threads=1, prefix_cache_directory={str(tmp_path)!r})
for index in range(2000):
    model.generate({PROMPT[:300]} + [3 + index % 250] * 50, max_tokens=1)
    print(flush=True)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as writer:
        try:
            while not list_entries(tmp_path):
                assert writer.stdout.readline()
            assert run_request(tiny(), tmp_path).disk_cached_tokens >= 300
        finally:
            writer.send_signal(signal.SIGKILL)
    assert run_request(tiny(), tmp_path).disk_cached_tokens == 699


def test_an_unusable_directory_is_refused_by_name(tiny):
    with pytest.raises(ArgumentError, match=r"cannot use prefix_cache_directory=.*Not a directory"):
        Model(tiny(), prefix_cache_directory=tiny())


def test_an_entry_that_another_process_replaces_during_a_restore_is_a_miss(
    tiny, tmp_path, monkeypatch
):
    """Segments that start with the same token have the same key."""
    run_request(tiny(), tmp_path / "ours", [1, *PROMPT[:100]])
    run_request(tiny(), tmp_path / "theirs", [1, *PROMPT[100:200]])
    (ours,), (theirs,) = list_entries(tmp_path / "ours"), list_entries(tmp_path / "theirs")
    get_state = DiskTier.get_state

    def replace_and_get_state(*arguments):
        theirs.replace(ours)
        return get_state(*arguments)

    monkeypatch.setattr(DiskTier, "get_state", replace_and_get_state)
    assert run_request(tiny(), tmp_path / "ours", [1, *PROMPT[:100]]).cached_tokens == 0
