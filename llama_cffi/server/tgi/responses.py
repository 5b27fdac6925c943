"""Serializes completions as TGI responses and stream events."""

from collections.abc import Sequence
from typing import Any

from llama_cffi.model import Model
from llama_cffi.results import Chunk, Completion, TokenLogprob
from llama_cffi.server.logprobs import clamp_logprob, compute_mean_logprob
from llama_cffi.server.model_internals import has_encoder
from llama_cffi.server.tgi.parameters import TgiParameters
from llama_cffi.tokenizer import Tokenizer
from llama_cffi.tokenizer.decoder import CONTROL_OR_UNKNOWN

type _JsonObject = dict[str, Any]


class TgiResponseBuilder:
    """Serializes one request's output. `text_prefix` is prepended to `generated_text`."""

    def __init__(
        self, model: Model, parameters: TgiParameters, prompt: list[int], text_prefix: str
    ) -> None:
        self._tokenizer, self._parameters = model.tokenizer, parameters
        self._prompt, self._text_prefix = prompt, text_prefix
        self._is_continuation = not has_encoder(model)
        self._stream_detokenizer = _TgiDetokenizer(self._tokenizer, self._is_continuation)
        self._event_count = 0

    def build_response(self, completions: Sequence[Completion]) -> _JsonObject:
        best, *others = map(
            self._serialize_sequence, sorted(completions, key=compute_mean_logprob, reverse=True)
        )
        response = {"generated_text": best.pop("generated_text")}
        if self._parameters.includes_details:
            response["details"] = best | ({"best_of_sequences": others} if others else {})
        return response

    def build_events(self, chunk: Chunk) -> list[_JsonObject]:
        """Return one event per token of `chunk`. Chunks must be passed in order."""
        completion, events = chunk.completion, []
        texts = self._stream_detokenizer.decode_tokens(chunk.tokens, completion)
        for token, top in self._serialize_steps(chunk.logprobs, texts, completion):
            self._event_count += 1
            event = {
                "index": self._event_count,
                "token": token,
                "generated_text": None,
                "details": None,
            }
            events.append(event | ({"top_tokens": top} if top else {}))
        if completion:
            events[-1]["generated_text"] = (
                self._text_prefix + self._stream_detokenizer.get_generated_text()
            )
            events[-1]["details"] = self._serialize_finish(completion) | {
                "input_length": len(self._prompt)
            }
        return events

    def _serialize_sequence(self, completion: Completion) -> _JsonObject:
        detokenizer = _TgiDetokenizer(self._tokenizer, self._is_continuation)
        texts = detokenizer.decode_tokens(completion.tokens, completion)
        sequence: _JsonObject = {
            "generated_text": self._text_prefix + detokenizer.get_generated_text()
        }
        if self._parameters.includes_details:
            steps = self._serialize_steps(completion.logprobs, texts, completion)
            sequence |= self._serialize_finish(completion)
            sequence["prefill"] = self._serialize_prefill(completion)
            sequence["tokens"] = [token for token, _ in steps]
            if self._parameters.top_n_tokens:
                sequence["top_tokens"] = [top for _, top in steps]
        return sequence

    def _serialize_finish(self, completion: Completion) -> _JsonObject:
        reason = "eos_token" if completion.end else "length"
        return {
            "finish_reason": reason if completion.stop_text is None else "stop_sequence",
            "generated_tokens": len(completion.tokens) + bool(completion.end),
            "seed": completion.seed if self._parameters.is_sampling else None,
        }

    def _serialize_prefill(self, completion: Completion) -> list[_JsonObject]:
        if completion.prompt_logprobs is None:
            return []
        decoder = self._tokenizer.decoder()
        return [
            {
                "id": token,
                "text": decoder.push(token),
                "logprob": logprob and clamp_logprob(logprob),
            }
            for token, logprob in zip(self._prompt, completion.prompt_logprobs, strict=True)
        ]

    def _serialize_steps(
        self, logprobs: list[TokenLogprob] | None, texts: list[str], completion: Completion | None
    ) -> list[tuple[_JsonObject, list[_JsonObject]]]:
        """Return each sampled token, including the end token, with its top tokens."""
        steps = list(zip(logprobs or (), texts, strict=True))
        if completion and completion.end:
            steps.append((completion.end, completion.end.text))
        return [
            (self._serialize_token(step, text), self._serialize_top_tokens(step))
            for step, text in steps
        ]

    def _serialize_top_tokens(self, step: TokenLogprob) -> list[_JsonObject]:
        piece = self._tokenizer.piece
        return [
            self._serialize_token(each, piece(each.token).decode(errors="ignore"))
            for each in step.top
        ]

    def _serialize_token(self, logprob: TokenLogprob, text: str) -> _JsonObject:
        special = _is_special(self._tokenizer, logprob.token)
        return {
            "id": logprob.token,
            "text": text,
            "logprob": clamp_logprob(logprob),
            "special": special,
        }


class _TgiDetokenizer:
    """Tracks each token's text, and `generated_text`, which omits the special tokens."""

    def __init__(self, tokenizer: Tokenizer, continuation: bool) -> None:
        self._tokenizer = tokenizer
        self._decoder = tokenizer.decoder(continuation=continuation)
        self._pieces: list[tuple[int, str]] = []  # start index and text of each non-special token
        self._length = 0
        self._end_index: int | None = None  # a stop can end inside a token

    def decode_tokens(self, tokens: list[int], completion: Completion | None) -> list[str]:
        if completion:
            self._end_index = len(completion.text + (completion.stop_text or ""))
        return [self._append_text(self._decoder.push(token), token) for token in tokens]

    def get_generated_text(self) -> str:
        pieces = [*self._pieces, (self._length, self._decoder.flush())]
        return "".join(self._truncate_at_stop(start, text) for start, text in pieces)

    def _append_text(self, text: str, token: int) -> str:
        start, self._length = self._length, self._length + len(text)
        if not _is_special(self._tokenizer, token):
            self._pieces.append((start, text))
        return self._truncate_at_stop(start, text)

    def _truncate_at_stop(self, start: int, text: str) -> str:
        return text if self._end_index is None else text[: max(0, self._end_index - start)]


def _is_special(tokenizer: Tokenizer, token: int) -> bool:
    return token in tokenizer.end_tokens or bool(tokenizer.attributes(token) & CONTROL_OR_UNKNOWN)
