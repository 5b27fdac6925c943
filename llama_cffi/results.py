"""The results of generating and scoring. All are plain data, and can be pickled."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Self

from llama_cffi.errors import IncompleteOutputError

type FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class TokenLogprob:
    """A token's natural log-probability under the model, before any sampler has acted."""

    token: int
    text: str
    logprob: float
    top: tuple[TokenLogprob, ...] = ()  # the most likely tokens at this position, in order


@dataclass(frozen=True)
class Usage:
    """The token counts of a request."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int  # prompt tokens that came from the prefix cache
    drafted_tokens: int = 0  # draft tokens that were verified
    accepted_tokens: int = 0  # draft tokens that were accepted
    host_cached_tokens: int = 0  # of `cached_tokens`, those restored from host memory
    disk_cached_tokens: int = 0  # and those restored from `prefix_cache_directory`
    recomputed_tokens: int = 0  # tokens that had been computed before, but could not be reused

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True)
class Timings:
    """The consecutive phases of a request, in seconds."""

    queued: float
    prompt: float  # up to the first token
    generation: float


@dataclass(frozen=True)
class Completion:
    """A finished continuation. `text` leaves out the stop."""

    text: str
    tokens: list[int]  # without the end token, but with those of a stop
    raw: bytes  # the tokens' bytes, which may not be valid UTF-8
    finish_reason: FinishReason
    stop_text: str | None  # what matched a stop, if that ended it
    seed: int
    usage: Usage
    timings: Timings = field(compare=False)
    logprobs: list[TokenLogprob] | None
    prompt_logprobs: list[TokenLogprob | None] | None  # nothing predicts the first token
    end: TokenLogprob | None = None  # the end token, if `logprobs` was set and the model ended it
    parse: Callable[[str], Any] | None = field(default=None, compare=False, repr=False)

    @cached_property
    def parsed(self) -> Any:
        """The value for `schema=`. Raises IncompleteOutputError if the output was truncated."""
        if not self.parse:
            return None
        check_output_complete(self.finish_reason, self.stop_text)
        return self.parse(self.text)


@dataclass(frozen=True)
class Chunk:
    """The output of one step. Its text can lag while a character or a stop is incomplete."""

    text: str
    tokens: list[int]
    logprobs: list[TokenLogprob] | None = None
    completion: Completion | None = None  # the whole result, on the last chunk

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.completion.finish_reason if self.completion else None


@dataclass(frozen=True)
class Score:
    """How likely a continuation is."""

    tokens: list[int]
    logprobs: list[float]
    greedy: list[bool]  # whether each token was the most likely at its position

    @classmethod
    def of(cls, tokens: Iterable[TokenLogprob]) -> Self:
        entries = list(tokens)
        return cls(
            [each.token for each in entries],
            [each.logprob for each in entries],
            [each.token == each.top[0].token for each in entries],
        )

    @property
    def logprob(self) -> float:
        return sum(self.logprobs)

    @property
    def is_greedy(self) -> bool:
        return all(self.greedy)


def check_output_complete(finish_reason: FinishReason, stop_text: str | None) -> None:
    """Raise IncompleteOutputError unless the model itself ended the output."""
    if finish_reason == "length":
        cause = "at the length limit; raise max_tokens or n_ctx"
    elif stop_text is not None:
        cause = f"by the stop {stop_text!r}"
    else:
        return
    message = f"there is no parsed value: finish_reason is {finish_reason!r}, and the output was"
    raise IncompleteOutputError(f"{message} truncated {cause}", finish_reason)
