"""llama.cpp for Python. The compiled libraries load when a name that needs them is first used."""

from importlib import import_module
from typing import TYPE_CHECKING

from llama_cffi import errors
from llama_cffi.errors import *  # noqa: F403

if TYPE_CHECKING:
    from llama_cffi._native.system import system_info as system_info
    from llama_cffi.adapters import ControlVector as ControlVector
    from llama_cffi.adapters import Lora as Lora
    from llama_cffi.chat import ChatChunk as ChatChunk
    from llama_cffi.chat import ChatCompletion as ChatCompletion
    from llama_cffi.chat import ChatStream as ChatStream
    from llama_cffi.context import Context as Context
    from llama_cffi.context import Sequence as Sequence
    from llama_cffi.embeddings import Ranked as Ranked
    from llama_cffi.embeddings import TextTooLongError as TextTooLongError
    from llama_cffi.embeddings import TruncationWarning as TruncationWarning
    from llama_cffi.model import Model as Model
    from llama_cffi.options import ContextShift as ContextShift
    from llama_cffi.quantizing import quantize as quantize
    from llama_cffi.results import Chunk as Chunk
    from llama_cffi.results import Completion as Completion
    from llama_cffi.results import Score as Score
    from llama_cffi.results import TokenLogprob as TokenLogprob
    from llama_cffi.sampling import Sampling as Sampling
    from llama_cffi.streaming import Prediction as Prediction
    from llama_cffi.streaming import Stream as Stream
    from llama_cffi.tokenizer import Tokenizer as Tokenizer

_NAMES_BY_MODULE = {
    "_native.system": ["system_info"],
    "adapters": ["ControlVector", "Lora"],
    "chat": ["ChatChunk", "ChatCompletion", "ChatStream"],
    "context": ["Context", "Sequence"],
    "embeddings": ["Ranked", "TextTooLongError", "TruncationWarning"],
    "model": ["Model"],
    "options": ["ContextShift"],
    "quantizing": ["quantize"],
    "results": ["Chunk", "Completion", "Score", "TokenLogprob"],
    "sampling": ["Sampling"],
    "streaming": ["Prediction", "Stream"],
    "tokenizer": ["Tokenizer"],
}
_MODULES_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

if not TYPE_CHECKING:  # otherwise a misspelt name would pass a type checker
    __all__ = sorted(
        [*_MODULES_BY_NAME, *(name for name in vars(errors) if name.endswith("Error"))]
    )

    def __getattr__(name: str) -> object:
        if name not in _MODULES_BY_NAME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES_BY_NAME[name]}"), name)

    def __dir__() -> list[str]:
        return sorted([*globals(), *_MODULES_BY_NAME])
