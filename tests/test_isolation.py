import random
import sys

import psutil
import pytest

from llama_cffi.constraints import guidance, subprocess_validation
from llama_cffi.isolation import WorkerError, WorkerProcess
from tests.interrupts import call_with_interrupt
from tests.subprocesses import run_python

JOB = """
import os, threading

def handle_request(code):
    return eval(code)

def loop_forever():
    while True:
        pass
"""
# Enforces limits as on macOS and Windows. On Linux, ru_maxrss would include the parent's peak.
USE_WATCHDOG = """
import psutil, types
from llama_cffi.platforms import limits
limits.sys = types.SimpleNamespace(platform="darwin")
limits._get_peak_memory = lambda: psutil.Process().memory_info().rss
"""


@pytest.fixture
def job(tmp_path):
    (path := tmp_path / "eval_job.py").write_text(JOB)
    return path


@pytest.fixture
def start_worker(job):
    def start_worker_with_source(source=JOB):
        job.write_text(source)
        return WorkerProcess(job)

    return start_worker_with_source


def capture_worker_error(worker, request, **limits):
    with pytest.raises(WorkerError) as raised:
        worker.call_worker(request, **limits)
    assert not worker.is_alive
    assert not psutil.pid_exists(worker.process.pid)
    return raised.value


def test_a_worker_responds_until_it_is_closed_even_if_the_job_prints(start_worker):
    limits = {"cpu_seconds": 60, "memory_bytes": 2**28, "stack_bytes": 2**20}
    with start_worker() as worker:
        assert worker.call_worker("os.write(1, b'noise')") == 5
        assert worker.call_worker("[1, 'é']", **limits) == [1, "é"]
        assert worker.call_worker("len(bytearray(2**28))") == 2**28  # limits are per request
    assert not worker.is_alive


@pytest.mark.parametrize(
    ("code", "cause", "message"),
    [
        ("os.abort()", "crash", "Abort"),
        ("os._exit(9)", "other", "exit status 9"),
        ("1 / 0", "other", "ZeroDivisionError"),
    ],
)
def test_the_error_reports_the_exit_cause(start_worker, code, cause, message):
    error = capture_worker_error(start_worker(), code, stack_bytes=2**20)
    assert (error.cause, message in str(error)) == (cause, True)


@pytest.mark.parametrize("setup", ["", USE_WATCHDOG], ids=["kernel", "watchdog"])
def test_cpu_time_and_memory_are_limited(start_worker, setup):
    error = capture_worker_error(start_worker(JOB + setup), "loop_forever()", cpu_seconds=0.05)
    assert error.cause == "time"
    code = "[b'x' * 2**27, threading.Event().wait()]"
    limits = {"memory_bytes": 2**26, "timeout_seconds": 60}
    assert capture_worker_error(start_worker(JOB + setup), code, **limits).cause == "memory"


def test_the_watchdog_can_stop_llguidance(start_worker):
    schema = {"allOf": [{"pattern": f"a{i}b"} for i in range(1500)]}
    request = guidance.build_schema_grammar(schema), guidance.PARSER_LIMITS
    worker = start_worker(subprocess_validation._JOB.read_text() + USE_WATCHDOG)
    limits = {"cpu_seconds": 0.05, "stack_bytes": guidance.STACK_BYTES}
    assert capture_worker_error(worker, request, **limits).cause == "time"


def test_a_blocked_worker_times_out(start_worker):
    error = capture_worker_error(start_worker(), "threading.Event().wait()", timeout_seconds=0.05)
    assert error.cause == "time"


def test_an_import_error_in_the_job_is_reported(start_worker):
    error = capture_worker_error(start_worker("import no_such_module"), b"x" * 2**20)
    assert "no_such_module" in str(error)


def test_a_missing_interpreter_raises_worker_error(start_worker, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "missing"))
    with pytest.raises(WorkerError, match="cannot start"):
        start_worker()


def test_an_interrupted_worker_never_returns_a_stale_response(start_worker):
    generator = random.Random(0)
    for _ in range(10):
        with start_worker() as worker:
            assert worker.call_worker("0") == 0
            call_with_interrupt(lambda: worker.call_worker("1"), generator.uniform(1e-4, 1e-3))
            assert not worker.is_alive or worker.call_worker("2") == 2


def test_a_forked_child_does_not_stop_the_worker_of_its_parent(job):
    code = """
        import os, sys
        from llama_cffi.isolation import WorkerProcess

        worker = WorkerProcess(sys.argv[1])
        if not os.fork():
            worker.close()
            sys.exit(WorkerProcess(sys.argv[1]).call_worker("7"))
        print(os.waitstatus_to_exitcode(os.wait()[1]), worker.call_worker("1 + 1"))
    """
    assert run_python(code, job) == "7 2"


def test_exit_stops_a_busy_worker(job):
    code = """
        import sys, threading
        from llama_cffi.isolation import WorkerProcess

        worker = WorkerProcess(sys.argv[1])
        print(worker.call_worker("os.getpid()"))
        request = "threading.Event().wait(60)"
        threading.Thread(target=worker.call_worker, args=[request], daemon=True).start()
    """
    assert not psutil.pid_exists(int(run_python(code, job)))


def test_a_file_is_shared_with_a_worker_when_the_parent_has_no_stdin(job):
    code = """
        import os, sys
        from pathlib import Path
        from llama_cffi.isolation import WorkerProcess
        from llama_cffi.platforms.descriptors import share_with_subprocess

        job = Path(sys.argv[1])
        os.close(0)
        with share_with_subprocess(job) as (path, descriptors):
            with WorkerProcess(job, descriptors) as worker:
                print(worker.call_worker(f"os.path.getsize({str(path)!r})"))
    """
    assert int(run_python(code, job)) == len(JOB)
