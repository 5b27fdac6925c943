import pytest

from llama_cffi._native import thread_pools


@pytest.mark.parametrize(("on_gpu", "expected_polling"), [(True, False), (False, True)])
def test_cpu_workers_poll_only_without_a_gpu(monkeypatch, on_gpu, expected_polling):
    monkeypatch.setattr(thread_pools, "_ggml_threadpool_new", lambda params: params)
    params = thread_pools.acquire_thread_pool(1, on_gpu=on_gpu).pointer
    assert (params.poll > 0) == expected_polling
