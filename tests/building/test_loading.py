import json
import platform
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest

from llama_cffi import Sampling
from llama_cffi._native import BUILD, ffi, lib
from llama_cffi._native.library import LIBRARY_DIRECTORY
from tests.building.helpers import compile_library
from tests.subprocesses import run_python

IMPORT_SCRIPT = """
import sys
sys.path.insert(0, sys.argv[1])
from llama_cffi import LlamaError
try:
    import llama_cffi.native
except LlamaError as error:
    print(error)
"""
FOREIGN_GGML_SOURCE = """
#include <stdlib.h>
void ggml_init(void) { abort(); }
void ggml_commit(void) { abort(); }
void ggml_backend_reg_count(void) { abort(); }
void ggml_cpu_init(void) { abort(); }
void ggml_cpu_has_avx(void) { abort(); }
void llama_print_system_info(void) { abort(); }
"""
SYSTEM_INFO = ffi.string(lib.llama_print_system_info()).decode()
ROOT = LIBRARY_DIRECTORY.parents[2]
PORTABLE = "-DGGML_BACKEND_DL=ON" in BUILD["cmake_arguments"]


@pytest.fixture
def library_copy(tmp_path):
    """Copy the package to `tmp_path`, and return the copy's library directory."""
    shutil.copytree(ROOT / "llama_cffi", tmp_path / "llama_cffi")
    return tmp_path / LIBRARY_DIRECTORY.relative_to(ROOT)


@pytest.mark.parametrize("pattern", ["*ggml-cpu*", "*cpu_check*", "build.json"])
def test_missing_file_error_names_path(library_copy, tmp_path, pattern):
    path = min(library_copy.glob(pattern))
    path.unlink()
    assert run_python(IMPORT_SCRIPT, tmp_path).startswith(f"{path} is missing. Reinstall")


@pytest.mark.parametrize("pattern", ["*ggml-cpu*", "build.json"])
def test_empty_file_raises(library_copy, tmp_path, pattern):
    for path in library_copy.glob(pattern):
        path.write_bytes(b"")
    assert run_python(IMPORT_SCRIPT, tmp_path).startswith("llama.cpp could not be loaded")


def test_libraries_of_another_commit_are_rejected(library_copy, tmp_path):
    (path,) = library_copy.glob("*ggml-base.*")
    ours, other = BUILD["commit"], "1" * len(BUILD["commit"])
    path.write_bytes(path.read_bytes().replace(ours.encode(), other.encode()))
    assert f"{other}, but the binding was compiled for {ours}" in run_python(
        IMPORT_SCRIPT, tmp_path
    )


@pytest.mark.skipif(sys.platform != "linux", reason="only ELF has a global symbol scope")
@pytest.mark.parametrize("steps", ["load_foreign(); load_ours()", "load_ours(); load_foreign()"])
def test_foreign_ggml_symbols_are_not_used(tmp_path, steps):
    foreign_library = compile_library(tmp_path / "libggml-base.so", FOREIGN_GGML_SOURCE)
    for name in BUILD["libraries"]:
        shutil.copy(foreign_library, tmp_path / name)
    code = f"""
        import ctypes, sys
        load_foreign = lambda: ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
        load_ours = lambda: __import__("llama_cffi.native")
        {steps}
        from llama_cffi.native import ffi, lib
        print(ffi.string(lib.llama_print_system_info()).decode())
    """
    assert (
        run_python(code, foreign_library, env={"LD_LIBRARY_PATH": str(tmp_path)})
        == SYSTEM_INFO.strip()
    )


def test_no_plugin_is_loaded_from_outside_library_directory(tmp_path):
    code = "#include <stdlib.h>\n__attribute__((constructor)) void loaded(void) { abort(); }"
    foreign_plugin = compile_library(tmp_path / "libggml-cpu.so", code)
    for name in ("libggml-cpu-haswell.so", "libggml-cuda.so", *BUILD["libraries"]):
        shutil.copy(foreign_plugin, tmp_path / name)
    code = """
        import os, sys, llama_cffi
        os.chdir(sys.argv[1])
        from llama_cffi.native import lib
        lib.llama_supports_gpu_offload()
        print(lib.ggml_backend_reg_count())
    """
    count = run_python(code, tmp_path, env={"GGML_BACKEND_PATH": str(foreign_plugin)})
    assert int(count) == lib.ggml_backend_reg_count()


@pytest.mark.skipif(PORTABLE or sys.platform != "linux", reason="needs a non-portable Linux build")
def test_only_best_supported_cpu_variant_is_loaded(library_copy, tmp_path):
    names = [name for name in BUILD["libraries"] if "cpu_check" not in name]
    # ggml's score ignores CPU features that the operating system has disabled.
    for variant, score, missing in [("a", 1, 0), ("b", 5, 0), ("c", 0, 0), ("d", 9, '"avx"')]:
        code = f"""
            #include <stdio.h>
            const char *missing_cpu_feature(void) {{ return {missing}; }}
            int ggml_backend_score(void) {{ return {score}; }}
            void *ggml_backend_init(void) {{ puts("{variant}"); return 0; }}
        """
        check = compile_library(library_copy / f"libllama_cffi_cpu_check-{variant}.so", code)
        names += [check.name, f"libllama_cffi_ggml-cpu-{variant}.so"]
        shutil.copy(check, library_copy / names[-1])
    names = [name for name in names if "ggml-cpu." not in name]
    (library_copy / "build.json").write_text(json.dumps(BUILD | {"libraries": names}))
    assert run_python(IMPORT_SCRIPT, tmp_path) == "b"


OTHER_LIBRARY_SCRIPTS = {
    "torch": "import torch; print(int((torch.ones(99, 99) @ torch.ones(99, 99))[0, 0]) == 99)",
    "llama_cpp": "import llama_cpp; peer = llama_cpp.Llama(path, n_threads=1, verbose=False); "
    "print(peer('a', max_tokens=2)['usage']['prompt_tokens'] > 0)",
}


@pytest.mark.parametrize("first", ["ours", "theirs"])
def test_pytorch_and_llama_cpp_python_load_in_same_process(tiny, load, first):
    ours = """if True:
        from llama_cffi import Model, Sampling
        with Model(path, threads=1) as model:
            print(model.generate("a", Sampling(temperature=0), max_tokens=4).tokens)
    """
    theirs = [code for name, code in OTHER_LIBRARY_SCRIPTS.items() if find_spec(name)]
    steps = [ours] * (first == "ours") + [*theirs, ours, *theirs]
    code = "import sys\nfor step in sys.argv[2:]: exec(step, {'path': sys.argv[1]})"
    reference_tokens = load(tiny()).generate("a", Sampling(temperature=0), max_tokens=4).tokens
    expected = [str(reference_tokens) if step is ours else "True" for step in steps]
    assert theirs
    assert run_python(code, tiny(), *steps).splitlines() == expected


def test_symbols_are_not_global():
    code = "import ctypes, llama_cffi.native; print(hasattr(ctypes.CDLL(None), 'ggml_init'))"
    assert run_python(code) == "False"


@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs qemu-user")
@pytest.mark.skipif(
    PORTABLE or platform.machine() != "x86_64" or "AVX2 = 1" not in SYSTEM_INFO,
    reason="needs a native AVX2 build",
)
def test_missing_cpu_feature_raises_instead_of_sigill():
    command = ["qemu-x86_64", "-cpu", "IvyBridge", sys.executable, "-c", IMPORT_SCRIPT, ROOT]
    child = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert child.returncode == 0, child.stderr
    assert "built for a processor with avx2, which this one lacks" in child.stdout


def test_no_openmp_is_linked():
    assert "OPENMP" not in SYSTEM_INFO
    for name in BUILD["libraries"]:
        code = (LIBRARY_DIRECTORY / name).read_bytes()
        assert not [runtime for runtime in (b"libgomp", b"libomp", b"libiomp") if runtime in code]
