"""Recognizes a draft sidecar from its GGUF headers."""

from llama_cffi.sources.files import ModelFiles
from llama_cffi.sources.header import read_header

SIDECAR_ARCHITECTURES = ("eagle3", "dflash", "gemma4-assistant")


def detect_sidecar_kind(files: ModelFiles) -> str | None:
    """Return "mtp" or one of `SIDECAR_ARCHITECTURES`, or None for a model that runs by itself."""
    headers = [read_header(shard) for shard in files.shards]
    architecture = str(headers[0].metadata.get("general.architecture"))
    if architecture in SIDECAR_ARCHITECTURES:
        return architecture
    names = [tensor.name for header in headers for tensor in header.tensors]
    has_first_layer = any(name.startswith("blk.0.") for name in names)
    return "mtp" if any(".nextn." in name for name in names) and not has_first_layer else None
