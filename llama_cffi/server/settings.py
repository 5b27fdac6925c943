"""Server configuration."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from llama_cffi import checks
from llama_cffi.errors import ArgumentError
from llama_cffi.options import LoadOptions, validate_options

# "*", a name, or an IP address. Any other entry could never equal the name in a Host header.
_ALLOWED_HOST = re.compile(r"\*|[\w.-]+|\[?[0-9a-fA-F]*:[0-9a-fA-F]*:[\w:.%]*\]?")
# As browsers send it in an Origin header: no path, and no trailing slash.
_ALLOWED_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://([a-z0-9_.-]+|\[[0-9a-f:]+\])(:[0-9]+)?")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Server configuration. Without `models` and `default_model`, the default model is served."""

    models: str | os.PathLike[str] | None = None  # a directory of GGUF files
    default_model: str | os.PathLike[str] | None = None  # a name in that directory, or a path
    www: str | os.PathLike[str] | None = None  # static files that replace the playground
    load_options: LoadOptions = field(default_factory=LoadOptions)  # for every model
    model_options: Mapping[str, LoadOptions] = field(default_factory=dict)  # by model name
    aliases: Mapping[str, str] = field(default_factory=dict)  # alias to model name
    memory_budget: int | None = None  # bytes of host memory for all loaded models

    api_key: str | Sequence[str] | None = field(default=None, repr=False)  # one key or several
    allow_unauthenticated: bool = False  # accept remote clients without an API key
    allowed_hosts: Sequence[str] = ()  # `Host` names, besides localhost and IP addresses
    allowed_origins: Sequence[str] = ()  # web pages that may call the server from a browser

    allow_embedding_token_ids: bool = False  # accept token ids as `input` of /v1/embeddings

    max_requests: int = 256  # running or queued sequences
    max_body_bytes: int = 32 * 2**20
    patience: float = 30.0  # timeout in seconds for a stalled client, or for free memory

    def __post_init__(self) -> None:
        for name in ("models", "www"):
            if (directory := getattr(self, name)) is not None and not Path(directory).is_dir():
                raise ArgumentError(f"{name} must be an existing directory, not {str(directory)!r}")
        validate_options(self.load_options, LoadOptions)
        self._validate_model_settings()
        if self.memory_budget is not None:
            checks.require_integer("memory_budget", self.memory_budget, 1, 2**63)
        if self.api_key is not None:
            # Stored as plain values, since reading an iterator once would leave the server open.
            object.__setattr__(self, "api_key", _validate_api_keys(self.api_key))
        checks.require_bool("allow_unauthenticated", self.allow_unauthenticated)
        checks.require_bool("allow_embedding_token_ids", self.allow_embedding_token_ids)
        for host in checks.require_list("allowed_hosts", self.allowed_hosts, "names"):
            if not (isinstance(host, str) and _ALLOWED_HOST.fullmatch(host)):
                raise ArgumentError(
                    f'each of allowed_hosts must be "*" or a host name without a scheme, port or '
                    f"wildcard, not {host!r}"
                )
        self._validate_origins()
        checks.require_integer("max_requests", self.max_requests, 1)
        checks.require_integer("max_body_bytes", self.max_body_bytes, 1)
        checks.require_positive("patience", self.patience)

    @property
    def api_keys(self) -> tuple[str, ...]:
        return (self.api_key,) if isinstance(self.api_key, str) else tuple(self.api_key or ())

    @property
    def may_be_exposed(self) -> bool:
        return bool(self.api_key or self.allow_unauthenticated)

    def _validate_model_settings(self) -> None:
        for setting, value_type in (("model_options", Mapping), ("aliases", str)):
            if not isinstance(mapping := getattr(self, setting), Mapping):
                raise checks.make_type_error(setting, "a mapping", mapping)
            for name, value in mapping.items():
                checks.encode_c_string(f"each key of {setting}", name)
                if not isinstance(value, value_type):
                    expected = f"a {value_type.__name__.lower()}"
                    raise checks.make_type_error(f"{setting}[{name!r}]", expected, value)
        for options in self.model_options.values():
            validate_options(options, LoadOptions)

    def _validate_origins(self) -> None:
        origins = tuple(checks.require_list("allowed_origins", self.allowed_origins, "origins"))
        object.__setattr__(self, "allowed_origins", origins)
        for origin in origins:
            if not (isinstance(origin, str) and _ALLOWED_ORIGIN.fullmatch(origin)):
                raise ArgumentError(
                    'each of allowed_origins must be "*" or a lower-case origin without a path, '
                    f'such as "http://localhost:3000", not {origin!r}'
                )
        if "*" in origins and not self.may_be_exposed:
            raise ArgumentError(
                'the origin "*" lets every website use the server; '
                "pass --api-key or --allow-unauthenticated"
            )


def _validate_api_keys(value: str | Sequence[str]) -> str | tuple[str, ...]:
    """Return the key or keys without surrounding whitespace, which no header can carry."""
    items = [value] if isinstance(value, str) else checks.require_list("api_key", value, "keys")
    keys = tuple(checks.encode_c_string("api_key", item).decode().strip() for item in items)
    if not (keys and all(keys)):
        raise ArgumentError("api_key is empty")
    return keys[0] if isinstance(value, str) else keys
