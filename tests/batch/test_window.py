"""The sliding window: a slow row blocks no other row, and buffering is bounded."""

import os
import sys

import pytest

from llama_cffi import Sampling
from llama_cffi._native.context import NativeContext
from llama_cffi.batch import window
from llama_cffi.batch.rows import BatchRow
from tests.random_interrupts import check_after_random_interrupts


@pytest.fixture
def batch_sizes(monkeypatch):
    """A list that records the number of sequences in each batch."""
    sizes, decode = [], NativeContext.decode

    def record_batch_size(context, tokens, spans, *arguments, **options):
        sizes.append(len(spans))
        return decode(context, tokens, spans, *arguments, **options)

    monkeypatch.setattr(NativeContext, "decode", record_batch_size)
    return sizes


def process_rows(model, rows):
    without_eos = Sampling(temperature=0, logit_bias={model.tokenizer.eos: float("-inf")})
    return window.process_rows_in_order(model, without_eos, rows, lambda row: row)


def make_rows(token_counts, length=0):
    return [
        BatchRow("prompt", [5 + index], {"max_tokens": count}, length)
        for index, count in enumerate(token_counts)
    ]


def test_rows_overtake_a_slow_row_until_the_window_is_full(load, tiny, monkeypatch):
    monkeypatch.setattr(window, "MAX_PENDING_ROWS", 20)
    rows = iter(make_rows([500] + [1] * 49))
    results = process_rows(load(tiny(), parallel=2, draft=False), rows)
    assert next(results)["usage"]["completion_tokens"] == 500
    assert len(list(rows)) == 30


def test_huge_lines_run_one_at_a_time(model, batch_sizes):
    assert len(list(process_rows(model, make_rows([30] * 5, length=2**30)))) == 5
    assert set(batch_sizes) == {1}


def test_a_slow_row_does_not_leave_batches_empty(load, tiny, batch_sizes):
    model = load(tiny(), parallel=4, draft=False)
    list(process_rows(model, make_rows([30, 3, 3, 3] * 10)))
    assert batch_sizes.count(4) > len(batch_sizes) / 3  # in groups of four, it would be a tenth


def test_the_default_concurrency_is_reached_without_threads(model, batch_sizes):
    model.generate("a", max_tokens=1)  # starts the engine's thread
    thread_count = len(sys._current_frames())
    for _ in process_rows(model, make_rows([24] * 130)):
        assert len(sys._current_frames()) <= thread_count
    assert max(batch_sizes) == 64


def test_texts_are_embedded_together_and_a_group_at_a_time(
    load, multipurpose_model_path, monkeypatch
):
    monkeypatch.setattr(window, "_GROUP_TOKENS", 10)
    rows = iter([BatchRow("embed", [5, 6], {})] * 12)
    results = window.process_rows_in_order(
        load(multipurpose_model_path), Sampling(), rows, lambda row: row
    )
    assert next(results)["embedding"].shape == (64,)
    assert len(list(rows)) == 7


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_random_interrupts_do_not_deadlock_the_window(model):
    def get_finish_reasons():
        return [result["finish_reason"] for result in process_rows(model, make_rows([1] * 3))]

    def check_results():
        assert get_finish_reasons() == ["length"] * 3

    check_after_random_interrupts(get_finish_reasons, check_results)
