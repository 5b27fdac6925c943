"""Paths, buffers, file objects and shards all give the same model."""

import gc
import gzip
import io
import mmap
import os
import re
import shutil
import weakref
import zipfile
from contextlib import ExitStack
from pathlib import Path

import fsspec
import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llama_cffi import ArgumentError, ArgumentTypeError, LoadError, Sampling, Tokenizer, sources
from llama_cffi.sources.content import BLOCK_SIZE
from llama_cffi.sources.fingerprint import fingerprint_file
from llama_cffi.sources.identity import compute_content_hash
from tests import models
from tests.reference import compute_reference_logits, make_random_tokens
from tests.subprocesses import run_python

TOKENS = make_random_tokens(10)


class RecordingFile:
    """A file object with only `read`, `seek` and `tell`, which records its reads."""

    def __init__(self, file, max_read_size=None):
        self.file, self.max_read_size, self.reads = file, max_read_size, []
        self.seek, self.tell = file.seek, file.tell

    def read(self, count):
        self.reads.append((self.tell(), count))
        return self.file.read(min(count, self.max_read_size or count))


def open_deleted_copy(path, enter_context):
    file = enter_context(Path(shutil.copy(path, "deleted")).open("rb"))  # noqa: SIM115
    Path("deleted").unlink()
    return file


def open_zip_member(path, enter_context):
    with zipfile.ZipFile("model.zip", "w") as archive:
        archive.write(path, "member")
    return enter_context(enter_context(zipfile.ZipFile("model.zip")).open("member"))


def open_gzip(path, enter_context):
    Path("model.gz").write_bytes(gzip.compress(path.read_bytes(), 1))
    return enter_context(gzip.open("model.gz"))


SINGLE_FILE_SOURCES = {
    "unusual path": lambda path, _: str(shutil.copy(path, os.fsdecode(b"a \xff\n'?#%.bin"))),
    "shard's name": lambda path, _: shutil.copy(path, "a-00001-of-00002.gguf"),
    "bytes": lambda path, _: path.read_bytes(),
    "array": lambda path, _: np.fromfile(path, np.float32),
    "mmap": lambda path, enter_context: enter_context(
        mmap.mmap(enter_context(path.open("rb")).fileno(), 0, prot=1)
    ),
    "open file": open_deleted_copy,
    "short reads": lambda path, enter_context: RecordingFile(
        enter_context(path.open("rb")), max_read_size=1000
    ),
    "fsspec": lambda path, enter_context: enter_context(fsspec.open(path)),
    "zip": open_zip_member,
    "gzip": open_gzip,
    "list": lambda path, _: [path],
}
SHARDED_SOURCES = {
    "first": lambda paths: paths[0],
    "third": lambda paths: paths[2],
    "reversed": lambda paths: paths[::-1],
    "renamed": lambda paths: [shutil.copy(p, p.name[8:10]) for p in paths[1:]] + paths[:1],
    "mixed": lambda p: [p[3].read_bytes(), p[1], io.BytesIO(p[0].read_bytes()), str(p[2])],
}


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("kind", SINGLE_FILE_SOURCES)
def test_every_source_gives_the_same_logits(kind, load, model):
    with ExitStack() as opened:
        source = SINGLE_FILE_SOURCES[kind](model.path, opened.enter_context)
        loaded, tokenizer = load(source), Tokenizer(source)
    assert np.array_equal(
        compute_reference_logits(loaded, TOKENS), compute_reference_logits(model, TOKENS)
    )
    assert loaded._native_model.content_hash == model._native_model.content_hash
    assert loaded._native_model.legacy_fingerprint == fingerprint_file(model.path)
    assert tokenizer.encode("one two") == model.encode("one two")


@pytest.mark.parametrize("kind", SHARDED_SOURCES)
def test_shards_give_the_same_logits(kind, load, model, shards):
    loaded = load(SHARDED_SOURCES[kind](shards))
    assert np.array_equal(
        compute_reference_logits(loaded, TOKENS), compute_reference_logits(model, TOKENS)
    )
    assert loaded._native_model.content_hash == compute_content_hash(sources.resolve(shards[0]))
    assert loaded._native_model.legacy_fingerprint == sources.resolve(shards[0]).fingerprint()


def test_renamed_shards_load_without_descriptor_paths(load, tiny, shards, monkeypatch):
    monkeypatch.setattr("llama_cffi.platforms.descriptors.supports_descriptor_paths", lambda: False)
    renamed = [shutil.copy(path, f"{number}.gguf") for number, path in enumerate(shards)]
    assert load(renamed).n_params == load(tiny()).n_params


def test_fingerprint_covers_the_last_shard(shards):
    *first_shards, last = [path.read_bytes() for path in shards]
    changed = sources.resolve([*first_shards, last[:-4] + b"more"])
    assert changed.fingerprint() != sources.resolve(shards).fingerprint()


@pytest.mark.parametrize("size", [2049, BLOCK_SIZE + 1, 5_242_000, 9_999_999])
def test_fingerprint_reads_each_block_once(size):
    Path("file").write_bytes(b"GGUF" + np.random.default_rng(0).bytes(size))
    with Path("file").open("rb") as file:
        files = sources.resolve(recording_file := RecordingFile(file))
        files.shards[0].read(0, size + 4)
        assert files.fingerprint() == fingerprint_file(Path("file"))
    assert sum(count for _, count in recording_file.reads) == size + 4


def test_open_file_is_memory_mapped(load, tiny):
    with Path(shutil.copy(tiny(), "mapped.gguf")).open("rb") as file:
        load(file)
    assert str(Path("mapped.gguf").absolute()) in Path("/proc/self/maps").read_text()


def test_model_releases_its_source_buffer(load, tiny):
    buffer = np.fromfile(tiny(), np.uint8)
    buffer_reference, model = weakref.ref(buffer), load(buffer)
    del buffer
    gc.collect()
    assert (buffer_reference(), model.path) == (None, None)


def test_tokenizer_reads_only_the_header_blocks(smol_path):
    with smol_path.open("rb") as file:
        Tokenizer(recording_file := RecordingFile(file))
    data_start = min(tensor.offset for tensor in sources.inspect(smol_path).tensors.values())
    assert recording_file.reads == [
        (start, BLOCK_SIZE) for start in range(0, data_start, BLOCK_SIZE)
    ]


def test_file_object_is_not_buffered_in_full(smol_path):
    code = """
        import re, sys, types
        from llama_cffi import Model
        file = open(sys.argv[1], "rb")
        remote = types.SimpleNamespace(read=file.read, seek=file.seek, tell=file.tell)
        Model(remote if sys.argv[2] == "object" else file.name, n_ctx=16, threads=1)
        print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
    """
    by_path, by_object = (
        int(run_python(code, smol_path, source_kind)) for source_kind in ("path", "object")
    )
    assert (by_object - by_path) * 1024 < 0.15 * smol_path.stat().st_size


@pytest.mark.parametrize("error", [OSError("mine"), KeyboardInterrupt()])
@pytest.mark.parametrize("block_count", [0, 1, 4])
def test_read_exception_propagates(load, smol_path, error, block_count):
    class FailingFile(RecordingFile):
        def read(self, count):
            if len(self.reads) == block_count:
                raise error
            return super().read(count)

    with smol_path.open("rb") as file, pytest.raises(type(error)) as raised:
        load(FailingFile(file))
    assert raised.value is error


def test_adapter_accepts_a_buffer(model):
    path = models.write_tiny_lora(Path("lora.gguf"))
    by_path, by_bytes = model.load_lora(path), model.load_lora(path.read_bytes())
    expected = compute_reference_logits(model, TOKENS, adapters=[by_path])
    assert np.array_equal(compute_reference_logits(model, TOKENS, adapters=[by_bytes]), expected)
    assert by_bytes.content_hash == by_path.content_hash


def test_projector_accepts_a_buffer(load, tiny):
    path = models.write_tiny_projector("gemma3", Path("projector.gguf"))
    messages = [
        {"role": "user", "content": [{"type": "image", "data": models.draw_shape("red", "circle")}]}
    ]
    options = {"chat_template": "{{ messages[0].content }}"}
    by_path, by_bytes = (
        load(tiny("gemma3"), mmproj=source, **options)
        .chat(messages, Sampling(temperature=0), max_tokens=2, logprobs=1)
        .logprobs
        for source in (path, path.read_bytes())
    )
    assert by_path
    assert by_bytes == by_path


def test_draft_model_accepts_a_buffer(load, tiny):
    with pytest.raises(ArgumentError, match=r"<\d+ bytes> .*vocabulary"):
        load(
            tiny(),
            draft=models.write_tiny_model("llama", Path("a"), byte_fallback=False).read_bytes(),
        )


def test_reranker_works_after_its_file_object_is_closed(load):
    documents = ["Paris is in France.", "Cats purr."]
    with models.get_reranker_model().open("rb") as file:
        model = load(RecordingFile(file))
    assert model.rerank("Paris?", documents) == load(models.get_reranker_model()).rerank(
        "Paris?", documents
    )


def test_inspect_agrees_with_the_gguf_package(tiny, shards):
    info, reader = sources.inspect(tiny()), gguf.GGUFReader(tiny())
    fields = {key: f.contents() for key, f in reader.fields.items() if not key.startswith("GGUF.")}
    assert info.metadata == fields
    assert [(t.name, t.shape, t.offset, t.n_bytes) for t in info.tensors.values()] == [
        (t.name, tuple(t.shape), t.data_offset, t.n_bytes) for t in reader.tensors
    ]
    assert sources.inspect(shards[0]).tensors.keys() == info.tensors.keys()


@given(st.dictionaries(st.integers(24, 1500), st.integers(0, 255), min_size=1, max_size=3))
def test_corrupt_metadata_is_rejected_or_leaves_the_tensors_intact(model_bytes, changes):
    corrupt = bytearray(model_bytes)
    for offset, value in changes.items():
        corrupt[offset] = value
    try:
        info = sources.inspect(corrupt)
    except LoadError as error:
        assert re.search(": it is (corrupt|truncated): ", str(error))  # noqa: PT017
    else:
        original = sources.inspect(model_bytes)
        assert info.tensors == original.tensors
        assert (info.metadata == original.metadata) == (corrupt == model_bytes)


@pytest.mark.parametrize(
    ("offset", "value", "message"),
    [
        (4, 1, "GGUF version 1"),
        (15, 1, "a count of"),  # the tensor count
        (23, 1, "a count of"),  # the key count
        (31, 1, "exceeds 256 MiB"),  # the first key's length
        (27, 1, "it ends within its header"),
        (32 + len("general.architecture"), 99, "unknown type 99"),
    ],
)
def test_corrupt_header_field_is_named(model_bytes, offset, value, message):
    with pytest.raises(LoadError, match=message):
        sources.inspect(model_bytes[:offset] + bytes([value]) + model_bytes[offset + 1 :])


def test_home_directory_is_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("model").write_bytes(b"GGUF")
    assert sources.resolve("~/model").path == tmp_path / "model"


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("missing.gguf", "no such file"),
        ("~nobody-has-this-name.gguf", "no such file"),
        ("two\nlines", "no such file"),
        ("null\0byte", "not a valid path"),
        ("empty.gguf/model", "Not a directory"),
        ("empty.gguf", "the file is empty"),
        ("pipe", "not a regular file"),
        (".", "a directory, not a GGUF file"),
        ("checkpoint", r"safetensors.*convert_hf_to_gguf\.py"),
    ],
)
def test_invalid_path_error_names_the_cause(name, cause):
    Path("empty.gguf").touch()
    os.mkfifo("pipe")
    Path("checkpoint").mkdir()
    Path("checkpoint/model.safetensors").touch()
    with pytest.raises(LoadError, match=cause) as raised:
        sources.resolve(name)
    assert repr(name) in str(raised.value)
    assert "\n" not in str(raised.value)


def test_invalid_file_error_names_the_cause(load, model_bytes, shards):
    projector = gguf.GGUFWriter("projector", "clip")
    projector.write_header_to_file()
    projector.write_kv_data_to_file()
    projector.close()
    for content, message in [
        (b"\n<!DOCTYPE HTML><p>", "it is an HTML page, not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "it is a Git LFS pointer, [^:]*"),
        (model_bytes[:2000], "it is truncated: it ends within its header"),
        (model_bytes[:-100], r"it is truncated: it has [\d,]+ of [\d,]+ bytes"),
        (shards[0].read_bytes(), "shard 2 of 4 is missing"),
        (Path("projector").read_bytes(), "it is a projector, not a model; [^:]*mmproj[^:]*"),
        (models.write_tiny_lora(Path("lora")).read_bytes(), "it is an adapter, [^:]*"),
        (model_bytes.replace(b"llama", b"xxxxx"), "unknown model architecture: 'xxxxx'"),
    ]:
        Path("file").write_bytes(content)
        for source in ("file", content):
            with pytest.raises(LoadError, match=f"^cannot load '[^']*': {message}$"):
                load(source)


def test_shards_must_form_one_model(shards, tiny):
    for source, message in [
        (shutil.copy(shards[0], "."), "shard 2 of 4 is missing: 'tiny-00002-of-00004.gguf'"),
        (shards[1:], "shard 1 of 4 is missing"),
        ([*shards, shards[1]], "shard 2 of 4 is given twice"),
        ([*shards, tiny()], "a complete model, not a shard"),
    ]:
        with pytest.raises(LoadError, match=message):
            sources.resolve(source)


def test_invalid_source_object_is_rejected():
    (closed := io.BytesIO()).close()
    with ExitStack() as files:
        pipe, sink = map(files.enter_context, map(open, os.pipe(), ["rb", "wb"], strict=True))
        for source, error, message in [
            (3, ArgumentTypeError, "not int"),
            ([None], ArgumentTypeError, "not NoneType"),
            ([], ArgumentError, "empty"),
            (io.StringIO(), ArgumentTypeError, "binary mode"),
            (closed, ArgumentError, "closed"),
            (pipe, ArgumentError, "seekable"),
            (sink, ArgumentError, "not open for reading"),
            (np.zeros(8)[::2], ArgumentError, "contiguous"),
        ]:
            with pytest.raises(error, match=message):
                sources.resolve(source)
