import json
import platform

import pytest

from build_support import BuildError, libraries
from build_support.libraries import build_libraries
from build_support.source import BUILD_PATHS, PIN, Source, fetch_pinned_tree


@pytest.fixture(scope="module")
def pinned_source():
    return Source(fetch_pinned_tree(BUILD_PATHS), PIN["commit"])


@pytest.fixture
def forbid_compilation(monkeypatch):
    monkeypatch.setattr(libraries, "_run_cmake", lambda *_: pytest.fail("compilation started"))


def test_only_successful_builds_are_cached(set_env, stub_source, request, capfd):
    marker = stub_source.tree.parent / "marker"
    with (stub_source.tree / "CMakeLists.txt").open("a") as file:
        file.write(f"\nadd_custom_target(require_marker ALL test -e {marker})")
    with pytest.raises(BuildError, match="failed to compile"):
        build_libraries(stub_source)
    marker.touch()
    directory = build_libraries(stub_source)
    assert json.loads((directory / "build.json").read_text())["backend"] == "cpu"

    capfd.readouterr()
    request.getfixturevalue("forbid_compilation")
    assert build_libraries(stub_source) == directory
    assert "for the cpu backend (set by LLAMA_CFFI_BACKEND)" in capfd.readouterr().out


def test_only_unknown_options_are_reported(pinned_source, set_env, forbid_compilation):
    known = ["GGML_NATIVE", "GGML_CUDA_DEBUG", "LLAMA_FATAL_WARNINGS", "CMAKE_VERBOSE_MAKEFILE"]
    unknown = ["GGML_CDUA", "GGML_USE_CUDA", "LAMA_LTO", "LLAMA_CDUA"]
    set_env(CMAKE_ARGS=" ".join(f"-D{name}=OFF" for name in (*known, *unknown)))
    with pytest.raises(BuildError, match=rf"has no option {', '.join(unknown)}\. "):
        build_libraries(pinned_source)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-DGGML_CUDA=on", "LLAMA_CFFI_BACKEND=cuda"),
        ("-DLLAMA_CUDA=on", "LLAMA_CFFI_BACKEND=cuda"),
        ("-D GGML_VULKAN:BOOL=1", "LLAMA_CFFI_BACKEND=vulkan"),
        ("-DBUILD_SHARED_LIBS=OFF", "BUILD_SHARED_LIBS, which cannot be overridden"),
        ("-DGGML_BACKEND_DL=ON", "GGML_BACKEND_DL, which cannot be overridden"),
        ("'-DGGML_LTO=ON", "Cannot parse CMAKE_ARGS"),
        ("-DLLAMA_SOURCE=other", "LLAMA_SOURCE, which cannot be overridden"),
        ("GGML_LTO=ON", "-DNAME=VALUE"),
        ("--no-such-flag", "(?s)correct CMAKE_ARGS.*--no-such-flag"),
    ],
)
def test_ineffective_arguments_are_rejected(
    set_env, stub_source, forbid_compilation, arguments, message
):
    set_env(CMAKE_ARGS=arguments)
    with pytest.raises(BuildError, match=message):
        build_libraries(stub_source)


def test_unwritable_cache_error_names_path(set_env, stub_source):
    set_env(LLAMA_CFFI_CACHE=stub_source.tree / "LICENSE")
    with pytest.raises(BuildError, match=r"LICENSE.*Set LLAMA_CFFI_CACHE"):
        build_libraries(stub_source)


@pytest.mark.parametrize(
    ("portable", "arguments", "message"),
    [
        ("yes", "", "LLAMA_CFFI_PORTABLE is 'yes'; it must be 1 or 0"),
        ("1", "-DGGML_NATIVE=ON", "GGML_NATIVE, which portable builds do not support"),
        ("1", "-DGGML_AVX2=OFF", "GGML_AVX2, which portable builds do not support"),
        ("1", "-DGGML_RPC=ON", "GGML_RPC, which portable builds do not support"),
    ],
)
def test_invalid_portable_settings_are_rejected(set_env, stub_source, portable, arguments, message):
    set_env(LLAMA_CFFI_PORTABLE=portable, CMAKE_ARGS=arguments)
    with pytest.raises(BuildError, match=message):
        build_libraries(stub_source)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the tuning is for x86-64")
def test_portable_build_tunes_variants_by_instruction_set(
    pinned_source, set_env, forbid_compilation, tmp_path
):
    set_env(LLAMA_CFFI_PORTABLE=1, CC="gcc", CXX="g++")
    with pytest.raises(pytest.fail.Exception):
        build_libraries(pinned_source)
    (database,) = tmp_path.glob("build/*/compile_commands.json")
    commands = [entry["command"] for entry in json.loads(database.read_text())]
    assert not [command for command in commands if "=native" in command]
    kernels = [command for command in commands if command.endswith("arch/x86/repack.cpp")]
    for isa_flag, tuning_flag in (
        ("-mavx2", "-fschedule-insns"),
        ("-mavx512f", "-fprefetch-loop-arrays"),
    ):
        combinations = {(isa_flag in command, tuning_flag in command) for command in kernels}
        assert combinations == {(True, True), (False, False)}
