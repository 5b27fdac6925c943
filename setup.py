"""Register the native build with setuptools. The metadata is in pyproject.toml."""

import sys
from pathlib import Path

from setuptools import Extension, setup

sys.path.insert(0, str(Path(__file__).resolve().parent))

from build_support.extension import MODULE, STABLE_ABI, BuildExtension
from build_support.sdist import SourceDistribution

setup(
    ext_modules=[Extension(MODULE, sources=[], py_limited_api=STABLE_ABI)],
    cmdclass={"build_ext": BuildExtension, "sdist": SourceDistribution},
    options={"bdist_wheel": {"py_limited_api": "cp314"} if STABLE_ABI else {}},
)
