import contextlib
import functools
import signal

import pytest
from hypothesis import HealthCheck, settings

from llama_cffi import Model, system_info
from llama_cffi._native import rpc
from tests.models import SMOL_135M, get_converted_model, write_tiny_model

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
# A background job inherits an ignored SIGINT, and would pass that on to the tests' subprocesses.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not any(d.is_gpu for d in system_info().devices):
        pytest.skip("there is no GPU")
    if item.get_closest_marker("rpc") and not rpc.is_built():
        pytest.skip("this build has no RPC backend")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(kind)` is the path of a random model of about 1 MB."""
    directory = tmp_path_factory.mktemp("tiny")
    return functools.cache(lambda kind="llama": write_tiny_model(kind, directory / f"{kind}.gguf"))


@pytest.fixture(scope="session")
def smol_path():
    return get_converted_model(SMOL_135M, "q8_0")


@pytest.fixture
def load():
    """Loads models on one thread, which suits tiny ones, and closes them afterwards."""
    with contextlib.ExitStack() as models:
        yield lambda path, **options: models.enter_context(Model(path, **{"threads": 1, **options}))


@pytest.fixture
def model(load, tiny):
    return load(tiny())


@pytest.fixture
def one_layer(tmp_path, monkeypatch):
    """A model in which a cell depends on nothing but its token and its position."""
    monkeypatch.setattr("tests.models.tiny._BLOCKS", ["blk.0"])
    return write_tiny_model("llama", tmp_path / "one-layer.gguf", metadata={"llama.block_count": 1})
