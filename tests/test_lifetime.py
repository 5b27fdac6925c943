"""Closing, interrupting, forking and memory leaks. Tests that could crash use a subprocess."""

import gc
import threading

import pytest

from llama_cffi import ClosedError, LlamaError, Model, Sampling
from tests.subprocesses import run_python

PRELUDE = """
        import gc, os, signal, sys, threading, time
        from llama_cffi import *
        path, greedy = sys.argv[1], Sampling(temperature=0)
"""


def run_in_subprocess(code, path):
    return run_python(PRELUDE + code, path)


def test_everything_raises_after_close(model):
    stream, prediction = model.stream("x"), model.predict("x")
    context = model.context(n_ctx=16)
    sequence = context.sequence()
    model.close()
    model.close()
    for call in (
        lambda: model.generate("x"),
        lambda: model.stream("x"),
        lambda: model.encode("x"),
        lambda: model.decode([5]),
        model.context,
        stream.result,
        prediction.next,
        context.sequence,
        lambda: sequence.extend([5]),
    ):
        with pytest.raises(ClosedError, match="closed"):
            call()
    for resource in (stream, prediction, sequence, context):
        resource.close()


def test_the_engine_thread_stops_when_the_model_and_its_streams_are_dropped(tiny):
    before = set(threading.enumerate())
    stream = Model(tiny(), threads=1).stream("x", Sampling(temperature=0), max_tokens=99)
    (thread,) = set(threading.enumerate()) - before
    gc.collect()
    assert len(stream.result().tokens) == 99
    del stream
    thread.join(30)
    assert not thread.is_alive()


def test_a_sampler_that_generates_gets_an_error_and_no_deadlock(model):
    with pytest.raises(LlamaError, match="cannot generate with the model that is calling it"):
        model.generate("x", Sampling(processors=[lambda *_: model.generate("y")]))


def test_close_is_safe_during_calls_on_other_threads(tiny):
    code = """
        def generate(model):
            model.generate_many([[5] * 900, [6] * 900])
        def stream(model):
            list(model.stream([7] * 1500))
        def extend(model):
            model.context().sequence().extend([8] * 1500)
        def encode(model):
            model.encode("one two " * 5000)
        def close_from_a_sampler(model):
            time.sleep(0.02)
            model.generate("x", Sampling(processors=[lambda *_: model.close()]))

        def repeat_until_closed(function, model):
            try:
                while True:
                    function(model)
            except ClosedError:
                pass

        for delay in (0, 0.001, 0.01, 0.03, 0.1):
            model = Model(path, threads=1)
            functions = (generate, stream, extend, encode, close_from_a_sampler)
            threads = [
                threading.Thread(target=repeat_until_closed, args=(function, model))
                for function in functions
            ]
            for thread in threads:
                thread.start()
            time.sleep(delay)
            model.close()
            for thread in threads:
                thread.join()
        print("done")
    """
    assert run_in_subprocess(code, tiny()) == "done"


def test_ctrl_c_stops_a_long_prompt_and_leaves_the_model_usable(smol_path):
    code = """
        model = Model(path, threads=1, n_ctx=4096, batch_size=2048, micro_batch_size=32)
        prompt = model.encode("The quick brown fox jumps over the lazy dog. " * 390)
        expected = model.generate(prompt[:20], greedy, max_tokens=4).tokens
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            model.generate(prompt)
        except KeyboardInterrupt:
            print("interrupted")
        # If the batch had finished, all 100 tokens would be in the prefix cache.
        print(model.generate(prompt[:100], max_tokens=0).usage.cached_tokens < 99)
        print(model.generate(prompt[:20], greedy, max_tokens=4).tokens == expected)
    """
    assert run_in_subprocess(code, smol_path).split() == ["interrupted", "True", "True"]


def test_a_forked_child_gets_an_error_and_can_load_its_own(tiny):
    code = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
        model = Model(path, threads=2)
        expected = model.generate("x", greedy, max_tokens=5).tokens
        stream, sequence = model.stream("x"), model.context().sequence()
        if not os.fork():
            signal.alarm(60)
            for call in (lambda: model.generate("x"), stream.result, lambda: sequence.extend([5])):
                try:
                    call()
                except ClosedError as error:
                    print("forked" in str(error))
            model.close()
            print(Model(path, threads=2).generate("x", greedy, max_tokens=5).tokens == expected)
            sys.exit()
        print(os.wait()[1] == 0, model.generate("x", greedy, max_tokens=5).tokens == expected)
    """
    assert run_in_subprocess(code, tiny()).split() == ["True"] * 6


def test_a_forked_child_does_not_free_a_thread_local_model(tiny):
    code = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
        def load_and_block():
            storage.model = Model(path, threads=2, gpu_layers=0)
            storage.context = storage.model.context(threads=1)
            loaded.set()
            threading.Event().wait()
        storage, loaded = threading.local(), threading.Event()
        threading.Thread(target=load_and_block, daemon=True).start()
        loaded.wait()
        if not os.fork():
            signal.alarm(60)
            gc.collect()
            sys.exit(path not in open("/proc/self/maps").read())
        print(os.wait()[1])
    """
    assert run_in_subprocess(code, tiny()) == "0"


def test_logits_stored_by_a_sampler_stay_readable(smol_path):
    code = """
        stored_logits = []
        model = Model(path, threads=1, n_ctx=256)
        sampling = Sampling(processors=[lambda _, row: stored_logits.append(row)])
        model.generate("Hi", sampling, max_tokens=1)
        model.generate(list(range(100, 170)), max_tokens=0, prompt_logprobs=0)  # many more rows
        stored_logits[0].sum()
        model.close()
        del model
        gc.collect()
        print(stored_logits[0].sum() == stored_logits[0].sum())
    """
    assert run_in_subprocess(code, smol_path) == "True"


GET_RSS_SOURCE = """
        def get_rss_megabytes():
            gc.collect()
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6
"""


def test_memory_does_not_grow_over_fifty_loads(tiny):
    code = """
        closed = []  # closing must free them, not the garbage collector
        def load_and_close(count):
            for _ in range(count):
                with Model(path, threads=2, mmap=False) as model:
                    model.generate("x", max_tokens=1)
                closed.append(model)
            return get_rss_megabytes()
        before = load_and_close(5)
        growth = load_and_close(50) - before
        print(growth, len(os.listdir("/proc/self/task")) - threading.active_count())
    """
    growth, native_threads = map(float, run_in_subprocess(GET_RSS_SOURCE + code, tiny()).split())
    # Leaked models would add over 150 MB. RSS also rises once by up to 25 MB without a leak.
    assert growth < 50
    assert native_threads < 50


def test_memory_does_not_grow_over_a_thousand_requests(tiny):
    code = """
        model = Model(path, threads=1, draft=False)
        sampling = Sampling(repeat_penalty=1.1, dry_multiplier=0.5, xtc_probability=0.1)
        def run_requests(count):
            for n in range(count // 2):
                model.generate([3 + n % 250] * 9, sampling, max_tokens=3, stop="zz", logprobs=2)
                next(model.stream([3 + n % 250], sampling, max_tokens=3))
            return get_rss_megabytes(), len(gc.get_objects())
        before = run_requests(200)
        print(*(after - start for after, start in zip(run_requests(1000), before)))
    """
    growth, objects = map(float, run_in_subprocess(GET_RSS_SOURCE + code, tiny()).split())
    assert growth < 2
    assert objects < 500
