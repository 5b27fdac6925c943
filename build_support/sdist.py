"""The setuptools command that bundles llama.cpp's source in the source distribution."""

from pathlib import Path

from setuptools.command.sdist import sdist

from build_support import ROOT, BuildError, exit_on_error
from build_support.source import PIN, THIRD_PARTY, copy_pinned_source, find_source


class SourceDistribution(sdist):
    @exit_on_error()
    def run(self) -> None:
        self.source = find_source()
        if self.source.commit != PIN["commit"]:
            raise BuildError(
                f"A source distribution must contain the pinned commit {PIN['commit'][:9]}, but "
                f"LLAMA_CFFI_SOURCE has commit {self.source.commit[:9]}. Unset it, or update the "
                "pin with `python build_llama.py bump`."
            )
        super().run()

    def make_release_tree(self, base_dir: str, files: list[str]) -> None:
        super().make_release_tree(base_dir, files)
        copy_pinned_source(self.source.tree, Path(base_dir, THIRD_PARTY.relative_to(ROOT)))
