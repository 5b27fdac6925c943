"""Hub downloads, with the real client against a mock Hub."""

import logging
import threading

import huggingface_hub
import numpy as np
import pytest

from llama_cffi import ArgumentError, CancelledError, DownloadError, LoadError, sources
from llama_cffi.client import TextGenClient
from llama_cffi.sources import HuggingFace, pull
from tests.models import SMOL_135M
from tests.reference import compute_reference_logits
from tests.sources.servers import list_downloads
from tests.subprocesses import run_python


@pytest.mark.parametrize("name", ["hf:", "hf:repo", "hf:../x", "hf:a/b@", "hf:a/b@../c", "hf:a/b:"])
def test_invalid_name_is_rejected(name):
    with pytest.raises(ArgumentError):
        HuggingFace.parse(name)


def test_shards_are_downloaded_once_into_the_shared_cache(hub, shards, load, model):
    hub.files |= {f"Q8_0/{path.name}": path.read_bytes() for path in shards}
    loaded = load("hf:owner/repo")
    assert np.array_equal(
        compute_reference_logits(loaded, [5, 6]), compute_reference_logits(model, [5, 6])
    )
    assert loaded.path.is_relative_to(hub.cache)
    assert load("hf:owner/repo:q8_0").path == loaded.path
    assert sorted(list_downloads(hub)) == sorted(hub.files)
    hub.requests.clear()
    load("hf:owner/repo")
    assert hub.requests == []


def test_revision_projector_token_and_progress(hub, model_bytes, cache, caplog):
    hub.revisions["v2"] = {"m.gguf": model_bytes, "mmproj.gguf": model_bytes + bytes(32)}
    progress_calls = []
    with caplog.at_level(logging.DEBUG):
        source = HuggingFace("owner/repo", revision="v2", token="SECRET")
        pull(source, progress=lambda *counts: progress_calls.append(counts))
    assert progress_calls[-1] == (len(model_bytes), len(model_bytes))
    assert {token for *_, token in hub.requests} == {"Bearer SECRET"}
    records = [path.read_text() for path in cache.rglob("*.json")]
    assert "SECRET" not in f"{source} {records} {caplog.text}"
    assert sources.resolve("hf:owner/repo@v2", projector=True).path.name == "mmproj.gguf"
    assert [m.name for m in sources.cached()] == ["hf:owner/repo@v2", "hf:owner/repo@v2:mmproj"]


def test_huge_client_timeouts_do_not_overflow(hub, model_bytes, monkeypatch):
    hub.files["m.gguf"] = model_bytes
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        monkeypatch.setattr(huggingface_hub.constants, name, 1_500_000_000)
    assert pull("hf:owner/repo").path.read_bytes() == model_bytes


def test_missing_repository_revision_or_model_error(hub):
    for name, message in [
        ("hf:owner/other", "there is no such repository"),
        ("hf:owner/repo@v9", "the repository has no such revision"),
        ("hf:owner/repo", "the repository has no GGUF model"),
    ]:
        with pytest.raises(DownloadError, match=f"^cannot download {name}: {message}[^\n]*$"):
            pull(name)


@pytest.mark.parametrize("requests", ["GET /api/", "HEAD ", "GET .*/resolve/"])
def test_forbidden_response_gives_the_servers_reason(hub, model_bytes, requests):
    hub.files["m.gguf"], hub.rejected_requests = model_bytes, requests
    reason = "This token cannot\x1b read https://hub.test/m?signature=SECRET"
    hub.rejection = 403, b"", {"X-Error-Message": reason}
    with pytest.raises(DownloadError) as raised:
        pull("hf:owner/repo")
    assert str(raised.value) == (
        "cannot download hf:owner/repo: "
        "the Hub returned 403 Forbidden: This token cannot read https://hub.test/m"
    )


def test_offline_mode_uses_another_clients_files(hub, model_bytes):
    hub.files |= {"m-Q2_K.gguf": model_bytes, "m-Q4_K_M.gguf": model_bytes + bytes(32)}
    path = huggingface_hub.hf_hub_download("owner/repo", "m-Q2_K.gguf")
    hub.requests.clear()
    with sources.offline():
        assert str(pull("hf:owner/repo:Q2_K").path) == path
        with pytest.raises(DownloadError, match="not in the cache, and offline"):
            pull("hf:owner/repo")
    assert hub.requests == []


def test_hash_mismatch_is_retried_and_deleted(hub, model_bytes):
    def send_corrupt_body(handler, status, body, headers):
        handler.send_reply(status, body[:-4] + b"oops", headers)

    hub.files["m.gguf"] = model_bytes
    hub.faults += [send_corrupt_body] * 3
    with pytest.raises(DownloadError, match="size and hash"):
        pull("hf:owner/repo")
    assert (sources.cached(), list(hub.cache.rglob("blobs/*"))) == ([], [])
    assert pull("hf:owner/repo").path.read_bytes() == model_bytes


def test_cancel_stops_the_download(hub, model_bytes):
    def cancel_and_stall(handler, *reply):
        cancel.set()
        hub.release_event.wait()
        handler.send_reply(*reply)

    hub.files["m.gguf"], cancel = model_bytes, threading.Event()
    hub.faults.append(cancel_and_stall)
    with pytest.raises(CancelledError):
        pull("hf:owner/repo", cancel=cancel)
    hub.release_event.set()
    assert pull("hf:owner/repo").path.read_bytes() == model_bytes
    assert list_downloads(hub) == ["m.gguf"] * 2


def test_refresh_follows_the_branch(hub, model_bytes):
    hub.files["m.gguf"] = model_bytes
    pull("hf:owner/repo")
    hub.files["m.gguf"] = newer = model_bytes[:-4] + bytes(4)
    assert pull("hf:owner/repo").path.read_bytes() == model_bytes
    assert pull("hf:owner/repo", refresh=True).path.read_bytes() == newer


def test_unsupported_checkpoint_is_rejected_before_downloading_weights(hub, checkpoint_files):
    hub.files |= checkpoint_files
    hub.files["config.json"] = checkpoint_files["config.json"].replace(b"silu", b"gelu")
    with pytest.raises(LoadError, match=r"hf:owner/repo.*hidden_act.*convert_hf_to_gguf"):
        pull("hf:owner/repo")
    assert "model.safetensors" not in list_downloads(hub)
    with pytest.raises(DownloadError, match="convert to F32 or Q8_0"):
        pull("hf:owner/repo:Q4_K_M")


def test_safetensors_from_the_real_hub(smol_path, cache, load):
    loaded = load(f"hf:{SMOL_135M}", n_ctx=16)
    assert np.array_equal(
        compute_reference_logits(loaded, [5]),
        compute_reference_logits(load(smol_path, n_ctx=16), [5]),
    )
    loaded.path.unlink()  # pytest would keep it for three runs.


def test_download_leaves_the_multiprocessing_start_method_unset(hub, checkpoint_files):
    hub.files |= checkpoint_files
    code = """
        import contextlib, io, multiprocessing
        from llama_cffi import sources
        with contextlib.redirect_stderr(io.StringIO()):
            sources.pull("hf:owner/repo")
        print(multiprocessing.get_start_method(allow_none=True))
    """
    assert run_python(code) == "None"


def ask_with_hub_tokenizer(hub):
    with TextGenClient(hub.url, model_name="owner/repo", max_input_tokens=9) as client:
        client.ask("question")


def test_forbidden_tokenizer_download_gives_the_servers_reason(hub):
    hub.rejected_requests, hub.rejection = "HEAD ", (403, b"", {"X-Error-Message": "No access"})
    with pytest.raises(LoadError, match="the Hub returned 403 Forbidden: No access"):
        ask_with_hub_tokenizer(hub)


def test_offline_mode_downloads_no_tokenizer(hub, checkpoint_files):
    hub.files |= checkpoint_files
    with sources.offline(), pytest.raises(LoadError, match="cannot load the tokenizer"):
        ask_with_hub_tokenizer(hub)
    assert hub.requests == []
