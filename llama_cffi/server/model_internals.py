"""What the protocols need from a model beyond its public interface."""

from typing import TYPE_CHECKING, Any

from llama_cffi._native.params import choose_max_running_requests
from llama_cffi.chat import ChatOptions
from llama_cffi.model import Model
from llama_cffi.native import lib

if TYPE_CHECKING:
    from llama_cffi.media import MediaChunk


def has_encoder(model: Model) -> bool:
    """Return whether the prompt goes to an encoder, so that the output does not continue it."""
    with model.raw() as pointer:
        return bool(lib.llama_model_has_encoder(pointer))


def get_infill_token(model: Model, name: str) -> int | None:
    """Return the fill-in-the-middle token `name` (pre, suf, mid, rep or sep), if there is one."""
    with model.tokenizer.raw() as vocabulary:
        token = int(getattr(lib, f"llama_vocab_fim_{name}")(vocabulary))
    return None if token < 0 else token


def get_modalities(model: Model) -> frozenset[str]:
    return model._projector.modalities if model._projector else frozenset()


def get_chat_template(model: Model) -> str:
    return model._options.get("chat_template") or model.metadata.get("tokenizer.chat_template", "")


def get_max_running_requests(model: Model) -> int:
    return choose_max_running_requests(model._options, model._native_model.config)


def get_engine_memory_usage(model: Model) -> dict[str, int]:
    """Return the engine's bytes by device name. A model that only embeds has no engine."""
    return model._engine.get_memory_usage() if model._engine else {}


def render_chat_prompt(
    model: Model, messages: list[dict[str, Any]], options: ChatOptions
) -> tuple[list[int | MediaChunk], str]:
    """Return the parts and the text of the prompt that `model.chat` would compute."""
    return model._chat.render_prompt(messages, options)
