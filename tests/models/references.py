"""Reference outputs from Transformers, cached because importing it takes seconds."""

import json

import numpy as np

from build_support.cache import compute_cache_key, ensure_cache_directory
from tests.models.converted import get_checkpoint


def compute_hidden_states(repo, texts):
    """Return the last hidden state of each text, with one row per token."""

    def compute():
        from transformers import AutoModel

        model = AutoModel.from_pretrained(get_checkpoint(repo), dtype="float32")
        model = model.get_encoder() if model.config.is_encoder_decoder else model
        return [
            model(**inputs).last_hidden_state[0] for inputs in _tokenize_inputs(repo, zip(texts))
        ]

    return _cache_arrays(["hidden states", repo, texts], compute)


def compute_pair_scores(repo, query, documents):
    def compute():
        from transformers import AutoModelForSequenceClassification

        model = AutoModelForSequenceClassification.from_pretrained(get_checkpoint(repo))
        pairs = _tokenize_inputs(repo, [([query], [document]) for document in documents])
        return [model(**pair).logits[0, 0] for pair in pairs]

    return np.array(_cache_arrays(["pair scores", repo, query, documents], compute))


def _tokenize_inputs(repo, arguments):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(get_checkpoint(repo))
    return [tokenizer(*texts, return_tensors="pt") for texts in arguments]


def _cache_arrays(key, compute):
    def save(directory):
        import torch

        torch.set_num_threads(1)
        with torch.no_grad():
            np.savez(directory / "arrays.npz", *[tensor.numpy() for tensor in compute()])

    directory = ensure_cache_directory(
        "test-models", f"references/{compute_cache_key([json.dumps(key)])}", save
    )
    with np.load(directory / "arrays.npz") as arrays:
        return list(arrays.values())
