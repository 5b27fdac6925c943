"""Remote sources: Hugging Face repositories and URLs."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Self
from urllib.parse import urlsplit, urlunsplit

from llama_cffi import checks
from llama_cffi.errors import ArgumentError
from llama_cffi.sources.shards import list_shard_names

_HUB_NAME_PATTERN = re.compile(
    r"hf:([^@:]*)(?:@([^:]+))?(?::(mmproj|mtp|eagle3|dflash)(?=:|$))?(?::(.+))?", re.IGNORECASE
)
_SIDECAR_KINDS = ("mtp", "eagle3", "dflash")
_REPO_ID_PATTERN = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class HuggingFace:
    """A model in a Hugging Face repository. `file` takes precedence over `quant`.

    `sidecar` selects a draft sidecar instead of the model: "mtp", "eagle3" or "dflash".
    """

    repo: str
    quant: str | None = None
    _: KW_ONLY
    file: str | None = None
    revision: str = "main"
    projector: bool = False
    sidecar: str | None = None
    token: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for name in ("repo", "revision"):
            checks.encode_c_string(name, getattr(self, name))
        for name in ("quant", "file"):
            if getattr(self, name) is not None:
                checks.encode_c_string(name, getattr(self, name))
        checks.require_bool("projector", self.projector)
        if self.sidecar is not None and (self.projector or self.sidecar not in _SIDECAR_KINDS):
            raise ArgumentError(
                f"sidecar must be one of {', '.join(_SIDECAR_KINDS)}, and None for a projector, "
                f"not {self.sidecar!r}"
            )
        if self.token is not None:
            _check_header("token", self.token)
        if not _REPO_ID_PATTERN.fullmatch(self.repo):
            raise ArgumentError(f"repo must have the form owner/name, not {self.repo!r}")
        if {"", ".", ".."} & set(self.revision.split("/")):
            raise ArgumentError(f"revision={self.revision!r} is not a branch, tag or commit")

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (match := _HUB_NAME_PATTERN.fullmatch(text)):
            raise ArgumentError(f"{text!r} does not match hf:owner/repo[@revision][:QUANT|:FILE]")
        repo, revision, role, selector = match.groups()
        file = selector if selector and selector.lower().endswith(".gguf") else None
        quant = None if file else selector
        source = cls(repo, quant, file=file, revision=revision or "main")
        if role and role.lower() != "mmproj":
            return replace(source, sidecar=role.lower())
        return replace(source, projector=bool(role))

    @property
    def name(self) -> str:
        revision = "" if self.revision == "main" else f"@{self.revision}"
        role = "mmproj" if self.projector else self.sidecar
        selector = [self.file] if self.file else [role, (self.quant or "").upper()]
        return ":".join(["hf", self.repo + revision, *filter(None, selector)])

    @property
    def identity(self) -> str:
        return self.name


@dataclass(frozen=True, repr=False)
class Url:
    """The URL of a model file or of any of its shards. `sha256` takes one hash per shard."""

    url: str
    _: KW_ONLY
    sha256: str | Sequence[str] | None = None
    headers: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        checks.encode_c_string("url", self.url)
        try:
            parts = urlsplit(self.url)
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        if (
            not is_valid or not self.url.isprintable()
        ):  # The message omits it: it may contain a token.
            raise ArgumentError("url must be a valid http:// or https:// URL")
        if not isinstance(self.headers, Mapping):
            raise checks.make_type_error("headers", "a mapping", self.headers)
        for name, value in self.headers.items():
            if not re.fullmatch(
                rb"[\w!#$%&'*+.^`|~-]+", checks.encode_c_string("a header name", name)
            ):
                raise ArgumentError("a header name must be an HTTP token, without spaces or colons")
            _check_header(f"the header {name}", value)
        if self.sha256 is not None and len(self.hashes) != len(self.shards):
            raise ArgumentError(
                f"sha256 has {len(self.hashes)} hashes, but the model has {len(self.shards)} shards"
            )

    @property
    def hashes(self) -> list[str]:
        values = [self.sha256] if isinstance(self.sha256, str) else self.sha256 or ()
        hashes = checks.require_list("sha256", values, "hashes")
        if not all(
            re.fullmatch(rb"[\da-fA-F]{64}", checks.encode_c_string("sha256", h)) for h in hashes
        ):
            raise ArgumentError("each sha256 value must be 64 hexadecimal digits")
        return [value.lower() for value in hashes]

    @property
    def shards(self) -> list[str]:
        parts = urlsplit(self.url)._replace(fragment="")
        return [urlunsplit(parts._replace(path=path)) for path in list_shard_names(parts.path)]

    @property
    def name(self) -> str:
        return redact_url(self.shards[0])

    @property
    def identity(self) -> str:
        """The cache key, stored only as a hash. The query may select the model."""
        return f"{self.name}?{urlsplit(self.url).query}"

    def __repr__(self) -> str:
        return f"Url({self.name!r})"


type Remote = HuggingFace | Url


def redact_url(url: str) -> str:
    parts = urlsplit(url)
    return urlunsplit((parts.scheme, parts.netloc.rpartition("@")[2], parts.path, "", ""))


def _check_header(name: str, value: str) -> None:
    """Validate a header value here, because the HTTP client's error message would include it."""
    if not re.fullmatch(rb"[!-~]+([ \t]+[!-~]+)*", checks.encode_c_string(name, value)):
        raise ArgumentError(
            f"{name} must be one line of ASCII text, without surrounding whitespace"
        )


DEFAULT_MODEL = HuggingFace("HuggingFaceTB/SmolLM2-360M-Instruct")


def parse_remote(source: object, *, projector: bool = False) -> Remote | None:
    """Return `source` as a remote source, or None if it is local."""
    if source is None:
        return DEFAULT_MODEL
    if isinstance(source, str):
        if source.lower().startswith(("http://", "https://")):
            return Url(source)
        if source.startswith("hf:"):
            source = HuggingFace.parse(source)
    if isinstance(source, HuggingFace) and projector:
        return replace(source, projector=True)
    return source if isinstance(source, HuggingFace | Url) else None
