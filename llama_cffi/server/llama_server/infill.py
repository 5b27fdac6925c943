"""`/infill`: fill-in-the-middle code completion."""

from functools import partial

from fastapi import APIRouter
from starlette.responses import Response

from llama_cffi.errors import ArgumentError
from llama_cffi.model import Model
from llama_cffi.server.llama_server.completion import NativeCompletionFields, complete_prompts
from llama_cffi.server.model_internals import get_infill_token
from llama_cffi.server.openai.common import OpenAIFields
from llama_cffi.server.protocol import FailFastList, check_prompt_length
from llama_cffi.server.request_context import CurrentRequestContext

router = APIRouter(tags=["llama-server"])


class ExtraFile(OpenAIFields):
    ignored_fields = ("time",)  # editor plugins send their own bookkeeping

    text: str
    filename: str | None = None


class InfillRequest(NativeCompletionFields):
    input_prefix: str
    input_suffix: str
    input_extra: FailFastList[ExtraFile] | None = None
    prompt: str | None = None  # the current line up to the cursor; it follows `input_prefix`


@router.post("/infill")
async def create_infill(body: InfillRequest, context: CurrentRequestContext) -> Response:
    return await complete_prompts(body, context, [partial(_encode_prompt, body)])


def _encode_prompt(body: InfillRequest, model: Model) -> list[int]:
    """Return the prompt in llama-server's layout. No text of the request becomes a marker token."""
    prefix, suffix, middle = (get_infill_token(model, name) for name in ("pre", "suf", "mid"))
    if prefix is None or suffix is None or middle is None:
        raise ArgumentError("this model has no fill-in-the-middle tokens, which /infill needs")
    extra_parts = _build_extra_parts(body.input_extra or [], model)
    main_parts: list[int | str] = [prefix, body.input_prefix, body.prompt or ""]
    main_parts += [suffix, body.input_suffix, middle]
    parts: list[int | str] = [*extra_parts, *model.tokenizer.with_bos(main_parts)]
    check_prompt_length(sum(len(part) for part in parts if isinstance(part, str)), model)
    return [
        token
        for part in parts
        for token in (model.encode(part) if isinstance(part, str) else [part])
    ]


def _build_extra_parts(files: list[ExtraFile], model: Model) -> list[int | str]:
    repository, separator = get_infill_token(model, "rep"), get_infill_token(model, "sep")
    parts: list[int | str] = [] if repository is None else [repository, "myproject\n"]
    if separator is None:
        return parts + [text for file in files for text in ("\n\n--- snippet ---\n\n", file.text)]
    for file in files:
        parts += [separator, f"{file.filename or 'tmp'}\n", file.text]
    return [*parts, separator, "filename\n"]
