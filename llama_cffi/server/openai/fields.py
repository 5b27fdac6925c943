"""The request fields that the generation routes share, and their conversion to library options."""

from dataclasses import fields
from typing import Annotated, ClassVar, Literal, cast

from pydantic import Field

from llama_cffi.chat import ChatOptions, ChatStream
from llama_cffi.engine.input_processor import GenerateOptions
from llama_cffi.kv_cache.sequence import MAX_CACHE_SALT_LENGTH
from llama_cffi.model import Model
from llama_cffi.sampling import Chain, Sampling
from llama_cffi.server.openai.common import JsonObject, OpenAIFields, build_field_error
from llama_cffi.server.protocol import (
    FailFastDict,
    FailFastList,
    check_prompt_length,
    check_text_length,
)
from llama_cffi.server.request_context import RequestContext
from llama_cffi.server.sampler_fields import (
    SAMPLER_CLASSES,
    BiasPair,
    SamplerFields,
    build_logit_bias,
    order_samplers,
)

MAX_CHOICES = 128
MAX_MESSAGES = 10_000
MAX_TOP_LOGPROBS = 20

ChoiceCount = Annotated[int, Field(ge=1, le=MAX_CHOICES)]
TopLogprobCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Bias = Annotated[float, Field(ge=-100, le=100)]
_TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
TokenLimit = Annotated[int, Field(ge=-1)]  # -1 is no limit
_SamplerName = Annotated[str, Field(pattern=f"^({'|'.join(SAMPLER_CLASSES)}|infill)$")]

_RANDOM_SEED = -1
_SAMPLING_NAMES = {field.name for field in fields(Sampling)} - {"logit_bias", "seed"}


class StreamOptions(OpenAIFields):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class GenerationFields(OpenAIFields, SamplerFields):
    ignored_fields: ClassVar[tuple[str, ...]] = ("timings_per_token", "return_progress")

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    stop: str | FailFastList[str] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: FailFastDict[_TokenId, _Bias] | FailFastList[BiasPair] | None = None
    user: str | None = None

    # Extensions to OpenAI's API.
    top_k: int | None = None
    min_p: float | None = None
    typical_p: float | None = None
    top_n_sigma: float | None = None
    repeat_penalty: float | None = None
    repetition_penalty: float | None = None  # vLLM's name for repeat_penalty
    samplers: Annotated[FailFastList[_SamplerName], Field(max_length=32)] | None = None
    n_predict: TokenLimit | None = None
    n_probs: TopLogprobCount | None = None
    mirostat: int | None = None
    mirostat_tau: float | None = None
    mirostat_eta: float | None = None
    ignore_eos: bool | None = None
    json_schema: JsonObject | None = None
    regex: str | None = None
    grammar: str | None = None
    cache_salt: Annotated[str, Field(max_length=MAX_CACHE_SALT_LENGTH)] | None = None

    @classmethod
    def prepare_fields(cls, data: JsonObject) -> JsonObject:
        return cls.drop_no_op_fields(data)

    def build_sampling(self, model: Model, choice_index: int = 0) -> Sampling | Chain:
        """Return the fields that were given, as `Sampling`. Each choice gets its own seed."""
        given = self.model_dump(include=_SAMPLING_NAMES, exclude_none=True)
        if (penalty := self.repetition_penalty) is not None and (
            given.setdefault("repeat_penalty", penalty) != penalty
        ):
            raise build_field_error("repetition_penalty", "conflicts with repeat_penalty")
        for name in ("top_k", "top_n_sigma"):  # vLLM and llama-server disable them with -1
            if given.get(name) == -1:
                given[name] = 0
        if self.seed is not None and self.seed != _RANDOM_SEED:
            given["seed"] = (self.seed + choice_index) % 2**64
        given["logit_bias"] = build_logit_bias(
            self.logit_bias or [], model.tokenizer, ignore_eos=bool(self.ignore_eos)
        )
        sampling = Sampling(**given)
        if (
            self.samplers is None
            or (merged := sampling.with_defaults(model.default_sampling)).mirostat
        ):
            return sampling  # Mirostat uses a fixed order
        return Chain(*order_samplers(merged.chain().samplers, self.samplers), seed=merged.seed)

    def build_generate_options(
        self, context: RequestContext, *token_limits: int | None, logprobs: int | None = None
    ) -> GenerateOptions:
        """The lowest of `token_limits` and `n_predict` applies. `n_probs` enables logprobs."""
        limits = [limit for limit in (*token_limits, self.n_predict) if limit not in (None, -1)]
        return {
            "max_tokens": min(limits, default=None),
            "logprobs": max(logprobs or 0, self.n_probs) if self.n_probs else logprobs,
            "stop": self.stop or None,
            "schema": self.json_schema,
            "regex": self.regex,
            "grammar": self.grammar,
            "cache_salt": context.derive_cache_salt(self.cache_salt),
        }


class ConversationFields(GenerationFields):
    parallel_tool_calls: bool | None = None
    top_logprobs: TopLogprobCount | None = None

    # Extensions to OpenAI's API.
    chat_template_kwargs: JsonObject | None = None
    reasoning_budget: TokenLimit | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    # Accepted and ignored: none affects the output.
    metadata: FailFastDict[str, str | None] | None = None
    client_metadata: JsonObject | None = None
    store: bool | None = None
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: JsonObject | None = None

    def build_chat_options(
        self, options: GenerateOptions, *, schema: JsonObject | None, effort: str | None
    ) -> ChatOptions:
        if schema is not None:
            if self.json_schema is not None:
                raise build_field_error(
                    "json_schema", "cannot be combined with a schema in the response format"
                )
            options = options | {"schema": schema}
        template_kwargs = dict(self.chat_template_kwargs or {})
        if effort is not None and template_kwargs.get("reasoning_effort", effort) != effort:
            reason = f"conflicts with the request's reasoning effort {effort!r}"
            raise build_field_error("chat_template_kwargs.reasoning_effort", reason)
        if effort not in (None, "none"):
            template_kwargs["reasoning_effort"] = effort
        return {
            **cast(ChatOptions, options),
            "parallel_tool_calls": self.parallel_tool_calls,
            "chat_template_kwargs": template_kwargs,
            "reasoning": False if effort == "none" else None,
            "reasoning_budget": None if self.reasoning_budget == -1 else self.reasoning_budget,
            "continue_final_message": self._resolve_continuation(),
        }

    async def start_chat_stream(
        self,
        context: RequestContext,
        model: Model,
        messages: list[JsonObject],
        options: ChatOptions,
        choice_index: int = 0,
    ) -> ChatStream:
        def create_stream() -> ChatStream:
            check_conversation_length(messages, options, model)
            return model.chat_stream(messages, self.build_sampling(model, choice_index), **options)

        return await context.start_stream(create_stream)

    def _resolve_continuation(self) -> bool | None:
        if self.add_generation_prompt is None:
            return self.continue_final_message
        if self.continue_final_message == self.add_generation_prompt:
            reason = "must be the opposite of continue_final_message"
            raise build_field_error("add_generation_prompt", reason)
        return not self.add_generation_prompt


class NamedSchema(OpenAIFields):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # the schema is enforced either way
    definition: JsonObject | None = Field(default=None, alias="schema")


FormatType = Literal["text", "json_object", "json_schema"]


def resolve_format_schema(
    format_type: FormatType, schema: JsonObject | None, param: str
) -> JsonObject | None:
    if format_type == "json_schema" and schema is None:
        raise build_field_error(param, 'type "json_schema" requires a schema')
    if format_type == "text" and schema is not None:
        raise build_field_error(param, 'type "text" accepts no schema')
    return {"type": "object"} if format_type == "json_object" and schema is None else schema


def check_conversation_length(
    messages: list[JsonObject], options: ChatOptions, model: Model | None
) -> None:
    """Check only `content` against `model`'s context length: a template may omit other fields.

    Without `model`, the prompt is only rendered, so it may exceed the context.
    """
    character_count = 0
    other_values = [options.get("tools"), options.get("chat_template_kwargs")]
    for message in messages:
        content = message.get("content") or ""
        parts = [{"text": content}] if isinstance(content, str) else content
        texts = [part.get(key) for part in parts for key in ("text", "refusal")]
        character_count += sum(len(text) for text in texts if isinstance(text, str))
        other_values += [
            value for name, value in message.items() if name not in ("content", "images")
        ]
    if model:
        check_prompt_length(character_count, model)
    else:
        check_text_length(character_count, "messages")
    check_text_length(len(str(other_values)), "tools, tool calls and reasoning")
