"""Trained models, converted once by llama.cpp's converter and cached."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from build_support.cache import ensure_cache_directory
from build_support.source import PIN, fetch_pinned_tree

SMOL_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
FLAN_T5 = "google/flan-t5-small"
SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MINILM_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"

# Repositories contain their weights in several formats, some of them in subdirectories.
# The only subdirectory needed is 1_Pooling, with the sentence-transformers pooling config.
_CHECKPOINT_PATTERNS = ["*.json", "*.jinja", "*.model", "*.txt", "model.safetensors"]


def get_checkpoint(repo) -> Path:
    """Return a directory with the repository's weights and tokenizer, in Transformers format."""

    def download(directory):
        from huggingface_hub import snapshot_download

        from llama_cffi.sources.hub_client import clamp_client_timeouts

        clamp_client_timeouts()
        snapshot_download(
            repo,
            local_dir=directory,
            allow_patterns=_CHECKPOINT_PATTERNS,
            ignore_patterns="[!1]*/*",
        )

    return ensure_cache_directory("test-models", f"checkpoints/{repo}", download)


def get_converted_model(repo, outtype, *, mmproj=False) -> Path:
    """Return the repository as a GGUF file. `outtype` is f32, f16, bf16 or q8_0."""

    def convert(directory):
        _run_converter(get_checkpoint(repo), directory / name, outtype, *["--mmproj"] * mmproj)

    variant = f"{outtype}-mmproj" if mmproj else outtype
    name = f"{Path(repo).name}-{variant}.gguf"
    key = f"{PIN['commit'][:12]}/{repo}-{variant}"
    return ensure_cache_directory("test-models", key, convert) / name


def get_embedding_model() -> Path:
    return get_converted_model(MINILM, "f16")


def get_reranker_model() -> Path:
    """Return a reranker with its pooler, which the converter keeps only under RoBERTa's name."""

    def rename_pooler(tensors, directory):
        return {name.replace("bert.pooler.", "classifier."): t for name, t in tensors.items()}

    return _convert_edited_checkpoint(MINILM_RERANKER, "reranker", rename_pooler)


def get_vision_model() -> Path:
    return get_converted_model(SMOL_VLM, "q8_0")


def get_vision_projector() -> Path:
    return get_converted_model(SMOL_VLM, "f16", mmproj=True)


def get_small_vision_projector() -> Path:
    """Return a projector for one 256-pixel tile, not 16 of 512. It recognizes simple shapes."""

    def reduce_resolution(tensors, directory):
        config, preprocessor = directory / "config.json", directory / "preprocessor_config.json"
        settings = json.loads(config.read_bytes())
        settings["vision_config"]["image_size"] = 256
        config.write_text(json.dumps(settings))
        settings = json.loads(preprocessor.read_bytes())
        preprocessor.write_text(json.dumps(settings | {"size": {"longest_edge": 256}}))
        name = "model.vision_model.embeddings.position_embedding.weight"
        grid = tensors[name].reshape(16, 2, 16, 2, -1)
        return tensors | {name: grid.mean(dim=(1, 3)).flatten(0, 1)}

    return _convert_edited_checkpoint(SMOL_VLM, "projector-256", reduce_resolution, "--mmproj")


def _convert_edited_checkpoint(repo, variant, edit, *options):
    """Convert a copy of the checkpoint, with the tensors that `edit` returns."""

    def convert(directory):
        from safetensors.torch import load_file, save_file

        weights = "model.safetensors"
        copy = directory / "checkpoint"
        shutil.copytree(get_checkpoint(repo), copy, ignore=shutil.ignore_patterns(weights))
        save_file(edit(load_file(get_checkpoint(repo) / weights), copy), copy / weights)
        _run_converter(copy, directory / f"{variant}.gguf", "f16", *options)
        shutil.rmtree(copy)

    key = f"{PIN['commit'][:12]}/{repo}-{variant}"
    return ensure_cache_directory("test-models", key, convert) / f"{variant}.gguf"


def _run_converter(source, target, outtype, *options):
    command = [sys.executable, fetch_pinned_tree() / "convert_hf_to_gguf.py", source, *options]
    subprocess.run([*command, "--outtype", outtype, "--outfile", target], check=True)
