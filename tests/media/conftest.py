import functools
import io
import wave

import numpy as np
import pytest

from llama_cffi._native import lib
from llama_cffi.media import projector
from tests.models import write_tiny_projector

TEXT_MODELS = {"gemma3": "gemma3", "qwen2vl": "qwen2vl", "qwen2a": "llama"}


@pytest.fixture(scope="session")
def mmproj(tmp_path_factory):
    directory = tmp_path_factory.mktemp("projectors")
    return functools.cache(lambda kind: write_tiny_projector(kind, directory / f"{kind}.gguf"))


@pytest.fixture
def load_multimodal(load, tiny, mmproj):
    """`load_multimodal(kind)` loads a tiny model with a projector of that kind."""
    return lambda kind="gemma3", **options: load(
        tiny(TEXT_MODELS[kind]), mmproj=mmproj(kind), **options
    )


@pytest.fixture
def native_calls(monkeypatch):
    """A list that records the name of each C function that the projector calls."""
    names = []

    class Spy:
        def __getattr__(self, name):
            names.append(name)
            return getattr(lib, name)

    monkeypatch.setattr(projector, "lib", Spy())
    return names


def encode_image(image, file_format="PNG", **options):
    image.save(file := io.BytesIO(), file_format, **options)
    return file.getvalue()


def make_tone_wav(hertz, seconds=1.0, rate=16000, channels=1):
    """Return a 16-bit WAV file of a sine wave."""
    samples = 20000 * np.sin(2 * np.pi * hertz * np.arange(int(seconds * rate)) / rate)
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((channels, 2, rate, 0, "NONE", ""))
        writer.writeframes(samples.repeat(channels).astype("<i2").tobytes())
    return file.getvalue()
