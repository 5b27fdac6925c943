"""A container that iterates over its keys or column names is not a list of values."""

import pytest

from llama_cffi import ArgumentTypeError
from llama_cffi.server import Settings


class DataFrame:
    columns = ("prompt",)

    def __iter__(self):
        return iter(self.columns)


@pytest.mark.parametrize("container", [{"prompt": "Once upon a time"}, DataFrame()])
def test_keys_and_column_names_are_not_used_as_values(model, container):
    for name, call in {
        "prompts": lambda: model.generate_many(container, max_tokens=1),
        "continuations": lambda: model.score("a", container),
        "stop": lambda: model.generate("a", stop=container, max_tokens=1),
        "texts": lambda: model.tokenizer.encode_batch(container),
        "api_key": lambda: Settings(api_key=container),
    }.items():
        with pytest.raises(ArgumentTypeError, match=f"{name} must be a list"):
            call()
