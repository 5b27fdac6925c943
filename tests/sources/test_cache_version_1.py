"""A model cache from the first release still opens. These tests write its layout directly."""

import hashlib
import json
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from llama_cffi import sources


def get_entry_directory(cache, identity):
    return cache / hashlib.sha256(identity.encode()).hexdigest()[:16]


def write_entry(cache, identity, name, files):
    """`files` maps a path, relative to the entry unless it is absolute, to its content."""
    (directory := get_entry_directory(cache, identity)).mkdir(parents=True)
    directory.with_suffix(".lock").touch()
    for path, content in files.items():
        if not Path(path).is_absolute():
            (directory / path).parent.mkdir(exist_ok=True)
            (directory / path).write_bytes(content)
    rows = [[path, len(data), hashlib.sha256(data).hexdigest()] for path, data in files.items()]
    (directory / "record.json").write_text(json.dumps({"name": name, "files": rows}))


def test_every_kind_of_entry_opens_without_a_request(hub, web, cache, model_bytes, shards, load):
    hub.files["m-Q8_0.gguf"] = model_bytes
    hub_path = hf_hub_download("owner/repo", "m-Q8_0.gguf")
    url, shard_url = web.model_url, f"{web.url}/{shards[0].name}"
    shard_files = {f"0a1b2c3d/{path.name}": path.read_bytes() for path in shards}
    write_entry(cache, "hf:owner/repo", "hf:owner/repo", {hub_path: model_bytes})
    write_entry(cache, "hf:a/b", "hf:a/b", {"0a1b2c3d/b-Q8_0.gguf": model_bytes})
    write_entry(cache, f"{url}?v=1", url, {"0a1b2c3d/model.gguf": model_bytes})
    write_entry(cache, f"{shard_url}?", shard_url, shard_files)
    hub.requests.clear()

    assert [model.name for model in sources.cached()] == ["hf:a/b", "hf:owner/repo", url, shard_url]
    parameter_counts = set()
    for source in ("hf:owner/repo", "hf:a/b", f"{url}?v=1", shard_url):
        assert sources.validate(source) is None
        parameter_counts.add(load(source).n_params)
    assert (len(parameter_counts), hub.requests, web.requests) == (1, [], [])

    # These records do not say who downloaded a file in the Hub's cache.
    assert sources.clear().kept_paths == (Path(hub_path),)
    assert (Path(hub_path).read_bytes(), list(cache.rglob("*.gguf"))) == (model_bytes, [])


def test_incomplete_download_resumes(web, cache, model_bytes):
    (partial := get_entry_directory(cache, f"{web.model_url}?") / "partial").mkdir(parents=True)
    (partial / "0.part").write_bytes(model_bytes[:9000])
    (partial / "0.version").write_text(f'"{hashlib.sha256(model_bytes).hexdigest()}"')
    assert sources.pull(web.model_url).path.read_bytes() == model_bytes
    assert [headers["Range"] for _, headers in web.requests] == ["bytes=9000-"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("hf:owner/repo", "m-F16.gguf"), ("hf:owner/repo:mtp-m-Q8_0.gguf", "mtp-m-Q8_0.gguf")],
)
def test_recorded_sidecar_is_used_only_if_it_was_named(hub, cache, model_bytes, name, expected):
    hub.files |= {"m-F16.gguf": model_bytes + bytes(32), "mtp-m-Q8_0.gguf": model_bytes}
    write_entry(cache, name, name, {hf_hub_download("owner/repo", "mtp-m-Q8_0.gguf"): model_bytes})
    assert sources.pull(name).path.name == expected
