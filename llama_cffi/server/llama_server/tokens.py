"""`/tokenize`, `/detokenize` and `/apply-template`."""

from fastapi import APIRouter
from starlette.responses import Response

from llama_cffi.server.model_internals import render_chat_prompt
from llama_cffi.server.openai.chat import ChatRequest
from llama_cffi.server.openai.common import JsonObject, OpenAIFields, build_field_error
from llama_cffi.server.openai.fields import check_conversation_length
from llama_cffi.server.protocol import MAX_TOKENIZE_CHARACTERS, CompactJsonResponse, FailFastList
from llama_cffi.server.request_context import CurrentRequestContext, RequestContext
from llama_cffi.tokenizer import Tokenizer

MixedText = str | FailFastList[int | str]

router = APIRouter(tags=["llama-server"])


class TokenizeContentRequest(OpenAIFields):
    model: str | None = None
    content: MixedText
    add_special: bool | None = None
    parse_special: bool | None = None
    with_pieces: bool | None = None


class DetokenizeRequest(OpenAIFields):
    model: str | None = None
    tokens: FailFastList[int]


async def tokenize_content(
    body: TokenizeContentRequest, context: RequestContext, model_name: str
) -> Response:
    """Handle llama-server's form of `/tokenize`. The route belongs to TGI."""
    if count_characters(body.content) > MAX_TOKENIZE_CHARACTERS:
        raise build_field_error("content", f"may have up to {MAX_TOKENIZE_CHARACTERS:,} characters")
    tokenizer = (await context.acquire_model_or_substitute(body.model or model_name)).tokenizer

    def build_response() -> Response:
        tokens = encode_mixed_text(
            body.content,
            tokenizer,
            add_special=bool(body.add_special),
            parse_special=body.parse_special is not False,
        )
        if not body.with_pieces:
            return CompactJsonResponse({"tokens": tokens})
        return CompactJsonResponse(
            {"tokens": [_serialize_piece(each, tokenizer) for each in tokens]}
        )

    return await context.run_in_thread(build_response)


@router.post("/detokenize")
async def detokenize(body: DetokenizeRequest, context: CurrentRequestContext) -> Response:
    model = await context.acquire_model_or_substitute(body.model)
    return await context.run_in_thread(
        lambda: CompactJsonResponse({"content": model.decode(body.tokens)})
    )


@router.post("/apply-template")
async def apply_template(body: ChatRequest, context: CurrentRequestContext) -> Response:
    options = body.build_options(context)
    model = await context.acquire_model_or_substitute(body.model)

    def build_response() -> Response:
        check_conversation_length(messages := body.build_messages(), options, None)
        parts, text = render_chat_prompt(model, messages, options)
        if not all(isinstance(part, int) for part in parts):
            raise build_field_error("messages", "a prompt with images or audio has no text form")
        # As in llama-server: tokenizing the text with `add_special` restores the BOS.
        if model.tokenizer.adds_bos and model.tokenizer.bos is not None:
            text = text.removeprefix(model.decode([model.tokenizer.bos]))
        return CompactJsonResponse({"prompt": text})

    return await context.run_in_thread(build_response)


def count_characters(text: MixedText) -> int:
    parts = [text] if isinstance(text, str) else text
    return sum(len(part) for part in parts if isinstance(part, str))


def encode_mixed_text(
    text: MixedText, tokenizer: Tokenizer, *, add_special: bool, parse_special: bool
) -> list[int]:
    """Encode texts and token ids. `add_special` applies only if the first item is a text."""
    tokens: list[int] = []
    for index, part in enumerate([text] if isinstance(text, str) else text):
        if isinstance(part, int):
            tokens.append(part)
        else:
            adds_special = add_special and index == 0
            tokens += tokenizer.encode(part, add_special=adds_special, parse_special=parse_special)
    return tokens


def _serialize_piece(token: int, tokenizer: Tokenizer) -> JsonObject:
    piece = tokenizer.piece(token)
    try:
        return {"id": token, "piece": piece.decode()}
    except UnicodeDecodeError:
        return {"id": token, "piece": list(piece)}
