"""A sampler that forces the output, so that a test does not need a trained model."""

from llama_cffi.sampling import Sampler


class ForcedOutputSampler(Sampler):
    """Masks every token except the next of `tokens`, and then every token except EOS."""

    def __init__(self, tokens):
        self.remaining = list(tokens)

    def start(self, setup):
        self.end = setup.tokenizer.eos

    def apply(self, candidates):
        logits = candidates.by_token()
        token = self.remaining[0] if self.remaining else self.end
        forced_logit = logits[token]
        logits[:] = float("-inf")
        logits[token] = forced_logit

    def accept(self, token):
        del self.remaining[:1]


def encode_byte_tokens(data):
    """Return the tiny models' byte tokens for `data`."""
    return [3 + byte for byte in data]
