"""`rm` frees everything that we downloaded, and nothing that another program did."""

import hashlib
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from click.testing import CliRunner
from huggingface_hub import constants, file_download, hf_hub_download, scan_cache_dir

from llama_cffi import sources
from llama_cffi.cli import main
from llama_cffi.sources import pull
from tests.sources.servers import stall_at

PULL_IN_CHILD = "from llama_cffi import sources; sources.pull('hf:owner/repo')"


@pytest.fixture(autouse=True)
def add_model(hub, model_bytes):
    hub.files["m-Q8_0.gguf"] = model_bytes


def count_cached_bytes(hub):
    return scan_cache_dir(hub.cache).size_on_disk


def stall_next_download(hub):
    """Return an event that is set once the next download has its temporary file."""
    started = threading.Event()
    hub.faults.append(lambda *reply: (started.set(), stall_at(9000)(*reply)))
    return started


def test_file_of_another_program_is_kept(hub, model_bytes):
    path = Path(hf_hub_download("owner/repo", "m-Q8_0.gguf"))
    assert pull("hf:owner/repo").path == path
    output = CliRunner().invoke(main, ["rm", "--all"]).stdout
    assert output.startswith(f"Freed 0.0 MB\nKept {path}")
    assert (path.read_bytes(), sources.cached()) == (model_bytes, [])


def test_rm_reports_the_space_that_it_freed(hub, model_bytes):
    pull("hf:owner/repo")
    output = CliRunner().invoke(main, ["rm", "hf:owner/repo"]).stdout
    assert (output, count_cached_bytes(hub)) == (f"Freed {len(model_bytes) / 1e6:.1f} MB\n", 0)


def test_file_that_another_program_downloaded_again_is_kept(hub, model_bytes):
    model = pull("hf:owner/repo")
    commit = model.path.parent.name
    scan_cache_dir(hub.cache).delete_revisions(commit).execute()
    hf_hub_download("owner/repo", "m-Q8_0.gguf")
    assert sources.clear().kept_paths == (model.path,)
    assert model.path.read_bytes() == model_bytes


def test_file_that_another_program_downloads_first_is_kept(hub, model_bytes):
    def download_elsewhere(*arguments, **options):
        if not options.get("dry_run"):
            hf_hub_download("owner/repo", "m-Q8_0.gguf")
        return hf_hub_download(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.hf_hub_download", download_elsewhere)
        model = pull("hf:owner/repo")
    assert sources.clear().kept_paths == (model.path,)


def test_blob_that_another_program_links_to_is_kept(hub, model_bytes):
    hub.files["copy.gguf"] = model_bytes
    path = Path(hf_hub_download("owner/repo", "copy.gguf"))
    model = pull("hf:owner/repo")
    assert sources.remove(model).freed_bytes < 1000
    assert (model.path.exists(), path.read_bytes()) == (False, model_bytes)


def test_file_is_kept_until_no_entry_uses_it(hub, model_bytes):
    hub.files["copy-F16.gguf"] = model_bytes
    first, _, copy = (pull(f"hf:owner/repo{quant}") for quant in ("", ":Q8_0", ":F16"))
    sources.remove("hf:owner/repo")
    assert first.path.exists()
    sources.remove("hf:owner/repo:q8_0")
    assert (first.path.exists(), sources.validate(copy)) == (False, None)
    sources.clear()
    assert count_cached_bytes(hub) == 0


def test_earlier_revisions_and_safetensors_are_freed(hub, model_bytes, checkpoint_files, cache):
    hub.revisions["safetensors"] = checkpoint_files
    pull("hf:owner/repo@safetensors")
    pull("hf:owner/repo")
    hub.files["m-Q8_0.gguf"] = model_bytes + bytes(32)
    pull("hf:owner/repo", refresh=True)
    assert sources.remove("hf:owner/repo").freed_bytes > 2 * len(model_bytes)
    assert count_cached_bytes(hub) == sum(map(len, checkpoint_files.values()))
    sources.clear()
    assert (count_cached_bytes(hub), list(cache.glob("*/*"))) == (0, [])


def test_xet_download_is_freed_from_the_shared_store(hub, model_bytes, monkeypatch):
    def write_file(*, incomplete_path, tqdm_class, **_):
        tqdm_class(total=len(model_bytes)).update(incomplete_path.write_bytes(model_bytes))

    xet_hash = hashlib.sha256(b"xet").hexdigest()
    hub.file_headers |= {"X-Xet-Hash": xet_hash, "X-Xet-Refresh-Route": f"{hub.url}/token"}
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    monkeypatch.setattr(file_download, "xet_get", write_file)  # Only the transport is mocked.
    blob = pull("hf:owner/repo").path.resolve()
    assert blob == hub.cache / "blobs" / xet_hash[:2] / xet_hash
    assert sources.clear().freed_bytes >= len(model_bytes)
    assert (blob.exists(), count_cached_bytes(hub)) == (False, 0)


@pytest.mark.parametrize("clean_up", [sources.clear, lambda: pull("hf:owner/repo")])
def test_killed_download_is_cleaned_up(hub, model_bytes, clean_up):
    started = stall_next_download(hub)
    with subprocess.Popen([sys.executable, "-c", PULL_IN_CHILD]) as child:
        started.wait(60)
        child.kill()
    assert child.returncode == -signal.SIGKILL
    (ours,) = hub.cache.rglob("*.incomplete")
    etag = hashlib.sha256(model_bytes).hexdigest()
    others = {ours.with_name(f"{etag}.incomplete"), ours.with_name("other.0123abcd.incomplete")}
    for path in others:
        path.touch()
    clean_up()
    assert set(hub.cache.rglob("*.incomplete")) == others


def test_running_download_is_not_cleaned_up(hub, model_bytes):
    hub.files["m-F16.gguf"] = model_bytes + bytes(32)
    started = stall_next_download(hub)
    with ThreadPoolExecutor(1) as executor:
        download = executor.submit(pull, "hf:owner/repo")
        try:
            assert started.wait(60)
            sources.remove(pull("hf:owner/repo:F16"))
            assert len(list(hub.cache.rglob("*.incomplete"))) == 1
        finally:
            hub.release_event.set()
    assert download.result().path.read_bytes() == model_bytes
