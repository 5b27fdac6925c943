"""Helpers for the build tests: git, copies of the project, and small shared libraries."""

import shutil
import subprocess

from build_support import ROOT
from build_support.toolchain import get_compiler_command


def run_command(*command, **options):
    """Assert that the command succeeds, and return its standard output."""
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout.strip()


def run_git(tree, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    return run_command("git", "-C", tree, *identity, *arguments)


def commit_all(tree):
    for command in ("init -q", "add .", "commit -q --no-gpg-sign --allow-empty -m Commit"):
        run_git(tree, *command.split())
    return run_git(tree, "rev-parse", "HEAD")


def copy_project(directory):
    """Copy the working tree without build outputs, like a fresh clone."""
    ignore_build_outputs = shutil.ignore_patterns(
        ".*", "*.egg-info", "*.gguf", "*.so", "__pycache__", "build", "dist", "lib", "venv"
    )

    def list_ignored(parent, names):
        in_upstream = parent.endswith("llama.cpp")
        return set(names) - {"pin.toml"} if in_upstream else ignore_build_outputs(parent, names)

    return shutil.copytree(ROOT, directory, ignore=list_ignored)


def compile_library(path, code):
    run_command(
        *get_compiler_command("CC"), "-shared", "-fPIC", "-x", "c", "-", "-o", path, input=code
    )
    return path
