"""Creates the drafter factory that the `draft` option selects."""

from llama_cffi._native.context import NativeContext
from llama_cffi.engine.speculative.base import DrafterFactory
from llama_cffi.engine.speculative.cost import get_step_cost
from llama_cffi.engine.speculative.function import FunctionDrafterFactory
from llama_cffi.engine.speculative.ngram import NgramDrafterFactory
from llama_cffi.errors import ArgumentTypeError, LoadError, OutOfMemoryError
from llama_cffi.options import LoadOptions
from llama_cffi.platforms.threads import lazy_import_lock
from llama_cffi.sources import resolve
from llama_cffi.sources.sidecars import detect_sidecar_kind
from llama_cffi.tokenizer import Tokenizer

_VALID_DRAFT_VALUES = 'True, False, "mtp", a function, a smaller model or a sidecar'


def create_drafter_factory(
    options: LoadOptions, native: NativeContext, tokenizer: Tokenizer
) -> DrafterFactory | None:
    draft = options.get("draft")
    if draft is None or isinstance(draft, bool):
        return None if draft is False else NgramDrafterFactory()
    if callable(draft):
        return FunctionDrafterFactory(draft, tokenizer.n_vocab)

    with lazy_import_lock:
        from llama_cffi._native.mtp_context import MtpContext
        from llama_cffi.engine.speculative.draft_model import DraftModel
        from llama_cffi.engine.speculative.model_drafter import ModelDrafterFactory
        from llama_cffi.engine.speculative.mtp import AutoregressiveHead
        from llama_cffi.engine.speculative.sidecars import load_sidecar

    cost = get_step_cost(native)
    if isinstance(draft, str) and draft == "mtp":
        head = AutoregressiveHead(MtpContext(native, native.model), native)
        return ModelDrafterFactory(head, cost, tokenizer.end_tokens)
    try:
        kind = detect_sidecar_kind(files := resolve(draft))
        runner = (
            load_sidecar(kind, files, options, native)
            if kind
            else DraftModel(files, options, native)
        )
        return ModelDrafterFactory(runner, cost, tokenizer.end_tokens)
    except ArgumentTypeError as error:
        raise ArgumentTypeError(f"draft must be {_VALID_DRAFT_VALUES}; {error}") from None
    except OutOfMemoryError:
        raise
    except LoadError as error:
        raise LoadError(f"draft is {_VALID_DRAFT_VALUES}; {error}") from None
