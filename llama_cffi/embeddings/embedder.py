"""The public `embed` and `rerank` calls: argument checks and postprocessing."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral
from typing import Any, Literal, TypedDict, Unpack, cast

import numpy as np

from llama_cffi import checks
from llama_cffi._native.model import NativeModel
from llama_cffi.embeddings.inputs import Input, InputEncoder, Text, TruncationWarning
from llama_cffi.embeddings.ranking import Ranked, Reranker
from llama_cffi.embeddings.runner import POOLING_TYPES, EmbeddingRunner, Vectors
from llama_cffi.errors import ArgumentError
from llama_cffi.options import LoadOptions
from llama_cffi.tokenizer import Tokenizer


class EmbedOptions(TypedDict, total=False):
    pooling: Literal["mean", "cls", "last", "none"] | None
    normalize: bool
    truncate: bool


class RerankOptions(TypedDict, total=False):
    top_n: int | None
    truncate: bool


class Embedder:
    """Computes one model's embeddings and rerank scores. It is thread-safe."""

    def __init__(self, model: NativeModel, tokenizer: Tokenizer, options: LoadOptions) -> None:
        self._model = model
        self._runner = EmbeddingRunner(model, options)
        self._encoder = InputEncoder(tokenizer, self._runner.max_tokens)
        self._reranker: Reranker | None = None
        self.max_tokens = self._runner.max_tokens

    def tokenize(self, texts: Text | Iterable[Text], *, truncate: bool = False) -> list[Input]:
        """Return the input tokens of each text. `embed` accepts them instead of the texts."""
        self._runner.check_open()
        checks.require_bool("truncate", truncate)
        text_list, _ = _to_text_list(texts)
        return [
            self._encoder.encode_input(f"texts[{index}]", text, truncate)
            for index, text in enumerate(text_list)
        ]

    def embed(
        self, texts: Text | Iterable[Text], **options: Unpack[EmbedOptions]
    ) -> Vectors | list[Vectors]:
        """Return an array with one row per text, or with `pooling="none"` one array per text.

        For a single text that is not in a list, return the only element of that result.
        """
        checks.reject_unknown_options(options, EmbedOptions.__annotations__)
        pooling = self._resolve_pooling(options.get("pooling"))
        normalize = checks.require_bool("normalize", options.get("normalize", True))
        postprocess = normalize_rows if normalize else np.copy  # equal texts share one array
        text_list, is_single_text = _to_text_list(texts)
        inputs = self.tokenize(text_list, truncate=options.get("truncate", False))
        self._warn_if_truncated(inputs)
        embeddings = self._runner.compute_embeddings([item.tokens for item in inputs], pooling)
        if is_single_text:
            return postprocess(embeddings[0])
        if pooling == "none":
            return [postprocess(rows) for rows in embeddings]
        shape = len(embeddings), self._runner.embedding_size
        return postprocess(np.array(embeddings, np.float32).reshape(shape))

    def rerank(
        self, query: str, documents: Iterable[str], **options: Unpack[RerankOptions]
    ) -> list[Ranked]:
        """Return the documents in descending order of score. Ties keep their input order."""
        checks.reject_unknown_options(options, RerankOptions.__annotations__)
        truncate = checks.require_bool("truncate", options.get("truncate", False))
        if (top_n := options.get("top_n")) is not None:
            top_n = checks.require_integer("top_n", top_n, 1)
        document_list = _require_text_list("documents", documents)
        if not isinstance(query, str):
            raise checks.make_type_error("query", "a string", query)
        for index, document in enumerate(document_list):
            if not isinstance(document, str):
                raise checks.make_type_error(f"documents[{index}]", "a string", document)
        self._runner.check_open()
        self._reranker = self._reranker or Reranker(self._model, self._encoder, self._runner)
        results = self._reranker.score_documents(query, document_list, truncate)
        return sorted(results, key=lambda result: -result.score)[:top_n]

    def close(self) -> None:
        self._runner.close()

    def _resolve_pooling(self, requested: str | None) -> str:
        if requested is not None:
            choices = [name for name in POOLING_TYPES if name != "rank"]
            return checks.require_choice("pooling", requested, choices)
        key = f"{self._model.architecture}.pooling_type"
        names_by_code = {str(code): name for name, code in POOLING_TYPES.items()}
        default = names_by_code.get(self._model.metadata.get(key, ""), "none")
        if default == "rank":
            raise ArgumentError("this model is a reranker; call rerank, or pass pooling=")
        if default == "none":
            raise ArgumentError(
                f"this model has no default pooling ({key}); "
                'pass pooling="mean", "cls", "last" or "none"'
            )
        return default

    def _warn_if_truncated(self, inputs: list[Input]) -> None:
        if indexes := [index for index, item in enumerate(inputs) if item.n_dropped]:
            first = indexes[0]
            warnings.warn(
                f"{len(indexes)} of {len(inputs)} texts were truncated to {self.max_tokens} "
                f"tokens; the first is texts[{first}], with {inputs[first].n_dropped} dropped",
                TruncationWarning,
                stacklevel=4,  # the caller of Model.embed
            )


def _to_text_list(texts: Text | Iterable[Text]) -> tuple[list[Text], bool]:
    """Return `texts` as a list, and whether it was a single string or token list."""
    if isinstance(texts, str):
        return [texts], True
    items = _require_text_list("texts", texts)
    if items and isinstance(items[0], Integral):
        # The original container is validated as a token list later, unless it was consumed.
        return [items if isinstance(texts, Iterator) else cast(Text, texts)], True
    return items, False


def _require_text_list(name: str, texts: object) -> list[Any]:
    """Return the items of `texts`, rejecting containers that iterate over keys or column names."""
    if isinstance(texts, Mapping) or hasattr(texts, "columns"):
        raise checks.make_type_error(name, "a list of strings", texts)
    return checks.require_list(name, texts, "strings")


def normalize_rows(vectors: Vectors) -> Vectors:
    """Return a copy in which each nonzero row has an L2 norm of 1."""
    norms = np.linalg.norm(vectors, axis=-1, keepdims=True)
    normalized: Vectors = vectors / np.maximum(norms, np.finfo(np.float32).tiny)
    return normalized
