"""Build or install the peers, once, in the cache. All of them run the pinned llama.cpp."""

import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

from build_support.cache import compute_cache_key, ensure_cache_directory
from build_support.source import PIN, SERVER_BUILD_PATHS, fetch_pinned_tree
from build_support.toolchain import BACKENDS, describe_machine, find_build_tool
from llama_cffi._native.library import LIBRARY_DIRECTORY
from llama_cffi.cpus import count_usable_cpus

# Disable only the parts that need a network or that the benchmarks do not run.
_SERVER_OPTIONS = [
    f"-DLLAMA_{name}=OFF"
    for name in ("BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_APP", "USE_PREBUILT_UI", "OPENSSL")
]
_LINKED_SERVER_PROJECT = Path(__file__).with_name("linked_server")
_PYTHON_PEERS = ["llama-cpp-python==0.3.38", "diskcache", "onnxruntime"]


def build_llama_server():
    """Return the path of a CPU llama-server with upstream's default options and compiler flags."""

    def compile_into(directory):
        _compile_server(fetch_pinned_tree(SERVER_BUILD_PATHS), _SERVER_OPTIONS, directory)

    key = compute_cache_key([PIN["commit"], *_SERVER_OPTIONS, *describe_machine(BACKENDS["cpu"])])
    return ensure_cache_directory("peers", key, compile_into) / "bin" / "llama-server"


def build_linked_llama_server(source_tree):
    """Return the path of a llama-server that uses this package's libraries, and so its GPU."""
    options = [f"-DLLAMA_SOURCE={source_tree}", f"-DLIBRARY_DIRECTORY={LIBRARY_DIRECTORY}"]
    key = compute_cache_key([PIN["commit"], *options])
    compile_into = partial(_compile_server, _LINKED_SERVER_PROJECT, options)
    return ensure_cache_directory("peers", key, compile_into) / "bin" / "llama-server"


def _compile_server(project, options, directory):
    cmake, build_directory = find_build_tool("cmake"), directory / "build"
    configure = [cmake, "-S", project, "-B", build_directory, "-G", "Ninja", *options]
    configure += [f"-DCMAKE_MAKE_PROGRAM={find_build_tool('ninja')}"]
    configure += ["-DCMAKE_BUILD_RPATH_USE_ORIGIN=ON"]
    build = [cmake, "--build", build_directory, f"-j{count_usable_cpus()}", "-t", "llama-server"]
    for command in (configure, build):
        subprocess.run(command, check=True, stdout=sys.stderr)
    (build_directory / "bin").rename(directory / "bin")
    shutil.rmtree(build_directory)


def install_python_peers():
    """Return an import path with ONNX Runtime and llama-cpp-python.

    The latter is installed without its copy of llama.cpp, and loads llama-server's libraries.
    """

    def install_into(directory):
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "-t", directory]
        subprocess.run([*command, "-C", "wheel.cmake=false", *_PYTHON_PEERS], check=True)

    key = compute_cache_key([sys.implementation.cache_tag, *_PYTHON_PEERS])
    return ensure_cache_directory("peers", key, install_into)
