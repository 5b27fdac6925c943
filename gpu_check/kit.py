"""Unpack the kit. This runs on the GPU machine's own Python, with only the standard library."""

import hashlib
import shutil
import tarfile
import tomllib
from lzma import LZMAError
from pathlib import Path

from build_support import PIN_FILE, ROOT, BuildError

KIT_ARCHIVE = ROOT / "build" / "gpu-kit" / "kit.tar.xz"
WORK_DIRECTORY = ROOT / "build" / "gpu-check"
_PREPARE_ADVICE = "Run `python -m gpu_check prepare` on a machine with a network."


def unpack_kit(archive: Path, work_directory: Path) -> Path:
    """Return a directory with the contents of `archive`, extracting it on first use."""
    if not archive.is_file():
        raise BuildError(f"The kit {archive} does not exist. {_PREPARE_ADVICE}")
    with archive.open("rb") as file:
        directory = work_directory / f"kit-{hashlib.file_digest(file, 'sha256').hexdigest()[:16]}"
    if not directory.exists():
        for outdated in work_directory.glob("kit-*"):  # earlier kits and interrupted extractions
            shutil.rmtree(outdated)
        _extract_atomically(archive, directory)
    kit_commit, pinned_commit = (
        tomllib.loads(path.read_text(encoding="utf-8"))["commit"]
        for path in (directory / PIN_FILE.name, PIN_FILE)
    )
    if kit_commit != pinned_commit:
        raise BuildError(
            f"The kit contains llama.cpp {kit_commit[:9]}, but the pinned commit is "
            f"{pinned_commit[:9]}. {_PREPARE_ADVICE}"
        )
    return directory


def _extract_atomically(archive: Path, directory: Path) -> None:
    partial = directory.with_suffix(".partial")
    try:
        with tarfile.open(archive, "r|xz") as tar:
            tar.extractall(partial, filter="data")
        partial.rename(directory)
    except (OSError, EOFError, LZMAError, tarfile.TarError) as error:
        raise BuildError(f"Cannot extract {archive}: {error}.") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
