"""Assemble CMake's arguments. Each one in CMAKE_ARGS either takes effect or fails the build."""

import os
import re
from pathlib import Path

from build_support import BuildError
from build_support.source import Source
from build_support.toolchain import BACKENDS, Backend, is_portable, split_environment_variable

# The extension must match the libraries' source, and it hard-codes the names of the libraries.
_FIXED_OPTIONS = re.compile(
    r"BUILD_SHARED_LIBS|GGML_(STATIC|BACKEND_DL|CPU|CPU_ALL_VARIANTS)|LLAMA_BUILD_(COMMON|MTMD)"
    r"|LLAMA_(SOURCE|BUILD_COMMIT)"
)
_PORTABLE_ARGUMENTS = ("-DGGML_NATIVE=OFF", "-DGGML_BACKEND_DL=ON", "-DGGML_CPU_ALL_VARIANTS=ON")
# Each CPU variant sets its own instruction set, and the RPC server cannot load our plug-ins.
_NON_PORTABLE_OPTIONS = re.compile(r"GGML_(NATIVE|SSE42|AVX\w*|AMX\w+|BMI2|FMA|F16C|RPC)")
# Matches where a CMake file declares, tests or expands a variable.
_VARIABLE_USE = re.compile(r"\b(?:option|set)\s*\(\s*\w+|if\s*\(.*|\$\{\w+", re.IGNORECASE)


def get_cmake_arguments(source: Source, backend: Backend) -> list[str]:
    for name in _list_requested_options():
        _check_option_allowed(name)
    backend_options = [
        f"-D{other.cmake_option}={'ON' if other is backend else 'OFF'}"
        for other in BACKENDS.values()
        if other.cmake_option
    ]
    options = [option.format(tool=backend.find_tool()) for option in backend.extra_arguments]
    if is_portable():
        options += _PORTABLE_ARGUMENTS
    elif "SOURCE_DATE_EPOCH" in os.environ:  # ggml would then default to a build without AVX
        options.append("-DGGML_NATIVE=ON")
    return [
        f"-DLLAMA_BUILD_COMMIT={source.commit}",
        *backend_options,
        *options,
        *split_environment_variable("CMAKE_ARGS"),
    ]


def check_unused_options(source: Source, warnings: str) -> None:
    """Raise BuildError if `warnings`, from CMake's configure step, show an ignored argument."""
    if extra_path := re.search(r'Ignoring extra path from command line:\s+"(.*)"', warnings):
        raise BuildError(
            f"CMake parsed {extra_path[1]!r} in CMAKE_ARGS as a path. Use the form -DNAME=VALUE."
        )
    reported = re.search(r"were not used by the project:\s+((?: *\S+\n)+)", warnings)
    unused = set(reported[1].split() if reported else [])
    # ggml copies every GGML_ variable into its package file, so CMake considers all of them used.
    if requested := {name for name in _list_requested_options() if name.startswith("GGML_")}:
        unused |= requested - _find_cmake_variables(source.tree)
    if unused:
        raise BuildError(
            f"This build of llama.cpp has no option {', '.join(sorted(unused))}. "
            "Check the spelling in CMAKE_ARGS."
        )


def _list_requested_options() -> list[str]:
    matches = (
        re.match(r"(?:-D)?(\w+)(?::\w+)?=", argument)
        for argument in split_environment_variable("CMAKE_ARGS")
    )
    return [match[1] for match in matches if match]


def _check_option_allowed(name: str) -> None:
    if _FIXED_OPTIONS.fullmatch(name):
        raise BuildError(f"CMAKE_ARGS sets {name}, which cannot be overridden. Remove it.")
    if is_portable() and _NON_PORTABLE_OPTIONS.fullmatch(name):
        raise BuildError(
            f"CMAKE_ARGS sets {name}, which portable builds do not support. "
            "Remove it, or unset LLAMA_CFFI_PORTABLE."
        )
    for backend in BACKENDS.values():
        # llama.cpp still accepts the backend options' deprecated names, which start with LLAMA_.
        if backend.cmake_option == name.replace("LLAMA_", "GGML_"):
            raise BuildError(
                f"CMAKE_ARGS sets {name}. Remove it, and choose the backend with "
                f"LLAMA_CFFI_BACKEND (for example LLAMA_CFFI_BACKEND={backend.name})."
            )


def _find_cmake_variables(tree: Path) -> set[str]:
    ggml = tree / "ggml"
    files = [tree / "CMakeLists.txt", *ggml.rglob("CMakeLists.txt"), *ggml.rglob("*.cmake")]
    text = "\n".join(file.read_text(encoding="utf-8") for file in files)
    return set(re.findall(r"\w+", " ".join(_VARIABLE_USE.findall(text))))
