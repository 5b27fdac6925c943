"""Locate or fetch llama.cpp's source: the pinned commit, or LLAMA_CFFI_SOURCE."""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

from build_support import PIN_FILE, BuildError, print_status
from build_support.cache import compute_cache_key, ensure_cache_directory
from build_support.git import fetch_commit_tree, is_url, run_git

THIRD_PARTY = PIN_FILE.parent
PIN = tomllib.loads(PIN_FILE.read_text(encoding="utf-8"))

BUILD_PATHS = (
    *("CMakeLists.txt", "LICENSE", "licenses", "cmake"),
    *("include", "src", "ggml", "common", "vendor", "tools/mtmd", "tools/rpc"),
)
SERVER_BUILD_PATHS = (*BUILD_PATHS, "tools", "ui", "scripts")
TEST_PATHS = ("convert_hf_to_gguf.py", "conversion", "gguf-py", "models")
COMMIT_STAMP = ".commit"  # records the commit of a source tree without git metadata


@dataclass(frozen=True)
class Source:
    tree: Path
    commit: str

    def compute_fingerprint(self) -> str:
        """Return a hash of the file contents, so that an edited checkout is rebuilt."""
        return compute_cache_key(self._iterate_contents())

    def _iterate_contents(self) -> Iterator[str | bytes]:
        yield self.commit
        for name in BUILD_PATHS:
            root = self.tree / name
            for path in sorted([root, *root.rglob("*")]):
                if path.is_file():
                    yield path.relative_to(self.tree).as_posix()
                    yield path.read_bytes()


def find_source() -> Source:
    location = os.environ.get("LLAMA_CFFI_SOURCE")
    if not location:
        _populate_third_party()
        return Source(THIRD_PARTY, PIN["commit"])
    advice = "Check LLAMA_CFFI_SOURCE."
    if is_url(location):
        return Source(fetch_commit_tree(location, PIN["commit"], advice), PIN["commit"])
    tree = Path(location).expanduser().resolve()
    if missing := find_missing_path(tree):
        raise BuildError(
            f"LLAMA_CFFI_SOURCE is {tree}, which has no {missing}. "
            "Set it to a llama.cpp checkout or git URL, or unset it to use the pinned source."
        )
    if not (tree / ".git").exists():
        stamp = tree / COMMIT_STAMP
        return Source(tree, stamp.read_text() if stamp.is_file() else "unknown")
    return Source(tree, run_git(tree, "rev-parse", "HEAD", advice=advice))


def fetch_pinned_tree(paths: Sequence[str] = TEST_PATHS) -> Path:
    """Return a cache directory that contains at least `paths` of the pinned commit."""
    if "archive" not in PIN:
        advice = f"Check the repository in {PIN_FILE}, or set LLAMA_CFFI_SOURCE."
        return fetch_commit_tree(PIN["repository"], PIN["commit"], advice)
    key = compute_cache_key([PIN["archive"]["sha256"], *paths])
    return ensure_cache_directory("sources", key, partial(_extract_paths, paths))


def find_missing_path(tree: Path) -> str | None:
    names = ("include/llama.h", *BUILD_PATHS)
    return next((name for name in names if not (tree / name).exists()), None)


def copy_pinned_source(tree: Path, directory: Path) -> None:
    """Copy BUILD_PATHS from the pinned `tree` into `directory`, and record the commit."""
    for name in BUILD_PATHS:
        copy = shutil.copytree if (tree / name).is_dir() else shutil.copy2
        copy(tree / name, directory / name)
    (directory / COMMIT_STAMP).write_text(PIN["commit"])


def _populate_third_party() -> None:
    stamp = THIRD_PARTY / COMMIT_STAMP
    if stamp.exists() and stamp.read_text() == PIN["commit"] and not find_missing_path(THIRD_PARTY):
        return
    existing_paths = [THIRD_PARTY / name for name in BUILD_PATHS if (THIRD_PARTY / name).exists()]
    if (THIRD_PARTY / ".git").exists() or (existing_paths and not stamp.exists()):
        raise BuildError(
            f"{THIRD_PARTY} contains a llama.cpp source tree that the build did not extract, and "
            "would overwrite. Move it elsewhere, and set LLAMA_CFFI_SOURCE to its path."
        )
    tree = fetch_pinned_tree(BUILD_PATHS)
    stamp.write_text("incomplete")  # lets the next build replace an interrupted copy
    for directory in filter(Path.is_dir, existing_paths):
        shutil.rmtree(directory)
    copy_pinned_source(tree, THIRD_PARTY)


def _fetch_archive() -> Path:
    directory = ensure_cache_directory(
        "downloads", PIN["archive"]["sha256"][:16], _download_archive
    )
    (archive,) = directory.glob("*.tar.gz")
    return archive


def _download_archive(directory: Path) -> None:
    requirement, sha256 = PIN["archive"]["requirement"], PIN["archive"]["sha256"]
    print_status(
        f"downloading llama.cpp {PIN['commit'][:9]} (the source distribution of {requirement})"
    )
    with tempfile.TemporaryDirectory() as temporary_directory:
        requirements = Path(temporary_directory, "requirements.txt")
        requirements.write_text(f"{requirement} --hash=sha256:{sha256}\n")
        name = requirement.partition("==")[0]
        command = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary", name]
        command += ["--require-hashes", "-r", str(requirements), "-d", str(directory)]
        pip = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if pip.returncode == 0:
        return
    if "DO NOT MATCH THE HASHES" in pip.stderr:
        cause = (
            f"The download of {requirement} does not have the pinned SHA-256 {sha256}, so it was "
            "not used. Run `pip cache purge` and check which package index pip uses"
        )
    else:
        cause = (
            f"Could not download {requirement}, which contains llama.cpp's source. "
            "Check that pip can reach your package index"
        )
    raise BuildError(
        f"{cause}, or set LLAMA_CFFI_SOURCE to a llama.cpp checkout. pip's output:\n{pip.stderr}"
    )


def _extract_paths(paths: Sequence[str], directory: Path) -> None:
    prefixes = tuple(f"{PIN['archive']['directory']}/{path}/" for path in paths)
    with tarfile.open(_fetch_archive()) as tar:
        for member in tar:
            name = member.name.partition("/")[2]
            if member.isfile() and f"{name}/".startswith(prefixes):
                member.name = str(PurePosixPath(name).relative_to(PIN["archive"]["directory"]))
                tar.extract(member, directory)
