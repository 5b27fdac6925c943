"""Write the kit: one archive with an interpreter, its packages and llama.cpp's source."""

import platform
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from pathlib import Path

from build_support import PIN_FILE, ROOT, BuildError, print_status
from build_support.source import SERVER_BUILD_PATHS, fetch_pinned_tree
from gpu_check.interpreter import copy_interpreter
from llama_cffi.atomic_files import replace_atomically

_TEST_REQUIREMENTS = ["pytest", "pytest-xdist", "hypothesis", "nvidia-nvml-dev==13.*"]
# CMake's wheel alone is 28 MiB, so the GPU machine must provide the build tools.
_HOST_TOOLS = ("cmake", "ninja")
# pip matches platform tags exactly, so list each glibc version from 2.17 to 2.31.
_PLATFORMS = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 32))]


def write_kit(archive: Path) -> None:
    """Replace `archive` atomically."""
    source_tree = fetch_pinned_tree(SERVER_BUILD_PATHS)
    archive.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as prefix, replace_atomically(archive) as partial_path:
        print_status(f"copying Python {platform.python_version()} and installing its packages")
        _install_packages(copy_interpreter(Path(prefix)))
        print_status("compressing the kit")
        with tarfile.open(partial_path, "w:xz") as tar:
            tar.add(prefix, "python", filter=_exclude_unused)
            tar.add(source_tree, "llama.cpp", filter=_exclude_unused)
            tar.add(PIN_FILE, PIN_FILE.name)
    print_status(f"wrote {archive} ({archive.stat().st_size / 2**20:.0f} MiB)")


def _install_packages(site_packages: Path) -> None:
    config = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    requirements = [
        *config["project"]["dependencies"],
        *config["project"]["optional-dependencies"]["server"],
        *(
            name
            for name in config["dependency-groups"]["build"]
            if not name.startswith(_HOST_TOOLS)
        ),
        *_TEST_REQUIREMENTS,
    ]
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile"]
    command += ["--no-warn-conflicts", "--only-binary=:all:", f"--target={site_packages}"]
    command += [f"--platform={tag}_{platform.machine()}" for tag in _PLATFORMS]
    if exit_code := subprocess.run([*command, *requirements]).returncode:
        raise BuildError(f"`pip install` exited with status {exit_code}; its errors are above.")


def _exclude_unused(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    """Omit git metadata, and the Hub's Xet client, which is large and needs a network."""
    return None if Path(member.name).match("hf_xet*") or member.name.endswith("/.git") else member
