import hashlib
import os
import shutil
import subprocess
import sys
import tarfile

import pytest

from build_support import ROOT, BuildError, source
from build_support.source import PIN, Source, find_source
from tests.building.helpers import commit_all

PYPROJECT_TOML = """
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]
"""
BUILD_BACKEND_SOURCE = """
from pathlib import Path

def prepare_metadata_for_build_wheel(directory, config_settings=None):
    info = Path(directory, "bundle-1.dist-info")
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\\nName: bundle\\nVersion: 1\\n")
    return info.name
"""


@pytest.fixture
def archive(set_env, stub_source, monkeypatch, tmp_path):
    """Pin an archive of the stub source, and restrict pip to its directory."""
    (stub_source.tree / "pyproject.toml").write_text(PYPROJECT_TOML)
    (stub_source.tree / "backend.py").write_text(BUILD_BACKEND_SOURCE)
    path = tmp_path / "index" / "bundle-1.tar.gz"
    path.parent.mkdir()
    with tarfile.open(path, "w:gz") as tar:
        tar.add(stub_source.tree, "bundle-1")
        tar.add(stub_source.tree, "bundle-1/vendor/pinned")
    sha256 = hashlib.sha256(path.read_bytes()).hexdigest()
    pin = {"requirement": "bundle==1", "sha256": sha256, "directory": "vendor/pinned"}
    monkeypatch.setitem(PIN, "archive", pin)
    monkeypatch.setattr(source, "THIRD_PARTY", tmp_path / "third_party")
    source.THIRD_PARTY.mkdir()
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    set_env(PIP_CONFIG_FILE=os.devnull, PIP_NO_INDEX=1, PIP_FIND_LINKS=path.parent)
    return path


def test_archive_is_downloaded_once_and_only_build_paths_are_extracted(archive, stub_source):
    found = find_source()
    expected = Source(stub_source.tree, PIN["commit"]).compute_fingerprint()
    assert found.compute_fingerprint() == expected
    assert not (found.tree / "backend.py").exists()

    archive.unlink()
    shutil.rmtree(found.tree / "src")
    assert find_source().compute_fingerprint() == expected


def test_download_error_suggests_source_variable(archive):
    archive.unlink()
    with pytest.raises(BuildError, match=r"Could not download bundle==1.*LLAMA_CFFI_SOURCE"):
        find_source()


def test_download_with_wrong_hash_is_not_cached(archive, tmp_path):
    archive.write_bytes(archive.read_bytes() + b"\0")
    with pytest.raises(BuildError, match="does not have the pinned SHA-256"):
        find_source()
    assert not list((tmp_path / "cache").rglob("*.tar.gz"))
    assert not list(source.THIRD_PARTY.iterdir())


@pytest.mark.parametrize("name", [".git", "src"])
def test_users_source_in_third_party_is_not_overwritten(archive, name):
    (source.THIRD_PARTY / name).mkdir()
    with pytest.raises(BuildError, match="that the build did not extract"):
        find_source()
    assert [path.name for path in source.THIRD_PARTY.iterdir()] == [name]


def test_interrupted_extraction_is_redone_and_keeps_other_files(archive, stub_source, monkeypatch):
    def interrupt_after_first_directory(tree, directory):
        shutil.copytree(tree / "src", directory / "src")
        raise KeyboardInterrupt

    (source.THIRD_PARTY / "models").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(source, "copy_pinned_source", interrupt_after_first_directory)
        with pytest.raises(KeyboardInterrupt):
            find_source()
    expected = Source(stub_source.tree, PIN["commit"]).compute_fingerprint()
    assert find_source().compute_fingerprint() == expected
    assert (source.THIRD_PARTY / "models").is_dir()


def test_fetch_inside_git_hook_leaves_users_repository_unchanged(
    set_env, stub_source, monkeypatch, tmp_path
):
    monkeypatch.setitem(PIN, "commit", commit_all(stub_source.tree))
    (repository := tmp_path / "repository").mkdir()
    commit_all(repository)
    head = (repository / ".git" / "HEAD").read_text()
    set_env(LLAMA_CFFI_SOURCE=stub_source.tree.as_uri(), GIT_DIR=repository / ".git")
    assert (find_source().tree / "LICENSE").is_file()
    assert (repository / ".git" / "HEAD").read_text() == head


def test_checkout_is_used_in_place_with_its_commit(set_env, stub_source):
    set_env(LLAMA_CFFI_SOURCE=stub_source.tree)
    assert find_source() == Source(stub_source.tree, "unknown")
    (stub_source.tree / source.COMMIT_STAMP).write_text("1" * 40)
    assert find_source() == Source(stub_source.tree, "1" * 40)
    commit = commit_all(stub_source.tree)
    assert find_source() == Source(stub_source.tree, commit)


def test_git_url_fetches_pinned_commit_instead_of_head(set_env, stub_source, monkeypatch):
    monkeypatch.setitem(PIN, "commit", commit_all(stub_source.tree))
    (stub_source.tree / "LICENSE").write_text("a later licence")
    commit_all(stub_source.tree)
    set_env(LLAMA_CFFI_SOURCE=stub_source.tree.as_uri())
    assert (find_source().tree / "LICENSE").read_text() == "the licence"


def test_git_url_without_pinned_commit_is_rejected(set_env, stub_source):
    commit_all(stub_source.tree)
    set_env(LLAMA_CFFI_SOURCE=stub_source.tree.as_uri())
    with pytest.raises(BuildError, match=r"`git fetch` failed\. Check LLAMA_CFFI_SOURCE"):
        find_source()


def test_incomplete_checkout_is_rejected(set_env, stub_source):
    shutil.rmtree(stub_source.tree / "tools")
    set_env(LLAMA_CFFI_SOURCE=stub_source.tree)
    with pytest.raises(BuildError, match="has no tools/mtmd"):
        find_source()


def test_invalid_source_path_exits_with_one_line_error(set_env, tmp_path):
    set_env(LLAMA_CFFI_SOURCE=tmp_path / "missing")
    build = subprocess.run(
        [sys.executable, ROOT / "build_llama.py"], capture_output=True, text=True
    )
    (line,) = build.stderr.splitlines()
    assert build.returncode == 1
    assert line.startswith(f"llama-cffi: error: LLAMA_CFFI_SOURCE is {tmp_path / 'missing'},")
