"""The protocol of Hugging Face's Text Generation Inference."""

from llama_cffi.server.tgi.routes import protocol

__all__ = ["protocol"]
