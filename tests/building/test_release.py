"""Install each distribution format in a fresh environment. Run with `pytest -m release`.

These need the package index, qemu-user, and the oldest and newest supported Python on the PATH.
The first run compiles a portable llama.cpp.
"""

import os
import platform
import re
import shutil
import sys
import sysconfig

import pytest

from build_support import ROOT
from tests.building.helpers import commit_all, copy_project, run_command

pytestmark = pytest.mark.release

OLDEST_PYTHON, *_, NEWEST_PYTHON = re.findall(
    r"Python :: (3\.\d+)", (ROOT / "pyproject.toml").read_text()
)
# Otherwise pip would reuse a wheel that was built for another Python or with other variables.
PIP = [sys.executable, "-m", "pip", "--no-cache-dir"]
# These start the child processes that load the libraries, fork, or load another ggml.
LOADING_TESTS = [
    "tests/building/test_loading.py",
    "tests/test_lifetime.py::test_a_forked_child_gets_an_error_and_can_load_its_own",
    "tests/chat/test_bad_input.py::test_worker_process_exits_with_its_template",
    "tests/media/test_projector.py::test_incompatible_projectors",
    "tests/media/test_chat.py::test_audio_reaches_the_model",
    "tests/server/test_registry.py::test_the_least_recently_used_is_unloaded",
]


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    """The pip requirement for each distribution format."""
    directory = tmp_path_factory.mktemp("packages")
    project = copy_project(directory / "project")
    commit_all(project)
    build_sdist = "from setuptools import build_meta; build_meta.build_sdist('..')"
    run_command(sys.executable, "-c", build_sdist, cwd=project)
    (sdist,) = directory.glob("*.tar.gz")
    environment = os.environ | {"LLAMA_CFFI_PORTABLE": "1"}
    run_command(*PIP, "wheel", "--no-deps", "-w", directory, sdist, env=environment)
    (wheel,) = directory.glob("*-cp314-abi3-*.whl")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{project.as_uri()}"}


def install_in_venv(python, directory, *arguments):
    """Install into a new environment, and return its bin directory."""
    run_command(python, "-m", "venv", "--without-pip", directory)
    run_command(*PIP, "--python", directory, "install", "--no-compile", *arguments)
    return directory / "bin"


def run_predict(bin_directory, model, *emulator):
    command = [
        bin_directory / "python",
        bin_directory / "llama-cffi",
        "predict",
        "The capital of France is",
    ]
    options = ["--model", model, "-n", 2, "--temperature", 0, "--threads", 1, "--n-ctx", 32]
    return run_command(*emulator, *command, *options, cwd=bin_directory.parent, input="")


@pytest.mark.parametrize("distribution", ["wheel", "sdist", "git"])
@pytest.mark.parametrize("version", [OLDEST_PYTHON, NEWEST_PYTHON])
def test_installed_package_generates_text(packages, smol_path, tmp_path, version, distribution):
    python = shutil.which(f"python{version}")
    assert python, f"put python{version} on the PATH"
    assert "Paris" in run_predict(
        install_in_venv(python, tmp_path, packages[distribution]), smol_path
    )
    # The oldest Python must recognize the suffix, whichever Python built the module.
    assert list(tmp_path.glob("lib/*/site-packages/llama_cffi/_native/_llama.abi3.so"))


@pytest.fixture(scope="module")
def wheel_bin(packages, tmp_path_factory):
    """The bin directory of an environment with the wheel, and our dependencies via a .pth file."""
    directory = tmp_path_factory.mktemp("portable")
    bin_directory = install_in_venv(sys.executable, directory, "--no-deps", packages["wheel"])
    (site,) = directory.glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return bin_directory


# NumPy itself needs Nehalem's instructions.
@pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates x86-64 processors")
@pytest.mark.parametrize(
    ("processor", "supported", "unsupported"),
    [("Nehalem", "SSSE3", "AVX"), ("IvyBridge", "F16C", "AVX2"), ("Haswell", "AVX2", "AVX512")],
)
def test_wheel_selects_cpu_variant(
    wheel_bin, smol_path, monkeypatch, processor, supported, unsupported
):
    monkeypatch.delenv("OPENBLAS_CORETYPE", raising=False)  # NumPy would use it on any processor
    emulator = ["qemu-x86_64", "-cpu", processor]
    info = run_command(*emulator, wheel_bin / "python", wheel_bin / "llama-cffi", "info")
    assert f" {supported} = 1" in info
    assert f" {unsupported} = 1" not in info
    assert "Paris" in run_predict(wheel_bin, smol_path, *emulator)


def test_wheel_passes_loading_tests(wheel_bin, tmp_path):
    project = copy_project(tmp_path / "project")
    shutil.rmtree(project / "llama_cffi")
    run_command(wheel_bin / "python", "-m", "pytest", *LOADING_TESTS, cwd=project)
