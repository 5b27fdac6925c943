"""Builds an engine request from chat messages, and an assistant message from its output."""

from collections.abc import Iterable
from itertools import groupby
from typing import TYPE_CHECKING, Any

from llama_cffi._native.model import NativeModel
from llama_cffi.chat.constraint_builder import build_chat_constraint
from llama_cffi.chat.messages import Message
from llama_cffi.chat.options import CONSTRAINT_OPTIONS, ChatOptions, ResolvedChatOptions
from llama_cffi.chat.output_processor import ChatOutputProcessor
from llama_cffi.chat.parsing import IncrementalReplyParser
from llama_cffi.chat.prompt_builder import ChatPromptBuilder, RenderedConversation
from llama_cffi.chat.results import ChatCompletion
from llama_cffi.chat.streaming import ChatStream
from llama_cffi.constraints import Constraint, JsonSchema, constraint_for
from llama_cffi.engine.input_processor import (
    GenerateOptions,
    InputProcessor,
    MediaPrompt,
    SamplingArgument,
)
from llama_cffi.engine.request import GenerationRequest
from llama_cffi.engine.thread import Engine
from llama_cffi.errors import TemplateError
from llama_cffi.platforms.locks import InterruptSafeLock
from llama_cffi.results import Completion
from llama_cffi.streaming import Stream, run_to_completion
from llama_cffi.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llama_cffi.media import MediaChunk, Projector

_TEMPLATE_KEY = "tokenizer.chat_template"


class ChatProcessor:
    """Runs the chat requests of one model. Thread-safe."""

    def __init__(
        self,
        native_model: NativeModel,
        tokenizer: Tokenizer,
        engine: Engine,
        input_processor: InputProcessor,
        template_source: str | None,
        projector: Projector | None,
    ) -> None:
        self._native_model = native_model
        self._tokenizer = tokenizer
        self._engine = engine
        self._input_processor = input_processor
        self._template_source = template_source
        self._projector = projector
        self._prompt_builders: dict[str, ChatPromptBuilder] = {}  # by template source
        self._lock = InterruptSafeLock()

    def complete_chat(
        self, messages: Iterable[Message], sampling: SamplingArgument, options: ChatOptions
    ) -> ChatCompletion:
        request, output_processor = self._build_request(
            messages, sampling, options, streaming=False
        )
        return output_processor.process_completion(run_to_completion(self._engine, [request])[0])

    def stream_chat(
        self,
        messages: Iterable[Message],
        sampling: SamplingArgument,
        options: ChatOptions,
        model: object,
    ) -> ChatStream:
        request, output_processor = self._build_request(messages, sampling, options, streaming=True)
        return ChatStream(Stream(self._engine, request, model), output_processor)

    def render_prompt(
        self, messages: Iterable[Message], options: ChatOptions
    ) -> tuple[list[int | MediaChunk], str]:
        """Return the prompt's parts, and its text with `<__media__>` for each run of media."""
        prompt = self._render_request(messages, options)[0].prompt
        runs: Any = groupby(prompt, lambda part: isinstance(part, int))
        texts = (self._tokenizer.decode(run) if is_text else "<__media__>" for is_text, run in runs)
        return prompt, "".join(texts)

    def close(self) -> None:
        for prompt_builder in list(self._prompt_builders.values()):
            prompt_builder.close()

    def _build_request(
        self,
        messages: Iterable[Message],
        sampling: SamplingArgument,
        options: ChatOptions,
        *,
        streaming: bool,
    ) -> tuple[GenerationRequest, ChatOutputProcessor]:
        conversation, chat_options, answer_constraint = self._render_request(messages, options)
        generate_options: Any = {
            key: value
            for key, value in options.items()
            if key in GenerateOptions.__annotations__ and key not in CONSTRAINT_OPTIONS
        }
        needs_validation = answer_constraint and answer_constraint.detach_validation()
        prompt, template_output = conversation.prompt, conversation.template_output
        if template_output.stops:
            stop = generate_options.get("stop") or []
            user_stops = (
                stop if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
            )
            generate_options["stop"] = [*user_stops, *template_output.stops]

        def create_output_processor() -> ChatOutputProcessor:
            return ChatOutputProcessor(
                IncrementalReplyParser(template_output, conversation.special_token_index),
                template_output.stops,
                answer_constraint.parse if answer_constraint else None,
                conversation.tool_call_validator,
            )

        def parse_answer(completion: Completion) -> object:
            return create_output_processor().process_completion(completion).parsed

        tokens = [part for part in prompt if isinstance(part, int)]
        request = self._input_processor.create_generation_request(
            tokens if len(tokens) == len(prompt) else MediaPrompt(prompt),
            sampling,
            generate_options,
            streaming=streaming,
            message_boundaries=conversation.message_boundaries,
            constraint=build_chat_constraint(conversation, chat_options, answer_constraint),
            validator=parse_answer if needs_validation else None,
        )
        return request, create_output_processor()

    def _render_request(
        self, messages: Iterable[Message], options: ChatOptions
    ) -> tuple[RenderedConversation, ResolvedChatOptions, Constraint | None]:
        # Before any lock or worker process is used: a forked child may have inherited both.
        self._native_model.handle.check_open()
        chat_options = ResolvedChatOptions(options)
        constraint_options: Any = {key: options.get(key) for key in CONSTRAINT_OPTIONS}
        constraint = constraint_for(**constraint_options)
        schema_text = constraint.schema_text if isinstance(constraint, JsonSchema) else None
        prompt_builder = self._get_prompt_builder(has_tools=bool(chat_options.tools))
        conversation = prompt_builder.render_conversation(messages, chat_options, schema_text)
        return conversation, chat_options, constraint

    def _get_prompt_builder(self, *, has_tools: bool) -> ChatPromptBuilder:
        source, config = self._select_template(has_tools=has_tools), self._native_model.config
        with self._lock:
            if source not in self._prompt_builders:
                self._prompt_builders[source] = ChatPromptBuilder(
                    source,
                    self._tokenizer,
                    self._projector,
                    self._engine.native.n_ctx,
                    needs_checkpoints=config.is_recurrent or config.sliding_window > 0,
                )
            return self._prompt_builders[source]

    def _select_template(self, *, has_tools: bool) -> str:
        if self._template_source is not None:
            return self._template_source
        default_source = self._native_model.metadata.get(_TEMPLATE_KEY)
        tool_use_source = self._native_model.metadata.get(f"{_TEMPLATE_KEY}.tool_use")
        if tool_use_source and (has_tools or not default_source):
            return tool_use_source
        if default_source is None:
            raise TemplateError("this model has no chat template; pass one as chat_template")
        return default_source
