"""Build an sdist from the checkout and a wheel from the sdist, with cached compilation."""

import os
import re
import shutil
import sys
import tomllib
from types import SimpleNamespace

import pytest
from setuptools import Distribution

from build_support import ROOT
from build_support.sdist import SourceDistribution
from build_support.source import BUILD_PATHS, Source, fetch_pinned_tree
from llama_cffi._native import BUILD
from llama_cffi.sources.cache_directory import get_cache_directory
from tests.building.helpers import copy_project, run_command
from tests.building.test_release import LOADING_TESTS

USAGE_SCRIPT = """
from llama_cffi import Tokenizer, native
import sys
tokenizer = Tokenizer(sys.argv[1])
print(tokenizer.decode(tokenizer.encode("a wheel")))
print(native.__file__)
if sys.platform == "linux":
    for line in open("/proc/self/maps"):
        if "/_llama" in line or "/libllama" in line:
            print(line.split(maxsplit=5)[-1], end="")
"""


def run_build_hook(hook, project, directory, **options):
    """Run a PEP 517 hook on `project`, and extract its artifact into `directory`."""
    code = f"from setuptools import build_meta; build_meta.{hook}('dist')"
    run_command(sys.executable, "-c", code, cwd=project, **options)
    (artifact,) = (project / "dist").iterdir()
    shutil.unpack_archive(artifact, directory, "zip" if hook == "build_wheel" else "gztar")
    return directory


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    directory = tmp_path_factory.mktemp("release")
    (project,) = run_build_hook(
        "build_sdist", copy_project(directory / "checkout"), directory / "sdist"
    ).iterdir()
    # Build the wheel with cached binaries, but with no cached source and no package index.
    cache = directory / "cache"
    cache.mkdir()
    for name in ("builds", "modules"):
        (cache / name).symlink_to(get_cache_directory() / name)
    offline = {name: value for name, value in os.environ.items() if not name.startswith("PIP_")}
    offline |= {"LLAMA_CFFI_CACHE": str(cache), "PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1"}
    wheel = run_build_hook("build_wheel", project, directory / "wheel", env=offline)
    return SimpleNamespace(project=project, wheel=wheel, cache=cache)


def test_sdist_bundles_pinned_source(release):
    assert sorted(path.name for path in release.cache.iterdir()) == ["builds", "modules"]
    bundled, fetched = release.project / "third_party" / "llama.cpp", fetch_pinned_tree(BUILD_PATHS)
    assert Source(bundled, "").compute_fingerprint() == Source(fetched, "").compute_fingerprint()
    assert (release.project / "llama_cffi" / "py.typed").is_file()


def test_sdist_of_unpinned_commit_is_rejected(set_env, stub_source):
    set_env(LLAMA_CFFI_SOURCE=stub_source.tree)
    with pytest.raises(SystemExit, match="must contain the pinned commit"):
        SourceDistribution(Distribution()).run()


def test_wheel_contains_libraries_and_licences(release):
    directory = release.wheel / "llama_cffi" / "_native" / "lib"
    assert {path.name for path in directory.glob("lib*")} == set(BUILD["libraries"])
    assert "The ggml authors" in (directory / "licenses" / "LICENSE-llama.cpp").read_text()
    for name in ("cpp-httplib", "jsonhpp", "xxhash"):
        assert (directory / "licenses" / f"LICENSE-{name}").is_file()
    package, metadata = sorted(release.wheel.iterdir())
    assert (package / "py.typed").is_file()
    assert (metadata / "licenses" / "LICENSE").is_file()
    assert "Tag: cp314-abi3-" in (metadata / "WHEEL").read_text()


@pytest.mark.parametrize("location", ["wheel", "project"])
def test_wheel_and_build_directory_are_self_contained(release, smol_path, location):
    directory = getattr(release, location)
    text, *loaded = run_command(
        sys.executable, "-c", USAGE_SCRIPT, smol_path, cwd=directory
    ).splitlines()
    assert text == "a wheel"
    assert [path for path in loaded if not path.startswith(str(directory))] == []


def test_release_suite_selects_existing_tests():
    """The release suite is not in the default run, so a renamed test would go unnoticed."""
    for node_id in LOADING_TESTS:
        path, _, name = node_id.partition("::")
        assert f"def {name}" in (ROOT / path).read_text(), node_id


def test_build_imports_only_build_requirements():
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())
    runtime_packages, build_packages = (
        {re.match(r"[\w-]+", requirement)[0] for requirement in requirements}
        for requirements in (config["project"]["dependencies"], config["build-system"]["requires"])
    )
    code = "import sys, build_support.extension, build_support.sdist; print(*sys.modules)"
    imported = run_command(sys.executable, "-c", code, cwd=ROOT).split()
    assert not (runtime_packages - build_packages).intersection(imported)
