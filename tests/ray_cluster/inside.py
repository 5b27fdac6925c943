"""The tests that import Ray. test_isolated.py runs them, in a network namespace."""

import contextlib
import json
import os
import pickle
import re
import signal
import socket
import time

import httpx2
import numpy as np
import openai
import pandas as pd
import pyarrow as pa
import pytest
import ray
from ray import serve
from ray.cluster_utils import Cluster

from llama_cffi import ArgumentError, Sampling
from llama_cffi.cpus import count_usable_cpus
from llama_cffi.ray import Chat, Embed, Generate, application
from llama_cffi.server import Settings
from tests.batch.conftest import multipurpose_model_path  # noqa: F401
from tests.chat.formats import HELLO_MESSAGES
from tests.server.harness import LoopbackServer, wait_until
from tests.subprocesses import PROJECT_ROOT

GREEDY = Sampling(temperature=0)
ONE_THREAD = {"threads": 1}
URL = "http://127.0.0.1:8000"

assert [name for _, name in socket.if_nameindex()] == ["lo"], "run test_isolated.py instead"
assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"


@pytest.fixture(scope="module")
def model_path(multipurpose_model_path):  # noqa: F811
    return multipurpose_model_path


@pytest.fixture(scope="module")
def cluster(model_path):
    """Two nodes, whose workers start in the directory that holds model.gguf."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(model_path.parent)
        nodes = Cluster(enable_token_auth=False)
        try:
            common = {"num_cpus": 2, "node_ip_address": "127.0.0.1"}
            nodes.add_node(**common, include_dashboard=False)
            nodes.add_node(**common)
            ray.init(address=nodes.address)
            yield
            serve.shutdown()
        finally:
            ray.shutdown()
            nodes.shutdown()


@pytest.mark.parametrize(
    "make_batch", [pa.table, pd.DataFrame, lambda c: pd.DataFrame(c).to_dict("list")]
)
def test_a_bad_row_does_not_fail_the_others(model_path, load, make_batch):
    columns = {
        "n": [0, 1, 2, 3, 4],
        "prompt": ["one", None, "a" * 3000, "two", "x"],
        "row_options": [None, None, None, {"max_tokens": 1}, {"top_p": 2.0}],
    }
    predict = Generate(
        model_path, GREEDY, max_tokens=3, options_column="row_options", load_options=ONE_THREAD
    )
    rows = predict(make_batch(columns)).to_pylist()
    assert [row["n"] for row in rows] == columns["n"]
    assert rows[0]["generated_text"] == load(model_path).generate("one", GREEDY, max_tokens=3).text
    assert [row["completion_tokens"] for row in rows] == [3, None, None, 1, None]
    for row, cause in zip(rows, [None, "is null", "no room", None, "top_p"], strict=True):
        assert cause in row["error"] if cause else row["error"] is None


def test_chat_with_json_text_and_a_prefix(model_path):
    predict = Chat(model_path, options_column="row_options", prefix="x_", load_options=ONE_THREAD)
    row_options = json.dumps({"schema": {"const": [None]}})
    good, bad = predict(
        {"messages": [json.dumps(HELLO_MESSAGES), "Hi"], "row_options": [row_options, row_options]}
    ).to_pylist()
    details = json.loads(good["x_details"])
    assert (details["parsed"], details["message"]["role"]) == ([None], "assistant")
    assert "messages is not valid JSON" in bad["x_error"]


@pytest.mark.parametrize(
    ("row_options", "cause"),
    [
        ({"schema": {"const": None}}, "options must be JSON text to set schema"),
        ({"prompt": "b"}, "options must not set 'prompt'"),
    ],
)
def test_row_options_that_would_be_altered_or_ignored_are_rejected(model_path, row_options, cause):
    predict = Generate(model_path, options_column="options", load_options=ONE_THREAD)
    (row,) = predict(pa.table({"prompt": ["a"], "options": [row_options]})).to_pylist()
    assert cause in row["error"]


def test_a_data_frame_is_not_embedded_as_its_column_names(model_path, load):
    model, frame = load(model_path), pd.DataFrame({"text": ["a", "b"]})
    assert len(model.embed(frame["text"])) == 2
    with pytest.raises(TypeError, match="texts must be a list of strings, not DataFrame"):
        model.embed(frame)


def test_a_used_predictor_pickles_without_its_model(model_path):
    predict = Embed(model_path, load_options=ONE_THREAD)
    batch = {"text": np.array([[5, 6], [7, 8]])}
    first = predict(batch)
    assert first["error"].null_count == 2
    assert pickle.loads(pickle.dumps(predict))(batch)["embedding"] == first["embedding"]
    failed = predict(pa.table({"text": [None]}))
    assert failed.drop_columns("text").schema == first.drop_columns("text").schema


@pytest.mark.parametrize(
    ("options", "batch", "cause"),
    [
        ({"max_token": 1}, {}, "did you mean"),
        ({"max_tokens": -1}, {"prompt": ["a"]}, "at least 0"),
        ({}, {"text": ["a"]}, "no column 'prompt'"),
        ({}, {"prompt": ["a"], "error": [1]}, "pass a different prefix"),
    ],
)
def test_invalid_arguments_raise(model_path, options, batch, cause):
    with pytest.raises(ArgumentError, match=cause):
        Generate(model_path, load_options=ONE_THREAD, **options)(batch)


def test_haproxy_needs_a_key(monkeypatch):
    monkeypatch.setenv("RAY_SERVE_ENABLE_HA_PROXY", "1")
    with pytest.raises(ArgumentError, match="set api_key"):
        application(Settings())
    assert isinstance(application(Settings(api_key="secret")), serve.Application)


def test_a_worker_killed_mid_batch_loses_and_duplicates_no_row(cluster, model_path, tmp_path):
    def kill_worker_once(tokens, logits):
        if bytes(token - 3 for token in tokens[-3:] if 3 <= token < 259) == b"#50":
            with contextlib.suppress(FileExistsError):
                (tmp_path / "killed").touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)

    class GenerateWithNodeId(Generate):
        def __call__(self, batch):
            outcome = super().__call__(batch)
            node = ray.get_runtime_context().get_node_id()
            return outcome.append_column("node", pa.array([node] * len(outcome)))

    # The regex makes each output identify its row.
    items = [
        {"prompt": f"#{n}", "row_options": json.dumps({"regex": f"{n}[a-z]"})} for n in range(96)
    ]
    items[7]["row_options"] = "{"
    rows = (
        ray.data.from_items(items, override_num_blocks=12)
        .map_batches(
            GenerateWithNodeId,
            fn_constructor_args=(model_path, Sampling(processors=[kill_worker_once])),
            fn_constructor_kwargs={"options_column": "row_options", "logprobs": 0},
            compute=ray.data.ActorPoolStrategy(size=2),
            num_cpus=1.5,  # one actor per node
            batch_size=8,
        )
        .take_all()
    )
    assert (tmp_path / "killed").exists()
    assert len({row["node"] for row in rows}) == 2
    assert sorted(row["prompt"] for row in rows) == sorted(item["prompt"] for item in items)
    assert [row["prompt"] for row in rows if row["error"]] == ["#7"]
    assert all(row["error"] or row["generated_text"][:-1] == row["prompt"][1:] for row in rows)


def test_instances_chain_and_keep_other_columns(cluster, model_path, load):
    items = [{"n": n, "messages": [{"role": "user", "content": f"{n}"}]} for n in range(4)]
    items[2]["messages"][0]["role"] = "nobody"
    one_worker = {"batch_size": 1, "compute": ray.data.TaskPoolStrategy(size=1)}
    rows = (
        ray.data.from_items(items, override_num_blocks=4)
        .map_batches(Chat(model_path, regex="[a-z]{5}"), **one_worker)
        .map_batches(Embed(model_path, column="generated_text", prefix="e_"), **one_worker)
        .take_all()
    )
    assert {row["n"]: row["messages"] for row in rows} == {i["n"]: i["messages"] for i in items}
    model = load(model_path)
    for row in rows:
        if row["n"] == 2:
            assert (row["e_embedding"], row["e_error"]) == (None, "generated_text is null")
        else:
            expected = model.embed(row["generated_text"])
            np.testing.assert_allclose(row["e_embedding"], expected, atol=1e-4)


@pytest.mark.parametrize(("cpus", "threads"), [(0.5, 1), (1, 1), (2, min(2, count_usable_cpus()))])
def test_threads_follow_the_cpus_that_ray_assigned(cluster, model_path, cpus, threads):
    @ray.remote(num_cpus=cpus)
    def get_thread_count(predict):
        return predict._model_and_sampling[0]._options["threads"]

    assert ray.get(get_thread_count.remote(Embed(model_path))) == threads


@pytest.fixture(scope="module")
def example_globals(cluster):
    """Run the manual's examples and return their globals. The tests below use their server."""
    page = (PROJECT_ROOT / "docs" / "scaling.md").read_text("utf-8")
    examples = re.findall(r"^```python ray\n(.*?)^```$", page, re.M | re.S)
    exec("\n".join(examples), namespace := {})
    return namespace


def test_the_manuals_examples(example_globals):
    assert example_globals["chunk"].choices[0].finish_reason
    assert example_globals["row"]["completion_tokens"] == 4


def test_the_openai_client_through_serve(example_globals, model_path, load):
    client, model = example_globals["client"], load(model_path)
    request = {"model": "model", "messages": HELLO_MESSAGES, "max_tokens": 6, "temperature": 0}
    expected = model.chat(HELLO_MESSAGES, GREEDY, max_tokens=6).text
    assert client.chat.completions.create(**request).choices[0].message.content == expected
    chunks = client.chat.completions.create(**request, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    (vector,) = client.embeddings.create(model="model", input="one").data
    np.testing.assert_allclose(vector.embedding, model.embed("one"), atol=1e-4)


def test_the_access_rules_hold(example_globals):
    with pytest.raises(openai.AuthenticationError):
        example_globals["client"].with_options(api_key="wrong").models.list()
    for header in {"Host": "other.test"}, {"Origin": "http://other.test"}:
        with pytest.raises(openai.PermissionDeniedError):
            example_globals["client"].models.list(extra_headers=header)


@pytest.fixture(scope="module")
def control_directory(cluster, model_path, tmp_path_factory):
    """A directory of flag files that control and observe a replica example_globals under /llm."""
    directory = tmp_path_factory.mktemp("control_directory")

    class PatchingSettings(Settings):
        def __post_init__(self):
            """Patch the replica, where this runs because the replica copies its settings."""
            from llama_cffi._native.context import NativeContext
            from llama_cffi.server import access
            from llama_cffi.server.registry import ModelRegistry

            def process_batch(self, kind, tokens, spans, process=NativeContext.process_batch):
                while spans[0].position and (directory / "hold").exists():
                    time.sleep(0.01)
                process(self, kind, tokens, spans)

            def close(self, close=ModelRegistry.close):
                threads = [item.model._options["threads"] for item in self.loaded_models]
                close(self)
                (directory / "closed").write_text(str(threads))

            if ray.get_runtime_context().worker.mode == ray.WORKER_MODE:
                NativeContext.process_batch, ModelRegistry.close = process_batch, close
                access.is_external_address = lambda address: (
                    directory / f"exposed {address}"
                ).is_file()

    app = application(PatchingSettings(default_model=model_path), graceful_shutdown_wait_loop_s=0.1)
    serve.run(app, name="patched", route_prefix="/llm")
    return directory


def get_admitted_count():
    metrics = httpx2.get(f"{URL}/llm/metrics", timeout=60).text
    return float(re.search(r"^llama_cffi_admitted (\S+)", metrics, re.M)[1])


def test_streams_are_unbuffered_concurrent_and_cancelled_on_disconnect(control_directory):
    (control_directory / "hold").touch()  # no generation gets past its first token
    body = {"prompt": "a", "regex": "a+", "logprobs": 0, "stream": True}
    with httpx2.Client(timeout=60) as http, contextlib.ExitStack() as streams:
        first = streams.enter_context(http.stream("POST", f"{URL}/llm/v1/completions", json=body))
        events = first.iter_lines()
        assert '"text":"a"' in next(events)
        proxy = LoopbackServer(8000, state=None, http=None)
        for _ in range(7):  # more than Ray lets into a replica by default
            streams.enter_context(proxy.send_raw_request("/llm/v1/completions", body))
        wait_until(lambda: get_admitted_count() == 8)
    wait_until(lambda: get_admitted_count() == 0)
    (control_directory / "hold").unlink()


def test_without_a_key_access_depends_on_the_proxy_address(control_directory):
    client = openai.OpenAI(base_url=f"{URL}/llm/v1", api_key="none")
    assert client.chat.completions.create(
        model="model", messages=HELLO_MESSAGES, max_tokens=1
    ).choices
    (control_directory / "exposed 127.0.0.1").touch()
    with pytest.raises(openai.PermissionDeniedError, match="loopback"):
        client.models.list()


def test_a_replica_that_is_shut_down_closes_its_single_threaded_model(control_directory):
    serve.delete("patched")
    assert (control_directory / "closed").read_text() == "[1]"
