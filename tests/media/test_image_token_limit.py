"""The default size of images that use non-causal attention."""

import pytest
from PIL import Image

from llama_cffi import ArgumentError

TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


@pytest.fixture
def count_photo_tokens(load, tiny, mmproj):
    def chat_about_photo(**options):
        model = load(tiny("gemma3"), mmproj=mmproj("gemma4uv"), chat_template=TEMPLATE, **options)
        content = [{"type": "image", "data": Image.new("RGB", (1280, 960), "red")}]
        return model.chat([{"role": "user", "content": content}], max_tokens=1).usage.prompt_tokens

    return chat_about_photo


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, 512), ({"micro_batch_size": 64}, 64), ({"micro_batch_size": 1200}, 1120)],
    ids=str,
)
def test_a_large_photo_is_resized_to_fit_the_micro_batch(count_photo_tokens, options, expected):
    assert count_photo_tokens(**options) == pytest.approx(expected, rel=0.1, abs=25)


def test_an_explicit_limit_is_not_reduced(count_photo_tokens):
    with pytest.raises(ArgumentError, match="raise micro_batch_size from 512"):
        count_photo_tokens(image_max_tokens=1000)
