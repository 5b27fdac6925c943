"""`TextGenClient`, which builds a prompt, applies token limits and sends the request."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from llama_cffi import checks
from llama_cffi.client.connection import TgiConnection, TgiGeneration
from llama_cffi.client.errors import ClientError
from llama_cffi.client.limits import TokenLimits
from llama_cffi.client.prompts import History, build_prompt, format_full_prompt
from llama_cffi.client.templates import TemplateSource, TemplateStore
from llama_cffi.client.token_counting import ClientTokenizer, create_tokenizer

_DICT_KEYS = {
    "prompt_tokens": "numberOfTokensInPrompt",
    "response_tokens": "numberOfTokensInResponse",
}
_MISSING_ROUTE_STATUSES = (404, 405, 501)


@dataclass(frozen=True)
class Answer:
    """The result of `ask_call`."""

    response: str
    prompt_tokens: int | None  # None if neither the client nor the server can count them
    response_tokens: int
    warning: str | None = None
    tokens: list[str] | None = None
    logprobs: list[float | None] | None = None

    def to_dict(self) -> dict[str, Any]:
        fields = vars(self).items()
        return {_DICT_KEYS.get(name, name): value for name, value in fields if value is not None}


class TextGenClient(TemplateStore):
    """A client for a TGI-compatible server. `timeout` is the read timeout in seconds."""

    def __init__(
        self,
        endpoint: str,
        template: TemplateSource | None = None,
        model_name: str | None = None,
        template_name: str | None = None,
        stop_sequences: Sequence[str] | None = None,
        timeout: float | None = 30,
        max_tokens: int | None = None,
        max_input_tokens: int | None = None,
        *,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(template, model_name)
        self.template_name = template_name
        self.stop_sequences = _parse_stop_sequences(stop_sequences)
        self._limits = TokenLimits(max_tokens, max_input_tokens)
        self._connection = TgiConnection(endpoint, timeout, headers or {})

    def ask(self, *args: Any, **options: Any) -> dict[str, Any]:
        """Call `ask_call`, and return the answer as a dict without its None values."""
        return self.ask_call(*args, **options).to_dict()

    def ask_call(
        self,
        question: str | None = None,
        context: str | None = None,
        history: History | None = None,
        template_name: str | None = None,
        max_new_tokens: int | None = 1000,
        prefix: str = "",
        *,
        do_sample: bool = False,
        repetition_penalty: float | None = None,
        return_full_text: bool = False,
        seed: int | None = None,
        stop_sequences: Sequence[str] | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        truncate: int | None = None,
        typical_p: float | None = None,
        watermark: bool = False,
        full_prompt: str | History | None = None,
        stream: bool = True,
        include_logprobs: bool = False,
        decoder_input_details: bool = False,
        **template_variables: object,
    ) -> Answer:
        """Generate an answer. With `stream`, print `prefix` and each token's text as it arrives."""
        for name, count in (("max_new_tokens", max_new_tokens), ("truncate", truncate)):
            if count is not None:
                checks.require_integer(name, count, 1)
        warnings = []
        if full_prompt is None:
            template_name = template_name or self.template_name
            prompt = build_prompt(
                self, template_name, question, context, history or (), template_variables
            )
            if template_name is not None and template_name not in self.templates:
                warnings.append(f"No template is named {template_name!r}; the default was used.")
        else:
            arguments = {"question": question, "context": context, "history": history}
            arguments["template_name"] = template_name
            prompt = format_full_prompt(full_prompt, {**arguments, **template_variables})
        checks.encode_c_string("the prompt", prompt.replace("\0", " "))  # NUL is valid in JSON
        fitted = self._limits.fit_request(self._tokenizer, prompt, max_new_tokens, truncate)
        stops = _parse_stop_sequences(
            self.stop_sequences if stop_sequences is None else stop_sequences
        )
        parameters = {
            "details": True,
            "decoder_input_details": decoder_input_details,
            "do_sample": do_sample,
            "max_new_tokens": fitted.max_new_tokens,
            "repetition_penalty": repetition_penalty,
            "return_full_text": return_full_text,
            "seed": seed,
            "stop": stops or list(filter(None, [self._tokenizer.eos_text])),
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "truncate": truncate,
            "typical_p": typical_p,
            "watermark": watermark,
        }
        prompt_token_count = fitted.prompt_token_count or self._count_prompt_tokens(
            prompt, truncate
        )
        generation = self._generate(fitted.prompt, parameters, prefix if stream else None)
        include_tokens = include_logprobs or decoder_input_details
        return Answer(
            generation.text,
            prompt_token_count or generation.prompt_token_count,
            generation.generated_token_count,
            " ".join(warnings + fitted.warnings) or None,
            generation.tokens if include_tokens else None,
            generation.logprobs if include_tokens else None,
        )

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @cached_property
    def _tokenizer(self) -> ClientTokenizer:
        return create_tokenizer(self.model_name, self._connection)

    def _count_prompt_tokens(self, prompt: str, truncate: int | None) -> int | None:
        try:
            token_count = self._tokenizer.tokenize(prompt).token_count
        except ClientError as error:
            if error.status in _MISSING_ROUTE_STATUSES:
                return None
            raise
        return min(token_count, truncate or token_count)

    def _generate(
        self, prompt: str, parameters: dict[str, Any], prefix: str | None
    ) -> TgiGeneration:
        """Send the request, and print the generated text unless `prefix` is None."""

        def print_text(text: str) -> None:
            print(f"{prefix}{text}", end="", flush=True)

        set_parameters = {name: value for name, value in parameters.items() if value is not None}
        # TGI rejects a streamed request with decoder_input_details.
        if prefix is not None and not parameters["decoder_input_details"]:
            return self._connection.generate_stream(prompt, set_parameters, print_text)
        generation = self._connection.generate(prompt, set_parameters)
        if prefix is not None:
            print_text(
                generation.text.removeprefix(prompt if parameters["return_full_text"] else "")
            )
        return generation


def _parse_stop_sequences(stop_sequences: Sequence[str] | None) -> list[str]:
    if isinstance(stop_sequences, str):
        return [stop_sequences] if stop_sequences else []
    return checks.require_list("stop_sequences", stop_sequences or (), "strings")
