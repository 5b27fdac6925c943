"""The state of a request. It is built on the caller's thread, then owned by the engine thread."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from llama_cffi.engine.output_queue import OutputQueue
from llama_cffi.kv_cache.sequence import SequenceState
from llama_cffi.kv_cache.tiered_cache import CacheHit
from llama_cffi.sampling import Chain
from llama_cffi.sampling.batch import BatchedSampler
from llama_cffi.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llama_cffi.engine.output_processor import OutputProcessor
    from llama_cffi.engine.resampling import Resampler


@dataclass(frozen=True)
class SamplingState:
    # The request's own. A chain has been started and has observed the prompt.
    sampler: Chain | BatchedSampler
    seed: int
    tokenizer: Tokenizer
    parse: Callable[[str], Any] | None = None  # converts the finished text to the schema's value


@dataclass(frozen=True)
class LogprobOptions:
    """The number of alternatives to report for each token. None turns the logprobs off."""

    output_top_count: int | None = None
    prompt_top_count: int | None = None
    prompt_start_index: int = 1  # of the first prompt token that gets a logprob


@dataclass(eq=False)
class RequestGroup:
    """Requests that are submitted together. The engine creates and enqueues a few at a time."""

    requests: Iterator[Request]
    output_queue: OutputQueue[Any]  # for errors that belong to no request
    cancelled: bool = False
    deterministic_run_number: int | None = None  # set if it started alone and seeded
    waiting_requests: deque[Request] = field(
        default_factory=deque
    )  # enqueued, but not yet admitted


@dataclass(eq=False, kw_only=True)
class Request:
    sequence: SequenceState
    sampling: SamplingState
    output_queue: OutputQueue[Any] = field(default_factory=OutputQueue)
    group: RequestGroup | None = None
    message_boundaries: Sequence[int] = ()  # token indexes where a later prompt may differ
    remaining_output_token_count: float = math.inf
    stream_token_budget: float = 0  # the tokens that it may sample before it pauses for its reader
    logits_start_index: int = field(init=False)  # of the first token whose logits are still needed
    is_decoding: bool = False  # it has sampled a token
    last_draft_length: int = 0
    finished: bool = False  # it samples no more tokens
    has_failed: bool = False
    cancelled: bool = False  # the only field that any thread may set

    # Scheduler state.
    cache_hit: CacheHit | None = None  # None until the request is first admitted
    admitted_length: int = 0  # of the sequence, when it was last admitted
    is_prefill_indexed: bool = False  # whether the prefix cache knows all of those tokens
    uses_offloaded_prefixes: bool = True
    highest_computed_length: int = 0  # by this request or, for its prompt, by an earlier one
    recomputed_token_count: int = 0
    skipped_admission_count: int = 0  # later requests that were admitted while it did not fit
    checkpoint_lengths: set[int] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.logits_start_index = len(self.sequence.tokens) - 1

    def record_scheduled_tokens(self, token_count: int) -> None:
        """Update the count of repeated work, after a batch computed `token_count` tokens."""
        stop = self.sequence.computed_token_count
        if stop - token_count < self.highest_computed_length:
            repeated_count = min(stop, self.highest_computed_length) - (stop - token_count)
            self.recomputed_token_count += repeated_count
        if stop > self.highest_computed_length:
            self.highest_computed_length = stop

    def append_tokens(self, tokens: list[int]) -> None:
        self.sequence.tokens += tokens
        self.logits_start_index = len(self.sequence.tokens) - 1

    def fail(self, error: BaseException) -> None:
        self.finished = self.has_failed = True
        self.output_queue.put(error)

    @contextmanager
    def capture_error(self) -> Iterator[None]:
        """Fail only this request if the block raises. Users' samplers may raise anything."""
        try:
            yield
        except BaseException as error:
            self.fail(error)


@dataclass(eq=False, kw_only=True)
class GenerationRequest(Request):
    """Samples until an end token, a stop or a length limit. Its outputs are `Chunk` objects."""

    output: OutputProcessor
    logprob_options: LogprobOptions
    resampler: Resampler | None = None  # set if the caller must validate the finished output

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.logprob_options.prompt_top_count is not None:
            self.logits_start_index = self.logprob_options.prompt_start_index - 1


class SingleStepRequest(Request):
    """Samples one token for each unit of budget. Its outputs are token ids, or None for the end."""
