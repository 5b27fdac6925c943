"""The sampled model hash that version 1 saved sequences and batch outputs store.

It misses changes between the samples, so new data uses the content hash of `identity.py`.
"""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

# These constants are part of the version 1 formats.
_SAMPLE_COUNT = 1024
_SAMPLE_SIZE = 2048


def fingerprint_file(path: Path) -> str:
    """Hash the file's size and evenly spaced samples. Files up to 2 MiB are hashed fully."""
    with path.open("rb", buffering=0) as file:

        def read(start: int, stop: int) -> bytes:
            file.seek(start)
            return file.read(stop - start)

        size = file.seek(0, 2)
        return hash_samples(size, (read(*span) for span in iter_sample_ranges(size, 0, size)))


def iter_sample_ranges(size: int, start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Yield the sampled byte ranges between `start` and `stop`, for a file of `size` bytes."""
    step = max(_SAMPLE_SIZE, size // _SAMPLE_COUNT)
    for offset in range(start - start % step, stop, step):
        if offset + _SAMPLE_SIZE > start:
            yield max(offset, start), min(offset + _SAMPLE_SIZE, stop)


def hash_samples(size: int, samples: Iterable[bytes]) -> str:
    digest = hashlib.sha256(size.to_bytes(8, "little"))
    for sample in samples:
        digest.update(sample)
    return digest.hexdigest()


def combine_shard_hashes(shards: list[str]) -> str:
    return shards[0] if len(shards) == 1 else hashlib.sha256("".join(shards).encode()).hexdigest()
