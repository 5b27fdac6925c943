import errno
import os
import shutil
import subprocess
import sys
import tarfile
import tomllib

import pytest

from build_support import BuildError, cdef, source
from build_support import bump as bump_module
from build_support.bump import bump_pin, diff_declarations, rewrite_cdef
from llama_cffi.native import lib
from tests.building.helpers import commit_all, copy_project, run_command, run_git

OLD_HEADER = """
#define LLAMA_GONE 1
struct llama_params { int size; bool (*keep)(void); };
typedef void (*llama_callback)(int);
int llama_kept(struct llama_params params);
int llama_widened(int count);
"""
NEW_HEADER = """
struct llama_params { int size; float scale; bool (*keep)(void); };
typedef void (*llama_callback)(int);
int llama_kept(struct llama_params params);
int llama_widened(size_t count);
void llama_new(void (*done)(int));
"""
EXPECTED_REPORT = """\
added    llama_new
removed  LLAMA_GONE
changed  llama_widened
    - int llama_widened(int count);
    + int llama_widened(size_t count);
changed  struct llama_params
    + float scale;
"""


@pytest.fixture
def upstream(set_env, stub_source):
    """A repository with the tag `old`, and one more commit."""
    for name in cdef.HEADERS:
        (stub_source.tree / "include" / name).touch()
    (stub_source.tree / "include" / "llama.h").write_text(OLD_HEADER)
    commit_all(stub_source.tree)
    run_git(stub_source.tree, "tag", "-am", "Old", "old")
    (stub_source.tree / "include" / "llama.h").write_text(NEW_HEADER)
    (stub_source.tree / "models").mkdir()
    (stub_source.tree / "models" / "vocabulary").write_text("new")
    commit_all(stub_source.tree)
    return stub_source.tree


@pytest.fixture
def project(monkeypatch, tmp_path):
    """A directory with the copies of pin.toml and _cdef.h that `bump_pin` rewrites."""
    directory = tmp_path / "project"
    directory.mkdir()
    monkeypatch.setattr(bump_module, "PIN_FILE", directory / "pin.toml")
    shutil.copy(source.PIN_FILE, directory)
    shutil.copy(cdef.CDEF, directory)
    monkeypatch.setattr(cdef, "CDEF", directory / "_cdef.h")
    return directory


def read_pin(directory):
    return tomllib.loads((directory / "pin.toml").read_text())


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


def test_bump_updates_pin_and_lists_api_changes(upstream, project, capsys):
    bump_pin("old", upstream.as_uri())
    old = run_git(upstream, "rev-parse", "old^{commit}")
    assert read_pin(project) == {"commit": old, "repository": upstream.as_uri()}
    assert "llama_new" not in cdef.CDEF.read_text()

    capsys.readouterr()
    new = run_git(upstream, "rev-parse", "HEAD")
    bump_pin(new[:8], upstream.as_uri())
    assert EXPECTED_REPORT in capsys.readouterr().out
    assert read_pin(project)["commit"] == new
    assert cdef.CDEF.read_text() == cdef.generate_declarations(upstream)


def test_bump_from_checkout_uses_committed_files_and_remote_url(upstream, project, tmp_path):
    checkout = tmp_path / "checkout"
    run_git(tmp_path, "clone", "-q", upstream, checkout)
    run_git(checkout, "remote", "set-url", "origin", "https://me:secret@git.invalid/llama.cpp")
    (checkout / "include" / "llama.h").write_text("void llama_mine(void);")
    bump_pin("HEAD", str(checkout))
    assert read_pin(project)["repository"] == "https://git.invalid/llama.cpp"
    assert "llama_mine" not in cdef.CDEF.read_text()

    commit_all(checkout)
    bump_pin("HEAD", str(checkout))
    assert read_pin(project)["repository"] == str(checkout)


def test_bump_to_same_commit_keeps_archive(upstream, project, monkeypatch):
    monkeypatch.setitem(source.PIN, "commit", run_git(upstream, "rev-parse", "HEAD"))
    bump_pin("HEAD", str(upstream))
    assert bump_module.PIN_FILE.read_text() == source.PIN_FILE.read_text()


@pytest.mark.parametrize(
    ("breaking_command", "message"),
    [
        ("rm -r .git/refs/heads/*", "Check that 'HEAD' names a commit"),
        ("git rm -qr common", "has no common, which the build requires"),
        ("echo 'template <class T> T f();' > include/llama.h", "Cannot parse llama.cpp's headers"),
        ("echo '#include \"absent.h\"' > include/llama.h", "Cannot parse llama.cpp's headers"),
        ("rm ../project/pin.toml; mkdir ../project/pin.toml", "Cannot write .*pin.toml"),
    ],
)
def test_failed_bump_modifies_no_file(upstream, project, breaking_command, message):
    subprocess.run(breaking_command, shell=True, cwd=upstream, check=True)
    if run_git(upstream, "branch"):
        commit_all(upstream)
    before = read_files(project)
    with pytest.raises(BuildError, match=message):
        bump_pin("HEAD", str(upstream))
    assert read_files(project) == before


def test_cdef_is_unchanged_when_disk_is_full(upstream, project, set_env, monkeypatch):
    def fail_fsync(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    set_env(LLAMA_CFFI_SOURCE=upstream)
    before = read_files(project)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail_fsync)
        with pytest.raises(BuildError, match="No space left"):
            rewrite_cdef()
    assert read_files(project) == before
    rewrite_cdef()
    assert "llama_new" in cdef.CDEF.read_text()


def test_diff_names_every_bound_declaration():
    names = {line.split(maxsplit=1)[1] for line in diff_declarations("", cdef.CDEF.read_text())}
    assert {"struct llama_model_params", "enum ggml_type", "llama_progress_callback"} <= names
    prefixes = ("llama_", "mtmd_", "gguf_")
    functions = {name for name in dir(lib) if name.startswith(prefixes)}
    assert len(functions) > 300
    assert functions <= names


def test_bumped_pin_builds_libraries_and_sdist_without_archive(upstream, tmp_path):
    project = copy_project(tmp_path / "project")
    run_command(
        sys.executable, "build_llama.py", "bump", "-c", "HEAD", upstream.as_uri(), cwd=project
    )
    shutil.rmtree(tmp_path / "cache")  # as on another machine
    code = """if True:
        import build_llama, build_support.source, setuptools.build_meta
        build_llama.build_and_print_directory()
        tree = build_support.source.fetch_pinned_tree()
        assert (tree / "models" / "vocabulary").read_text() == "new"
        setuptools.build_meta.build_sdist("dist")
    """
    run_command(sys.executable, "-c", code, cwd=project)
    (manifest,) = tmp_path.glob("cache/builds/*/build.json")
    assert run_git(upstream, "rev-parse", "HEAD") in manifest.read_text()
    (sdist,) = (project / "dist").iterdir()
    with tarfile.open(sdist) as tar:
        (header,) = [name for name in tar.getnames() if name.endswith("include/llama.h")]
        assert tar.extractfile(header).read().decode() == NEW_HEADER
