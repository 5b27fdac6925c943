"""`/v1/completions`."""

from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field
from starlette.responses import Response

from llama_cffi.engine.input_processor import GenerateOptions, Prompt
from llama_cffi.model import Model
from llama_cffi.results import Chunk, Completion, TokenLogprob
from llama_cffi.server.logprobs import clamp_logprob, compute_mean_logprob
from llama_cffi.server.openai.choices import build_envelope, stream_choices, sum_usage
from llama_cffi.server.openai.common import JsonObject, build_field_error, router
from llama_cffi.server.openai.fields import (
    ChoiceCount,
    GenerationFields,
    TokenLimit,
    TopLogprobCount,
)
from llama_cffi.server.protocol import CompactJsonResponse, FailFastList, check_prompt_length
from llama_cffi.server.request_context import CurrentRequestContext, RequestContext
from llama_cffi.server.timings import serialize_timings
from llama_cffi.streaming import Stream


class CompletionRequest(GenerationFields):
    prompt: (
        str
        | Annotated[
            FailFastList[int] | FailFastList[str] | FailFastList[FailFastList[int]],
            Field(min_length=1),
        ]
    )
    max_tokens: TokenLimit | None = 16
    n: ChoiceCount | None = None
    best_of: ChoiceCount | None = None
    logprobs: TopLogprobCount | None = None
    echo: bool | None = None
    suffix: Literal[""] | None = None

    @property
    def prompts(self) -> list[Any]:
        is_single = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return [self.prompt] if is_single else list(self.prompt)


@router.post("/completions")
async def create_completion(body: CompletionRequest, context: CurrentRequestContext) -> Response:
    prompts, choice_count = body.prompts, body.n or 1
    candidate_count = body.best_of or choice_count
    options = _build_options(body, context, needs_ranking=candidate_count > choice_count)
    model = await context.acquire_model_or_substitute(
        body.model, sequence_count=len(prompts) * candidate_count
    )

    def create_stream(prompt: Prompt, choice_index: int) -> Stream:
        check_prompt_length(len(prompt) if isinstance(prompt, str) else 0, model)
        return model.stream(prompt, body.build_sampling(model, choice_index), **options)

    streams = [
        await context.start_stream(partial(create_stream, prompt, index))
        for prompt in prompts
        for index in range(candidate_count)
    ]
    serializers = [
        _CompletionChoiceSerializer(model, body, prompts[index // choice_count], index)
        for index in range(len(prompts) * choice_count)
    ]
    envelope = build_envelope(context, "text_completion", "cmpl-")
    if body.stream:
        sources = [context.iterate_chunks(stream) for stream in streams]
        return stream_choices(body, envelope, sources, serializers, candidate_count)
    results = await context.wait_for_results(streams)
    groups = [
        results[start : start + candidate_count]
        for start in range(0, len(results), candidate_count)
    ]
    selected = [result for group in groups for result in _select_best(group, choice_count)]
    content = {
        "choices": list(
            map(_CompletionChoiceSerializer.serialize_result, serializers, selected, strict=True)
        ),
        "usage": sum_usage([result.usage for result in results], candidate_count),
        "timings": serialize_timings(selected[0]),
    }
    return CompactJsonResponse(envelope | content)


def _build_options(
    body: CompletionRequest, context: RequestContext, *, needs_ranking: bool
) -> GenerateOptions:
    if body.best_of and body.best_of < (body.n or 1):
        raise build_field_error("best_of", f"must be at least n={body.n}, not {body.best_of}")
    if needs_ranking and body.stream:
        raise build_field_error("best_of", "a value above n is not supported with stream=true")
    if body.echo and body.n_probs:
        raise build_field_error("n_probs", "is not supported with echo; use logprobs")
    if body.echo and body.logprobs is not None and body.stream:
        raise build_field_error("echo", "is not supported with both logprobs and stream=true")
    logprobs = (body.logprobs or 0) if needs_ranking else body.logprobs
    # `n_predict` replaces the default of `max_tokens`.
    has_limit = body.n_predict is None or "max_tokens" in body.model_fields_set
    max_tokens = body.max_tokens if has_limit else None
    options = body.build_generate_options(context, max_tokens, logprobs=logprobs)
    return options | {"prompt_logprobs": body.logprobs if body.echo else None}


def _select_best(results: list[Completion], count: int) -> list[Completion]:
    if len(results) == count:
        return results
    return sorted(results, key=compute_mean_logprob, reverse=True)[:count]


class _CompletionChoiceSerializer:
    """Serializes one choice, complete or as stream chunks."""

    def __init__(self, model: Model, body: CompletionRequest, prompt: Prompt, index: int) -> None:
        self._tokenizer = model.tokenizer
        self._prompt, self._index = prompt, index
        self._with_logprobs = body.logprobs is not None or bool(body.n_probs)
        self._echo = self._get_prompt_text() if body.echo else ""
        # Offsets include the prompt's characters, even without `echo`.
        self._offset = len(self._get_prompt_text()) if self._with_logprobs else 0
        self._decoder = model.tokenizer.decoder(continuation=True)

    def serialize_result(self, result: Completion) -> JsonObject:
        choice = self._build_choice(Chunk(result.text, result.tokens, result.logprobs, result))
        if result.prompt_logprobs:
            prompt_columns = self._build_prompt_columns(list(filter(None, result.prompt_logprobs)))
            for name, column in prompt_columns.items():
                choice["logprobs"][name][:0] = column
        return choice

    def serialize_chunk(self, chunk: Chunk) -> JsonObject | None:
        has_content = chunk.text or chunk.logprobs or chunk.completion or self._echo
        return self._build_choice(chunk) if has_content else None

    def serialize_text(self, text: str) -> JsonObject:
        return {"index": self._index, "text": text, "logprobs": None, "finish_reason": None}

    def is_plain_text(self, chunk: Chunk) -> bool:
        return not (self._with_logprobs or self._echo)

    def _build_choice(self, chunk: Chunk) -> JsonObject:
        text, self._echo = self._echo + chunk.text, ""
        logprobs = None
        if self._with_logprobs:
            offsets = []
            for token in chunk.tokens:
                offsets.append(self._offset)
                self._offset += len(self._decoder.push(token))
            entries = list(chunk.logprobs or ())
            # The end token adds no text, but clients index the entries by sampled token: lm-eval
            # drops the last entry to get the prompt's.
            if chunk.completion and chunk.completion.end:
                entries.append(chunk.completion.end)
                offsets.append(self._offset)
            logprobs = self._build_columns(entries) | {"text_offset": offsets}
        return self.serialize_text(text) | {
            "logprobs": logprobs,
            "finish_reason": chunk.finish_reason,
        }

    def _build_prompt_columns(self, entries: list[TokenLogprob]) -> JsonObject:
        """Return the prompt's logprobs, with nulls for the first token, which has no logprob."""
        tokenizer = self._tokenizer
        if not isinstance(self._prompt, str):
            prompt_tokens = list(self._prompt)
        else:
            prompt_tokens = tokenizer.encode(self._prompt, parse_special=True)
        implicit_bos = (
            [tokenizer.bos]
            if len(prompt_tokens) == len(entries) and tokenizer.bos is not None
            else []
        )
        decoder, offsets = tokenizer.decoder(), [0] * (len(implicit_bos) + 1)
        for token in prompt_tokens[:-1]:
            offsets.append(offsets[-1] + len(decoder.push(token)))
        first_row = {"tokens": self._get_token_text((implicit_bos or prompt_tokens)[0])}
        columns = {
            name: [first_row.get(name), *rest]
            for name, rest in self._build_columns(entries).items()
        }
        return columns | {"text_offset": offsets[: len(entries) + 1]}

    def _build_columns(self, entries: list[TokenLogprob]) -> JsonObject:
        return {
            "tokens": [self._get_token_text(entry.token) for entry in entries],
            "token_logprobs": [clamp_logprob(entry) for entry in entries],
            "top_logprobs": [self._build_top_logprobs(entry) for entry in entries],
        }

    def _build_top_logprobs(self, entry: TokenLogprob) -> dict[str, float]:
        """Always include the sampled token. Of tokens with equal text, keep the likelier."""
        logprobs_by_text: dict[str, float] = {}
        for candidate in (*entry.top, entry):
            logprobs_by_text.setdefault(
                self._get_token_text(candidate.token), clamp_logprob(candidate)
            )
        return logprobs_by_text

    def _get_token_text(self, token: int) -> str:
        """Escape partial characters: as U+FFFD, they would collide as keys of `top_logprobs`."""
        piece = self._tokenizer.piece(token)
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)

    def _get_prompt_text(self) -> str:
        prompt = self._prompt
        return prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt)
