"""Multimodal input: a projector converts images and audio to prompt chunks."""

from llama_cffi.media.chunk import MediaChunk
from llama_cffi.media.files import Media
from llama_cffi.media.projector import Modality, Projector

__all__ = ["Media", "MediaChunk", "Modality", "Projector"]
