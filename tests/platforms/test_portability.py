"""Platform-specific calls are confined to one package. `mypy --platform` finds the rest."""

import re
from pathlib import Path

import llama_cffi

PACKAGE = Path(llama_cffi.__file__).parent
PYTHON_PLATFORM_CALL = re.compile(
    r"""
    \b(import|from)\ (resource|fcntl|pwd|grp|termios|msvcrt|winreg|select|subprocess)\b
    | \bos\.(memfd_create|sched_\w+|fork|register_at_fork|killpg|setsid|p(read|write)|getuid)\b
    | \bsignal\.(?!SIG(INT|TERM)\b|signal\()\w+
    | \b(start_new_session|pass_fds|preexec_fn|creationflags)\b
    | \b(os\.name|sys\.platform)\b
    | ["']/?(proc|sys|dev)/
    """,
    re.VERBOSE,
)
CPP_PLATFORM_CALL = re.compile(
    r"<(pthread|unistd|windows|dlfcn|sys/\w+)\.h>|\b(fopencookie|funopen|mmap|pthread_\w+|ssize_t)\b"
    r"|__builtin|__attribute__|__linux__|__APPLE__|_WIN32"
)


def find_matching_files(pattern, glob):
    return {path for path in PACKAGE.rglob(glob) if pattern.search(path.read_text("utf-8"))}


def test_python_platform_calls_are_only_in_the_platforms_package():
    assert {path.parent.name for path in find_matching_files(PYTHON_PLATFORM_CALL, "*.py")} == {
        "platforms"
    }


def test_shim_platform_calls_are_only_in_platform_cpp():
    assert {path.name for path in find_matching_files(CPP_PLATFORM_CALL, "shim/*")} == {
        "platform.cpp"
    }
