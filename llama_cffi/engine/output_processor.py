"""Turns a request's sampled tokens into results: detokenizing, stop matching and usage."""

import math
import time
from collections import deque

from llama_cffi.engine.request import LogprobOptions, Request, SamplingState
from llama_cffi.kv_cache.sequence import SequenceState
from llama_cffi.kv_cache.tiered_cache import CacheHit
from llama_cffi.results import Chunk, Completion, FinishReason, Timings, TokenLogprob, Usage
from llama_cffi.stops import StopMatcher

# Stop patterns that take longer than this for one token are matched off the engine thread.
_SLOW_STOP_SECONDS = 0.002


class OutputProcessor:
    """The output of one request. The sampler fills `pending_tokens`, then sets `finish_state`."""

    def __init__(
        self,
        sequence: SequenceState,
        sampling: SamplingState,
        stops: StopMatcher,
        logprob_options: LogprobOptions,
        *,
        streaming: bool = False,
    ) -> None:
        self.pending_tokens: deque[tuple[int, TokenLogprob | None]] = deque()
        self.finish_state: tuple[FinishReason, TokenLogprob | None] | None = None
        self.needs_each_token = streaming or stops.has_stops
        self.has_slow_stops = False
        self.completion: Completion | None = None
        self.drafted_token_count = self.accepted_token_count = 0
        self._streaming = streaming
        self._sampling = sampling
        self._stops = stops
        self._prompt_length = len(sequence.encoder_tokens or sequence.tokens)
        self._detokenizer = sampling.tokenizer.decoder(continuation=not sequence.encoder_tokens)
        self._tokens: list[int] = []
        self._text_deltas: list[str] = []  # one for each token, and one more at the end
        self._published_token_count = 0
        self._logprobs: list[TokenLogprob] | None = None
        if logprob_options.output_top_count is not None:
            self._logprobs = []
        self._prompt_logprobs: list[TokenLogprob | None] | None = None
        if logprob_options.prompt_top_count is not None:
            self._prompt_logprobs = [None] * logprob_options.prompt_start_index
        self._arrival_time = time.perf_counter()
        self._scheduled_time = self._first_token_time = math.inf

    @property
    def has_matched_stop(self) -> bool:
        return self._stops.matched_text is not None

    def record_scheduled_time(self) -> None:
        self._scheduled_time = min(self._scheduled_time, time.perf_counter())

    def record_first_token_time(self) -> None:
        self._first_token_time = time.perf_counter()

    def add_prompt_logprob(self, logprob: TokenLogprob) -> None:
        assert self._prompt_logprobs is not None
        self._prompt_logprobs.append(logprob)

    def match_stops(self) -> None:
        """Update `has_matched_stop` now, unless another thread is responsible for it."""
        if self._stops.has_stops and not self.has_slow_stops:
            self._detokenize_pending_tokens(stop_on_slow_pattern=True)

    def create_chunks(self, request: Request, *, stop_on_slow_pattern: bool) -> list[Chunk]:
        """Process the pending tokens, and return the chunks to publish.

        With `stop_on_slow_pattern`, it stops early if it finds that the stop patterns are slow.
        """
        finish_state = (
            self.finish_state
        )  # read first, because the engine thread may still be adding tokens
        self._detokenize_pending_tokens(stop_on_slow_pattern=stop_on_slow_pattern)
        if stop_on_slow_pattern and self.has_slow_stops:
            return []
        if self.has_matched_stop:
            finish_state = "stop", None
        token_count = len(self._tokens)
        # A token that reaches a stop or the length limit goes into the last chunk.
        stop = token_count - (
            self.has_matched_stop or bool(finish_state and finish_state[0] == "length")
        )
        indexes = range(self._published_token_count, stop) if self._streaming else ()
        chunks = [self._create_chunk(index + 1) for index in indexes]
        if finish_state:
            self._finish(*finish_state, request)
            chunks.append(self._create_chunk(token_count))
        return chunks

    def _detokenize_pending_tokens(self, *, stop_on_slow_pattern: bool) -> None:
        stops, pending_tokens = self._stops, self.pending_tokens
        is_timed = stop_on_slow_pattern and stops.has_patterns
        while pending_tokens and stops.matched_text is None:
            token, logprob = pending_tokens.popleft()
            self._tokens.append(token)
            if logprob and self._logprobs is not None:
                self._logprobs.append(logprob)
            start_time = time.thread_time() if is_timed else 0
            self._text_deltas.append(stops.push(self._detokenizer.push(token)))
            if is_timed and time.thread_time() - start_time > _SLOW_STOP_SECONDS:
                self.has_slow_stops = True
                return

    def _finish(
        self, reason: FinishReason, end_logprob: TokenLogprob | None, request: Request
    ) -> None:
        stops, sampling = self._stops, self._sampling
        self._text_deltas.append(stops.push(self._detokenizer.flush(), final=True))
        now = time.perf_counter()
        scheduled, first_token = min(self._scheduled_time, now), min(self._first_token_time, now)
        cache_hit = request.cache_hit or CacheHit(0)
        self.completion = Completion(
            text="".join(self._text_deltas),
            tokens=self._tokens,
            raw=b"".join(map(sampling.tokenizer.piece, self._tokens)),
            finish_reason="stop" if self.has_matched_stop else reason,
            stop_text=stops.matched_text,
            seed=sampling.seed,
            usage=Usage(
                prompt_tokens=self._prompt_length,
                completion_tokens=len(self._tokens),
                cached_tokens=min(cache_hit.token_count, self._prompt_length),
                drafted_tokens=self.drafted_token_count,
                accepted_tokens=min(self.accepted_token_count, len(self._tokens)),
                host_cached_tokens=cache_hit.host_token_count,
                disk_cached_tokens=cache_hit.disk_token_count,
                recomputed_tokens=request.recomputed_token_count,
            ),
            timings=Timings(
                queued=scheduled - self._arrival_time,
                prompt=first_token - scheduled,
                generation=now - first_token,
            ),
            logprobs=self._logprobs,
            prompt_logprobs=self._prompt_logprobs,
            end=end_logprob,
            parse=sampling.parse,
        )

    def _create_chunk(self, stop: int) -> Chunk:
        start, self._published_token_count = self._published_token_count, stop
        logprobs = None if self._logprobs is None else self._logprobs[start:stop]
        text = "".join(self._text_deltas[start : None if self.completion else stop])
        return Chunk(text, self._tokens[start:stop], logprobs, self.completion)
