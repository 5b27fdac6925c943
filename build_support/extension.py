"""The setuptools command that compiles the cffi module and installs the shared libraries."""

import os
import re
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path

import cffi
from setuptools import Extension
from setuptools.command.build_ext import build_ext

from build_support import PACKAGE, ROOT, exit_on_error
from build_support.cache import compute_cache_key, ensure_cache_directory
from build_support.cdef import CDEF, HEADERS, INCLUDE_DIRECTORIES
from build_support.libraries import IMPORT_LIBRARY_DIRECTORY, build_libraries
from build_support.source import find_source

MODULE = "llama_cffi._native._llama"
SHIM = PACKAGE / "_native" / "shim"
STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")  # free-threaded builds lack it

_SHIM_INCLUDE_DIRECTORIES = (*INCLUDE_DIRECTORIES, "common", "vendor")
_LINKED_LIBRARIES = ("llama-common", "mtmd", "llama", "ggml", "ggml-base")

if sys.platform == "win32":
    _C_FLAGS = ["/utf-8", "/wd4996"]
    # Without /EHsc-, MSVC drops the handlers around calls to C functions, which do throw here.
    _CXX_FLAGS = [*_C_FLAGS, "/std:c++17", "/EHsc-", "/DNOMINMAX"]
    _LINK_FLAGS: list[str] = []
else:
    _C_FLAGS = ["-O2", "-g0", "-Wno-deprecated-declarations"]
    _CXX_FLAGS = [*_C_FLAGS, "-std=gnu++17"]
    _LINK_FLAGS = (
        ["-Wl,-rpath,@loader_path/lib"]
        if sys.platform == "darwin"
        else ["-Wl,-rpath,$ORIGIN/lib", "-Wl,--disable-new-dtags", "-Wl,-z,now"]
    )


class BuildExtension(build_ext):
    @exit_on_error()
    def run(self) -> None:
        self.source = find_source()
        self.library_directory = build_libraries(self.source)
        super().run()
        # Python started in the checkout imports the package from there, so copy to both.
        if not self.inplace:
            self.copy_extensions_to_source()
        for root in (Path(self.build_lib), ROOT):
            directory = root.joinpath(*MODULE.split(".")).with_name("lib")
            _install_libraries(self.library_directory, directory)

    def get_ext_filename(self, fullname: str) -> str:
        """Use the suffix `.abi3.so`: 3.14 cannot import the platform-specific one of 3.15."""
        name = super().get_ext_filename(fullname)  # type: ignore[no-untyped-call]
        return re.sub(r"\.abi3-[\w-]+\.so$", ".abi3.so", name)

    def build_extension(self, ext: Extension) -> None:
        target = Path(self.get_ext_fullpath(MODULE))
        target.parent.mkdir(parents=True, exist_ok=True)

        def compile_into(directory: Path) -> None:
            with tempfile.TemporaryDirectory() as temporary_directory:
                self.force = True
                self._configure_extension(ext, Path(temporary_directory))
                build_ext.build_extension(self, ext)
            shutil.copy(target, directory)

        inputs = [Path(__file__), CDEF, *sorted(SHIM.iterdir())]
        versions = [self.library_directory.name, cffi.__version__, sys.version, target.name]
        key = compute_cache_key([*versions, *map(Path.read_bytes, inputs)])
        target.unlink(missing_ok=True)  # a running process may have it memory-mapped
        shutil.copy(ensure_cache_directory("modules", key, compile_into) / target.name, target)

    def _configure_extension(self, ext: Extension, temporary_directory: Path) -> None:
        """Generate the C source, and compile the shim separately because C++ needs other flags."""
        module = temporary_directory / "module.c"
        _write_module_source(module, self.source.commit)
        ext.sources = [str(module)]
        ext.define_macros = [("Py_LIMITED_API", "0x030E0000")] if STABLE_ABI else []
        ext.include_dirs = [
            str(SHIM),
            *(str(self.source.tree / name) for name in _SHIM_INCLUDE_DIRECTORIES),
        ]
        ext.extra_compile_args = _C_FLAGS
        ext.extra_objects = self.compiler.compile(
            [os.path.relpath(path) for path in sorted(SHIM.glob("*.cpp"))],
            output_dir=self.build_temp,
            include_dirs=ext.include_dirs,
            extra_postargs=_CXX_FLAGS,
        )
        ext.language = "c++"
        subdirectory = IMPORT_LIBRARY_DIRECTORY if sys.platform == "win32" else ""
        ext.library_dirs = [str(self.library_directory / subdirectory)]
        ext.libraries = [f"llama_cffi_{name}" for name in _LINKED_LIBRARIES]
        ext.extra_link_args = _LINK_FLAGS


def _install_libraries(source: Path, destination: Path) -> None:
    """Copy build.json last: without it, an interrupted copy is an import error and not a SIGBUS."""
    manifest = "build.json"
    (destination / manifest).unlink(missing_ok=True)
    shutil.rmtree(destination, ignore_errors=True)
    ignored = shutil.ignore_patterns(IMPORT_LIBRARY_DIRECTORY, manifest)
    shutil.copytree(source, destination, ignore=ignored, copy_function=shutil.copy)
    shutil.copy(source / manifest, destination)


def _write_module_source(path: Path, commit: str) -> None:
    shim_headers = sorted(SHIM.glob("*.h"))
    ffi = cffi.FFI()
    for header in (CDEF, *shim_headers):
        ffi.cdef(header.read_text(encoding="utf-8"))
    ffi.cdef('extern "Python" void on_log(enum ggml_log_level, const char *, void *);')
    ffi.cdef('extern "Python" bool on_progress(float, void *);')
    ffi.cdef("static char *const BUILT_COMMIT;")
    preamble = [f'#include "{name}"' for name in (*HEADERS, *(file.name for file in shim_headers))]
    ffi.set_source(MODULE, "\n".join([*preamble, f'#define BUILT_COMMIT "{commit}"']))
    ffi.emit_c_code(str(path))
