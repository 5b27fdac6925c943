"""Build, test and benchmark, on the kit's interpreter. `python -m gpu_check run` starts this."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from build_support import ROOT, BuildError, exit_on_error, print_status
from build_support.source import COMMIT_STAMP, PIN
from build_support.toolchain import choose_backend
from gpu_check.cuda import configure_toolkit
from gpu_check.kit import WORK_DIRECTORY

_PRINT_DEVICES = """
from llama_cffi import system_info
print(info := system_info())
if not any(device.is_gpu for device in info.devices):
    raise SystemExit("llama.cpp detects no GPU, so every test would be skipped")
"""
_PYTEST_ARGUMENTS = [
    *("tests/devices", "-m", "gpu or rpc", "--verbose", "--durations=5"),
    # xdist replaces a worker that aborts or hangs, so the remaining tests still run.
    *("--numprocesses=1", "--max-worker-restart=20"),
    *("-o", "faulthandler_timeout=120", "-o", "faulthandler_exit_on_timeout=true"),
]
_LOG_TAIL_LINE_COUNT = 25


def run_step(name: str, python_arguments: Sequence[str], output_directory: Path) -> bool:
    """Run Python with its output in `name`.log, and return whether it succeeded."""
    log_path = output_directory / f"{name}.log"
    print_status(f"{name}: started; the log is {log_path}")
    start_time = time.monotonic()
    with log_path.open("wb") as log:
        command = [sys.executable, *python_arguments]
        exit_code = subprocess.run(command, cwd=ROOT, stdout=log, stderr=log).returncode
    if exit_code:
        lines = log_path.read_text(encoding="utf-8", errors="replace").splitlines()
        print(*lines[-_LOG_TAIL_LINE_COUNT:], sep="\n")
    outcome = f"failed with status {exit_code}" if exit_code else "passed"
    print_status(f"{name}: {outcome} after {time.monotonic() - start_time:.0f} s")
    return exit_code == 0


def run_steps(
    source_tree: Path, output_directory: Path, benchmark_model: str, only_step: str = ""
) -> None:
    """Raise BuildError if a step fails. The benchmark runs even if tests fail."""
    output_directory.mkdir(parents=True, exist_ok=True)
    test_report, table = output_directory / "tests.xml", output_directory / "benchmark.md"
    measurements = table.with_suffix(".json")
    results = {"tests": [test_report], "benchmark": [table, measurements]}
    selected = [only_step] if only_step else list(results)
    for previous_result in (path for name in selected for path in results[name]):
        previous_result.unlink(missing_ok=True)
    prerequisites = {
        "build": ["setup.py", "--quiet", "build_ext", "--inplace"],
        "devices": ["-c", _PRINT_DEVICES],
    }
    benchmark_options = [f"--source={source_tree}", f"--model={benchmark_model}", f"--out={table}"]
    benchmark_options += [f"--save={measurements}"]
    checks = {
        "tests": ["-m", "pytest", *_PYTEST_ARGUMENTS, f"--junitxml={test_report}"],
        "benchmark": ["-m", "benchmarks", "traffic", *benchmark_options],
    }
    for name, arguments in prerequisites.items():
        if not run_step(name, arguments, output_directory):
            raise BuildError(f"The {name} step failed, so no test or benchmark ran.")
    if failed := [name for name in selected if not run_step(name, checks[name], output_directory)]:
        raise BuildError(f"Failed steps: {', '.join(failed)}. The logs are in {output_directory}.")
    print_status(f"all steps passed; the results are in {output_directory}")


@exit_on_error()
def main() -> None:
    source_tree, output_directory, benchmark_model, only_step, *host_import_paths = sys.argv[1:]
    backend, reason = choose_backend()
    if backend.name == "cpu":
        raise BuildError(f"The backend is cpu ({reason}). Set LLAMA_CFFI_BACKEND to a GPU backend.")
    if backend.name == "cuda":
        configure_toolkit(WORK_DIRECTORY / "include", [*sys.path, *host_import_paths])
    Path(source_tree, COMMIT_STAMP).write_text(PIN["commit"])  # unpack_kit has checked the commit
    os.environ["LLAMA_CFFI_SOURCE"] = source_tree
    # Unlike inference, compilation gains from SMT siblings.
    os.environ.setdefault("CMAKE_BUILD_PARALLEL_LEVEL", str(os.process_cpu_count()))
    run_steps(Path(source_tree), Path(output_directory), benchmark_model, only_step)


if __name__ == "__main__":
    main()
