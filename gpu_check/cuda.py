"""Build with a CUDA toolkit that lacks cuBLAS or NVML, as in many PyTorch images."""

import os
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

from build_support import BuildError, print_status
from build_support.toolchain import BACKENDS, query_compute_capabilities

_PACKAGES_BY_HEADER = {"cublas_v2.h": "nvidia-cublas", "nvml.h": "nvidia-nvml-dev"}


def configure_toolkit(include_directory: Path, import_paths: Sequence[str]) -> None:
    """Set environment variables that select this machine's GPU architectures only, and that take
    missing headers and libraries from NVIDIA's Python packages under `import_paths`."""
    capabilities = sorted(set(query_compute_capabilities().replace(".", "").split()))
    os.environ.setdefault("CUDAARCHS", ";".join(f"{number}-real" for number in capabilities))
    if architectures := os.environ["CUDAARCHS"]:
        _append_argument("CMAKE_ARGS", f"-DCMAKE_CUDA_ARCHITECTURES={architectures}")
    missing = {name: wheel for name, wheel in _PACKAGES_BY_HEADER.items() if not _has_header(name)}
    if not missing:
        return
    print_status(f"the CUDA toolkit is incomplete; using {' and '.join(missing.values())} from pip")
    # Link only these headers: the package directory may also hold another version of the runtime's.
    include_directory.mkdir(parents=True, exist_ok=True)
    for header, package in missing.items():
        directory = _find_package_file(f"include/{header}", package, import_paths).parent
        for path in directory.glob(f"{Path(header).stem.removesuffix('_v2')}*.h"):
            (include_directory / path.name).unlink(missing_ok=True)
            (include_directory / path.name).symlink_to(path)
    _append_argument("CUDAFLAGS", f"-I{include_directory}")
    _append_argument("CMAKE_ARGS", "-DGGML_CUDA_NO_VMM=ON")  # such a toolkit has no libcuda stub
    if "cublas_v2.h" in missing:
        for name in ("cublas", "cublasLt"):
            library = _find_package_file(f"lib/lib{name}.so.*", "nvidia-cublas", import_paths)
            _append_argument("CMAKE_ARGS", f"-DCUDA_{name}_LIBRARY={library}")
        directories = [str(library.parent), os.environ.get("LD_LIBRARY_PATH")]
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, directories))


def _has_header(name: str) -> bool:
    command = [str(BACKENDS["cuda"].find_tool()), "-E", "-x", "cu", "-include", name, os.devnull]
    return subprocess.run(command, capture_output=True).returncode == 0


def _find_package_file(pattern: str, package: str, import_paths: Sequence[str]) -> Path:
    for directory in import_paths:
        if matches := sorted(Path(directory).glob(f"nvidia/*/{pattern}")):
            return matches[-1]
    raise BuildError(
        f"{pattern} is in neither the CUDA toolkit nor a Python package. Install {package} for "
        "your CUDA version in the Python that runs `gpu_check run`."
    )


def _append_argument(variable: str, argument: str) -> None:
    os.environ[variable] = f"{os.environ.get(variable, '')} {shlex.quote(argument)}".strip()
