"""Reads a loaded model's GGUF metadata, and passes metadata overrides to llama.cpp."""

import re
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType

from llama_cffi._native import Pointer, ffi, lib
from llama_cffi.errors import ArgumentError
from llama_cffi.options import MetadataValue


def read_metadata(model: Pointer, overrides: Mapping[str, MetadataValue]) -> Mapping[str, str]:
    """Return the scalar metadata as strings, sorted by key and with `overrides` applied."""
    metadata = {}
    for index in range(lib.llama_model_meta_count(model)):
        key = read_c_string(lib.llama_model_meta_key_by_index, model, index)
        metadata[key] = read_c_string(lib.llama_model_meta_val_str_by_index, model, index)
    for key, value in overrides.items():
        metadata[key] = str(value).lower() if isinstance(value, bool) else str(value)
    return MappingProxyType(dict(sorted(metadata.items())))


def read_c_string(getter: Callable[..., int], *arguments: object) -> str:
    """Return the string from `getter(*arguments, buffer, size)`, which behaves like snprintf."""
    size = getter(*arguments, ffi.new("char[1]"), 1) + 1
    buffer = ffi.new("char[]", size)
    getter(*arguments, buffer, size)
    text: bytes = ffi.string(buffer)
    return text.decode(errors="replace")


def build_override_array(overrides: Mapping[str, MetadataValue]) -> Pointer:
    """Return a llama_model_kv_override array, terminated by an entry with an empty key."""
    array = ffi.new("struct llama_model_kv_override[]", len(overrides) + 1)
    for entry, (key, value) in zip(array, overrides.items(), strict=False):
        entry.key = key.encode()
        if isinstance(value, bool):
            entry.tag, entry.val_bool = lib.LLAMA_KV_OVERRIDE_TYPE_BOOL, value
        elif isinstance(value, int):
            entry.tag, entry.val_i64 = lib.LLAMA_KV_OVERRIDE_TYPE_INT, value
        elif isinstance(value, float):
            entry.tag, entry.val_f64 = lib.LLAMA_KV_OVERRIDE_TYPE_FLOAT, value
        else:
            entry.tag, entry.val_str = lib.LLAMA_KV_OVERRIDE_TYPE_STR, value.encode()
    return array


def check_overrides_applied(
    overrides: Mapping[str, MetadataValue], log_lines: Sequence[str]
) -> None:
    """Raise for an override with a wrong key or type, which llama.cpp reports only in its log."""
    log_text = "\n".join(log_lines)
    if match := re.search(r"Bad metadata override type for key (.*)", log_text):
        raise ArgumentError(f"metadata_overrides has the wrong type for {match[1]}")
    applied_keys = re.findall(r"Using metadata override \(.*?\) '(.*?)' = ", log_text)
    for key in overrides:
        if key not in applied_keys and key not in _list_sampling_keys():
            raise ArgumentError(f"metadata_overrides has {key!r}, which this model does not read")


def _list_sampling_keys() -> list[str]:
    """Return the general.sampling.* keys, which Python reads instead of llama.cpp."""
    names = ffi.typeof("enum llama_model_meta_key").elements
    return [ffi.string(lib.llama_model_meta_key_str(key)).decode() for key in names]
