"""The content hash covers every byte, and describes the files as they were when loaded."""

import hashlib
import io
import os
import threading

import numpy as np
import pytest

from llama_cffi import LoadError, sources
from llama_cffi.sources import hash_cache
from llama_cffi.sources.block_hasher import BlockHasher
from llama_cffi.sources.content import BLOCK_SIZE
from llama_cffi.sources.fingerprint import fingerprint_file
from llama_cffi.sources.identity import ModelIdentity, compute_content_hash
from tests.subprocesses import run_python

CONTENT = b"GGUF" + np.random.default_rng(0).bytes(5 * BLOCK_SIZE + 99)


def hash_reference(content):
    blocks = (content[start : start + 2**20] for start in range(0, len(content), 2**20))
    return hashlib.sha256(b"".join(hashlib.sha256(b).digest() for b in blocks)).hexdigest()


def hash_source(source):
    return compute_content_hash(sources.resolve(source))


def open_identity(source):
    with ModelIdentity(sources.resolve(source)) as identity:
        return identity


def overwrite_byte(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(bytes([CONTENT[offset] ^ 1]))


@pytest.fixture
def path(tmp_path, cache):
    (path := tmp_path / "model.gguf").write_bytes(CONTENT)
    os.utime(path, (1000, 1000))
    return path


@pytest.fixture
def hashed_files(monkeypatch):
    """Lists one item for each file that is hashed. Every file's hash becomes cacheable."""
    calls, finish = [], BlockHasher.finish
    monkeypatch.setattr(BlockHasher, "finish", lambda self: calls.append(self) or finish(self))
    monkeypatch.setattr(hash_cache, "_MIN_CACHED_FILE_BYTES", 0)
    monkeypatch.setattr(hash_cache, "_TIMESTAMP_RESOLUTION_NS", 0)
    return calls


def test_every_source_has_the_same_hashes(path):
    thread_count = threading.active_count()
    with path.open("rb") as file:
        identities = [open_identity(each) for each in (path, file, CONTENT, io.BytesIO(CONTENT))]
    for identity in identities:
        assert identity.content_hash == hash_reference(CONTENT)
        assert identity.legacy_fingerprint == fingerprint_file(path)
    assert threading.active_count() <= thread_count


def test_change_between_the_fingerprint_samples_changes_the_hash(path):
    before, fingerprint = hash_source(path), fingerprint_file(path)
    overwrite_byte(path, 3000)
    assert fingerprint_file(path) == fingerprint
    assert hash_source(path) != before


def test_hash_covers_every_shard(shards):
    contents = [path.read_bytes() for path in shards]
    hashes = {hash_source(shards[0]), hash_source([io.BytesIO(contents[0]), *shards[1:]])}
    assert len(hashes) == 1
    for index, content in enumerate(contents):
        changed = [*contents[:index], content[:-4] + b"more", *contents[index + 1 :]]
        hashes.add(hash_source(changed))
    assert len(hashes) == 1 + len(shards)


def test_hash_is_lazy_and_cached_until_the_file_changes(path, hashed_files):
    identity = open_identity(path)
    assert hashed_files == []
    assert identity.content_hash == hash_source(path) == hash_reference(CONTENT)
    assert len(hashed_files) == 1
    ctime = path.stat().st_ctime_ns
    overwrite_byte(path, 3000)
    os.utime(path, (1000, 1000))  # Only the ctime reveals the write.
    while path.stat().st_ctime_ns == ctime:
        os.utime(path, (1000, 1000))
    assert hash_source(path) == hash_reference(path.read_bytes())


def test_recently_written_file_is_not_cached(path, hashed_files, monkeypatch):
    monkeypatch.setattr(hash_cache, "_TIMESTAMP_RESOLUTION_NS", 10**15)
    assert hash_source(path) == hash_source(path)
    assert len(hashed_files) == 2


def test_corrupt_or_unwritable_hash_cache_is_a_miss(path, hashed_files, tmp_path, monkeypatch):
    expected = hash_source(path)
    (entry,) = tmp_path.rglob("*.hash")
    entry.write_text(expected[:-1])
    assert hash_source(path) == expected
    monkeypatch.setenv("LLAMA_CFFI_CACHE", str(path))
    assert hash_source(path) == expected


def test_hash_describes_the_loaded_file_after_it_is_replaced(path, tmp_path):
    identity, fingerprint = open_identity(path), fingerprint_file(path)
    assert identity.get_unchanged_files().path == path
    (tmp_path / "new").write_bytes(CONTENT[:-1] + b"x")
    (tmp_path / "new").replace(path)
    assert identity.get_unchanged_files() is None
    assert identity.content_hash == hash_reference(CONTENT)
    assert identity.legacy_fingerprint == fingerprint


def test_loading_a_model_hashes_nothing(load, tiny, tmp_path, hashed_files, cache):
    (path := tmp_path / "model.gguf").write_bytes(tiny().read_bytes())
    model = load(path)
    model.generate([5], max_tokens=1)
    path.unlink()
    assert hashed_files == []
    assert model._native_model.content_hash == hash_reference(tiny().read_bytes())


def test_overwriting_in_place_is_an_error(path):
    identity = open_identity(path)
    overwrite_byte(path, 3000)
    with pytest.raises(LoadError, match="has changed since it was loaded"):
        _ = identity.content_hash


def test_replacement_during_the_load_is_an_error(path, tmp_path):
    (tmp_path / "new").write_bytes(CONTENT)
    identity = ModelIdentity(sources.resolve(path))
    with pytest.raises(LoadError, match="changed while it was being loaded"), identity:
        (tmp_path / "new").replace(path)


def test_file_object_is_read_once():
    class CountingFile(io.BytesIO):
        byte_count = 0

        def read(self, count):
            self.byte_count += count
            return super().read(count)

    files = sources.resolve(file := CountingFile(CONTENT))
    with ModelIdentity(files) as identity:
        files.shards[0].read(0, 4 * BLOCK_SIZE)
    assert (identity.content_hash, file.byte_count) == (hash_reference(CONTENT), len(CONTENT))


def test_hash_is_available_in_an_atexit_handler(path):
    code = """
        import atexit, sys
        from llama_cffi import sources
        from llama_cffi.sources.identity import ModelIdentity
        atexit.register(lambda: print(identity.content_hash))
        with ModelIdentity(sources.resolve(sys.argv[1])) as identity:
            pass
    """
    assert run_python(code, path).strip() == hash_reference(CONTENT)


def test_open_file_source_is_readable_in_an_atexit_handler(path):
    code = """
        import atexit, sys
        atexit.register(lambda: print(identity.compute_content_hash(files)))
        from llama_cffi import sources
        from llama_cffi.sources import identity
        with open(sys.argv[1], "rb") as file:
            files = sources.resolve(file)
    """
    assert run_python(code, path).strip() == hash_reference(CONTENT)
