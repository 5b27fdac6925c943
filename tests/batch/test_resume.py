"""Resuming after an interruption, and the files that a job must not modify."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from llama_cffi import InferenceError
from llama_cffi._native.context import NativeContext
from llama_cffi.batch.input_file import InputFile
from llama_cffi.batch.job import open_job
from llama_cffi.errors import BatchError
from llama_cffi.sources import resolve

VERSION_1_OUTPUT = Path(__file__).with_name("data") / "output_version_1.jsonl"
LINES = [{"id": "é", "prompt": "one"}, b"", b"bad", {"prompt": "two"}]


def test_a_truncated_output_keeps_exactly_the_complete_records(job, load):
    model = load(job.write_input(*LINES).model)

    def open_test_job():
        return open_job(job.source, job.output, model_files=[], options=2)

    with open_test_job() as fresh:
        list(fresh.run(model, model.default_sampling, {"max_tokens": 1}))
    complete = job.output.read_bytes()
    ends = [index + 1 for index, byte in enumerate(complete) if byte == ord("\n")]
    for length in [*range(60), *(end + offset for end in ends for offset in (-2, -1, 0, 1, 20))]:
        job.output.write_bytes(remaining := complete[:length])
        with open_test_job() as resumed:
            assert (resumed.completed_count, resumed.failed_count) == (
                remaining.count(b"\n"),
                remaining.count(b"\n") >= 2,
            )
        assert job.output.read_bytes() == remaining[: remaining.rfind(b"\n") + 1]


def test_resuming_processes_only_the_remaining_lines(job):
    expected = job.write_input(*LINES).run_and_read_records(status=3)
    job.output.write_bytes(job.output.read_bytes().replace(b'"length"', b'"marked"', 1)[:-9])
    expected[0]["finish_reason"] = "marked"
    job.source.write_bytes(job.source.read_bytes().replace(b"\n", b"\r\n"))
    outcome = job.run("--parallel=1")
    assert outcome.stderr == "2 of 3 lines are already complete\n2 succeeded, 1 failed\n"
    assert (outcome.exit_code, job.read_records()) == (3, expected)
    assert job.run_and_read_records(status=3) == expected


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize(("name", "status"), [("SIGKILL", -9), ("SIGINT", 130)])
def test_a_stopped_process_resumes_with_nothing_lost_or_duplicated(job, name, status):
    job.write_input(*({"id": i, "prompt": "a", "regex": f"{i % 7}"} for i in range(300)))
    command = [sys.executable, "-m", "llama_cffi.cli", *job.build_arguments()]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as child:
        try:
            while not (job.output.exists() and job.output.stat().st_size):
                assert child.poll() is None
                time.sleep(0.001)
            child.send_signal(signal.SIGSTOP)
            os.waitpid(child.pid, os.WUNTRACED)
            assert "another job is writing to" in job.run_and_read_error()
            child.send_signal(getattr(signal, name))
        finally:
            child.send_signal(signal.SIGCONT)
        assert (child.wait(60), child.stderr.read()) == (status, b"")
    assert job.output.read_bytes().count(b"\n") < 300
    results = [(item["id"], item["text"]) for item in job.run_and_read_records()]
    assert results == [(i, f"{i % 7}") for i in range(300)]


def test_a_version_1_output_resumes(job, tiny):
    """Version 0.2.0 wrote the fixture, with the default flags of `job` and this input."""
    job.write_input(*LINES).model = tiny()
    records = VERSION_1_OUTPUT.read_bytes().splitlines(keepends=True)
    job.output.write_bytes(b"".join(records))
    expected = job.run_and_read_records(status=3)
    assert job.output.read_bytes() == b"".join(records)
    assert "differs in its model;" in job.run_and_read_error("-m", tiny("gpt2"))
    job.output.write_bytes(b"".join(records)[:-30])
    resumed = job.run_and_read_records(status=3)
    assert resumed[:2] == expected[:2]
    assert resumed[2]["job"].startswith("v2-")
    assert resumed[2]["text"] == expected[2]["text"]
    assert job.run_and_read_records(status=3) == resumed


def test_an_output_of_a_later_version_is_not_modified(job):
    job.write_input(*LINES).run_and_read_records(status=3)
    job.output.write_bytes(job.output.read_bytes().replace(b'"v2-', b'"v3-'))
    assert "has format version 3" in job.run_and_read_error()


def test_a_model_with_one_changed_byte_does_not_resume_the_output(job, tmp_path):
    original = job.model.read_bytes() + bytes(2**23)  # large enough for sampling to skip bytes
    job.model = tmp_path / "model.gguf"
    job.model.write_bytes(original)
    job.write_input(*LINES).run_and_read_records(status=3)
    fingerprint = resolve(job.model).fingerprint()
    job.model.write_bytes(original[:-5000] + b"\1" + original[-4999:])
    assert resolve(job.model).fingerprint() == fingerprint
    assert "differs in its model;" in job.run_and_read_error()


def test_an_output_with_nul_bytes_from_a_power_failure_resumes(job):
    expected = job.write_input({"embed": "a"}, {"embed": "b"}).run_and_read_records()
    complete = job.output.read_bytes()
    second = complete.index(b"\n") + 1
    lengths = [0, 5, 100, 300, second - 1, second, second + 5, len(complete)]
    with_hole = complete[:100] + bytes(50) + complete[150:]
    for damaged in [*(complete[:length] + bytes(4096) for length in lengths), with_hole]:
        job.output.write_bytes(damaged)
        records = job.run_and_read_records()
        assert [record["line"] for record in records] == [1, 2]
        for record, original in zip(records, expected, strict=True):
            assert record["embedding"] == pytest.approx(original["embedding"], abs=1e-3)


def test_the_lock_file_is_deleted(job, tmp_path):
    job.write_input(*LINES).run_and_read_records(status=3)
    job.run_and_read_error("-n5")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_a_device_error_stops_the_job_and_is_not_recorded(job, monkeypatch):
    def raise_device_error(*arguments, **options):
        raise InferenceError("the device is lost")

    with monkeypatch.context() as patch:
        patch.setattr(NativeContext, "decode", raise_device_error)
        assert "the device is lost" in job.write_input({"prompt": "a"}).run_and_read_error()
    assert "text" in job.run_and_read_records()[0]


def test_a_different_job_does_not_resume_the_output(job, tiny):
    job.write_input(*LINES).run_and_read_records(status=3)
    job.output.write_bytes(job.output.read_bytes()[:-9])
    for flag in "-n5", "--seed=0", "--n-ctx=99", "--cache-type-k=f32", '--defaults={"logprobs":1}':
        assert "differs in its options;" in job.run_and_read_error(flag)
    assert "differs in its model;" in job.run_and_read_error("-m", tiny())
    assert (
        "differs in its input;"
        in job.write_input(*LINES[:-1], {"prompt": "too"}).run_and_read_error()
    )


@pytest.mark.parametrize(
    "data",
    [b"notes\n", b"notes", b"\n", b'{"line": 1, "text": "mine"}', bytes(4096) + b"notes", b"{\0}"],
)
def test_other_files_are_not_modified(job, data):
    job.output.write_bytes(data)
    assert "is not this job's output" in job.write_input(*LINES).run_and_read_error()


def test_an_edited_output_is_not_modified(job):
    job.write_input(*LINES).run_and_read_records(status=3)
    a, b, c = job.output.read_bytes().splitlines(keepends=True)
    for lines in [a, c], [a, a], [a, b"notes"], [a, b[:-5] + b"\n"], [a, b, c, c]:
        job.output.write_bytes(b"".join(lines))
        assert f"was modified: its line {len(lines)} " in job.run_and_read_error()


def test_invalid_paths(job, tmp_path):
    assert "in.jsonl: No such file" in job.run_and_read_error()
    job.write_input(*LINES).output = job.source
    assert "is the input" in job.run_and_read_error()
    job.output = tmp_path / "missing" / "out.jsonl"
    assert "out.jsonl: No such file" in job.run_and_read_error()
    job.output = Path(os.devnull)
    assert "must be a regular file" in job.run_and_read_error()
    job.source = Path(os.devnull)
    assert "must be a regular file" in job.run_and_read_error()


def test_an_input_that_changes_during_a_job_stops_it(job):
    lines = iter(InputFile(job.write_input(*LINES).source))
    next(lines)
    job.write_input(*LINES, *LINES)
    with pytest.raises(BatchError, match="changed while the job was running"):
        next(lines)
