"""The `timings` object of llama-server's responses."""

from llama_cffi.chat import ChatCompletion
from llama_cffi.results import Completion


def serialize_timings(result: Completion | ChatCompletion) -> dict[str, float]:
    usage, timings = result.usage, result.timings
    computed_count = usage.prompt_tokens - usage.cached_tokens
    # The first token is sampled within `timings.prompt`, so it adds no decode step.
    step_count = max(usage.completion_tokens - 1, 0)
    values: dict[str, float] = {
        "cache_n": usage.cached_tokens,
        "prompt_n": computed_count,
        **_serialize_phase("prompt", computed_count, timings.prompt),
        "predicted_n": usage.completion_tokens,
        **_serialize_phase("predicted", step_count, timings.generation),
    }
    if usage.drafted_tokens:
        values |= {"draft_n": usage.drafted_tokens, "draft_n_accepted": usage.accepted_tokens}
    return values


def _serialize_phase(name: str, token_count: int, seconds: float) -> dict[str, float]:
    return {
        f"{name}_ms": 1000 * seconds,
        f"{name}_per_token_ms": 1000 * seconds / token_count if token_count else 0.0,
        f"{name}_per_second": token_count / seconds if seconds else 0.0,
    }
