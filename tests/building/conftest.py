import dataclasses
import os

import pytest

from build_support import libraries, source, toolchain


@pytest.fixture
def set_env(monkeypatch, tmp_path):
    """Start with an empty cache and no build variables. `set_env(NAME=value)` sets variables."""

    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    for name in ("LLAMA_CFFI_SOURCE", "LLAMA_CFFI_PORTABLE", "CMAKE_ARGS", "CC", "CXX"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(libraries, "ROOT", tmp_path)
    set_variables(LLAMA_CFFI_BACKEND="cpu", LLAMA_CFFI_CACHE=tmp_path / "cache")
    return set_variables


@pytest.fixture
def add_tool(set_env, monkeypatch, tmp_path):
    """Empty the PATH. `add_tool(name, script)` then puts a shell script on it."""
    directory = tmp_path / "bin"
    directory.mkdir()
    set_env(PATH=directory)
    for name, backend in toolchain.BACKENDS.items():
        from_variables = tuple(path for path in backend.tool_directories if path.startswith("$"))
        isolated = dataclasses.replace(backend, tool_directories=from_variables)
        monkeypatch.setitem(toolchain.BACKENDS, name, isolated)
    for name in ("CUDA_HOME", "CUDA_PATH", "VULKAN_SDK", "ROCM_PATH"):
        monkeypatch.delenv(name, raising=False)

    def write_script(name, script=""):
        (directory / name).write_text(f"#!/bin/sh\n{script}\n")
        (directory / name).chmod(0o755)

    return write_script


@pytest.fixture
def stub_source(tmp_path):
    """A Source with llama.cpp's layout and backend options, but nothing to compile."""
    tree = tmp_path / "llama.cpp"
    for name in source.BUILD_PATHS:
        if name not in ("CMakeLists.txt", "LICENSE"):
            (tree / name).mkdir(parents=True)
            (tree / name / "README").write_text(name)
    (tree / "include" / "llama.h").touch()
    (tree / "LICENSE").write_text("the licence")
    options = filter(None, (backend.cmake_option for backend in toolchain.BACKENDS.values()))
    lines = [f'option({name} "")' for name in (*options, "LLAMA_BUILD_COMMIT")]
    (tree / "CMakeLists.txt").write_text(os.linesep.join(lines))
    return source.Source(tree, "0" * 40)
