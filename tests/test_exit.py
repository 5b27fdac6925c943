"""Interpreter exit while models are open and daemon threads are inside native calls."""

import os
import random

import pytest

from tests.models import write_tiny_lora, write_tiny_projector
from tests.subprocesses import run_python

# Raise it for a stress test. The exits are distributed over the workloads.
EXIT_COUNT = int(os.environ.get("LLAMA_CFFI_TEST_EXIT_COUNT", "4"))

# Each runs in a loop on its own daemon thread.
WORKLOADS = [
    [
        "model.embed([[5 + n] * 900 for n in range(4)], pooling='mean')",
        "model.context().sequence().extend([8] * 1500)",
    ],
    [
        "model.generate([random.randrange(3, 259)] * 1500)",
        "list(model.stream('x', max_tokens=20, regex='[a-z]+' + str(random.random())))",
    ],
    [
        "model.encode('one two ' * 5000)",
        "Model(path, threads=2, n_ctx=64, progress=lambda _: None).close()",
        "Model(io.BytesIO(path.read_bytes()), threads=1).load_lora(lora)",
        "quantize(path, lora.with_name('quantized.gguf'), 'q8_0', threads=1, overwrite=True)",
    ],
    [
        "vision.chat([{'role': 'user', 'content': [make_image()]}], max_tokens=1)",
        "context = model.context(); s = context.sequence(); s.extend([5] * 99); s.save()",
    ],
]
# Keeps the process alive after llama.cpp's static destructors, so that a running call crashes.
DELAY_TERMINATION = """
import ctypes
libc = ctypes.CDLL(None)
libc["__cxa_atexit"](libc.usleep, ctypes.c_void_p(300_000), None)
"""
RUN_WORKLOAD = """
import io, random, sys, threading, time
from pathlib import Path
from llama_cffi import Model, quantize

path, gemma, projector, lora = map(Path, sys.argv[1:5])
delay_seconds, *statements = sys.argv[5:]
model = Model(path, threads=1)
if "vision" in statements[0]:
    from PIL import Image
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    vision = Model(gemma, mmproj=projector, chat_template=template, threads=1)

def make_image():
    return {"type": "image", "data": Image.frombytes("RGB", (8, 8), random.randbytes(192))}

def repeat(statement):
    exec(statement)
    first_iterations.release()
    while True:
        exec(statement)

first_iterations = threading.Semaphore(0)
for statement in statements:
    threading.Thread(target=repeat, args=[statement], daemon=True).start()
print(all(first_iterations.acquire(timeout=60) for _ in statements))
time.sleep(float(delay_seconds))
"""
# Prints whether the model file is mapped: at the start of exit, and during finalization.
REPORT_MAPPING = """
import atexit, os, sys, threading
from llama_cffi import Model

def report_mapping(open=open, write=os.write, path=sys.argv[1]):
    with open("/proc/self/maps", "rb") as maps:
        write(1, b"mapped " if path.encode() in maps.read() else b"freed ")

class Reporter:
    __del__ = staticmethod(report_mapping)

atexit.register(report_mapping)
sys.reporter = Reporter()
model = Model(sys.argv[1], threads=1)
threading.Thread(target=lambda _: threading.Event().wait(), args=[model], daemon=True).start()
"""


@pytest.mark.parametrize("index", range(EXIT_COUNT))
def test_exit_during_native_calls_is_clean(tiny, tmp_path, index):
    projector = write_tiny_projector("gemma3", tmp_path / "projector.gguf")
    paths = tiny(), tiny("gemma3"), projector, write_tiny_lora(tmp_path / "lora.gguf")
    delay_seconds = random.Random(index).uniform(0, 0.1)
    statements = WORKLOADS[index % len(WORKLOADS)]
    code = DELAY_TERMINATION + RUN_WORKLOAD
    assert run_python(code, *paths, delay_seconds, *statements) == "True"


def test_exit_aborts_a_batch_that_would_outlast_the_interpreter(tiny):
    code = """
import sys, threading, time
from llama_cffi import Model
from llama_cffi.native import lib

context = Model(sys.argv[1], threads=1).context(n_ctx=2**15, batch_size=2**15, micro_batch_size=8)
threading.Thread(target=context.sequence().extend, args=[[5] * 2**15], daemon=True).start()
while not lib.shim_count_running_calls():
    time.sleep(0.001)
time.sleep(0.2)
print("running")
"""
    assert run_python(DELAY_TERMINATION + code, tiny()) == "running"


def test_exit_frees_an_open_model_with_its_contexts(tiny):
    code = """
streams = [model.stream([5 + n] * 1000) for n in range(4)]
next(streams[0])
sequence = model.context().sequence()
sequence.extend([5])
model.embed("x", pooling="mean")
"""
    assert run_python(REPORT_MAPPING + code, tiny()) == "mapped freed"


def test_an_atexit_handler_registered_before_the_import_can_generate(tiny):
    code = """
        import atexit, sys
        atexit.register(lambda: print(len(model.generate([1], greedy, max_tokens=3).tokens)))
        from llama_cffi import Model, Sampling
        model, greedy = Model(sys.argv[1], threads=1), Sampling(temperature=0)
    """
    assert run_python(code, tiny()) == "3"


def test_exit_does_not_wait_forever_for_blocked_user_code(tiny):
    code = """
        import sys, threading
        from llama_cffi import Model

        def block(*_):
            all_blocked.wait()
            threading.Event().wait()

        def block_with_raw_pointer():
            with Model(sys.argv[1], threads=1).raw():
                block()

        all_blocked = threading.Barrier(3)
        threading.Thread(target=lambda: Model(sys.argv[1], progress=block), daemon=True).start()
        threading.Thread(target=block_with_raw_pointer, daemon=True).start()
        all_blocked.wait()
        print("exiting")
    """
    assert run_python(code, tiny()) == "exiting"


def test_a_child_forked_during_a_free_can_exit():
    code = """
        import os, signal, sys, threading, warnings
        from llama_cffi._native import Handle, ffi

        def free_slowly(_):
            free_started.set()
            child_exited.wait()

        warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
        free_started, child_exited = threading.Event(), threading.Event()
        handle = Handle("object", ffi.NULL, free_slowly, close_at_exit=True)
        threading.Thread(target=handle.close).start()
        free_started.wait()
        if not os.fork():
            signal.alarm(30)
            sys.exit()
        print(os.wait()[1])
        child_exited.set()
    """
    assert run_python(code) == "0"


def test_a_thread_can_use_a_model_after_the_main_thread_ends(tiny):
    code = """
        import sys, threading
        from pathlib import Path
        from llama_cffi import Model

        def generate_after_main_thread():
            threading.main_thread().join()
            for source in (sys.argv[1], Path(sys.argv[1]).read_bytes()):
                model = Model(source, threads=1)
                model.encode("one two " * 50_000)
                sequence = model.context().sequence()
                sequence.extend([5])
                print(bool(sequence.save()), model.generate([1], max_tokens=0).finish_reason)

        threading.Thread(target=generate_after_main_thread).start()
    """
    assert run_python(code, tiny()).splitlines() == ["True length"] * 2
