"""Read commits from a llama.cpp repository, given as a git URL or the path of a checkout."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from build_support import BuildError, print_status
from build_support.cache import ensure_cache_directory

_REPOSITORY_VARIABLES = (
    *("GIT_DIR", "GIT_COMMON_DIR", "GIT_WORK_TREE"),
    *("GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY"),
)


def is_url(repository: str) -> bool:
    return "://" in repository or repository.startswith("git@")


def fetch_commit_tree(repository: str, commit: str, advice: str) -> Path:
    """Return a cache directory with the files of `commit`. `advice` is added to git errors."""

    def fetch(directory: Path) -> None:
        print_status(f"fetching llama.cpp {commit[:9]} with git")
        run_git(directory, "init", "--quiet", advice=advice)
        run_git(directory, "config", "core.autocrlf", "false", advice=advice)
        run_git(directory, "fetch", "--quiet", "--depth=1", "--", repository, commit, advice=advice)
        run_git(directory, "checkout", "--quiet", "FETCH_HEAD", advice=advice)

    return ensure_cache_directory("sources", commit, fetch)


def resolve_commit(repository: str, commitish: str) -> str:
    """Return the full hash of `commitish`: a branch, tag, short hash or other revision."""
    advice = f"Check that {commitish!r} names a commit in a llama.cpp repository."
    rev_parse = ("rev-parse", "--verify", "--end-of-options", f"{commitish}^{{commit}}")
    if not is_url(repository):
        return run_git(Path(repository), *rev_parse, advice=advice)
    with tempfile.TemporaryDirectory() as directory:
        # Short hashes and `master~2` need the commit history, but no trees or blobs.
        clone = ("clone", "--quiet", "--bare", "--filter=tree:0", "--", repository, ".")
        run_git(Path(directory), *clone, advice="Check the repository's URL.")
        return run_git(Path(directory), *rev_parse, advice=advice)


def find_remote_containing(checkout: Path, commit: str) -> str | None:
    """Return the URL of a remote whose tracking branches contain `commit`, or None."""
    for remote in run_git(checkout, "remote").split():
        if run_git(checkout, "for-each-ref", "--contains", commit, f"refs/remotes/{remote}"):
            url = run_git(checkout, "config", f"remote.{remote}.url")
            if is_url(url):
                return url
    return None


def run_git(directory: Path, *arguments: str, advice: str = "") -> str:
    if not shutil.which("git"):
        raise BuildError("git was not found. Install it to read llama.cpp's repository.")
    # Inside a git hook these refer to the user's repository, and they would override -C.
    environment = {k: v for k, v in os.environ.items() if k not in _REPOSITORY_VARIABLES}
    process = subprocess.run(
        ["git", "-C", str(directory), *arguments],
        env=environment,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if process.returncode:
        raise BuildError(f"`git {arguments[0]}` failed. {advice}\n{process.stderr.strip()}")
    return process.stdout.strip()
