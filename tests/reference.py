"""Reference logits, computed without the prefix cache, request batching or the engine."""

import numpy as np

from llama_cffi import system_info

MEMORY_KINDS = ["llama", "gemma3", "mamba", "lfm2"]  # plain, sliding window, recurrent, hybrid

# One wrong token early in the history changes the tiny models' logits by 0.08 or more.
# GPUs multiply in half precision.
TOLERANCE = 0.07 if any(device.is_gpu for device in system_info().devices) else 0.01


def compute_reference_logits(model, tokens, **options):
    """Return one row of logits per token, computed in a new context."""
    with model.context(n_ctx=max(2, len(tokens)), parallel=1) as context:
        return context.sequence(**options).extend(tokens, all_logits=True)


def assert_close(actual, expected, tolerance=TOLERANCE):
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=0)


def make_random_tokens(count, seed=0):
    """Return `count` random byte tokens of the tiny models."""
    return np.random.default_rng(seed).integers(3, 259, count).tolist()


class LogitsRecorder:
    """A logits processor that records each (token history, logits) pair."""

    def __init__(self):
        self.records = []

    def __call__(self, tokens, logits):
        self.records.append((tokens, logits.copy()))

    def assert_matches_reference(self, model, **options):
        assert self.records
        references = []
        for tokens, logits in reversed(self.records):  # one run covers all its prefixes
            rows = next((r for t, r in references if t[: len(tokens)] == tokens), None)
            if rows is None:
                references.append(
                    (tokens, rows := compute_reference_logits(model, tokens, **options))
                )
            assert_close(logits, rows[len(tokens) - 1])
