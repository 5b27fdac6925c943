"""Runs a model's real engine step on the test's thread, one step at a time."""

import math
from contextlib import contextmanager

import pytest

from llama_cffi import Sampling
from llama_cffi.engine.batch_policy import GPU_POLICY
from llama_cffi.engine.speculative.cost import GPU_COST
from tests.reference import LogitsRecorder


@contextmanager
def use_gpu_policy():
    """Make the models that load in this block batch and sample as they would on a GPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("llama_cffi.engine.core.choose_batch_policy", lambda _: GPU_POLICY)
        patch.setattr("llama_cffi.engine.speculative.decoder.get_step_cost", lambda _: GPU_COST)
        yield


class EngineDriver:
    """The engine thread stays blocked on its command queue, because nothing is sent to it."""

    def __init__(self, model):
        self.model = model
        self.core = model._engine.core
        self.recorder = LogitsRecorder()
        self.batches = []
        native = model._engine.native

        def record_batch(tokens, spans, overlapped_work):
            logits = type(native).decode(native, tokens, spans, overlapped_work)
            self.batches.append(spans)
            return logits

        native.decode = record_batch

    @property
    def computed_token_count(self):
        return sum(span.n_tokens for spans in self.batches for span in spans)

    def add_request(
        self, prompt, max_tokens=3, *, seed=None, token_budget=math.inf, sampling=None, **options
    ):
        sampling = sampling or Sampling(temperature=0, seed=seed, processors=[self.recorder])
        request = self.model._input_processor.create_generation_request(
            prompt, sampling, {"max_tokens": max_tokens, **options}, streaming=False
        )
        request.stream_token_budget = token_budget
        self.core.add_request(request)
        return request

    def run_steps(self, step_count=1):
        for _ in range(step_count):
            self.core.run_step()

    def run_until_idle(self):
        for _ in range(10_000):
            if not self.core.run_step():
                return
        raise AssertionError("the engine makes no progress")

    def run_request(self, prompt, max_tokens=3, **options):
        """Run one request to its end, and return its usage."""
        request = self.add_request(prompt, max_tokens, **options)
        self.run_until_idle()
        return request.output.completion.usage
