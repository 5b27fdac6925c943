"""The options for loading a model and for creating a context. None always means the default."""

import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypedDict, cast

from llama_cffi import checks
from llama_cffi.errors import ArgumentError
from llama_cffi.sources import Source

CACHE_TYPES = ("f32", "f16", "bf16", "f8_e4m3", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")
MAX_PARALLEL = 256
MAX_THREADS = 512
MAX_N_CTX = 2**24
MAX_LAYERS = 1024
MAX_DEVICES = 15  # llama.cpp schedules 16 backends, and the CPU is always one

type MetadataValue = bool | int | float | str
type DraftFunction = Callable[[list[int], int], Sequence[int]]


@dataclass(frozen=True)
class ContextShift:
    """When a sequence fills the context, `discard` tokens after its first `keep` are dropped.

    By default that is half of those that follow.
    """

    keep: int = 4
    discard: int | None = None

    def __post_init__(self) -> None:
        checks.require_integer("keep", self.keep)
        if self.discard is not None:
            checks.require_integer("discard", self.discard, 1)

    def span(self, n_ctx: int) -> tuple[int, int]:
        """Return the start and stop indexes of the range to drop."""
        stop = self.keep + (self.discard or max(1, (n_ctx - self.keep) // 2))
        if stop >= n_ctx:
            raise ArgumentError(
                f"context_shift cannot keep {self.keep} tokens and discard {stop - self.keep} "
                f"in a context of {n_ctx}"
            )
        return self.keep, stop


class ContextOptions(TypedDict, total=False):
    """The options of `Model.context`. Each defaults to the model's, except `parallel`."""

    n_ctx: int | None
    threads: int | None
    parallel: int | None
    batch_size: int | None
    micro_batch_size: int | None
    cache_type_k: str | None
    cache_type_v: str | None
    flash_attention: bool | None
    rope_scaling: Literal["none", "linear", "yarn", "longrope"] | None
    rope_freq_base: float | None
    rope_freq_scale: float | None
    yarn_ext_factor: float | None
    yarn_attn_factor: float | None
    yarn_beta_fast: float | None
    yarn_beta_slow: float | None
    yarn_orig_ctx: int | None


class LoadOptions(ContextOptions, total=False):
    """The options of `Model`."""

    kv_cache_tokens: int | None
    prefix_cache_bytes: int | None
    prefix_cache_directory: str | os.PathLike[str] | None
    prefix_cache_directory_bytes: int | None
    devices: Sequence[str] | None
    rpc: Sequence[str] | None
    gpu_layers: int | None
    cpu_experts: bool | int | None
    split_mode: Literal["none", "layer", "row", "tensor"] | None
    main_gpu: int | None
    tensor_split: Sequence[float] | None
    mmap: bool | None
    mlock: bool | None
    repack: bool | None
    metadata_overrides: Mapping[str, MetadataValue] | None
    context_shift: ContextShift | bool | None
    progress: Callable[[float], object] | None
    chat_template: str | None
    mmproj: Source | None
    mmproj_device: str | None
    image_min_tokens: int | None
    image_max_tokens: int | None
    draft: bool | Source | DraftFunction | None
    draft_devices: Sequence[str] | None


def validate_options(options: Mapping[str, Any], option_type: type[ContextOptions]) -> LoadOptions:
    """Validate `options`, and return those that are not None."""
    checks.reject_unknown_options(options, option_type.__annotations__)
    valid = {name: _VALIDATORS[name](name, v) for name, v in options.items() if v is not None}
    return cast(LoadOptions, valid)


def _require_shares(name: str, value: Any) -> list[float]:
    shares = [
        checks.require_number(name, share, 0)
        for share in checks.require_list(name, value, "numbers")
    ]
    if not any(shares):
        raise ArgumentError(f"{name} needs a share above 0")
    return shares


def _require_names(name: str, value: Any, description: str = "device names") -> list[str]:
    names = [
        _require_text(f"each of {name}", item)
        for item in checks.require_list(name, value, description)
    ]
    if len(names) > MAX_DEVICES:
        raise ArgumentError(f"{name} takes at most {MAX_DEVICES} {description}, not {len(names)}")
    if len({item.lower() for item in names}) < len(names):
        raise ArgumentError(f"{name} has the same entry twice: {names}")
    return names


def _require_addresses(name: str, value: Any) -> list[str]:
    addresses = _require_names(name, value, "addresses")
    for address in addresses:
        parts = re.fullmatch(r"[\w.-]+:(\d{1,5})", address, re.ASCII)
        if not parts or not 0 < int(parts[1]) < 2**16:
            raise ArgumentError(
                f'{name} takes a host name or IPv4 address and a port, as in "10.0.0.2:50052", '
                f"not {address!r}"
            )
    return addresses


def _require_bool_or_layer_count(name: str, value: Any) -> bool | int:
    return value if isinstance(value, bool) else checks.require_integer(name, value, 0, MAX_LAYERS)


def _require_overrides(name: str, value: Any) -> dict[str, MetadataValue]:
    if not isinstance(value, Mapping):
        raise checks.make_type_error(name, "a mapping", value)
    for key, item in value.items():
        if not isinstance(item, bool | int | float | str):
            raise checks.make_type_error(f"{name}[{key!r}]", "a bool, int, float or str", item)
        if type(item) is int:
            checks.require_integer(f"{name}[{key!r}]", item, -(2**31), 2**32 - 1)
        texts = [key, item] if isinstance(item, str) else [key]
        if not key or any(
            len(checks.encode_c_string(f"a text in {name}", text)) > 127 for text in texts
        ):
            raise ArgumentError(f"{name} takes keys and strings of 1 to 127 bytes")
    return dict(value)


def _require_context_shift(name: str, value: Any) -> Any:
    if not isinstance(value, ContextShift | bool):
        raise checks.make_type_error(name, "True, False or a ContextShift", value)
    return value


def _require_text(name: str, value: Any) -> str:
    return checks.encode_c_string(name, value).decode()


def _defer_validation(name: str, value: Any) -> Any:
    return value


_VALIDATORS: dict[str, Callable[[str, Any], object]] = {
    "n_ctx": partial(checks.require_integer, low=2, high=MAX_N_CTX),
    "threads": partial(checks.require_integer, low=1, high=MAX_THREADS),
    "parallel": partial(checks.require_integer, low=1, high=MAX_PARALLEL),
    "batch_size": partial(checks.require_integer, low=1, high=MAX_N_CTX),
    "micro_batch_size": partial(checks.require_integer, low=1, high=MAX_N_CTX),
    "cache_type_k": partial(checks.require_choice, choices=CACHE_TYPES),
    "cache_type_v": partial(checks.require_choice, choices=CACHE_TYPES),
    "flash_attention": checks.require_bool,
    "rope_scaling": partial(checks.require_choice, choices=("none", "linear", "yarn", "longrope")),
    "rope_freq_base": checks.require_positive,
    "rope_freq_scale": checks.require_positive,
    "yarn_ext_factor": partial(checks.require_number, low=0),
    "yarn_attn_factor": checks.require_positive,
    "yarn_beta_fast": checks.require_positive,
    "yarn_beta_slow": checks.require_positive,
    "yarn_orig_ctx": partial(checks.require_integer, low=1),
    "kv_cache_tokens": partial(checks.require_integer, low=2, high=MAX_N_CTX),
    "prefix_cache_bytes": partial(checks.require_integer, high=sys.maxsize),
    "prefix_cache_directory": checks.require_path,
    "prefix_cache_directory_bytes": partial(checks.require_integer, low=1, high=sys.maxsize),
    "devices": _require_names,
    "rpc": _require_addresses,
    "gpu_layers": partial(checks.require_integer, low=-1),
    "cpu_experts": _require_bool_or_layer_count,
    "split_mode": partial(checks.require_choice, choices=("none", "layer", "row", "tensor")),
    "main_gpu": checks.require_integer,
    "tensor_split": _require_shares,
    "mmap": checks.require_bool,
    "mlock": checks.require_bool,
    "repack": checks.require_bool,
    "metadata_overrides": _require_overrides,
    "context_shift": _require_context_shift,
    "progress": checks.require_callable,
    "chat_template": _require_text,
    "mmproj": _defer_validation,
    "mmproj_device": _require_text,
    "image_min_tokens": partial(checks.require_integer, low=1, high=MAX_N_CTX),
    "image_max_tokens": partial(checks.require_integer, low=1, high=MAX_N_CTX),
    "draft": _defer_validation,
    "draft_devices": _require_names,
}
