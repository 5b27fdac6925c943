"""The format of a saved sequence.

It is the magic, the version and the header's size (little-endian uint32), a JSON header, the last
logits (little-endian float32), llama.cpp's state, and a SHA-256 of all that. Version 2 identifies
the model and the adapters by content hash, and version 1 by a sampled fingerprint.
"""

import hashlib
import json
import os
import struct
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from llama_cffi import checks
from llama_cffi._native.context import NativeContext
from llama_cffi._native.model import NativeModel
from llama_cffi.adapters import AdapterSet
from llama_cffi.atomic_files import write_atomically
from llama_cffi.errors import StateError
from llama_cffi.kv_cache.sequence import SequenceState
from llama_cffi.sampling import Logits

_MAGIC = b"LLAMASEQ"
_VERSION = 2
_PRELUDE = struct.Struct("<8sII")
_DIGEST_SIZE = hashlib.sha256().digest_size
_HEADER_FIELDS = ("model", "adapters", "layout", "tokens", "source", "shifted_from")


@dataclass(frozen=True)
class SavedSequence:
    model: str
    adapters: list[str]
    layout: dict[str, Any]  # only a context with the same layout can use `cells`
    tokens: list[int]
    source: list[int]  # the encoder's input
    shifted_from: int | None
    logits: Logits
    cells: memoryview
    version: int

    @classmethod
    def from_sequence(
        cls, sequence: SequenceState, logits: Logits | None, native: NativeContext
    ) -> Self:
        return cls(
            model=native.model.content_hash,
            adapters=sequence.adapters.content_hashes,
            layout=native.describe_cache_layout(),
            tokens=sequence.tokens.copy(),
            source=list(sequence.encoder_tokens),
            shifted_from=sequence.shifted_from,
            logits=np.empty(0, np.float32) if logits is None else logits,
            cells=native.export_state(sequence.allocated_seq_id),
            version=_VERSION,
        )

    @classmethod
    def from_bytes(cls, data: memoryview) -> Self:
        _check_magic(data)
        body, digest = data[:-_DIGEST_SIZE], data[-_DIGEST_SIZE:]
        if len(body) < _PRELUDE.size or hashlib.sha256(body).digest() != digest:
            raise StateError("the saved sequence is truncated or corrupt: its checksum is wrong")
        _, version, header_size = _PRELUDE.unpack_from(body)
        if not 1 <= version <= _VERSION:
            raise StateError(
                f"the saved sequence has format version {version}, and this llama-cffi reads "
                f"versions 1 to {_VERSION}; upgrade it"
            )
        offset = _PRELUDE.size + header_size
        try:
            fields = json.loads(bytes(body[_PRELUDE.size : offset]))
            logits = np.frombuffer(body, "<f4", fields.pop("n_logits"), offset).astype(np.float32)
            cells = body[offset + logits.nbytes :]
            return cls(**fields, logits=logits, cells=cells, version=version)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise StateError(f"the saved sequence has a malformed header: {error}") from None

    def serialize(self) -> list[bytes | memoryview]:
        """Return the encoded state in several buffers, so that the cells are not copied."""
        fields = {name: getattr(self, name) for name in _HEADER_FIELDS}
        header = json.dumps({**fields, "n_logits": len(self.logits)}).encode()
        prelude = _PRELUDE.pack(_MAGIC, self.version, len(header))
        buffers: list[bytes | memoryview] = [prelude, header, self.logits.astype("<f4").tobytes()]
        buffers.append(self.cells)
        digest = hashlib.sha256()
        for buffer in buffers:
            digest.update(buffer)
        return [*buffers, digest.digest()]

    def check_model(self, model: NativeModel) -> None:
        if self.model != (model.legacy_fingerprint if self.version == 1 else model.content_hash):
            raise StateError("the saved sequence belongs to another model")

    def check_adapters(self, adapters: AdapterSet) -> None:
        expected = adapters.legacy_fingerprints if self.version == 1 else adapters.content_hashes
        if self.adapters != expected:
            raise StateError("the sequence was saved with other adapters or scales; pass the same")


def read_saved_sequence(
    source: bytes | bytearray | memoryview | str | os.PathLike[str],
) -> SavedSequence:
    if isinstance(source, bytes | bytearray | memoryview):
        return SavedSequence.from_bytes(memoryview(source).cast("B"))
    path = checks.require_path("the path of a saved sequence", source)
    try:
        with path.open("rb") as file:
            _check_magic(file.peek(len(_MAGIC)))  # before reading what may be a whole model
            return SavedSequence.from_bytes(memoryview(file.read()))
    except OSError as error:
        raise StateError(f"cannot read {path}: {error.strerror}") from error


def write_saved_sequence(saved: SavedSequence, target: str | os.PathLike[str]) -> None:
    """Write the file atomically, readable only by its owner."""
    path = checks.require_path("the path of a saved sequence", target)
    try:
        write_atomically(path, saved.serialize(), private=True)
    except OSError as error:
        raise StateError(f"cannot write {path}: {error.strerror}") from error


def _check_magic(data: bytes | memoryview) -> None:
    if data[: len(_MAGIC)] != _MAGIC:
        raise StateError("this is not a sequence that llama-cffi saved")
