import hashlib
import json
import os
import struct

import numpy as np
import pytest

from llama_cffi import ContextFullError, ControlVector, StateError
from llama_cffi.sources.fingerprint import fingerprint_file
from tests.models import write_tiny_lora, write_tiny_model
from tests.reference import MEMORY_KINDS, assert_close, compute_reference_logits, make_random_tokens

TOKENS = make_random_tokens(64)


def save_sequence(model, tokens=TOKENS, path=None):
    sequence = model.context().sequence()
    sequence.extend(tokens)
    return sequence.save(path) if path else sequence.save()


def replace_and_rehash(state, old, new):
    body = state[:-32].replace(old, new, 1)
    return body + hashlib.sha256(body).digest()


@pytest.mark.parametrize("kind", MEMORY_KINDS)
def test_a_file_restores_in_another_load_of_the_model(load, tiny, tmp_path, kind):
    save_sequence(load(tiny(kind)), path=tmp_path / "long")
    short = save_sequence(load(tiny(kind)), TOKENS[:8])
    model = load(tiny(kind))
    context, rows = model.context(), compute_reference_logits(model, [*TOKENS, 5])
    for state, length in ((tmp_path / "long", 64), (short, 8), (str(tmp_path / "long"), 64)):
        sequence = context.restore(state)
        assert_close(sequence.logits, rows[length - 1])
        assert_close(sequence.extend([*TOKENS, 5][length:]), rows[-1])


def test_the_size_follows_the_tokens_and_not_the_context(model):
    assert len(save_sequence(model, TOKENS[:8])) < len(save_sequence(model)) / 5


@pytest.mark.parametrize(
    "options", [{"cache_type_k": "f32"}, {"flash_attention": False}, {"rope_freq_base": 50.0}]
)
def test_other_cache_settings_recompute_the_tokens(load, tiny, model, options):
    other = load(tiny(), **options)
    sequence = other.context().restore(save_sequence(model))
    assert_close(sequence.extend([5]), compute_reference_logits(other, [*TOKENS, 5])[-1])


@pytest.mark.parametrize("with_adapters", [False, True])
def test_version_1_is_read(model, tmp_path, with_adapters):
    """Release 0.2.0 wrote these fingerprints. The cells may be from any llama.cpp."""
    adapters = {
        ControlVector({1: np.ones(model.n_embd)}): -2,
        model.load_lora(write_tiny_lora(tmp_path / "lora.gguf", seed=1)): 0.5,
    }
    fingerprints = [
        "e5acd1c06fd69e48755a5f89d8b4539d0586160cab2bc0599784c04b67ff207f*-2.0",
        "fc2c5ef36412dfb1d8259699f9c4a049229c48229e800c854db9cbe5b37ebd1c*0.5",
    ]
    if not with_adapters:
        adapters, fingerprints = None, []
    fields = {
        "model": "7148e88c8ca394b1c17c0dc53717d5b9b2d771b351760f1b01f4e2046e4f0604",
        "adapters": fingerprints,
        "tokens": [5, 6, 7],
        "layout": {"llama.cpp": "older"},
        "source": [],
        "shifted_from": None,
        "n_logits": 1,
    }
    header = json.dumps(fields).encode()
    body = b"LLAMASEQ" + struct.pack("<II", 1, len(header)) + header + b"\0\0\0\0" + b"cells"
    sequence = model.context().restore(body + hashlib.sha256(body).digest(), adapters=adapters)
    assert_close(sequence.logits, compute_reference_logits(model, [5, 6, 7], adapters=adapters)[-1])


def test_a_models_fingerprint_does_not_change_between_releases(tmp_path):
    data = bytes(range(251)) * 20_000
    (tmp_path / "file").write_bytes(data)
    blocks = b"".join(
        data[offset : offset + 2048] for offset in range(0, len(data), len(data) // 1024)
    )
    expected = hashlib.sha256(struct.pack("<Q", len(data)) + blocks).hexdigest()
    assert fingerprint_file(tmp_path / "file") == expected


def test_bad_states_are_refused_and_the_context_stays_clean(load, model, tmp_path):
    state = save_sequence(model)
    other_model = load(write_tiny_model("llama", tmp_path / "other_model.gguf", seed=1))
    flipped = [
        state[:offset] + bytes([state[offset] ^ 1]) + state[offset + 1 :]
        for offset in (9, 30, 5000, len(state) - 1)
    ]
    context = model.context(parallel=2)
    bystander = context.restore(state)
    for invalid, message in (
        *(
            (each, "corrupt")
            for each in (state[:-1], state[:20], state[:8], state + b"\n", *flipped)
        ),
        (b"", "not a sequence"),
        (model.path, "not a sequence"),
        (tmp_path / "missing", "No such file"),
        (save_sequence(other_model), "another model"),
        (replace_and_rehash(state, b"SEQ\2", b"SEQ\3"), "format version 3"),
        (replace_and_rehash(state, b'"tokens"', b'"tokenz"'), "malformed"),
    ):
        with pytest.raises(StateError, match=message):
            context.restore(invalid)
    for sequence in (bystander, context.restore(state)):
        assert_close(sequence.extend([5]), compute_reference_logits(model, [*TOKENS, 5])[-1])


def test_a_state_that_does_not_fit(model):
    state = save_sequence(model, make_random_tokens(200))
    with pytest.raises(ContextFullError):
        model.context(n_ctx=100).restore(state)
    context = model.context(n_ctx=256, parallel=2)
    first = context.restore(state)
    with pytest.raises(ContextFullError):
        context.restore(state)
    assert_close(first.fork().extend([5]), compute_reference_logits(model, [*first.tokens, 5])[-1])


def test_a_failed_write_leaves_the_old_file(model, tmp_path, monkeypatch):
    path = tmp_path / "state"
    save_sequence(model, TOKENS[:8], path)
    before = path.read_bytes()

    def fail_as_full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail_as_full_disk)
    with pytest.raises(StateError, match="No space left"):
        save_sequence(model, path=path)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], before)


def test_a_state_is_refused_by_a_model_that_differs_in_one_weight(load, tiny, tmp_path):
    data = bytearray(tiny().read_bytes() + bytes(2**23))  # too large for a sample to cover
    (tmp_path / "original.gguf").write_bytes(data)
    data[len(data) // 1024 * 60 + 4096] ^= 1
    (tmp_path / "changed.gguf").write_bytes(data)
    assert fingerprint_file(tmp_path / "original.gguf") == fingerprint_file(
        tmp_path / "changed.gguf"
    )
    state = save_sequence(load(tmp_path / "original.gguf"))
    with pytest.raises(StateError, match="another model"):
        load(tmp_path / "changed.gguf").context().restore(state)
