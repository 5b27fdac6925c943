"""`/v1/embeddings` and `/v1/rerank`. They run in batches, so a disconnect can cancel the rest."""

import base64
import re
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field
from starlette.responses import Response

from llama_cffi.embeddings import Ranked
from llama_cffi.embeddings.embedder import normalize_rows
from llama_cffi.embeddings.inputs import Input, Tokens
from llama_cffi.errors import ContextFullError
from llama_cffi.model import Model
from llama_cffi.server.errors import ApiError
from llama_cffi.server.openai.common import JsonObject, OpenAIFields, build_field_error, router
from llama_cffi.server.protocol import CompactJsonResponse, FailFastList, check_text_length
from llama_cffi.server.request_context import CurrentRequestContext

MAX_TEXTS = 2048
_BATCH_TOKENS = 2048
_BATCH_DOCUMENTS = 16

# Ids of another tokenizer are usually in range, and would give a meaningless vector.
_TOKEN_IDS_ERROR = (
    "send text, not token ids: clients usually produce them with OpenAI's tokenizer, which is not "
    "this model's. In LangChain, pass check_embedding_ctx_length=False to OpenAIEmbeddings. If the "
    "ids are this model's own, start the server with --allow-embedding-token-ids"
)


class EmbeddingRequest(OpenAIFields):
    model: str | None = None
    input: (
        str
        | Annotated[FailFastList[int], Field(min_length=1)]
        | Annotated[
            FailFastList[str] | FailFastList[FailFastList[int]],
            Field(min_length=1, max_length=MAX_TEXTS),
        ]
    )
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Field(ge=1)] | None = None
    user: str | None = None

    # Extensions to OpenAI's API.
    pooling: Literal["mean", "cls", "last"] | None = None
    truncate: bool | None = None


class RerankDocument(OpenAIFields):
    text: str


class RerankRequest(OpenAIFields):
    model: str | None = None
    query: str
    documents: Annotated[
        FailFastList[str | RerankDocument], Field(min_length=1, max_length=MAX_TEXTS)
    ]
    top_n: Annotated[int, Field(ge=1)] | None = None
    return_documents: bool | None = None
    truncate: bool | None = None


@router.post("/embeddings")
async def create_embeddings(body: EmbeddingRequest, context: CurrentRequestContext) -> Response:
    items = [body.input] if isinstance(body.input, str) else body.input
    if not (isinstance(items[0], str) or context.state.settings.allow_embedding_token_ids):
        raise build_field_error("input", _TOKEN_IDS_ERROR)
    check_text_length(sum(len(item) for item in items if isinstance(item, str)), "input")
    model = await context.acquire_model_or_substitute(body.model)
    tokenize = partial(model.embedder.tokenize, body.input, truncate=bool(body.truncate))
    inputs = await context.run_in_thread(tokenize)
    vectors: list[Any] = []
    for batch in _split_into_batches(inputs):
        vectors += await context.run_embedder(partial(_embed_batch, model, batch, body))
    data = [
        {"object": "embedding", "index": index, "embedding": vector}
        for index, vector in enumerate(vectors)
    ]
    token_count = sum(len(item.tokens) for item in inputs)
    content = _build_envelope(context.model_name, token_count) | {"data": data}
    return await context.run_in_thread(lambda: CompactJsonResponse(content))


@router.post("/rerank")
async def rerank_documents(body: RerankRequest, context: CurrentRequestContext) -> Response:
    texts = [item if isinstance(item, str) else item.text for item in body.documents]
    check_text_length(len(body.query), "query")
    check_text_length(sum(len(body.query) + len(text) for text in texts), "documents")
    model = await context.acquire_model_or_substitute(body.model)
    results: list[JsonObject] = []
    token_count = 0
    for start in range(0, len(texts), _BATCH_DOCUMENTS):
        for ranked in await context.run_embedder(partial(_rerank_batch, model, body, texts, start)):
            token_count += ranked.n_tokens
            document = {"document": {"text": ranked.document}} if body.return_documents else {}
            results.append(
                {"index": start + ranked.index, "relevance_score": ranked.score, **document}
            )
    results.sort(key=lambda result: -result["relevance_score"])
    return CompactJsonResponse(
        _build_envelope(context.model_name, token_count) | {"results": results[: body.top_n]}
    )


def _split_into_batches(inputs: list[Input]) -> Iterator[list[Tokens]]:
    batch: list[Tokens] = []
    token_count = 0
    for item in inputs:
        if token_count >= _BATCH_TOKENS:
            yield batch
            batch, token_count = [], 0
        batch.append(item.tokens)
        token_count += len(item.tokens)
    yield batch


def _embed_batch(model: Model, texts: list[Tokens], body: EmbeddingRequest) -> list[Any]:
    rows = np.asarray(model.embed(texts, pooling=body.pooling), "<f4")
    if body.dimensions:
        if body.dimensions > rows.shape[1]:
            raise build_field_error(
                "dimensions", f"{body.dimensions} requested, but the model has only {rows.shape[1]}"
            )
        rows = normalize_rows(rows[:, : body.dimensions])
    if body.encoding_format == "base64":
        return [base64.b64encode(row.tobytes()).decode() for row in rows]
    return list(rows.tolist())


def _rerank_batch(model: Model, body: RerankRequest, texts: list[str], start: int) -> list[Ranked]:
    batch = texts[start : start + _BATCH_DOCUMENTS]
    try:
        return model.rerank(body.query, batch, truncate=bool(body.truncate))
    except ContextFullError as error:  # its document index is relative to the batch
        message = re.sub(r"(?<=documents\[)\d+", lambda m: str(start + int(m[0])), str(error))
        raise ApiError(400, "context_length_exceeded", message, "documents") from None


def _build_envelope(model: str, token_count: int) -> JsonObject:
    usage = {"prompt_tokens": token_count, "total_tokens": token_count}
    return {"object": "list", "model": model, "usage": usage}
