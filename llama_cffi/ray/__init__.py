"""Multi-node inference with Ray Data and Ray Serve. It requires the `ray` extra."""

from llama_cffi.errors import LibraryError

try:
    from llama_cffi.ray.data import Chat, Embed, Generate
    from llama_cffi.ray.serve import application
except ModuleNotFoundError as error:
    raise LibraryError(
        f"llama_cffi.ray needs {error.name}; in llama-cffi's clone, run: pip install '.[ray]'"
    ) from None

__all__ = ["Chat", "Embed", "Generate", "application"]
