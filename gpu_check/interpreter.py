"""Copy the running Python installation, reduced to what builds, tests and benchmarks need."""

import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from build_support import BuildError

_EXCLUDED = shutil.ignore_patterns(
    *("__pycache__", "site-packages", "config-3.*", "ensurepip", "idlelib", "test", "turtledemo"),
    *("tkinter", "_tkinter.*", "_test*", "_ctypes_test.*", "xx*", "_xx*"),
    *("curses", "_curses*", "readline.*"),
)


def copy_interpreter(prefix: Path) -> Path:
    """Install a stripped copy at `prefix`/bin/python, and return its site-packages directory."""
    base_prefix = Path(sys.base_prefix).resolve()
    executable = prefix / "bin" / "python"
    executable.parent.mkdir(parents=True)
    shutil.copy(sys.executable, executable)
    for name in ("stdlib", "include"):
        directory = Path(sysconfig.get_path(name)).resolve()
        shutil.copytree(directory, prefix / directory.relative_to(base_prefix), ignore=_EXCLUDED)
    modules = [path.relative_to(prefix) for path in prefix.rglob("*.so")]
    originals = [Path(sys.executable).resolve(), *(base_prefix / path for path in modules)]
    for name, library in _find_shared_libraries(originals).items():
        if library.parent == base_prefix / "lib":
            shutil.copy(library, prefix / "lib" / name)
    binaries = [executable, *prefix.rglob("*.so"), *prefix.rglob("*.so.*")]
    subprocess.run(["strip", "--strip-unneeded", *binaries], check=True)
    for library in _find_shared_libraries(binaries).values():
        if library.is_relative_to(base_prefix):
            raise BuildError(
                f"The Python in {base_prefix} is not relocatable: a copy still loads {library}. "
                "Use a Python from conda-forge or uv."
            )
    return Path(sysconfig.get_path("platlib", "posix_prefix", {"platbase": str(prefix)}))


def _find_shared_libraries(binaries: list[Path]) -> dict[str, Path]:
    """Return the path of each library that `binaries` load, by its soname."""
    output = subprocess.check_output(["ldd", *binaries], text=True)
    return {name: Path(path).resolve() for name, path in re.findall(r"(\S+) => (/.*) \(", output)}
