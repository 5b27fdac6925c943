import base64
import gc
import os
import socket
import struct
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from llama_cffi import Model, Sampling
from llama_cffi.engine.input_processor import MediaPrompt
from llama_cffi.errors import ArgumentError, ArgumentTypeError, ClosedError, LoadError, MediaError
from llama_cffi.media import MediaChunk, cache, files
from tests import models
from tests.media.conftest import encode_image, make_tone_wav
from tests.random_interrupts import check_after_random_interrupts
from tests.subprocesses import run_python

RED = encode_image(models.draw_shape("red", "circle", 64))
BLUE = encode_image(models.draw_shape("blue", "circle", 64))
SAMPLES = {
    "gemma3": ("image", RED, BLUE),
    "qwen2vl": ("image", RED, BLUE),
    "qwen2a": ("audio", make_tone_wav(440), make_tone_wav(3000)),
}


def get_chunks(model, media, modality="image"):
    return [
        part
        for part in model._projector.tokenize_media(media, modality)
        if isinstance(part, MediaChunk)
    ]


def compute_logprobs(model, media, modality="image", question="one two"):
    """Return the top logprobs of the token that follows the media and the question."""
    parts = [1, *model._projector.tokenize_media(media, modality), *model.encode(question)]
    out = model.generate(MediaPrompt(parts), Sampling(temperature=0), max_tokens=1, logprobs=20)
    return np.array([top.logprob for top in out.logprobs[0].top])


@pytest.mark.parametrize("kind", SAMPLES)
def test_a_follow_up_encodes_nothing_and_other_media_reuse_nothing(
    load_multimodal, native_calls, kind
):
    modality, first, second = SAMPLES[kind]
    model = load_multimodal(kind)
    assert model._projector.modalities == {modality}
    compute_logprobs(model, first, modality)
    assert "shim_encode_media" in native_calls
    native_calls.clear()
    follow_up = compute_logprobs(model, first, modality, "one two abc")
    assert not native_calls
    other = compute_logprobs(model, second, modality, "one two abc")
    assert np.abs(other - follow_up).max() > 0.05
    for media, actual in [(first, follow_up), (second, other)]:
        assert actual == pytest.approx(
            compute_logprobs(load_multimodal(kind), media, modality, "one two abc"), abs=0.02
        )


def test_chunks_report_their_layout(load_multimodal):
    (fixed_size,) = get_chunks(load_multimodal("gemma3"), RED)
    assert (fixed_size.n_tokens, fixed_size.n_positions, fixed_size.is_non_causal) == (16, 16, True)
    (grid,) = get_chunks(load_multimodal("qwen2vl"), Image.new("RGB", (64, 32)))
    assert (grid.n_tokens, grid.n_positions, grid.is_non_causal) == (32, 8, False)
    (limited,) = get_chunks(load_multimodal("qwen2vl", image_max_tokens=16), RED)
    assert limited.n_tokens == 16
    segments = get_chunks(
        load_multimodal("qwen2a"), make_tone_wav(440, 31, rate=8000, channels=2), "audio"
    )
    assert len({chunk.identity for chunk in segments}) == len(segments) > 1
    assert all(chunk.identity < -(2**64) for chunk in segments)


def test_small_batches_split_only_a_chunk_that_allows_it(load_multimodal):
    expected = compute_logprobs(load_multimodal("qwen2vl"), RED)
    assert compute_logprobs(load_multimodal("qwen2vl", batch_size=10), RED) == pytest.approx(
        expected, abs=0.02
    )
    with pytest.raises(ArgumentError, match="batch_size"):
        compute_logprobs(load_multimodal("gemma3", batch_size=10), RED)


def test_text_is_causal_again_after_an_image(load_multimodal):
    used, fresh = load_multimodal(), load_multimodal()
    compute_logprobs(used, RED)
    after, expected = (model.score([5], ["one two abc"])[0].logprob for model in (used, fresh))
    assert after == pytest.approx(expected, abs=0.02)


def test_every_image_source_type_yields_the_same_embeddings(load_multimodal, tmp_path):
    model, path = load_multimodal(), tmp_path / "red.png"
    path.write_bytes(RED)
    url = "data:image/png;base64," + base64.encodebytes(RED).decode()
    (expected,) = get_chunks(model, RED)
    for media in (path, url, bytearray(RED), memoryview(RED)):
        assert get_chunks(model, media) == [expected]
    with Image.open(path) as image:
        assert np.array_equal(get_chunks(model, image)[0].encode(), expected.encode())


def test_pillow_images_are_distinguished_by_their_pixels_and_shape(load_multimodal):
    model, image = load_multimodal(), Image.new("RGB", (8, 4))
    identities = {
        get_chunks(model, source)[0].identity for source in (image, Image.new("RGB", (4, 8)))
    }
    image.putpixel((7, 3), (0, 0, 1))
    assert len(identities | {get_chunks(model, image)[0].identity}) == 3


def test_identity_depends_on_the_projector_its_limits_and_the_salt(load, tiny, mmproj, tmp_path):
    def get_identity(projector, cache_salt=None, **options):
        model = load(tiny("gemma3"), mmproj=projector, **options)
        parts = model._projector.tokenize_media(RED, "image", cache_salt)
        return min(getattr(part, "identity", 0) for part in parts)

    original = mmproj("gemma3").read_bytes()
    (modified := tmp_path / "modified.gguf").write_bytes(original[:-64] + b"\1" + original[-63:])
    identity = get_identity(mmproj("gemma3"))
    assert get_identity(original) == identity
    others = [
        get_identity(modified),
        get_identity(mmproj("gemma3"), image_max_tokens=999),
        get_identity(mmproj("gemma3"), ""),
        get_identity(mmproj("gemma3"), "\ud800"),
    ]
    assert len({identity, *others}) == 5
    assert identity.bit_length() > 224


def test_a_string_is_not_treated_as_a_remote_url_or_a_path(load_multimodal, tmp_path):
    model, path = load_multimodal(), models.write_photo(tmp_path / "photo.jpg")
    with socket.create_server(("127.0.0.1", 0)) as server:
        for text in (f"http://127.0.0.1:{server.getsockname()[1]}/a.png", path.as_uri(), str(path)):
            with pytest.raises(MediaError, match="URLs are not fetched"):
                get_chunks(model, text)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_unreadable_sources(load_multimodal, tmp_path, monkeypatch):
    model = load_multimodal()
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "large").write_bytes(bytes(101))
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 100)
    for media, message in {
        "data:image/png;base64,a*b=": "not valid base64",
        "data:image/png;base64,é": "not valid base64",
        "data:;base64," + "A" * 200: "has 150 bytes; the limit is 100",
        bytes(101): "has 101 bytes; the limit is 100",
        tmp_path / "large": "has 101 bytes; the limit is 100",
        tmp_path / "missing": "No such file",
        tmp_path / "pipe": "not a regular file",
    }.items():
        with pytest.raises(MediaError, match=message):
            get_chunks(model, media)
    with pytest.raises(ArgumentTypeError, match="not NoneType"):
        get_chunks(model, None)


@pytest.mark.parametrize("kind", ["gemma3", "qwen2vl"])
@pytest.mark.parametrize("size", [(1, 1), (1, 5000), (5000, 2)])
def test_extreme_aspect_ratios(load_multimodal, kind, size):
    (chunk,) = get_chunks(load_multimodal(kind), Image.new("RGB", size))
    assert 0 < chunk.n_tokens <= 2**14


def test_a_shape_that_the_projector_cannot_scale(load_multimodal):
    with pytest.raises(MediaError, match="cannot tokenize this image: resize target"):
        get_chunks(load_multimodal("qwen2vl"), Image.new("RGB", (65535, 1)))


def test_an_unsupported_modality(load_multimodal):
    with pytest.raises(MediaError, match="supports no audio input, only image"):
        get_chunks(load_multimodal("gemma3"), make_tone_wav(440), "audio")
    with pytest.raises(MediaError, match="supports no image input, only audio"):
        get_chunks(load_multimodal("qwen2a"), RED)


def test_the_sample_rate_and_the_channels_do_not_change_the_embeddings(load_multimodal):
    model = load_multimodal("qwen2a")
    clips = make_tone_wav(440), make_tone_wav(440, rate=48000, channels=2), make_tone_wav(1320)
    plain, resampled, higher = (get_chunks(model, clip, "audio")[0].encode()[:25] for clip in clips)
    assert np.abs(plain - resampled).mean() < np.abs(plain - higher).mean() / 3


def test_invalid_audio(load_multimodal):
    model, short = load_multimodal("qwen2a"), make_tone_wav(440, 0.01)
    floats = short[:20] + struct.pack("<HHIIHH", 3, 1, 16000, 64000, 4, 32) + short[36:44]
    for audio, message in {
        b"": "corrupt, or its format is not one of WAV",
        RED: "corrupt, or its format is not one of WAV",
        short[:30]: "corrupt, or its format is not one of WAV",
        make_tone_wav(440, 0): "empty",
        floats + np.full(80, np.nan, "<f4").tobytes(): "not finite",
        make_tone_wav(1, 4000, rate=10): "is 4,000 seconds long; the limit is 3,600",
    }.items():
        with pytest.raises(MediaError, match=message):
            get_chunks(model, audio, "audio")
    assert get_chunks(model, short, "audio")[0].encode().any()


def test_incompatible_projectors(load, tiny, mmproj, smol_path, tmp_path):
    truncated = tmp_path / "truncated.gguf"
    truncated.write_bytes(mmproj("gemma3").read_bytes()[:-5000])
    incomplete = tmp_path / "incomplete.gguf"
    incomplete.write_bytes(
        mmproj("gemma3").read_bytes().replace(b"attn_q.weight", b"attn_x.weight")
    )
    for model, projector, message in [
        (tiny(), tmp_path / "missing.gguf", "no such file"),
        (tiny(), tiny(), "it is a model or an adapter, not a projector"),
        (tiny(), truncated, "it is truncated"),
        (tiny(), incomplete, "a tensor is missing"),
        (smol_path, mmproj("gemma3"), "mismatch between text model"),
        (smol_path, models.get_vision_projector(), "it is for another model"),
        (mmproj("gemma3"), None, "mmproj"),
    ]:
        with pytest.raises(LoadError, match=message):
            load(model, mmproj=projector, n_ctx=64)


def test_the_cache_evicts_the_least_recently_used(load_multimodal, native_calls, monkeypatch):
    model = load_multimodal()
    monkeypatch.setattr(cache, "MAX_BYTES", 2 * get_chunks(model, RED)[0].encode().nbytes)
    encoded = []
    for media in (BLUE, RED, Image.new("RGB", (4, 4)), RED, BLUE):
        native_calls.clear()
        get_chunks(model, media)[0].encode()
        encoded.append("shim_encode_media" in native_calls)
    assert encoded == [True, False, True, False, True]


def test_threads_get_their_own_results(load_multimodal):
    shared, reference = load_multimodal(), load_multimodal()
    images = [Image.new("RGB", (32, 32), (n % 8 * 30, 0, 0)) for n in range(32)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda image: get_chunks(shared, image)[0].encode(), images))
    for image, result in zip(images, results, strict=True):
        assert np.array_equal(result, get_chunks(reference, image)[0].encode())


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_random_interrupts_leave_no_held_lock_and_no_wrong_embedding(load_multimodal, monkeypatch):
    model, reference = load_multimodal(), load_multimodal()
    images = [encode_image(Image.new("RGB", (8, 8), (60 * n, 0, 0))) for n in range(4)]
    expected = [get_chunks(reference, image)[0].encode() for image in images]
    monkeypatch.setattr(cache, "MAX_BYTES", 2 * expected[0].nbytes)

    def encode_images():  # cache hits, misses and evictions
        return [get_chunks(model, images[index])[0].encode() for index in (0, 0, 1, 1, 2, 3)]

    def check_embeddings():
        assert np.array_equal(encode_images(), [expected[index] for index in (0, 0, 1, 1, 2, 3)])

    check_after_random_interrupts(encode_images, check_embeddings)


def test_closing(load_multimodal):
    model = load_multimodal()
    (chunk,) = get_chunks(model, RED)
    model.close()
    with pytest.raises(ClosedError):
        chunk.encode()
    with pytest.raises(ClosedError):
        get_chunks(model, RED)


def test_the_cache_does_not_keep_a_dropped_model_alive(tiny, mmproj):
    model = Model(tiny("gemma3"), mmproj=mmproj("gemma3"), threads=1)
    get_chunks(model, RED)[0].encode()
    projector = weakref.ref(model._projector)
    gc.disable()
    try:
        del model
        assert projector() is None
    finally:
        gc.enable()


def test_memory_does_not_grow_and_nothing_is_printed(tiny, mmproj):
    code = """
        import resource, sys
        from PIL import Image
        from llama_cffi import Model
        from llama_cffi.engine.input_processor import MediaPrompt
        model = Model(sys.argv[1], mmproj=sys.argv[2], threads=1, n_ctx=256)
        for n in range(150):
            image = Image.new("RGB", (400, 400), (n, 0, 0))
            parts = model._projector.tokenize_media(image, "image")
            model.generate(MediaPrompt([*parts, 5]), max_tokens=1)
            if n in (49, 149):
                print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    """
    early, late = map(int, run_python(code, tiny("gemma3"), mmproj("gemma3")).split())
    assert late < early * 1.1
