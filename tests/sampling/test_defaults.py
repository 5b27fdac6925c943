"""Merging a request's Sampling with the model's defaults."""

import copy
import json
import pickle
from dataclasses import asdict, replace

import pytest

from llama_cffi import Sampling
from tests.models import write_tiny_model

MODEL_DEFAULTS = Sampling.recommended(
    {"general.sampling.top_k": "1", "general.sampling.temp": "0.25"}
)


def test_omitted_fields_come_from_the_defaults():
    merged = Sampling(seed=1, top_p=0.5).with_defaults(MODEL_DEFAULTS)
    assert merged == Sampling(seed=1, top_p=0.5, top_k=1, temperature=0.25)


def test_a_seed_does_not_discard_the_recommended_top_k(load, tmp_path):
    path = write_tiny_model(
        "llama", tmp_path / "top-k.gguf", metadata={"general.sampling.top_k": 1}
    )
    model = load(path)

    def generate_tokens(**fields):
        return model.generate("x", Sampling(**fields), max_tokens=24).tokens

    greedy_tokens = generate_tokens(temperature=0)
    assert generate_tokens(seed=1) == greedy_tokens
    assert generate_tokens(seed=1, top_k=40) != greedy_tokens


def test_a_field_given_with_its_default_value_is_kept():
    merged = Sampling(top_k=40).with_defaults(MODEL_DEFAULTS)
    assert (merged.top_k, merged.temperature) == (40, 0.25)


def test_container_fields_and_the_seed_merge_too():
    defaults = Sampling(logit_bias={1: 2}, processors=[print], dry_sequence_breakers=["x"], seed=3)
    assert Sampling().with_defaults(defaults) == defaults
    cleared = Sampling(logit_bias={}, processors=(), dry_sequence_breakers=(), seed=0)
    assert cleared.with_defaults(defaults) == cleared


@pytest.mark.parametrize(
    "rebuild",
    [
        lambda sampling: replace(sampling, seed=2),
        lambda sampling: copy.replace(sampling, seed=2),
        copy.deepcopy,
        lambda sampling: pickle.loads(pickle.dumps(sampling)),
        lambda sampling: Sampling(**asdict(sampling)),
    ],
    ids=["dataclasses.replace", "copy.replace", "deepcopy", "pickle", "asdict"],
)
def test_a_rebuilt_sampling_keeps_which_fields_were_given(rebuild):
    merged = rebuild(Sampling(top_k=40)).with_defaults(MODEL_DEFAULTS)
    assert (merged.top_k, merged.temperature) == (40, 0.25)


def test_default_values_print_and_serialize_as_plain_values():
    assert repr(Sampling()).startswith("Sampling(temperature=0.8, top_k=40, ")
    assert json.dumps(asdict(Sampling())).startswith('{"temperature": 0.8, "top_k": 40, ')


def test_a_negative_recommended_top_k_disables_top_k():
    assert Sampling.recommended({"general.sampling.top_k": "-1"}).top_k == 0
