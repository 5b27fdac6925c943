"""The built-in converter matches llama.cpp's, and rejects unsupported checkpoints."""

import gguf
import numpy as np
import pytest

from llama_cffi.errors import LoadError
from llama_cffi.sources.convert import convert_checkpoint
from tests.models import FLAN_T5, SMOL_135M, get_checkpoint, get_converted_model
from tests.models.smollm2 import write_tiny_checkpoint

# Upstream infers these from the directory name and model card. They do not affect inference.
DESCRIPTIVE_KEYS = {"general.name", "general.basename", "general.finetune", "general.size_label"}


def read_metadata(reader):
    return {
        key: (field.types, field.contents())
        for key, field in reader.fields.items()
        if key not in DESCRIPTIVE_KEYS and key != "GGUF.kv_count"
    }


def assert_same_model(our_path, upstream_path):
    ours, upstream = gguf.GGUFReader(our_path), gguf.GGUFReader(upstream_path)
    assert read_metadata(ours) == read_metadata(upstream)
    our_tensors = {tensor.name: tensor for tensor in ours.tensors}
    assert our_tensors.keys() == {tensor.name for tensor in upstream.tensors}
    for expected in upstream.tensors:
        tensor = our_tensors[expected.name]
        assert tensor.tensor_type == expected.tensor_type, tensor.name
        assert np.array_equal(tensor.data.view(np.uint8), expected.data.view(np.uint8)), tensor.name


def get_conversion_error(directory, tmp_path):
    output = tmp_path / "rejected.gguf"
    with pytest.raises(LoadError, match=r"convert_hf_to_gguf\.py") as raised:
        convert_checkpoint(directory, output, "Q8_0", name="rejected")
    assert not output.exists()
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize("precision", ["F32", "Q8_0"])
def test_output_matches_upstream_converter(precision, tmp_path):
    output = tmp_path / "ours.gguf"
    convert_checkpoint(get_checkpoint(SMOL_135M), output, precision, name="ours")
    assert_same_model(output, get_converted_model(SMOL_135M, precision.lower()))
    output.unlink()  # pytest would keep it for three runs.


def test_merges_may_be_pairs(tmp_path):
    def split_merges(parts):
        bpe = parts["tokenizer"]["model"]
        bpe["merges"] = [merge.split(" ") for merge in bpe["merges"]]

    convert_checkpoint(
        write_tiny_checkpoint(tmp_path / "a"), tmp_path / "a.gguf", "Q8_0", name="tiny"
    )
    convert_checkpoint(
        write_tiny_checkpoint(tmp_path / "b", split_merges),
        tmp_path / "b.gguf",
        "Q8_0",
        name="tiny",
    )
    assert (tmp_path / "a.gguf").read_bytes() == (tmp_path / "b.gguf").read_bytes()


def test_other_architecture_is_rejected(tmp_path):
    assert "T5ForConditionalGeneration" in get_conversion_error(get_checkpoint(FLAN_T5), tmp_path)


@pytest.mark.parametrize(
    ("part", "changes", "reason"),
    [
        ("config", {"rope_scaling": {"rope_type": "llama3"}}, "rope_scaling"),
        ("config", {"hidden_act": "gelu"}, "hidden_act"),
        ("config", {"tie_word_embeddings": False}, "tie_word_embeddings"),
        ("config", {"vocab_size": 301}, "301 tokens"),
        ("config", {"num_hidden_layers": 2}, "layers.1.input_layernorm.weight' is missing"),
        ("config", {"num_key_value_heads": 2}, "k_proj has the shape"),
        ("tokenizer", {"pre_tokenizer": {"type": "Metaspace"}}, "pre_tokenizer"),
        ("tokenizer", {"normalizer": {"type": "NFC"}}, "normalizer"),
        ("tokenizer", {"post_processor": {"type": "TemplateProcessing"}}, "post_processor"),
        ("tokenizer", {"model": {"type": "Unigram"}}, "Unigram"),
        ("tokenizer", {"added_tokens": [{"content": "<new>", "special": True}]}, "added"),
        ("shapes", {"model.layers.0.self_attn.q_proj.bias": (64,)}, "q_proj.bias is an extra"),
    ],
)
def test_other_llama_family_is_rejected(part, changes, reason, tmp_path):
    directory = write_tiny_checkpoint(
        tmp_path / "SmolLM2", lambda parts: parts[part].update(changes)
    )
    assert reason in get_conversion_error(directory, tmp_path)


@pytest.mark.parametrize(
    ("name", "corrupt", "reason"),
    [
        ("model.safetensors", lambda content: content[:-1], "truncated"),
        ("model.safetensors", lambda content: b"<html>Sign in</html>", "incomplete header"),
        (
            "model.safetensors",
            lambda content: content.replace(b'"BF16"', b' "F16"'),
            "F16, not BF16",
        ),
        ("config.json", lambda content: content[:-1], "Expecting"),
    ],
)
def test_corrupt_file_is_rejected(name, corrupt, reason, tmp_path):
    file = write_tiny_checkpoint(tmp_path / "SmolLM2") / name
    file.write_bytes(corrupt(file.read_bytes()))
    assert reason in get_conversion_error(file.parent, tmp_path)
