"""The root directory for downloads, builds and converted models."""

import os
from pathlib import Path

import platformdirs


def get_cache_directory() -> Path:
    """Return `LLAMA_CFFI_CACHE` or the platform's cache directory, which may not exist yet."""
    configured = os.environ.get("LLAMA_CFFI_CACHE")
    if configured:
        return Path(configured).expanduser().absolute()
    return platformdirs.user_cache_path("llama-cffi", appauthor=False)
