import shutil
import subprocess
import sys

import pytest

from build_support import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="needs make")


def make_environment(directory, python=sys.executable):
    command = ["make", f"VENV={directory}", f"PYTHON={python}", f"{directory}/.ready"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.fixture
def foreign_environment(tmp_path):
    """An environment whose interpreter is another executable."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "python").symlink_to(shutil.which("true"))
    (tmp_path / "package").touch()
    return tmp_path


def test_own_environment_is_recreated_only_for_another_interpreter(foreign_environment):
    package = foreign_environment / "package"
    (foreign_environment / ".created").touch()
    assert make_environment(foreign_environment).returncode == 0
    assert (foreign_environment / "bin" / "python").samefile(sys.executable)
    assert not package.exists()

    package.touch()
    assert make_environment(foreign_environment).returncode == 0
    assert package.exists()


def test_users_environment_is_never_cleared(foreign_environment):
    assert "make did not create it" in make_environment(foreign_environment).stderr
    assert (foreign_environment / "package").exists()


def test_missing_interpreter_is_named_and_clears_nothing(foreign_environment):
    (foreign_environment / ".created").touch()
    assert "PYTHON=missing is missing" in make_environment(foreign_environment, "missing").stderr
    assert (foreign_environment / "package").exists()
