import numpy as np

from llama_cffi import LlamaError
from llama_cffi.sampling import Candidates, Setup
from tests.forcing import encode_byte_tokens

# Without a bias towards closing delimiters, a random model never completes a value.
CLOSING_DELIMITER_BIAS = dict.fromkeys(encode_byte_tokens(b'"]},'), 6.0)


def start_constraint(constraint, tokenizer):
    constraint.start(Setup(0, tokenizer))
    return constraint


def get_allowed_tokens(constraint, tokenizer):
    candidates = Candidates(np.zeros(tokenizer.n_vocab))
    constraint.apply(candidates)
    return np.flatnonzero(candidates.by_token() == 0)


def accepts_text(constraint, text):
    """Return whether a started constraint accepts `text` as its complete output."""
    duplicate = constraint.copy()
    try:
        duplicate.accept_text(text.encode())
    except LlamaError:
        return False
    return duplicate.complete
