"""Across requests, growth, eviction, offload, restart and cancel, logits match a cold run's."""

import math
import shutil
from collections import Counter, defaultdict
from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from llama_cffi import ControlVector, Model
from llama_cffi._native import params
from tests.engine.harness import EngineDriver, use_gpu_policy
from tests.reference import MEMORY_KINDS, LogitsRecorder, make_random_tokens

load_options = st.fixed_dictionaries(
    {
        "n_ctx": st.sampled_from([None, None, 512]),
        "parallel": st.sampled_from([8, 3, 1]),
        "batch_size": st.sampled_from([32, 128]),
        "prefix_cache_bytes": st.sampled_from([None, None, 0, 200_000]),
        "draft": st.booleans(),
    }
)
indexes = st.integers(0, 99)


class EngineMachine(RuleBasedStateMachine):
    def __init__(self, path, directory, events):
        super().__init__()
        shutil.rmtree(directory, ignore_errors=True)
        self.path, self.directory, self.events = path, directory, events
        self.histories = [[1]]
        self.driver = None

    @initialize(options=load_options, as_gpu=st.booleans())
    def start(self, options, as_gpu):
        with use_gpu_policy() if as_gpu else nullcontext():
            model = Model(self.path, threads=1, prefix_cache_directory=self.directory, **options)
        self.driver, self.requests = EngineDriver(model), []
        self.vector = ControlVector({1: np.ones(model.n_embd)})
        self.recorders = defaultdict(LogitsRecorder)
        # Whichever rules are drawn, each model continues the previous one's work under pressure.
        self.add_requests(0, 0, [150, 150, 1, 1, 1], 0, max_tokens=8)

    @rule(options=load_options, as_gpu=st.booleans())
    def restart(self, options, as_gpu):
        self.teardown()
        self.start(options, as_gpu)

    @rule(
        index=indexes,
        removed_count=st.sampled_from([0, 0, 3, 50]),
        added_counts=st.lists(st.sampled_from([150, 20, 1]), min_size=1, max_size=3),
        max_tokens=st.sampled_from([1, 8, 40]),
        token_budget=st.sampled_from([math.inf, math.inf, 2]),
        scale=st.sampled_from([0, 0, 0, 0.5]),
        seed=st.sampled_from([None, None, 1]),
    )
    def add_requests(self, index, removed_count, added_counts, scale, **options):
        history = self.histories[-1 - index % len(self.histories)]
        prefix = history[: min(300, max(1, len(history) - removed_count))]
        self.driver.recorder = self.recorders[scale]
        for count in added_counts:
            prompt = prefix + make_random_tokens(count, len(self.histories))
            request = self.driver.add_request(prompt, adapters={self.vector: scale}, **options)
            self.requests.append(request)
            self.histories.append(request.sequence.tokens)
        self.driver.run_steps(index % 4)

    @rule(step_count=st.sampled_from([1, 5, 60]))
    def run_steps(self, step_count):
        self.driver.run_steps(step_count)

    @rule(index=indexes)
    def cancel(self, index):
        if self.requests:
            self.driver.core.remove_requests([self.requests.pop(index % len(self.requests))])

    @rule()
    def offload_cached_prefixes(self):
        self.driver.core.prefix_cache.ensure_free_sequence_ids(256)

    def teardown(self):
        if not self.driver:
            return
        with self.driver.model as model:
            self.driver.run_steps(60)
            self.offload_cached_prefixes()
            self.add_requests(0, 0, [1], 0, max_tokens=1)
            for request in self.requests:
                self.driver.core.add_token_budget(request, math.inf, [])
            self.driver.run_until_idle()
            for request in self.requests:
                usage = request.output.completion.usage
                self.events.update(host=usage.host_cached_tokens, disk=usage.disk_cached_tokens)
            self.events.update(growth=model._engine.native.recreation_count)
            for scale, recorder in self.recorders.items():
                if recorder.records:
                    recorder.assert_matches_reference(model, adapters={self.vector: scale})


@pytest.mark.parametrize("kind", MEMORY_KINDS)
def test_engine(tiny, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(params, "_INITIAL_CPU_CACHE", (0, 256, 256))
    events = Counter()
    run_state_machine_as_test(
        lambda: EngineMachine(tiny(kind), tmp_path / "cache", events),
        settings=settings(max_examples=8, stateful_step_count=20),
    )
    assert all(events[name] for name in ("host", "disk", "growth")), events
