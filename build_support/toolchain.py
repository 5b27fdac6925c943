"""Select the backend, and find its compilers and build tools."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

from build_support import BuildError


@dataclass(frozen=True)
class Backend:
    name: str
    cmake_option: str | None = None  # enables the backend
    tool: str | None = None  # the executable that is used to detect the toolchain
    toolchain: str = ""  # its name in error messages
    tool_directories: tuple[str, ...] = ()  # default install locations, searched after the PATH
    extra_arguments: tuple[str, ...] = ()  # for CMake; {tool} expands to the executable's path
    compilers: dict[str, str] = field(default_factory=dict)  # defaults for CC and CXX

    def find_tool(self) -> str | None:
        directories = [*os.get_exec_path(), *map(os.path.expandvars, self.tool_directories)]
        return shutil.which(self.tool, path=os.pathsep.join(directories)) if self.tool else None


BACKENDS = {
    backend.name: backend
    for backend in (
        Backend("cpu"),
        Backend(
            "cuda",
            "GGML_CUDA",
            "nvcc",
            "the CUDA Toolkit",
            tool_directories=("$CUDA_HOME/bin", "$CUDA_PATH/bin", "/usr/local/cuda/bin"),
            extra_arguments=("-DCMAKE_CUDA_COMPILER={tool}",),
        ),
        Backend("metal", "GGML_METAL", "xcrun", "Xcode's command line tools, on macOS"),
        Backend(
            "vulkan",
            "GGML_VULKAN",
            "glslc",
            "the Vulkan SDK",
            tool_directories=("$VULKAN_SDK/bin",),
        ),
        Backend(
            "hip",
            "GGML_HIP",
            "hipconfig",
            "ROCm",
            tool_directories=("$ROCM_PATH/bin", "/opt/rocm/bin"),
        ),
        Backend(
            "sycl", "GGML_SYCL", "icpx", "Intel oneAPI", compilers={"CC": "icx", "CXX": "icpx"}
        ),
    )
}


def is_portable() -> bool:
    """Return whether to build for every CPU of this architecture, instead of only this one."""
    value = os.environ.get("LLAMA_CFFI_PORTABLE", "").strip()
    if value not in ("", "0", "1"):
        raise BuildError(f"LLAMA_CFFI_PORTABLE is {value!r}; it must be 1 or 0.")
    return value == "1"


def choose_backend() -> tuple[Backend, str]:
    """Return the backend to build and the reason for the choice."""
    name = os.environ.get("LLAMA_CFFI_BACKEND", "").strip().lower()
    if not name:
        return _detect_backend()
    if name not in BACKENDS:
        raise BuildError(
            f"LLAMA_CFFI_BACKEND is {name!r}; it must be one of {', '.join(BACKENDS)}."
        )
    backend = BACKENDS[name]
    if backend.tool and not backend.find_tool():
        raise BuildError(
            f"The {name} backend requires {backend.toolchain}, but {backend.tool} was not found. "
            "Install it and put it on the PATH, or set LLAMA_CFFI_BACKEND=cpu."
        )
    return backend, "set by LLAMA_CFFI_BACKEND"


def _detect_backend() -> tuple[Backend, str]:
    if (sys.platform, platform.machine()) == ("darwin", "arm64") and BACKENDS["metal"].find_tool():
        return BACKENDS["metal"], "found Xcode's tools on Apple silicon"
    if is_portable():
        return BACKENDS["cpu"], "portable builds do not detect a GPU"
    if BACKENDS["cuda"].find_tool() and query_compute_capabilities():
        return BACKENDS["cuda"], "found nvcc and an NVIDIA GPU"
    return BACKENDS["cpu"], "found no GPU with a CUDA or Metal toolchain"


def split_environment_variable(variable: str) -> list[str]:
    """Split `variable` with shell quoting rules. On Windows, backslashes are literal."""
    text = os.environ.get(variable, "")
    try:
        return shlex.split(text.replace("\\", "\\\\") if sys.platform == "win32" else text)
    except ValueError as error:
        raise BuildError(f"Cannot parse {variable}={text!r}: {error}.") from error


def get_compiler_command(variable: str, backend: Backend = BACKENDS["cpu"]) -> list[str]:
    """Return the compiler command for `variable`, which is CC or CXX."""
    default = backend.compilers.get(variable, {"CC": "cc", "CXX": "c++"}[variable])
    command = split_environment_variable(variable) or [default]
    if not shutil.which(command[0]):
        raise BuildError(
            f"The compiler {command[0]!r} was not found. Install a C and C++ compiler (Debian and "
            "Ubuntu: `apt install build-essential`; macOS: `xcode-select --install`), or set "
            f"{variable} to its path."
        )
    return command


def uses_visual_studio(backend: Backend) -> bool:
    """Return whether to use that generator. Unlike Ninja, it works outside a developer prompt."""
    return sys.platform == "win32" and not (backend.compilers or os.environ.get("CC"))


def check_python_headers() -> None:
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        raise BuildError(
            "This Python has no C headers. Install them (Debian and Ubuntu: "
            "`apt install python3-dev`; Fedora: `dnf install python3-devel`)."
        )


def find_build_tool(name: str) -> str:
    """Return the path of cmake or ninja, preferring pip's: the system's may be too old."""
    directories = os.get_exec_path()
    with suppress(ImportError, AttributeError):
        attribute = {"cmake": "CMAKE_BIN_DIR", "ninja": "BIN_DIR"}[name]
        directories = [getattr(import_module(name), attribute), *directories]
    path = shutil.which(name, path=os.pathsep.join(directories))
    if not path:
        raise BuildError(f"{name} was not found. Run `pip install {name}`.")
    return path


def describe_machine(backend: Backend) -> list[str]:
    """Return what affects the compiled code, other than the source and the CMake arguments."""
    properties = [sys.platform, platform.machine(), *platform.libc_ver()]
    properties += _describe_msvc() if uses_visual_studio(backend) else _describe_compilers(backend)
    properties += [os.environ.get(name, "") for name in _FLAG_VARIABLES]
    if tool := backend.find_tool():
        properties.append(_capture_output(tool, "--version"))
    if backend.name == "cuda":
        properties.append(query_compute_capabilities())
    return properties


_FLAG_VARIABLES = ["CFLAGS", "CXXFLAGS", "LDFLAGS", "CUDAFLAGS", "CUDAARCHS", "SOURCE_DATE_EPOCH"]
if sys.platform == "darwin":
    _FLAG_VARIABLES += ["MACOSX_DEPLOYMENT_TARGET", "SDKROOT"]


def _describe_compilers(backend: Backend) -> list[str]:
    cc, cxx = get_compiler_command("CC", backend), get_compiler_command("CXX", backend)
    native = "-march=native" if platform.machine() in ("x86_64", "AMD64") else "-mcpu=native"
    # The predefined macros identify this CPU model and its features.
    macros = _capture_output(*cc, native, "-dM", "-E", "-x", "c", os.devnull).splitlines()
    return [
        *cc,
        *cxx,
        _capture_output(*cc, "--version"),
        _capture_output(*cxx, "--version"),
        *sorted(macros),
    ]


def _describe_msvc() -> list[str]:
    installer = os.path.expandvars(r"%ProgramFiles(x86)%\Microsoft Visual Studio\Installer")
    vswhere = str(Path(installer, "vswhere.exe"))
    cxx_filter = (
        "-products",
        "*",
        "-requires",
        "Microsoft.VisualStudio.Component.VC.Tools.x86.x64",
    )
    version = _capture_output(vswhere, "-latest", *cxx_filter, "-property", "installationVersion")
    if not version:
        raise BuildError(
            "MSVC was not found. Install Visual Studio or its Build Tools, with "
            '"Desktop development with C++".'
        )
    return [version, platform.processor()]


def query_compute_capabilities() -> str:
    """Return each NVIDIA GPU's compute capability, one per line; empty if there is no GPU."""
    return _capture_output("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")


def _capture_output(*command: str) -> str:
    """Return the command's standard output, or an empty string if it is missing or fails."""
    if not shutil.which(command[0]):
        return ""
    process = subprocess.run(command, capture_output=True, text=True, errors="replace")
    return process.stdout.strip() if process.returncode == 0 else ""
