import pytest

from tests.tokenizer.vocabularies import VOCABULARY_NAMES, load_tokenizer


@pytest.fixture(params=VOCABULARY_NAMES)
def name(request):
    return request.param


@pytest.fixture
def tokenizer(name):
    """Each of llama.cpp's vocabularies in turn."""
    return load_tokenizer(name)


@pytest.fixture(scope="package", autouse=True)
def _free_the_vocabularies():
    yield
    load_tokenizer.cache_clear()
