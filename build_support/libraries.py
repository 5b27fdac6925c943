"""Compile llama.cpp into shared libraries, cached by source, options and toolchain."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from build_support import ROOT, BuildError, print_status
from build_support.cache import compute_cache_key, ensure_cache_directory
from build_support.options import check_unused_options, get_cmake_arguments
from build_support.source import PIN, Source
from build_support.toolchain import (
    Backend,
    check_python_headers,
    choose_backend,
    describe_machine,
    find_build_tool,
    get_compiler_command,
    is_portable,
    uses_visual_studio,
)
from llama_cffi.cpus import count_usable_cpus

CMAKE_PROJECT = Path(__file__).with_name("cmake")
IMPORT_LIBRARY_DIRECTORY = "link"  # Windows .lib files, which only the linker needs


def compute_build_key(source: Source, backend: Backend) -> str:
    cmake_files = [path.read_bytes() for path in sorted(CMAKE_PROJECT.iterdir())]
    arguments = get_cmake_arguments(source, backend)
    return compute_cache_key(
        [source.compute_fingerprint(), *cmake_files, *arguments, *describe_machine(backend)]
    )


def build_libraries(source: Source) -> Path:
    """Return a cache directory with the libraries, their licences and build.json."""
    backend, reason = choose_backend()
    print_status(
        f"building llama.cpp {source.commit[:9]} for the {backend.name} backend ({reason})"
    )
    if is_portable():
        print_status("this build is portable: it includes every CPU backend variant")
    if source.commit != PIN["commit"]:
        print_status(
            f"this is not the pinned commit {PIN['commit'][:9]}, which the binding is written for"
        )
    key = compute_build_key(source, backend)
    check_python_headers()  # fail before the long compilation, not after it
    arguments = get_cmake_arguments(source, backend)

    def compile_into(directory: Path) -> None:
        # The build directory is kept after a failure, so that the next attempt resumes.
        build_directory = ROOT / "build" / f"llama-{key}"
        _configure_cmake(build_directory, source, backend, arguments)
        print_status("compiling; this takes minutes, and the result is cached")
        job_count = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(count_usable_cpus())
        # Visual Studio projects are multi-configuration and default to Debug.
        project = [
            str(build_directory),
            *(["--config", "Release"] if uses_visual_studio(backend) else []),
        ]
        _run_cmake("--build", *project, "--parallel", job_count)
        _run_cmake("--install", *project, "--component", "llama_cffi", "--prefix", str(directory))
        _copy_licences(source.tree, directory / "licenses")
        manifest = {
            "backend": backend.name,
            "commit": source.commit,
            "cmake_arguments": arguments,
            "libraries": sorted(path.name for path in directory.glob("*llama_cffi_*")),
        }
        (directory / "build.json").write_text(json.dumps(manifest, indent=2), encoding="utf-8")
        shutil.rmtree(build_directory)

    return ensure_cache_directory("builds", key, compile_into)


def _configure_cmake(
    build_directory: Path, source: Source, backend: Backend, arguments: list[str]
) -> None:
    # CMake reports unused options only for a fresh configuration.
    command = [find_build_tool("cmake"), "--fresh", f"-DLLAMA_SOURCE={source.tree.as_posix()}"]
    # CMake uses the last path given, so -S and -B follow any positional word in CMAKE_ARGS.
    command += [*arguments, "-S", str(CMAKE_PROJECT), "-B", str(build_directory)]
    compilers = {}
    if not uses_visual_studio(backend):
        command += ["-G", "Ninja", f"-DCMAKE_MAKE_PROGRAM={find_build_tool('ninja')}"]
        join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
        compilers = {name: join(get_compiler_command(name, backend)) for name in ("CC", "CXX")}
    process = subprocess.run(
        command, env=os.environ | compilers, capture_output=True, text=True, errors="replace"
    )
    if process.returncode:
        errors = process.stderr[max(0, process.stderr.find("CMake Error")) :].strip()
        requirement = f", which requires {backend.toolchain}" if backend.toolchain else ""
        raise BuildError(
            f"CMake failed to configure the {backend.name} build{requirement}. "
            f"Install the missing dependency, or correct CMAKE_ARGS.\n{errors}"
        )
    check_unused_options(source, process.stderr)


def _run_cmake(*arguments: str) -> None:
    if subprocess.run([find_build_tool("cmake"), *arguments]).returncode:
        raise BuildError(
            "llama.cpp failed to compile; the compiler's errors are above. If it ran out of "
            "memory, set CMAKE_BUILD_PARALLEL_LEVEL=1 and try again."
        )


def _copy_licences(tree: Path, directory: Path) -> None:
    shutil.copytree(tree / "licenses", directory)
    shutil.copy(tree / "LICENSE", directory / "LICENSE-llama.cpp")
    for licence in (tree / "vendor").rglob("LICENSE*"):
        shutil.copy(licence, directory / f"LICENSE-{licence.parent.name}")
