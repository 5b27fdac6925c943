"""The command line. `run` starts on the GPU machine's own Python, which may be 3.12."""

import argparse
import os
import sys
from pathlib import Path

from build_support import ROOT, exit_on_error
from gpu_check.kit import KIT_ARCHIVE, WORK_DIRECTORY, unpack_kit


def exec_kit_python(output_directory: Path, benchmark_model: str, step: str | None) -> None:
    """Unpack the kit and replace this process with `gpu_check.steps` on the kit's interpreter."""
    kit_directory = unpack_kit(KIT_ARCHIVE, WORK_DIRECTORY)
    python = str(kit_directory / "python" / "bin" / "python")
    # This interpreter's packages are built for another Python version.
    environment = {
        name: value
        for name, value in os.environ.items()
        if name not in ("PYTHONPATH", "PYTHONHOME")
    }
    environment |= {"PYTHONNOUSERSITE": "1", "PYTHONUNBUFFERED": "1"}
    arguments = [
        str(kit_directory / "llama.cpp"),
        str(output_directory),
        benchmark_model,
        step or "",
    ]
    host_import_paths = [str(Path(path).absolute()) for path in sys.path]
    os.chdir(ROOT)
    os.execve(
        python, [python, "-m", "gpu_check.steps", *arguments, *host_import_paths], environment
    )


def parse_model(value: str) -> str:
    """Validate --model before the build, and make a path absolute."""
    if value in ("small", "1b", "8b"):
        return value
    if not Path(value).is_file():
        raise argparse.ArgumentTypeError(f"expected small, 1b, 8b or a GGUF file, got {value!r}")
    return str(Path(value).resolve())


@exit_on_error()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m gpu_check")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("prepare", help="write the kit to build/gpu-kit; needs a network")
    run_parser = commands.add_parser("run", help="build, test and benchmark; needs no network")
    run_parser.add_argument(
        "--out",
        type=Path,
        default=WORK_DIRECTORY / "results",
        help="directory for logs and results",
    )
    run_parser.add_argument(
        "--model",
        type=parse_model,
        default="1b",
        help="benchmark model: small, 1b (the default), 8b or a GGUF file",
    )
    run_parser.add_argument("--step", choices=["tests", "benchmark"], help="default: both")
    options = parser.parse_args()
    if options.command == "prepare":
        from gpu_check.prepare import write_kit

        write_kit(KIT_ARCHIVE)
    else:
        exec_kit_python(options.out.resolve(), options.model, options.step)


main()
