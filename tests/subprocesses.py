"""Runs code in a subprocess, where a crash fails one test instead of the whole run."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

PROJECT_ROOT = Path(__file__).parent.parent


def run_python(code, *arguments, env=None, timeout=120):
    """Return the standard output of `code`, which must exit with status 0 and an empty stderr."""
    process = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        cwd=PROJECT_ROOT,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert (process.returncode, process.stderr) == (0, ""), (
        f"status {process.returncode}: {process.stderr}"
    )
    return process.stdout.strip()
