"""A file is replaced completely or not at all, and no temporary file remains."""

import os
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from llama_cffi.atomic_files import replace_atomically, write_atomically

KILLED_WRITER = """
import pathlib, signal, sys
from llama_cffi.atomic_files import replace_atomically
with replace_atomically(pathlib.Path(sys.argv[1])) as partial_path:
    partial_path.write_bytes(b"incomplete")
    signal.raise_signal(signal.SIGKILL)
"""


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def target(tmp_path):
    (path := tmp_path / "target").write_bytes(b"old")
    return path


def test_mode_is_preserved_unless_private(target, tmp_path):
    write_atomically(tmp_path / "new", [b"a"])
    assert get_mode(tmp_path / "new") == get_mode(target)
    target.chmod(0o640)
    write_atomically(target, [b"a", memoryview(b"b")])
    assert (target.read_bytes(), get_mode(target)) == (b"ab", 0o640)
    with replace_atomically(target, private=True) as partial_path:
        assert get_mode(partial_path) == 0o600
    assert get_mode(target) == 0o600


def test_symlink_is_followed_by_default(target, tmp_path):
    (link := tmp_path / "link").symlink_to(target)
    write_atomically(link, [b"new"])
    assert (link.is_symlink(), target.read_bytes()) == (True, b"new")
    with replace_atomically(link, follow_symlinks=False) as partial_path:
        partial_path.write_bytes(b"separate")
    assert (link.read_bytes(), target.read_bytes()) == (b"separate", b"new")


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_failure_keeps_the_old_content(target, tmp_path, error):
    def generate_chunks():
        yield b"new"
        raise error

    with pytest.raises(error):
        write_atomically(target, generate_chunks())
    assert (list(tmp_path.iterdir()), target.read_bytes()) == ([target], b"old")


def test_special_file_is_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    for path in (pipe, tmp_path):
        with pytest.raises(OSError, match="Not a regular file"):
            write_atomically(path, [b"new"])
    assert pipe.is_fifo()


def test_next_write_removes_only_a_killed_writers_files(target, tmp_path):
    (unrelated := tmp_path / ".llama-cffi-notes.lock").touch()
    with replace_atomically(tmp_path / "live") as live_path:
        live_path.write_bytes(b"live")
        child = subprocess.run([sys.executable, "-c", KILLED_WRITER, target])
        assert (child.returncode, target.read_bytes()) == (-signal.SIGKILL, b"old")
        assert len(list(tmp_path.glob("*.partial"))) == 2
        write_atomically(target, [b"new"])
        assert list(tmp_path.glob("*.partial")) == [live_path]
    assert set(tmp_path.iterdir()) == {target, unrelated, tmp_path / "live"}
    assert (tmp_path / "live").read_bytes() == b"live"


def test_concurrent_writers_all_succeed(target, tmp_path):
    contents = [bytes([index]) * 1000 for index in range(100)]
    with ThreadPoolExecutor(8) as executor:
        list(executor.map(lambda content: write_atomically(target, [content]), contents))
    assert target.read_bytes() in contents
    assert list(tmp_path.iterdir()) == [target]
