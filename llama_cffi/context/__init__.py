"""Manual control: sequences of tokens, their logits, and the KV cache that they share."""

from llama_cffi.context.context import Context, Sequence

__all__ = ["Context", "Sequence"]
