"""URL downloads under injected server faults, and the model cache."""

import hashlib
import logging
import subprocess
import sys
import threading

import numpy as np
import pytest
from click.testing import CliRunner

from llama_cffi import ArgumentError, CancelledError, DownloadError, sources
from llama_cffi.cli import main
from llama_cffi.sources import Url, pull
from tests.reference import compute_reference_logits
from tests.sources.servers import WebHandler, reply_with, run_server, stall_at, truncate_at
from tests.subprocesses import run_python

PULL = "import sys; from llama_cffi import sources; sources.pull(sys.argv[1], progress={})"
NO_LENGTH = {"Content-Length": None}


def list_range_headers(web):
    return [headers["Range"] for _, headers in web.requests]


def assert_no_model(cache):
    assert (sources.cached(), list(cache.rglob("*.gguf"))) == ([], [])


@pytest.fixture
def shard_url(web, shards):
    web.files |= {path.name: path.read_bytes() for path in shards}
    return f"{web.url}/{shards[0].name}?key=1"


def test_url_gives_the_same_logits_and_is_downloaded_once(web, shard_url, load, model):
    for url in (web.model_url, shard_url):
        assert np.array_equal(
            compute_reference_logits(load(url), [5, 6]), compute_reference_logits(model, [5, 6])
        )
        web.requests.clear()
        load(url)
        assert web.requests == []


def test_three_shards_download_in_parallel_with_the_query(web, shard_url, shards):
    barrier, request_counts, progress_calls = threading.Barrier(3, timeout=10), [], []

    def wait_at_barrier(handler, *reply):
        barrier.wait()
        request_counts.append(len(web.requests))
        barrier.wait()
        handler.send_reply(*reply)

    web.faults += [WebHandler.send_reply] * 4 + [wait_at_barrier] * 3
    model = pull(shard_url, progress=lambda *counts: progress_calls.append(counts))
    assert request_counts == [4 + 3] * 3
    assert all(path.endswith("?key=1") for path, _ in web.requests)
    assert [file.path.read_bytes() for file in model.files] == [p.read_bytes() for p in shards]
    assert progress_calls == sorted(progress_calls)
    assert ({total for _, total in progress_calls}, progress_calls[-1][0]) == (
        {model.size},
        model.size,
    )


@pytest.mark.parametrize(
    ("faults", "expected"),
    [
        ([truncate_at(9000)] * 4, [None, *(f"bytes={9000 * n}-" for n in range(1, 5))]),
        ([stall_at(9000)], [None, "bytes=9000-"]),
        ([reply_with(503), reply_with(429, {"Retry-After": 0})], [None] * 3),
        ([reply_with(302, {"Location": "/model.gguf?moved"})], [None] * 2),
        ([truncate_at(9000, {"Content-Length": 9000})], [None, "bytes=9000-"]),
        ([truncate_at(9000, NO_LENGTH)], [None, "bytes=9000-"]),
        ([truncate_at(None, {"Content-Length": 10**9})], [None, "bytes={size}-"]),
        ([truncate_at(9000, {"ETag": None})], [None, None]),
        (
            [truncate_at(9000), truncate_at(99, {"Content-Range": "bytes 5-99/100"})],
            [None, "bytes=9000-", None],
        ),
    ],
)
def test_download_recovers_from_transient_faults(web, model_bytes, faults, expected):
    web.faults += faults
    assert pull(web.model_url, retries=2, timeout=0.5).path.read_bytes() == model_bytes
    assert list_range_headers(web) == [
        header and header.format(size=len(model_bytes)) for header in expected
    ]


def test_changed_file_is_not_resumed(web, model_bytes):
    web.faults += [truncate_at(len(model_bytes) - 10)]
    with pytest.raises(DownloadError):
        pull(web.model_url, retries=0)
    web.files["model.gguf"] = newer = model_bytes[:-40] + bytes(40)
    assert pull(web.model_url).path.read_bytes() == newer


def test_download_error_names_the_cause(web, shard_url, model_bytes, cache, shards):
    web.files |= {
        "page": b"<html>" + bytes(999),
        "cut": model_bytes[:-99],
        "lfs": b"version https://git-lfs",
    }
    del web.files[shards[3].name]
    for url, faults, message in [
        (f"{web.url}/page", [], "it is an HTML page"),
        (f"{web.url}/lfs", [], "Git LFS pointer"),
        (f"{web.url}/cut", [], "it is truncated"),
        (shard_url, [], "00004-of-00004.gguf: the server returned 404 Not Found"),
        (web.model_url, [reply_with(500)] * 6, "500 Internal Server Error"),
        (web.model_url, [reply_with(302, {"Location": "/model.gguf"})] * 11, "more than 10 times"),
        (Url(web.model_url, sha256="0" * 64), [], "its SHA-256 is"),
    ]:
        web.faults[:] = faults
        with pytest.raises(DownloadError, match=message):
            pull(url)
        assert_no_model(cache)


def test_sha256_is_checked_on_a_cache_hit(web, model_bytes):
    pull(Url(web.model_url, sha256=hashlib.sha256(model_bytes).hexdigest().upper()))
    with pytest.raises(DownloadError, match="SHA-256"):
        pull(Url(web.model_url, sha256="0" * 64))


def test_credentials_are_not_forwarded_logged_or_stored(web, model_bytes, cache, caplog, capsys):
    url = web.model_url.replace("//", "//me:SECRET@") + "?token=SECRET"
    source = Url(url, headers={"X-Key": "SECRET", "Cookie": "a=SECRET"})
    with run_server(WebHandler) as other, caplog.at_level(logging.DEBUG):
        other.files["model.gguf"] = model_bytes
        web.faults += [
            reply_with(403),
            reply_with(307, {"Location": f"{other.url}/model.gguf?SECRET"}),
        ]
        with pytest.raises(DownloadError) as raised:
            pull(source)
        pull(source)
    assert web.requests[1][1]["X-Key"] == "SECRET"
    assert not {"X-Key", "Cookie", "Authorization"} & set(other.requests[0][1])
    stored = [(path, path.read_bytes()) for path in cache.rglob("*") if path.is_file()]
    assert "SECRET" not in f"{raised.value} {source} {caplog.text} {capsys.readouterr()} {stored}"


def test_cancel_during_a_stall_then_resume(web, model_bytes, cache):
    web.faults += [stall_at(9000)]
    cancel = threading.Event()
    with pytest.raises(CancelledError):
        pull(
            web.model_url,
            cancel=cancel,
            timeout=9999,
            progress=lambda n, _: n == 9000 and cancel.set(),
        )
    assert_no_model(cache)
    assert (pull(web.model_url).path.read_bytes(), list_range_headers(web)) == (
        model_bytes,
        [None, "bytes=9000-"],
    )


def test_progress_exception_propagates(web):
    def progress(*_):
        raise OSError("mine")

    with pytest.raises(OSError, match="mine"):
        pull(web.model_url, progress=progress)


def test_killed_download_is_resumed(web, model_bytes, cache):
    web.faults += [stall_at(9000)]
    code = PULL.format("lambda n, _: n == 9000 and __import__('signal').raise_signal(9)")
    assert subprocess.run([sys.executable, "-c", code, web.model_url]).returncode == -9
    assert_no_model(cache)
    assert (pull(web.model_url).path.read_bytes(), list_range_headers(web)) == (
        model_bytes,
        [None, "bytes=9000-"],
    )


def test_full_disk_leaves_no_model(web, model_bytes, cache):
    size = len(model_bytes) - 1
    limit = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({size}, {size}))\n"
    command = [sys.executable, "-B", "-c", limit + PULL.format(None), web.model_url]
    child = subprocess.run(command, capture_output=True, text=True)
    assert "DownloadError: cannot store the model (File too large)" in child.stderr
    assert_no_model(cache)


def test_two_processes_download_once(web):
    web.faults += [
        lambda handler, *reply: (web.release_event.wait(0.5), handler.send_reply(*reply))
    ]
    command = [sys.executable, "-c", PULL.format("lambda *_: None"), web.model_url]
    children = [subprocess.Popen(command) for _ in range(2)]
    assert ([child.wait(60) for child in children], len(web.requests)) == ([0, 0], 1)


def test_cache_hit_needs_no_heavy_import(web):
    pull(web.model_url)
    code = "import sys; from llama_cffi import sources; sources.resolve(sys.argv[1])\n"
    modules = set(run_python(code + "print(*sys.modules)", web.model_url).split())
    assert not modules & {"huggingface_hub", "httpx2", "numpy", "tqdm", "filelock", "cffi"}


def test_offline_mode_sends_no_request(web, monkeypatch):
    model = pull(web.model_url)
    with sources.offline():
        assert pull(web.model_url) == model
        with pytest.raises(DownloadError, match="offline mode is on"):
            pull(web.model_url, refresh=True)
    monkeypatch.setenv("LLAMA_CFFI_OFFLINE", "1")
    with pytest.raises(DownloadError, match="not in the cache, and offline"):
        pull(f"{web.model_url}?other")
    assert len(web.requests) == 1


def test_validate_and_refresh(web, model_bytes, cache):
    model = pull(web.model_url)
    assert sources.validate(web.model_url) is None
    model.path.write_bytes(model_bytes[:-4] + b"oops")
    assert "has changed" in sources.validate(model)
    assert CliRunner().invoke(main, ["list", "--validate"]).exit_code == 1
    model.path.write_bytes(model_bytes[:-4])
    assert pull(web.model_url).path.read_bytes() == model_bytes

    web.files["model.gguf"] = newer = model_bytes[:-4] + bytes(4)
    web.faults += [reply_with(404)]
    with pytest.raises(DownloadError):
        pull(web.model_url, refresh=True)
    assert pull(web.model_url).path.read_bytes() == model_bytes
    assert pull(web.model_url, refresh=True).path.read_bytes() == newer
    assert len(list(cache.rglob("*.gguf"))) == 1


def test_rm_deletes_only_the_named_entry(web, cache):
    def run_command(*arguments):
        return CliRunner().invoke(main, arguments)

    assert run_command("pull", f"{web.model_url}?a", "-H", "X-Key: 1").stdout.endswith(
        "/model.gguf\n"
    )
    assert web.requests[0][1]["X-Key"] == "1"
    second = pull(f"{web.model_url}?b")
    (cache / "notes").write_text("mine")
    assert run_command("list").stdout.count(f"MB  {web.model_url}\n") == 2
    for name in (web.model_url, f"{web.model_url}?c", "..", "", "*", "notes", second.id[:8]):
        assert (run_command("rm", name).exit_code, len(sources.cached())) == (1, 2)
    run_command("rm", f"{web.model_url}?a")
    assert sources.cached() == [second]
    run_command("rm", "--all")
    assert_no_model(cache)
    assert (cache / "notes").exists()


@pytest.mark.parametrize(
    ("url", "options"),
    [
        ("http://?SECRET", {}),
        ("http://127.0.0.1:port/SECRET", {}),
        ("http://127.0.0.1/", {"headers": {"X-Key": "SECRET\n"}}),
        ("http://127.0.0.1/", {"sha256": "abc"}),
        ("http://127.0.0.1/a-00001-of-00002.gguf", {"sha256": "0" * 64}),
    ],
)
def test_invalid_url_error_omits_the_url(url, options):
    with pytest.raises(ArgumentError) as raised:
        Url(url, **options)
    assert "SECRET" not in str(raised.value)
