"""The build steps for build_llama.py and setup.py. This package is not installed."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = ROOT / "llama_cffi"
PIN_FILE = ROOT / "third_party" / "llama.cpp" / "pin.toml"


class BuildError(Exception):
    """A build failure whose message gives the cause and the remedy."""


@contextmanager
def exit_on_error() -> Iterator[None]:
    """On BuildError, exit with its message and no traceback."""
    try:
        yield
    except BuildError as error:
        sys.exit(f"llama-cffi: error: {error}")


def print_status(message: str) -> None:
    print(f"llama-cffi: {message}", flush=True)
