"""The flags that map to a model's `LoadOptions`."""

import re
from collections.abc import Callable, Mapping
from typing import Any, cast

import click

from llama_cffi.options import CACHE_TYPES, LoadOptions


def _parse_cpu_experts(text: str) -> bool | int:
    return True if text == "all" else int(click.INT(text))


def _parse_tensor_split(text: str) -> list[float]:
    return list(map(click.FLOAT, text.split(",")))


def _parse_byte_count(text: str) -> int:
    if not (match := re.fullmatch(r"([0-9]+)(?:([KMGT])(?:iB)?)?", text, re.IGNORECASE | re.ASCII)):
        raise ValueError(f"{text!r} is not a number of bytes, such as 4096, 512MiB or 8GiB")
    return int(match[1]) << 10 * " KMGT".index((match[2] or " ").upper())


_BYTE_COUNT = {"type": _parse_byte_count, "metavar": "SIZE"}
_CACHE_TYPE = {"type": click.Choice(CACHE_TYPES), "metavar": "TYPE"}
_FLAGS: dict[str, tuple[str, dict[str, Any]]] = {
    "n_ctx": ("Context length of one request. Default: the trained length.", {"type": int}),
    "kv_cache_tokens": (
        "KV cache size for all requests. Default: --n-ctx, or else it grows on demand.",
        {"type": int},
    ),
    "prefix_cache_bytes": (
        "Host memory for evicted prefixes. Default: a quarter of what is free, at most 8GiB.",
        _BYTE_COUNT,
    ),
    "prefix_cache_directory": (
        "Also keep prefixes on disk here, across restarts.",
        {"type": click.Path(file_okay=False)},
    ),
    "prefix_cache_directory_bytes": ("That directory's size limit. Default: 16GiB.", _BYTE_COUNT),
    "threads": ("Default: one per core.", {"type": int}),
    "micro_batch_size": ("Maximum tokens per forward pass.", {"type": int}),
    "cache_type_k": ("KV cache key type, such as q8_0. Default: f16.", _CACHE_TYPE),
    "cache_type_v": ("KV cache value type. Default: f16.", _CACHE_TYPE),
    "devices": (
        "A device that `info` lists. May be repeated. Default: every GPU.",
        {"multiple": True, "metavar": "NAME"},
    ),
    "rpc": (
        "An rpc-server to offload layers to. May be repeated.",
        {"multiple": True, "metavar": "HOST:PORT"},
    ),
    "gpu_layers": ("Number of layers to offload. Default, or -1: as many as fit.", {"type": int}),
    "tensor_split": (
        "Proportion of the offloaded layers for each device.",
        {"type": _parse_tensor_split, "metavar": "N,N..."},
    ),
    "cpu_experts": (
        "Keep the experts of all layers, or of the first N, on the CPU.",
        {"type": _parse_cpu_experts, "metavar": "all|N"},
    ),
    "mmproj_device": ("The projector's device. Default: the model's first.", {"metavar": "NAME"}),
}
LOAD_FLAGS = tuple(_FLAGS)


def add_load_options[F: Callable[..., Any]](command: F) -> F:
    """Add an option for each name in `LOAD_FLAGS`."""
    for name, (help_text, settings) in reversed(_FLAGS.items()):
        flag = "--device" if name == "devices" else f"--{name.replace('_', '-')}"
        command = click.option(flag, name, help=help_text, **settings)(command)
    return command


def get_load_options(flags: Mapping[str, Any]) -> LoadOptions:
    return cast(
        LoadOptions, {name: flags[name] for name in _FLAGS if flags[name] not in (None, ())}
    )
