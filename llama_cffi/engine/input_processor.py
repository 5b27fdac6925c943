"""Converts a caller's arguments to requests. All validation happens here, before submission."""

import itertools
import math
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypedDict

from llama_cffi import checks
from llama_cffi._native.context import NativeContext
from llama_cffi.adapters import Adapters, AdapterSet
from llama_cffi.engine.logprobs import MAX_TOP_LOGPROBS
from llama_cffi.engine.output_processor import OutputProcessor
from llama_cffi.engine.request import (
    GenerationRequest,
    LogprobOptions,
    SamplingState,
    SingleStepRequest,
)
from llama_cffi.engine.resampling import OutputValidator, Resampler, derive_seed
from llama_cffi.errors import ArgumentError, ContextFullError
from llama_cffi.kv_cache.sequence import SequenceState, require_cache_salt
from llama_cffi.options import MAX_PARALLEL
from llama_cffi.platforms.threads import lazy_import_lock
from llama_cffi.sampling import Chain, Greedy, LogitBias, Sampler, Sampling, Setup
from llama_cffi.sampling.base import generate_seed
from llama_cffi.sampling.batch import BatchedSampler
from llama_cffi.stops import Stop, StopMatcher
from llama_cffi.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llama_cffi.constraints import Constraint
    from llama_cffi.media import MediaChunk

type Prompt = str | Iterable[int]
type SamplingArgument = Sampling | Sampler | None


@dataclass(frozen=True)
class MediaPrompt:
    """Tokens interleaved with image and audio chunks. The last part must be a token."""

    parts: Sequence[int | MediaChunk]


@dataclass(frozen=True)
class RequestSource:
    """Requests that are created as they are iterated."""

    count: int
    requests: Iterator[GenerationRequest]

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[GenerationRequest]:
        return self.requests


class GenerateOptions(TypedDict, total=False):
    """The options of every generating call. None always means the default."""

    max_tokens: int | None
    stop: Stop | Sequence[Stop] | None
    logprobs: int | None  # the number of alternatives to report for each token
    prompt_logprobs: int | None
    adapters: Adapters | None
    cache_salt: str | None  # only requests with the same salt share cached prefixes
    schema: Mapping[str, Any] | str | type | object | None  # JSON Schema, or a type for Pydantic
    regex: str | re.Pattern[str] | None
    grammar: str | None  # GBNF


class InputProcessor:
    """Creates the requests of one model."""

    def __init__(
        self, native: NativeContext, tokenizer: Tokenizer, default_sampling: Sampling
    ) -> None:
        self._native = native
        self._tokenizer = tokenizer
        self._default_sampling = default_sampling

    def create_generation_request(
        self,
        prompt: Prompt | MediaPrompt,
        sampling: SamplingArgument,
        options: GenerateOptions,
        *,
        streaming: bool,
        constraint: Sampler | None = None,
        validator: OutputValidator | None = None,
        message_boundaries: Sequence[int] = (),
    ) -> GenerationRequest:
        """The request takes ownership of `constraint`, which replaces the constraint options.

        Output that `validator` rejects is resampled, each time with a copy of `constraint`.

        `message_boundaries` are indexes into the prompt's tokens or parts, where a later prompt
        is likely to differ from this one.
        """
        checks.reject_unknown_options(options, GenerateOptions.__annotations__)
        sequence = self._create_generation_sequence(prompt, options)
        request = self._create_request(
            sequence, sampling, options, streaming, constraint, validator
        )
        if isinstance(prompt, MediaPrompt):
            sizes = (1 if isinstance(part, int) else part.n_tokens for part in prompt.parts)
            token_indexes = [0, *accumulate(sizes)]
            message_boundaries = [token_indexes[index] for index in message_boundaries]
        request.message_boundaries = message_boundaries
        return request

    def create_generation_requests(
        self, prompts: Iterable[Prompt], sampling: SamplingArgument, options: GenerateOptions
    ) -> RequestSource:
        """Validate every prompt now. Samplers are large, so only the first requests get theirs."""
        checks.reject_unknown_options(options, GenerateOptions.__annotations__)
        reusable_options = _materialize_iterators(options)
        sequences = deque(
            self._create_generation_sequence(prompt, reusable_options)
            for prompt in checks.require_list("prompts", prompts, "prompts")
        )
        count = len(sequences)
        requests = (
            self._create_request(sequences.popleft(), sampling, reusable_options, streaming=False)
            for _ in range(count)
        )
        return RequestSource(count, itertools.chain(list(islice(requests, MAX_PARALLEL)), requests))

    def create_single_step_request(
        self,
        prompt: Prompt,
        sampling: SamplingArgument,
        adapters: Adapters | None,
        cache_salt: str | None,
    ) -> SingleStepRequest:
        sequence = self._create_sequence(prompt, adapters, cache_salt)
        self._check_context_length(sequence, output_token_count=1)
        state = self._create_sampling_state(sampling, sequence, allows_batching=False)
        return SingleStepRequest(sequence=sequence, sampling=state)

    def create_scoring_requests(
        self,
        prompt: Prompt,
        continuations: Iterable[Prompt],
        adapters: Adapters | None,
        cache_salt: str | None,
    ) -> list[GenerationRequest]:
        """Return a request for each continuation, which reports its logprobs and adds no token."""
        prefix = self._create_sequence(prompt, adapters, cache_salt)
        logprob_options = LogprobOptions(prompt_top_count=1, prompt_start_index=len(prefix.tokens))
        requests = []
        for each in checks.require_list("continuations", continuations, "strings or token lists"):
            sequence = prefix.clone_prefix(len(prefix.tokens))
            sequence.tokens += self._encode_continuation(prompt, each)
            self._check_context_length(sequence, output_token_count=0)
            state = SamplingState(Chain(Greedy()), 0, self._tokenizer)
            output = OutputProcessor(sequence, state, StopMatcher(), logprob_options)
            requests.append(
                GenerationRequest(
                    sequence=sequence,
                    sampling=state,
                    remaining_output_token_count=0,
                    logprob_options=logprob_options,
                    output=output,
                )
            )
        return requests

    def _create_generation_sequence(
        self, prompt: Prompt | MediaPrompt, options: GenerateOptions
    ) -> SequenceState:
        sequence = self._create_sequence(prompt, options.get("adapters"), options.get("cache_salt"))
        if options.get("prompt_logprobs") is not None and (
            sequence.encoder_tokens or sequence.media
        ):
            raise ArgumentError("prompt_logprobs needs a prompt of text, and a decoder-only model")
        max_tokens = _get_count_option(options, "max_tokens", checks.INT32_MAX)
        self._check_context_length(sequence, output_token_count=int(max_tokens != 0))
        return sequence

    def _create_request(
        self,
        sequence: SequenceState,
        sampling: SamplingArgument,
        options: GenerateOptions,
        streaming: bool,
        constraint: Sampler | None = None,
        validator: OutputValidator | None = None,
    ) -> GenerationRequest:
        if not constraint and (constraint := _create_constraint(options)):
            validator = attrgetter("parsed") if constraint.detach_validation() else None
        if not validator:
            return self._create_attempt(sequence, sampling, options, streaming, constraint)
        reusable_options = _materialize_iterators(options)

        def create_attempt(attempt_index: int, noise: Sampler | None) -> GenerationRequest:
            return self._create_attempt(
                sequence.clone_prefix(len(sequence.tokens)),
                sampling,
                reusable_options,
                streaming and not attempt_index,
                constraint and constraint.copy(),
                attempt_index,
                noise,
            )

        request = create_attempt(0, None)
        request.resampler = Resampler(validator, create_attempt)
        return request

    def _create_attempt(
        self,
        sequence: SequenceState,
        sampling: SamplingArgument,
        options: GenerateOptions,
        streaming: bool,
        constraint: Sampler | None,
        attempt_index: int = 0,
        noise: Sampler | None = None,
    ) -> GenerationRequest:
        max_tokens = _get_count_option(options, "max_tokens", checks.INT32_MAX)
        stops = StopMatcher(() if (stop := options.get("stop")) is None else stop)
        logprob_options = LogprobOptions(
            _get_count_option(options, "logprobs", MAX_TOP_LOGPROBS),
            _get_count_option(options, "prompt_logprobs", MAX_TOP_LOGPROBS),
        )
        state = self._create_sampling_state(sampling, sequence, constraint, attempt_index, noise)
        return GenerationRequest(
            sequence=sequence,
            sampling=state,
            remaining_output_token_count=math.inf if max_tokens is None else max_tokens,
            logprob_options=logprob_options,
            output=OutputProcessor(sequence, state, stops, logprob_options, streaming=streaming),
        )

    def _create_sequence(
        self, prompt: Prompt | MediaPrompt, adapters: Adapters | None, cache_salt: str | None
    ) -> SequenceState:
        sequence = SequenceState(
            adapters=AdapterSet.from_adapters(adapters, self._native.model),
            cache_salt=require_cache_salt(cache_salt),
        )
        if isinstance(prompt, MediaPrompt):
            self._append_media_prompt(sequence, prompt)
            return sequence
        if not (tokens := self._encode_prompt(prompt)):
            raise ArgumentError("the prompt is empty, and the model needs a token to start from")
        if (start_token := self._native.config.decoder_start_token) is None:
            sequence.tokens = tokens
        else:
            sequence.tokens = [start_token]
            sequence.encoder_tokens = self._native.require_encoder_input(tokens)
        return sequence

    def _append_media_prompt(self, sequence: SequenceState, prompt: MediaPrompt) -> None:
        if not isinstance(prompt.parts[-1], int):
            raise ArgumentError("a prompt must end with text, not with an image or audio")
        max_pass_size = min(self._native.micro_batch_size, self._native.batch_size)
        for part in prompt.parts:
            if isinstance(part, int):
                sequence.tokens.append(part)
                continue
            if part.is_non_causal and part.n_tokens > max_pass_size:
                raise ArgumentError(
                    f"this model processes an image of {part.n_tokens} tokens in one pass; "
                    f"raise micro_batch_size from {max_pass_size}, or lower image_max_tokens"
                )
            sequence.media[len(sequence.tokens)] = part
            sequence.tokens += [part.identity] * part.n_tokens

    def _encode_prompt(self, prompt: Prompt) -> list[int]:
        tokenizer = self._tokenizer
        if not isinstance(prompt, str):
            name = "a prompt that is not a string"
            return checks.require_token_ids(name, prompt, tokenizer.n_vocab)
        if self._native.config.decoder_start_token is not None:
            return tokenizer.encode(prompt, add_special=True, parse_special=True)
        # add_special could also append an end token, or duplicate a BOS that the text contains.
        return tokenizer.with_bos(tokenizer.encode(prompt, parse_special=True))

    def _encode_continuation(self, prompt: Prompt, continuation: Prompt) -> list[int]:
        """Return tokens that add exactly `continuation`, and leave the prompt's tokens as is."""
        tokenizer = self._tokenizer
        if not isinstance(continuation, str):
            return checks.require_token_ids("a continuation", continuation, tokenizer.n_vocab)
        # Encoded alone, it could gain a prefix space; after the prompt, it could merge with it.
        if self._native.config.decoder_start_token is None:
            for prefix in ([prompt[-64:]] if isinstance(prompt, str) else []) + ["\n"]:
                prefix_tokens = tokenizer.encode(prefix, parse_special=True)
                joined_tokens = tokenizer.encode(prefix + continuation, parse_special=True)
                if prefix_tokens and joined_tokens[: len(prefix_tokens)] == prefix_tokens:
                    return joined_tokens[len(prefix_tokens) :]
        return tokenizer.encode(continuation, parse_special=True)

    def _check_context_length(self, sequence: SequenceState, *, output_token_count: int) -> None:
        if len(sequence.tokens) + output_token_count > self._native.n_ctx:
            raise ContextFullError(len(sequence.tokens), self._native.n_ctx)

    def _create_sampling_state(
        self,
        sampling: SamplingArgument,
        sequence: SequenceState,
        constraint: Sampler | None = None,
        attempt_index: int = 0,
        noise: Sampler | None = None,
        *,
        allows_batching: bool = True,
    ) -> SamplingState:
        sampling = self._default_sampling if sampling is None else sampling
        if isinstance(sampling, Sampling):
            sampling = sampling.with_defaults(self._default_sampling)
            seed = generate_seed() if sampling.seed is None else sampling.seed
            sequence.is_seeded, tokenizer = sampling.seed is not None, self._tokenizer
            if (
                allows_batching
                and not constraint
                and type(sampling) is Sampling
                and (
                    batched_sampler := BatchedSampler.from_sampling(
                        sampling, seed, tokenizer.n_vocab, tokenizer.suppressed_tokens
                    )
                )
            ):
                return SamplingState(batched_sampler, seed, tokenizer)
            sampling = sampling.chain()
        elif not isinstance(sampling, Sampler):
            raise checks.make_type_error("sampling", "a Sampling or a Sampler", sampling)
        sampler = sampling.copy()
        given_seed = sampler.seed if isinstance(sampler, Chain) else None
        seed = generate_seed() if given_seed is None else derive_seed(given_seed, attempt_index)
        biases = dict.fromkeys(self._tokenizer.suppressed_tokens, -math.inf)
        suppression = LogitBias(biases) if biases else None
        chain = Chain(*filter(None, [suppression, constraint, noise]), sampler)
        chain.start(Setup(seed, self._tokenizer))
        chain.observe([token for token in sequence.tokens if token >= 0])  # media ids are negative
        parse = getattr(constraint, "parse", None)
        sequence.is_seeded = given_seed is not None
        return SamplingState(chain, seed, self._tokenizer, parse)


def _materialize_iterators(options: GenerateOptions) -> Any:
    """Return `options` with a list for each iterator, which the first request would exhaust."""
    return {
        name: list(value) if isinstance(value, Iterator) else value
        for name, value in options.items()
    }


def _create_constraint(options: Mapping[str, Any]) -> Constraint | None:
    constraint_options = {name: options.get(name) for name in ("schema", "regex", "grammar")}
    if all(value is None for value in constraint_options.values()):
        return None
    with lazy_import_lock:
        from llama_cffi.constraints import constraint_for

    return constraint_for(**constraint_options)


def _get_count_option(options: Mapping[str, Any], name: str, maximum: int) -> int | None:
    value = options.get(name)
    return None if value is None else checks.require_integer(name, value, 0, maximum)
