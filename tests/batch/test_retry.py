"""`--retry-failed` copies the successful results of an earlier output."""

from tests.batch.test_resume import LINES, VERSION_1_OUTPUT


def move_output(job):
    """Rename the output, marking its results so that a copy differs from a recomputed one."""
    previous = job.output.with_name("previous.jsonl")
    previous.write_bytes(job.output.read_bytes().replace(b'"length"', b'"copied"'))
    job.output.unlink()
    return previous


def test_only_failed_new_and_edited_lines_are_computed(job):
    long_line = {"prompt": "a" * 100}
    job.write_input({"prompt": "a"}, b"bad", {"prompt": "b"}, long_line, {"prompt": "c"})
    job.run_and_read_records("--n-ctx=64", status=3)
    previous = move_output(job)
    before = previous.read_bytes()
    job.write_input({"prompt": "a"}, {"prompt": "B"}, long_line, {"prompt": "c"}, {"prompt": "d"})
    records = job.run_and_read_records("--retry-failed", previous)
    assert [record["line"] for record in records] == [1, 2, 3, 4, 5]
    reasons = [record["finish_reason"] for record in records]
    assert reasons == ["copied", "length", "length", "copied", "length"]
    assert previous.read_bytes() == before


def test_equal_lines_keep_their_own_results_when_a_retry_resumes(job):
    job.generation_flags = ["-n8", "--temperature=2"]
    texts = [r["text"] for r in job.write_input(*[{"prompt": "a"}] * 3).run_and_read_records()]
    assert len(set(texts)) == 3
    flags = "--retry-failed", move_output(job)
    job.run_and_read_records(*flags)
    job.output.write_bytes(job.output.read_bytes()[:-9])
    assert [record["text"] for record in job.run_and_read_records(*flags)] == texts


def test_a_version_1_output_is_retried_by_line_number(job, tiny):
    job.write_input(*LINES).model = tiny()
    job.output.write_bytes(VERSION_1_OUTPUT.read_bytes())
    flags = "--retry-failed", move_output(job)
    records = job.run_and_read_records(*flags, status=3)
    assert [record.get("finish_reason") for record in records] == ["copied", None, "copied"]
    assert "needs the unmodified input" in job.write_input(*LINES[1:]).run_and_read_error(*flags)


def test_unusable_previous_outputs(job, tiny):
    job.write_input({"prompt": "a"}).run_and_read_records()
    assert "is the output to retry" in job.run_and_read_error("--retry-failed", job.output)
    previous = move_output(job)
    assert "another model" in job.run_and_read_error("--retry-failed", previous, "-m", tiny())
    assert "is not a batch output" in job.run_and_read_error("--retry-failed", job.source)
    previous.unlink()
    assert "No such file" in job.run_and_read_error("--retry-failed", previous)
