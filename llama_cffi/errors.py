"""The exceptions that llama_cffi raises deliberately."""

from typing import Any


class LlamaError(Exception):
    """The base class of all llama_cffi errors."""

    def __str__(self) -> str:
        # Subclasses append their attributes to `args`, so that they can be unpickled.
        return str(self.args[0]) if self.args else ""


class ArgumentError(LlamaError, ValueError):
    """An argument has an invalid value."""


class ArgumentTypeError(LlamaError, TypeError):
    """An argument has the wrong type."""


class LibraryError(LlamaError, ImportError):
    """The compiled libraries are missing, or are incompatible with this package or CPU."""


class DownloadError(LlamaError):
    """A model could not be downloaded or written to the cache."""


class LoadError(LlamaError):
    """A model could not be read or converted, or its context could not be created."""


class TokenizerError(LlamaError, ValueError):
    """The vocabulary cannot encode this text."""


class ContextFullError(LlamaError, ValueError):
    """The token count exceeds the capacity of the context."""

    def __init__(self, n_tokens: int, n_ctx: int) -> None:
        super().__init__(n_tokens, n_ctx)
        self.n_tokens = n_tokens
        self.n_ctx = n_ctx

    def __str__(self) -> str:
        return (
            f"{self.n_tokens} tokens leave no room in a context of {self.n_ctx}; "
            "use fewer tokens or increase n_ctx"
        )


class StateError(LlamaError, ValueError):
    """A saved sequence is corrupt or belongs to another model, or its file is inaccessible."""


class InferenceError(LlamaError):
    """llama.cpp failed to evaluate a batch."""


class SamplingError(LlamaError):
    """No token can be sampled from the logits."""


class CancelledError(LlamaError):
    """The operation was cancelled before it finished."""


class ClosedError(LlamaError):
    """The object was closed, or was inherited from the parent of a forked process."""


class MediaError(ArgumentError):
    """An image or audio input is corrupt, too large, or unsupported by the model."""


class GrammarError(ArgumentError):
    """A schema, regex or grammar is invalid, too large, or cannot be enforced."""


class OutputError(LlamaError, ValueError):
    """Finished output violates its schema, or cannot be parsed. `text` is the output."""

    def __init__(self, message: str, text: str) -> None:
        super().__init__(message, text)
        self.text = text


class IncompleteOutputError(LlamaError):
    """Output ended before it was complete, so it cannot be parsed. `finish_reason` says why."""

    def __init__(self, message: str, finish_reason: str) -> None:
        super().__init__(message, finish_reason)
        self.finish_reason = finish_reason


class ToolCallError(LlamaError, ValueError):
    """A tool call violates the tool's schema. `completion` is the reply that contains it."""

    def __init__(self, message: str, completion: Any) -> None:
        super().__init__(message, completion)
        self.completion = completion


class TemplateError(LlamaError, ValueError):
    """The chat template is missing or invalid, or rejects the conversation."""


class BatchError(LlamaError):
    """A batch job cannot read its input or write its output."""


class OutOfMemoryError(LoadError):
    """A model or its context does not fit. `needed` and `free` are bytes on `device`."""

    def __init__(self, message: str, device: str, needed: int, free: int) -> None:
        super().__init__(message, device, needed, free)
        self.device = device
        self.needed = needed
        self.free = free
