import ast
import io
import sys
import tarfile
from pathlib import Path

import pytest

from build_support import PIN_FILE, ROOT, BuildError
from gpu_check import steps
from gpu_check.interpreter import copy_interpreter
from gpu_check.kit import unpack_kit
from tests.building.helpers import run_command


def write_archive(path, pin_contents):
    with tarfile.open(path, "w:xz") as tar:
        member = tarfile.TarInfo(PIN_FILE.name)
        member.size = len(pin_contents)
        tar.addfile(member, io.BytesIO(pin_contents))
    return path


def test_bootstrap_needs_only_python_3_12_and_its_standard_library():
    code = """if True:
        import runpy, sys
        try:
            runpy.run_module("gpu_check", run_name="__main__")
        except SystemExit:
            print(*(getattr(module, "__file__", "") for module in sys.modules.values()), sep="\\n")
    """
    lines = run_command(sys.executable, "-S", "-c", code, cwd=ROOT).splitlines()
    paths = [Path(line) for line in lines if line.startswith(f"{ROOT}/")]
    assert ROOT / "gpu_check" / "kit.py" in paths
    for path in (ROOT / "gpu_check" / "__main__.py", *paths):
        ast.parse(path.read_text(), feature_version=(3, 12))


@pytest.mark.skipif(
    sys.platform != "linux" or "conda-forge" not in sys.version, reason="needs a relocatable Python"
)
def test_copied_interpreter_loads_nothing_from_original(tmp_path):
    copy_interpreter(tmp_path)
    code = """if True:
        import ctypes, lzma, ssl, sys, sysconfig
        assert "Py_PYTHON_H" in open(sysconfig.get_path("include") + "/Python.h").read()
        print(sys.path, open("/proc/self/maps").read())
    """
    output = run_command(tmp_path / "bin" / "python", "-c", code, env={})
    assert f"{tmp_path}/lib/libssl" in output
    assert f"{sys.base_prefix}/" not in output


def test_kit_is_extracted_once_and_replaces_earlier_kit(tmp_path):
    work_directory, archive = tmp_path / "work", tmp_path / "kit.tar.xz"
    first = unpack_kit(write_archive(archive, PIN_FILE.read_bytes()), work_directory)
    (first / "marker").touch()
    assert (unpack_kit(archive, work_directory) / "marker").exists()
    second = unpack_kit(write_archive(archive, PIN_FILE.read_bytes() + b"\n"), work_directory)
    assert list(work_directory.iterdir()) == [second] != [first]


def test_missing_truncated_and_outdated_kits_are_rejected(tmp_path):
    work_directory, archive = tmp_path / "work", tmp_path / "kit.tar.xz"
    with pytest.raises(BuildError, match="does not exist"):
        unpack_kit(archive, work_directory)
    archive.write_bytes(write_archive(archive, PIN_FILE.read_bytes()).read_bytes()[:200])
    with pytest.raises(BuildError, match="Cannot extract"):
        unpack_kit(archive, work_directory)
    assert list(work_directory.glob("*")) == []
    with pytest.raises(BuildError, match=r"contains llama\.cpp abc, but the pinned commit"):
        unpack_kit(write_archive(archive, b'commit = "abc"'), work_directory)


@pytest.mark.parametrize(
    ("failing_step", "expected_steps"),
    [("build", ["build"]), ("tests", ["build", "devices", "tests", "benchmark"])],
)
def test_only_failed_prerequisite_stops_later_steps(
    monkeypatch, tmp_path, failing_step, expected_steps
):
    run_step = steps.run_step

    def run_trivial_step(name, python_arguments, output_directory):
        code = f"print({name!r}); raise SystemExit({name == failing_step})"
        return run_step(name, ["-S", "-c", code], output_directory)

    monkeypatch.setattr(steps, "run_step", run_trivial_step)
    (tmp_path / "benchmark.md").write_text("from an earlier run")
    with pytest.raises(BuildError, match=failing_step):
        steps.run_steps(tmp_path, tmp_path, "small")
    logs = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert logs == {f"{name}.log": f"{name}\n" for name in expected_steps}
