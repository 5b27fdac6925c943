"""Drafts from MTP, EAGLE-3 and DFlash sidecars, on constructed models."""

from pathlib import Path

import pytest

from llama_cffi import ArgumentError, LoadError, Sampling
from llama_cffi._native.memory_usage import estimate_memory
from llama_cffi.engine.speculative import model_drafter
from tests.devices.models import read_gguf
from tests.forcing import ForcedOutputSampler
from tests.models import get_tiny_vocabulary
from tests.models.mtp import get_cycle_tokens, write_mtp_model
from tests.models.sidecars import write_dflash_sidecar, write_eagle3_sidecar, write_mtp_sidecar
from tests.reference import make_random_tokens

WRITERS = {"mtp": write_mtp_sidecar, "eagle3": write_eagle3_sidecar, "dflash": write_dflash_sidecar}
GREEDY = Sampling(temperature=0)
PREFIX = [token for token in make_random_tokens(200) if token not in get_cycle_tokens(0, 64)]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_mtp_model(tmp_path_factory.mktemp("target") / "target.gguf", head_tensors=False)


@pytest.fixture(scope="module", params=WRITERS)
def sidecar(request, tmp_path_factory):
    return WRITERS[request.param](tmp_path_factory.mktemp("sidecar") / f"{request.param}-m.gguf")


def assert_drafts_the_cycle(model, start=0, prefix=PREFIX):
    """The output does not repeat the prompt, so only the sidecar can predict it."""
    completion = model.generate(prefix + get_cycle_tokens(start, 8), GREEDY, max_tokens=50)
    assert completion.tokens == get_cycle_tokens(start + 8, 50)
    assert completion.usage.accepted_tokens == completion.usage.drafted_tokens > 30
    return completion


@pytest.mark.parametrize("batch_size", [24, 256])
def test_every_draft_is_accepted(load, target, sidecar, batch_size):
    assert_drafts_the_cycle(load(target, draft=sidecar.read_bytes(), batch_size=batch_size))


def test_drafting_continues_after_a_rejection(load, target, sidecar, monkeypatch):
    for name in ("_INITIAL_SPEEDUP_CREDIT", "_HIGHEST_SPEEDUP_CREDIT"):  # prevents a backoff
        monkeypatch.setattr(model_drafter, name, 1000)
    output = get_cycle_tokens(8, 20) + get_cycle_tokens(32, 30)
    prompt = PREFIX + get_cycle_tokens(0, 8)
    model = load(target, draft=sidecar, batch_size=8)
    completion = model.generate(prompt, ForcedOutputSampler(output))
    assert completion.tokens[: len(output)] == output
    assert completion.usage.drafted_tokens > completion.usage.accepted_tokens > 25


def test_concurrent_requests_after_a_cached_prefix(load, target, sidecar, monkeypatch):
    # A DFlash block repays its cost only if all of it can be verified.
    monkeypatch.setattr("llama_cffi._native.params._RECURRENT_SNAPSHOT_COUNT", 7)
    model, starts = load(target, draft=sidecar), (20, 40)
    model.generate([*PREFIX, 5], max_tokens=1)
    prompts = [PREFIX + get_cycle_tokens(start, 8) for start in starts]
    completions = model.generate_many(prompts, GREEDY, max_tokens=10)
    assert [each.tokens for each in completions] == [get_cycle_tokens(n + 8, 10) for n in starts]
    assert all(each.usage.cached_tokens > 100 for each in completions)
    usages = [each.usage for each in completions]
    assert sum(u.accepted_tokens for u in usages) == sum(u.drafted_tokens for u in usages) > 5


def test_drafting_continues_after_the_target_context_is_replaced(load, target, sidecar):
    model = load(target, draft=sidecar)
    model.generate_many([[token] for token in range(5, 25)], GREEDY, max_tokens=3)
    assert model._engine.native.recreation_count
    assert_drafts_the_cycle(model)


def test_closing_the_model_frees_the_sidecar(load, target, sidecar):
    maps = Path("/proc/self/maps")
    with load(target, draft=sidecar):
        assert str(sidecar) in maps.read_text()
    assert str(sidecar) not in maps.read_text()
    assert str(target) not in maps.read_text()


def test_the_memory_estimate_counts_a_sidecar(target, sidecar):
    without, including = (
        sum(each.required_bytes for each in estimate_memory(target, {"draft": draft}))
        for draft in (True, sidecar)
    )
    assert including - without == sidecar.stat().st_size


def test_a_sidecar_is_not_a_model(load, sidecar):
    with pytest.raises(LoadError, match="it is a draft sidecar, not a model; pass it as draft"):
        load(sidecar)


@pytest.mark.parametrize(
    ("kind", "metadata", "message"),
    [
        ("eagle3", {"eagle3.target_layers": [0, 1, 9]}, r"reads layers \[0, 1, 9\].*n_layer=8"),
        ("dflash", {"dflash.target_layers": [0, -1]}, r"reads layers \[0, -1\]"),
        ("dflash", {"tokenizer.ggml.mask_token_id": None}, "has no mask token"),
        ("eagle3", {"tokenizer.ggml.tokens": [*get_tiny_vocabulary(), "new"]}, "has n_vocab="),
    ],
)
def test_an_incompatible_sidecar_is_rejected(load, target, tmp_path, kind, metadata, message):
    with pytest.raises(ArgumentError, match=message):
        load(target, draft=WRITERS[kind](tmp_path / "sidecar.gguf", metadata))


def test_other_targets_and_sidecar_kinds_are_rejected(load, tiny, tmp_path):
    path = write_mtp_sidecar(tmp_path / "mtp.gguf")
    with pytest.raises(ArgumentError, match="is for qwen35 with n_embd=64, not llama"):
        load(tiny(), draft=path)
    assistant = read_gguf(path, "gemma4-assistant").write(tmp_path / "assistant.gguf")
    with pytest.raises(ArgumentError, match="not gemma4-assistant"):
        load(tiny(), draft=assistant)
