import platform
import sys
import sysconfig
from pathlib import Path

import pytest

from build_support import BuildError
from build_support.libraries import build_libraries, compute_build_key
from build_support.options import get_cmake_arguments
from build_support.source import Source
from build_support.toolchain import BACKENDS, choose_backend, find_build_tool

GPU_TOOLS = {
    "cuda": "nvcc",
    "metal": "xcrun",
    "vulkan": "glslc",
    "hip": "hipconfig",
    "sycl": "icpx",
}


@pytest.mark.parametrize(
    ("system", "tools", "expected"),
    [
        ("linux x86_64", {}, "cpu"),
        ("linux x86_64", {"nvcc": ""}, "cpu"),
        ("linux x86_64", {"nvidia-smi": "echo 9.0"}, "cpu"),
        ("linux x86_64", {"nvcc": "", "nvidia-smi": "echo No devices were found; exit 6"}, "cpu"),
        ("linux x86_64", {"nvcc": "", "nvidia-smi": "echo 9.0"}, "cuda"),
        ("linux x86_64", {"glslc": "", "hipconfig": "", "icpx": ""}, "cpu"),
        ("darwin arm64", {"xcrun": ""}, "metal"),
        ("darwin arm64", {}, "cpu"),
        ("darwin x86_64", {"xcrun": ""}, "cpu"),
    ],
)
def test_detection_requires_toolchain_and_device(add_tool, monkeypatch, system, tools, expected):
    for name, script in tools.items():
        add_tool(name, script)
    name, machine = system.split()
    with monkeypatch.context() as patch:
        patch.delenv("LLAMA_CFFI_BACKEND")
        patch.setattr(sys, "platform", name)
        patch.setattr(platform, "machine", lambda: machine)
        backend, _ = choose_backend()
    assert backend.name == expected


def test_portable_build_ignores_local_gpu(add_tool, set_env):
    add_tool("nvcc")
    add_tool("nvidia-smi", "echo 9.0")
    set_env(LLAMA_CFFI_BACKEND="", LLAMA_CFFI_PORTABLE=1)
    assert choose_backend()[0].name == "cpu"


@pytest.mark.parametrize("name", BACKENDS)
def test_only_requested_backend_is_enabled(add_tool, set_env, stub_source, name):
    for program in GPU_TOOLS.values():
        add_tool(program)
    add_tool("nvidia-smi", "echo 9.0")
    set_env(LLAMA_CFFI_BACKEND=name.upper())
    backend, _ = choose_backend()
    enabled = [word for word in get_cmake_arguments(stub_source, backend) if word.endswith("=ON")]
    assert enabled == ([] if name == "cpu" else [f"-DGGML_{name.upper()}=ON"])


@pytest.mark.parametrize(("portable", "expected"), [(0, "ON"), (1, "OFF")])
def test_source_date_epoch_does_not_disable_native_build(set_env, stub_source, portable, expected):
    set_env(SOURCE_DATE_EPOCH=1, LLAMA_CFFI_PORTABLE=portable)
    arguments = get_cmake_arguments(stub_source, BACKENDS["cpu"])
    assert [word for word in arguments if "GGML_NATIVE" in word] == [f"-DGGML_NATIVE={expected}"]


def test_toolchain_is_found_via_cuda_home(add_tool, set_env, stub_source, tmp_path):
    add_tool("nvcc")
    set_env(LLAMA_CFFI_BACKEND="cuda", CUDA_HOME=tmp_path, PATH=tmp_path / "nothing")
    backend, _ = choose_backend()
    assert f"-DCMAKE_CUDA_COMPILER={tmp_path}/bin/nvcc" in get_cmake_arguments(stub_source, backend)


def test_unknown_backend_error_lists_backends(set_env):
    set_env(LLAMA_CFFI_BACKEND="cdua")
    with pytest.raises(BuildError, match=r"'cdua'.*cpu, cuda, metal, vulkan, hip, sycl"):
        choose_backend()


@pytest.mark.parametrize(("name", "program"), GPU_TOOLS.items())
def test_missing_toolchain_does_not_fall_back_to_cpu(add_tool, set_env, name, program):
    set_env(LLAMA_CFFI_BACKEND=name)
    with pytest.raises(BuildError, match=f"The {name} backend requires .* {program} was not found"):
        choose_backend()


@pytest.mark.parametrize(("present", "missing"), [("cc", r"c\+\+"), ("c++", "cc")])
def test_missing_compiler_error_names_package(add_tool, stub_source, present, missing):
    add_tool(present)
    with pytest.raises(BuildError, match=f"'{missing}' was not found.*build-essential"):
        build_libraries(stub_source)


def test_missing_python_headers_fail_before_compilation(
    set_env, stub_source, monkeypatch, tmp_path
):
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    with pytest.raises(BuildError, match="python3-dev"):
        build_libraries(stub_source)
    assert not (tmp_path / "build").exists()


@pytest.mark.parametrize("name", ["cmake", "ninja"])
def test_pip_build_tools_take_precedence_over_path(add_tool, name):
    add_tool(name)
    assert Path(find_build_tool(name)).is_relative_to(sys.prefix)


def make_compiler_script(version="1.0", macros="__AVX2__"):
    return f'if [ "$1" = --version ]; then echo {version}; else echo {macros}; fi'


def test_build_key_depends_on_every_build_input(add_tool, set_env, stub_source):
    for program in ("cc", "c++", "other-cc", "nvcc"):
        add_tool(program, make_compiler_script())
    changes = {
        "options": lambda: set_env(CMAKE_ARGS="-DGGML_NATIVE=OFF"),
        "portable": lambda: set_env(CMAKE_ARGS="", LLAMA_CFFI_PORTABLE=1),
        "flags": lambda: set_env(CXXFLAGS="-O1"),
        "processor": lambda: add_tool("cc", make_compiler_script(macros="__AVX512F__")),
        "compiler's version": lambda: add_tool("c++", make_compiler_script(version="2.0")),
        "compiler": lambda: set_env(CC="other-cc"),
        "edited file": lambda: (stub_source.tree / "src" / "README").write_text("edited"),
        "new file": lambda: (stub_source.tree / "ggml" / "new.c").touch(),
        "backend": lambda: set_env(LLAMA_CFFI_BACKEND="cuda"),
        "toolkit": lambda: add_tool("nvcc", make_compiler_script(version="2.0")),
        "GPU": lambda: add_tool("nvidia-smi", "echo 9.0"),
    }
    keys = [compute_build_key(stub_source, choose_backend()[0])]
    for name, change in changes.items():
        change()
        keys.append(compute_build_key(stub_source, choose_backend()[0]))
        assert keys[-1] not in keys[:-1], name
    assert compute_build_key(Source(stub_source.tree, "1" * 40), BACKENDS["cuda"]) not in keys


def test_build_key_is_independent_of_source_location(set_env, stub_source, tmp_path):
    key = compute_build_key(stub_source, BACKENDS["cpu"])
    moved = Source(stub_source.tree.rename(tmp_path / "moved"), stub_source.commit)
    assert compute_build_key(moved, BACKENDS["cpu"]) == key
