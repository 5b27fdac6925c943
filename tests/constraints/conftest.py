import pytest

from llama_cffi import Model


@pytest.fixture(scope="package")
def model(tiny):
    """Package-scoped, because Hypothesis tests cannot use a function-scoped fixture."""
    with Model(tiny(), threads=1) as model:
        yield model


@pytest.fixture(scope="package")
def tokenizer(model):
    return model.tokenizer
