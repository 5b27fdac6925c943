import json
import subprocess
import sys

import pytest

from benchmarks import inputs, report, worker
from benchmarks.bare_loop import BareLoop
from benchmarks.workloads import WORKLOADS
from build_support import ROOT
from tests.models import write_tiny_model
from tests.server.harness import CHATML


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("benchmarks") / "model.gguf"
    return write_tiny_model("llama", path, metadata={"tokenizer.chat_template": CHATML})


@pytest.fixture
def config(model_path, tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "_RANDOM_PROMPT_TOKENS", range(3, 259))
    monkeypatch.setattr(inputs, "get_megabyte_text", lambda case_index: "one two")
    monkeypatch.setattr(inputs, "get_sentences", lambda case_index: ["one", "two"])
    return {
        **{"model": str(model_path), "draft_model": None, "state_directory": str(tmp_path)},
        **{"threads": 1, "case_index": 0, "smoke": True, "is_first_start": False},
    }


@pytest.mark.parametrize("name", [name for name in WORKLOADS if name not in ("embed", "queue")])
def test_workload_runs_through_library(config, name):
    measurement = worker.measure(config | {"workload": name, "implementation": "llama_cffi"})
    assert measurement["output_size"] > 0 or name == "restart"  # its one token may have no text
    if WORKLOADS[name].metric == "tokens/s":
        assert measurement["host_seconds"] is not None, "no call matched _BATCH_FUNCTION"


def test_bare_loop_requests_one_logits_row_per_output_token(config, monkeypatch):
    entries, process = [], BareLoop._process
    monkeypatch.setattr(BareLoop, "_process", lambda *a: (entries.extend(a[1]), process(*a)))
    requests = inputs.get_random_requests(0, 5, (1, 9), (1, 4))
    loop = BareLoop(WORKLOADS["single"], config, [])
    try:
        token_count = loop.generate(requests)
    finally:
        loop.close()
    assert sum(needs_logits for *_, needs_logits in entries) == token_count
    assert len(entries) == sum(len(prompt) + count - 1 for prompt, count in requests)


def test_summary_compares_rates_with_fastest_peer():
    def make_rounds(output_size, seconds):
        return [{"output_size": output_size, "seconds": seconds}]

    result = {
        "llama_cffi": make_rounds(300, 1),
        "llama-cffi-serve": make_rounds(150, 1),
        "bare-loop": make_rounds(600, 1),
        "llama-server": make_rounds(10, 1),  # the shortest time, but not the highest rate
        "llama-server -bs": make_rounds(200, 2),
    }
    row = report.format_summary({"single": result}).splitlines()[-1]
    assert row.endswith("| 300 tokens/s | 3.00x | `llama-server -bs` | 1.50x | 0.50x |")


def test_command_measures_our_server_and_continues_after_failure(model_path, tmp_path):
    command = [sys.executable, "-m", "benchmarks", "free", "--smoke", "--threads=1"]
    command += [f"--model={model_path}", f"--save={tmp_path / 'results.json'}"]
    command += ["--only=llama_cffi parallel=0", "--only=llama-cffi-serve"]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 1
    assert "1 measurements failed" in process.stderr
    (measurement,) = json.loads((tmp_path / "results.json").read_text())["free"]["llama-cffi-serve"]
    assert 1 <= measurement["output_size"] <= 4
    assert measurement["first_token_p99"] is not None
