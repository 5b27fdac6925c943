"""Log-probability helpers that the protocols share."""

from statistics import fmean

from llama_cffi.results import Completion, TokenLogprob

_MIN_LOGPROB = -9999.0  # JSON has no -inf


def clamp_logprob(entry: TokenLogprob) -> float:
    return max(entry.logprob, _MIN_LOGPROB)


def compute_mean_logprob(completion: Completion) -> float:
    """Return the mean logprob, end token included, by which `best_of` ranks completions."""
    entries = filter(None, [*(completion.logprobs or ()), completion.end])
    return fmean([clamp_logprob(entry) for entry in entries] or [0])
