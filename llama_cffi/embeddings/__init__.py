"""Text embeddings, and reranking of documents against a query."""

from llama_cffi.embeddings.embedder import Embedder, EmbedOptions, RerankOptions
from llama_cffi.embeddings.inputs import Input, Text, TextTooLongError, TruncationWarning
from llama_cffi.embeddings.ranking import Ranked
from llama_cffi.embeddings.runner import Vectors

__all__ = [
    "EmbedOptions",
    "Embedder",
    "Input",
    "Ranked",
    "RerankOptions",
    "Text",
    "TextTooLongError",
    "TruncationWarning",
    "Vectors",
]
