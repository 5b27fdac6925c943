"""Reranking: encoding of query-document pairs, and conversion of outputs to scores."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from llama_cffi._native import ffi, lib
from llama_cffi._native.model import NativeModel
from llama_cffi.embeddings.inputs import InputEncoder, TextTooLongError, Tokens
from llama_cffi.embeddings.runner import EmbeddingRunner, Vectors
from llama_cffi.embeddings.tensors import EmbeddingTable
from llama_cffi.errors import ArgumentError
from llama_cffi.sources import TensorInfo
from llama_cffi.sources.stored_tensors import StoredTensors

# llama.cpp applies the softmax itself for these architectures.
_SOFTMAX_ARCHITECTURES = ("qwen3", "qwen3vl")


@dataclass(frozen=True)
class Ranked:
    """A document with its score and its index in `documents`."""

    index: int
    score: float
    document: str
    n_tokens: int  # of the query-document pair, after truncation
    n_dropped: int  # tokens that `truncate` removed from the end of the document


class Reranker:
    """Scores query-document pairs with a cross-encoder."""

    def __init__(self, model: NativeModel, encoder: InputEncoder, runner: EmbeddingRunner) -> None:
        self._architecture = model.architecture
        self._encoder = encoder
        self._runner = runner
        self._template = model.metadata.get("tokenizer.chat_template.rerank")
        tensors = model.stored_tensors.infos
        is_bert = model.architecture == "bert" and encoder.tokenizer.kind == "wordpiece"
        if reason := self._find_unsupported_reason(model, tensors, is_bert):
            raise ArgumentError(f"{model.name} cannot rerank: {reason}")
        token_types = tensors.get("token_types.weight")
        has_segments = is_bert and token_types and token_types.n_rows > 1
        self._segments = _SegmentEmbeddings(model.stored_tensors) if has_segments else None

    def score_documents(self, query: str, documents: list[str], truncate: bool) -> list[Ranked]:
        """Return one result per document, in the order of `documents`."""
        prefix, suffix = self._encode_prefix_and_suffix(query)
        max_tokens = self._encoder.max_tokens
        if (min_tokens := len(prefix) + len(suffix) + 1) > max_tokens:
            raise TextTooLongError(min_tokens, max_tokens, "the query with a one-token document")
        pairs = []
        for index, document in enumerate(documents):
            if self._template:  # in one call, because a token may span a placeholder's boundary
                tokens = self._encode_template(self._template, query, document)
            else:
                tokens = prefix + self._encoder.encode_plain_text(document) + suffix
            name = f"documents[{index}] with the query"
            pairs.append(self._encoder.enforce_max_tokens(name, tokens, suffix, truncate))
        lookup = partial(self._segments.embed_pair, len(prefix)) if self._segments else None
        outputs = self._runner.compute_embeddings([pair.tokens for pair in pairs], "rank", lookup)
        scores = map(self._compute_score, outputs)
        return [
            Ranked(index, score, documents[index], len(pair.tokens), pair.n_dropped)
            for index, (pair, score) in enumerate(zip(pairs, scores, strict=True))
        ]

    def _encode_prefix_and_suffix(self, query: str) -> tuple[list[int], list[int]]:
        """Return the tokens of a pair that come before the document, and those after it."""
        if self._template:
            before, _, after = self._template.rpartition("{document}")
            return self._encode_template(before, query), self._encode_template(after, query)
        encoder = self._encoder
        prefix = [*encoder.prefix_tokens, *encoder.encode_plain_text(query), *encoder.suffix_tokens]
        with encoder.tokenizer.raw() as vocab:
            # In WordPiece the suffix token is the separator. RoBERTa adds a separator after it.
            if encoder.tokenizer.kind != "wordpiece" and lib.llama_vocab_get_add_sep(vocab):
                separator = lib.llama_vocab_sep(vocab)
                prefix += [separator] if separator >= 0 else encoder.suffix_tokens
        return prefix, encoder.suffix_tokens

    def _encode_template(self, template: str, query: str, document: str = "") -> list[int]:
        """Tokenize the filled template, parsing special tokens only in the template's own text."""
        values = {"{query}": query, "{document}": document}
        parts = re.split(r"(\{query\}|\{document\})", template)
        return self._encoder.tokenizer.encode_parts(
            [(values.get(part, part), part not in values) for part in parts]
        )

    def _compute_score(self, output: Vectors) -> float:
        if len(output) == 1 or self._architecture in _SOFTMAX_ARCHITECTURES:
            return float(output[0])
        yes_logit, no_logit = output
        return float(np.exp(yes_logit - np.logaddexp(yes_logit, no_logit)))

    def _find_unsupported_reason(
        self, model: NativeModel, tensors: Mapping[str, TensorInfo], is_bert: bool
    ) -> str | None:
        head = tensors.get("cls.output.weight") or tensors.get("cls.weight")
        if not head or head.n_rows != self._runner.label_count:
            return "it has no ranking head"
        if is_bert and "cls.weight" not in tensors:
            return (
                "the converter dropped the pooler (cls.weight), so scores would be invalid; "
                "rename bert.pooler.dense to classifier.dense in the checkpoint and convert again"
            )
        if head.n_rows > 1:
            with model.handle.borrow() as pointer:
                names = (lib.llama_model_cls_label(pointer, i) for i in range(head.n_rows))
                labels = [ffi.string(name).decode(errors="replace") for name in names]
            if labels != ["yes", "no"]:
                return f"it is a classifier with the labels {', '.join(labels)}"
        if self._template and not all(f in self._template for f in ("{query}", "{document}")):
            return "its rerank template lacks {query} or {document}"
        if not (self._template or self._encoder.suffix_tokens):
            return "it has neither a rerank template nor a separator token"
        return None


class _SegmentEmbeddings:
    """Builds BERT input embeddings in which the document's tokens have token type 1.

    llama.cpp adds the type 0 embedding to every token, so this adds the difference to type 1.
    """

    def __init__(self, tensors: StoredTensors) -> None:
        self._token_embeddings = EmbeddingTable(tensors, "token_embd.weight")
        query_type, document_type = EmbeddingTable(tensors, "token_types.weight")[[0, 1]]
        self._type_difference = document_type - query_type

    def embed_pair(self, document_start: int, tokens: Tokens) -> Vectors:
        rows = self._token_embeddings[list(tokens)]
        rows[document_start:] += self._type_difference
        return rows
