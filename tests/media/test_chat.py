import base64

import pytest

from llama_cffi import Sampling
from llama_cffi.errors import ContextFullError, LlamaError
from tests import models
from tests.media.conftest import encode_image, make_tone_wav

GREEDY = Sampling(temperature=0)
PLAIN_TEMPLATE = "{% for message in messages %}{{ message.content }}\n{% endfor %}"


def make_user_message(*media, text):
    return {"role": "user", "content": [*media, {"type": "text", "text": text}]}


def make_audio_part(hertz):
    data = base64.b64encode(make_tone_wav(hertz)).decode()
    return {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}


def test_smolvlm_names_colours_and_shapes(load, native_calls):
    model = load(
        models.get_vision_model(),
        mmproj=models.get_vision_projector(),
        image_max_tokens=64,
        n_ctx=512,
    )
    url = base64.b64encode(
        encode_image(models.draw_shape("red", "circle"), "WEBP", lossless=True)
    ).decode()
    red = {"type": "image_url", "image_url": {"url": f"data:image/webp;base64,{url}"}}
    blue = {"type": "image", "data": models.draw_shape("blue", "triangle")}

    messages = [make_user_message(red, text="What colour and shape is this?")]
    first = model.chat(messages, GREEDY, max_tokens=16)
    assert "red circle" in first.message["content"]

    encode_count = native_calls.count("shim_encode_media")
    messages += [first.message, make_user_message(text="Is it round?")]
    follow_up = model.chat(messages, GREEDY, max_tokens=1)
    assert follow_up.usage.cached_tokens >= first.usage.prompt_tokens - 1
    assert native_calls.count("shim_encode_media") == encode_count

    question = make_user_message(red, blue, text="What colour and shape is in each image?")
    both = model.chat([question], GREEDY, max_tokens=16)
    assert "a red circle and a blue triangle" in both.message["content"]
    assert native_calls.count("shim_encode_media") == 2 * encode_count


def test_audio_reaches_the_model(load_multimodal):
    model = load_multimodal("qwen2a", chat_template=PLAIN_TEMPLATE)
    low, high, again = (
        model.chat(
            [make_user_message(make_audio_part(hertz), text="one")],
            GREEDY,
            max_tokens=4,
            logprobs=0,
        )
        for hertz in (440, 3000, 440)
    )
    assert low.usage.prompt_tokens > 750
    assert low.logprobs[0].logprob == pytest.approx(again.logprobs[0].logprob, abs=0.02)
    assert low.logprobs[0].logprob != pytest.approx(high.logprobs[0].logprob, abs=0.02)


def test_media_are_not_decoded_once_they_fill_the_context(load_multimodal, native_calls):
    model = load_multimodal("qwen2a", chat_template=PLAIN_TEMPLATE, n_ctx=1024)
    with pytest.raises(ContextFullError):
        model.chat([make_user_message(*map(make_audio_part, range(400, 410)), text="one")])
    assert native_calls.count("shim_tokenize_media") == 2


def test_media_require_a_projector(load, tiny):
    with pytest.raises(LlamaError, match="mmproj"):
        load(tiny(), chat_template=PLAIN_TEMPLATE).chat(
            [make_user_message(make_audio_part(440), text="one")]
        )
