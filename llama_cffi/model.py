"""`Model`: loading, lifetime, and the calls that users make."""

import weakref
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Self, Unpack

from llama_cffi import checks
from llama_cffi._native import CopyByReference, Pointer, lib, rpc
from llama_cffi._native.context import NativeContext
from llama_cffi._native.fitting import fit_to_gpus
from llama_cffi._native.loading import suppress_disabled_debug_log
from llama_cffi._native.metadata import read_c_string
from llama_cffi._native.model import NativeModel
from llama_cffi._native.params import (
    build_context_params,
    build_engine_context_params,
    build_model_params,
)
from llama_cffi._native.placement import choose_projector_gpu, derive_draft_options
from llama_cffi.adapters import Adapters, Lora
from llama_cffi.context import Context, Sequence
from llama_cffi.cpus import count_usable_cpus
from llama_cffi.engine.input_processor import (
    GenerateOptions,
    InputProcessor,
    Prompt,
    SamplingArgument,
)
from llama_cffi.engine.speculative.selection import create_drafter_factory
from llama_cffi.engine.thread import Engine
from llama_cffi.errors import ArgumentError
from llama_cffi.kv_cache.sequence import require_cache_salt
from llama_cffi.options import (
    ContextOptions,
    LoadOptions,
    validate_options,
)
from llama_cffi.platforms.locks import InterruptSafeLock
from llama_cffi.platforms.threads import lazy_import_lock
from llama_cffi.results import Completion, Score
from llama_cffi.sampling import Sampling
from llama_cffi.sources import Source, resolve
from llama_cffi.streaming import Prediction, Stream, run_to_completion
from llama_cffi.tokenizer import Tokenizer

if TYPE_CHECKING:  # these load on first use, which keeps start-up short
    from llama_cffi.chat import ChatCompletion, ChatOptions, ChatProcessor, ChatStream, Message
    from llama_cffi.embeddings import Embedder, EmbedOptions, Ranked, RerankOptions, Text, Vectors
    from llama_cffi.media import Projector


class Model(CopyByReference):
    """A GGUF model, or the default one. Any number of threads and tasks may share it."""

    @suppress_disabled_debug_log()
    def __init__(self, source: Source | None = None, **options: Unpack[LoadOptions]) -> None:
        self._options = options = validate_options(options, LoadOptions)
        with rpc.connect_servers(options.get("rpc") or ()) as servers:
            files = resolve(source)
            fitted_options = fit_to_gpus(files, options, servers.devices)
            params = build_model_params(fitted_options, servers.devices)
            self._native_model = NativeModel(
                files,
                params.struct,
                options.get("metadata_overrides") or {},
                options.pop("progress", None),
                servers.handle,
            )
        self._devices = params.devices
        self._resources: weakref.WeakSet[ChatProcessor | Context | Embedder | Projector] = (
            weakref.WeakSet()
        )
        self._engine: Engine | None = None
        self._engine_lock = InterruptSafeLock()
        try:
            self._native_model.check_not_sidecar(files)
            self.tokenizer: Tokenizer = Tokenizer.from_native_model(self._native_model)
            self.default_sampling: Sampling = Sampling.recommended(self.metadata)
            self._projector = self._load_projector()
            # A causal embedding model could generate, but gets a KV cache only if it is asked to.
            is_embedder = f"{self._native_model.architecture}.pooling_type" in self.metadata
            if self._native_model.config.can_generate and ("draft" in options or not is_embedder):
                self._get_engine()
        except BaseException:
            self.close()
            raise
        options["mmproj"] = options["draft"] = None  # a buffer would stay in memory

    @property
    def path(self) -> Path | None:
        """The path of the first file, or None for a buffer or a file object."""
        return self._native_model.path

    @property
    def metadata(self) -> Mapping[str, str]:
        """The GGUF keys with scalar values, as strings."""
        return self._native_model.metadata

    @property
    def description(self) -> str:
        """The architecture, size and quantisation, in a few words."""
        with self.raw() as model:
            return read_c_string(lib.llama_model_desc, model)

    @property
    def devices(self) -> tuple[str, ...]:
        """The GPUs and servers that the layers are split over, in order, or else the CPU."""
        return self._devices

    @property
    def n_params(self) -> int:
        with self.raw() as model:
            return int(lib.llama_model_n_params(model))

    @property
    def n_vocab(self) -> int:
        return self._native_model.config.n_vocab

    @property
    def n_embd(self) -> int:
        return self._native_model.config.n_embd

    @property
    def n_layer(self) -> int:
        return self._native_model.config.n_layer

    @property
    def n_ctx_train(self) -> int:
        return self._native_model.config.n_ctx_train

    @property
    def n_ctx(self) -> int:
        """The most tokens that one request can have, in its prompt and its output together."""
        return self._engine.native.n_ctx if self._engine else self.embedder.max_tokens

    @cached_property
    def embedder(self) -> Embedder:
        """The object behind `embed` and `rerank`. It can also count their tokens."""
        with lazy_import_lock:
            from llama_cffi.embeddings import Embedder

        self._native_model.handle.check_open()
        self._resources.add(embedder := Embedder(self._native_model, self.tokenizer, self._options))
        return embedder

    def encode(
        self, text: str, *, add_special: bool = False, parse_special: bool = False
    ) -> list[int]:
        """Return the tokens of `text`, with no BOS unless `add_special` is set."""
        return self.tokenizer.encode(text, add_special=add_special, parse_special=parse_special)

    def decode(self, tokens: Iterable[int], *, special: bool = True) -> str:
        """Return the text, with U+FFFD for bytes that are not UTF-8."""
        return self.tokenizer.decode(tokens, special=special)

    def generate(
        self, prompt: Prompt, sampling: SamplingArgument = None, **options: Unpack[GenerateOptions]
    ) -> Completion:
        """Continue a string or a list of tokens."""
        return self.generate_many([prompt], sampling, **options)[0]

    def generate_many(
        self,
        prompts: Iterable[Prompt],
        sampling: SamplingArgument = None,
        **options: Unpack[GenerateOptions],
    ) -> list[Completion]:
        """Return a completion for each prompt, in order. They run in shared batches."""
        engine = self._get_engine()
        requests = self._input_processor.create_generation_requests(prompts, sampling, options)
        return run_to_completion(engine, requests)

    def stream(
        self, prompt: Prompt, sampling: SamplingArgument = None, **options: Unpack[GenerateOptions]
    ) -> Stream:
        """As `generate`, in chunks, for `for` or `async for`."""
        engine = self._get_engine()
        request = self._input_processor.create_generation_request(
            prompt, sampling, options, streaming=True
        )
        return Stream(engine, request, self)

    def predict(
        self,
        prompt: Prompt,
        sampling: SamplingArgument = None,
        *,
        adapters: Adapters | None = None,
        cache_salt: str | None = None,
    ) -> Prediction:
        """Start a generation that yields one token for each call of `next`."""
        engine = self._get_engine()
        request = self._input_processor.create_single_step_request(
            prompt, sampling, adapters, cache_salt
        )
        return Prediction(engine, request, self)

    def score(
        self,
        prompt: Prompt,
        continuations: Iterable[Prompt],
        *,
        adapters: Adapters | None = None,
        cache_salt: str | None = None,
    ) -> list[Score]:
        """Return the log-probabilities of each continuation after `prompt`."""
        engine = self._get_engine()
        requests = self._input_processor.create_scoring_requests(
            prompt, continuations, adapters, cache_salt
        )
        completions = run_to_completion(engine, requests)
        return [Score.of(filter(None, each.prompt_logprobs or ())) for each in completions]

    def chat(
        self,
        messages: Iterable[Message],
        sampling: SamplingArgument = None,
        **options: Unpack[ChatOptions],
    ) -> ChatCompletion:
        """Return the assistant's next message, through the model's chat template."""
        return self._chat.complete_chat(messages, sampling, options)

    def chat_stream(
        self,
        messages: Iterable[Message],
        sampling: SamplingArgument = None,
        **options: Unpack[ChatOptions],
    ) -> ChatStream:
        """As `chat`, in chunks, for `for` or `async for`."""
        return self._chat.stream_chat(messages, sampling, options, self)

    def embed(
        self, texts: Text | Iterable[Text], **options: Unpack[EmbedOptions]
    ) -> Vectors | list[Vectors]:
        """Return a float32 array with a normalized row for each text."""
        return self.embedder.embed(texts, **options)

    def rerank(
        self, query: str, documents: Iterable[str], **options: Unpack[RerankOptions]
    ) -> list[Ranked]:
        """Return the documents with their scores against the query, best first."""
        return self.embedder.rerank(query, documents, **options)

    def load_lora(self, source: Source) -> Lora:
        """Load an adapter for the `adapters` option of any call."""
        return Lora(self._native_model, source)

    def context(
        self, *, hidden_layers: Iterable[int] = (), **options: Unpack[ContextOptions]
    ) -> Context:
        """Create a separate KV cache for manual control. Its options default to the model's."""
        self._check_can_generate()
        overrides = validate_options(options, ContextOptions)
        defaults = self._options.copy()
        if overrides.keys() & {"batch_size", "micro_batch_size"}:
            defaults["batch_size"] = defaults["micro_batch_size"] = None
        config = self._native_model.config
        max_sequences = overrides.get("parallel") or (16 if config.is_recurrent else 64)
        params = build_context_params(
            defaults | overrides, config, max_sequences=max_sequences, can_shift=True
        )
        context = Context(NativeContext(self._native_model, params), hidden_layers)
        self._resources.add(context)
        return context

    def cache_sequence(self, sequence: Sequence, *, cache_salt: str | None = None) -> None:
        """Add a manual or restored sequence to the prefix cache of `generate` and `chat`."""
        engine = self._get_engine()
        if not isinstance(sequence, Sequence):
            raise checks.make_type_error("sequence", "a Sequence", sequence)
        prefix, state = sequence._export_prefix(engine.native)
        prefix.cache_salt = require_cache_salt(cache_salt)
        if state is not None and len(prefix.tokens) <= self.n_ctx:
            engine.call(partial(engine.core.prefix_cache.import_sequence, prefix, state))
        elif prefix.tokens and not prefix.encoder_tokens:
            adapters = dict(prefix.adapters.scales)
            self.generate(prefix.tokens, max_tokens=0, adapters=adapters, cache_salt=cache_salt)

    def raw(self) -> AbstractContextManager[Pointer]:
        """Return the `llama_model *`, valid for the duration of a `with` block."""
        return self._native_model.handle.borrow()

    def close(self) -> None:
        """Cancel running work and free all memory. Safe at any time and from any thread."""
        if self._engine:
            self._engine.close()
        for part in list(self._resources):
            part.close()
        self._native_model.handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Model({self._native_model.name!r})"

    def _start_engine(self) -> Engine:
        options, config = self._options, self._native_model.config
        native = NativeContext(self._native_model, build_engine_context_params(options, config))
        self._input_processor = InputProcessor(native, self.tokenizer, self.default_sampling)
        with ExitStack() as on_failure:
            on_failure.callback(native.close)
            draft_options = derive_draft_options(options)
            if drafter_factory := create_drafter_factory(draft_options, native, self.tokenizer):
                on_failure.callback(drafter_factory.close)
            engine = Engine(native, options, drafter_factory)
            on_failure.pop_all()
        weakref.finalize(self, engine.stop).atexit = False
        return engine

    def _load_projector(self) -> Projector | None:
        options = self._options
        if (source := options.get("mmproj")) is None:
            return None
        with lazy_import_lock:
            from llama_cffi.media import Projector

        context_params = build_engine_context_params(options, self._native_model.config)
        projector = Projector(
            self._native_model,
            source,
            threads=options.get("threads") or count_usable_cpus(),
            gpu=choose_projector_gpu(options),
            micro_batch_size=min(context_params.struct.n_ubatch, context_params.batch_size),
            flash_attention=options.get("flash_attention"),
            image_min_tokens=options.get("image_min_tokens"),
            image_max_tokens=options.get("image_max_tokens"),
        )
        self._resources.add(projector)
        return projector

    @cached_property
    def _chat(self) -> ChatProcessor:
        with lazy_import_lock:
            from llama_cffi.chat import ChatProcessor

        engine, template = self._get_engine(), self._options.get("chat_template")
        chat = ChatProcessor(
            self._native_model,
            self.tokenizer,
            engine,
            self._input_processor,
            template,
            self._projector,
        )
        self._resources.add(chat)
        return chat

    def _get_engine(self) -> Engine:
        self._native_model.handle.check_open()
        if not self._engine:
            self._check_can_generate()
            with self._engine_lock:
                self._engine = self._engine or self._start_engine()
        return self._engine

    def _check_can_generate(self) -> None:
        self._native_model.handle.check_open()
        if not self._native_model.config.can_generate:
            raise ArgumentError(f"{self._native_model.architecture} models do not generate text")
