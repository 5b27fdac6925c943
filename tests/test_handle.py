"""Native ownership under garbage collection, interrupts and pickling."""

import gc
import logging
import pickle
import random
from functools import partial

import pytest

import llama_cffi
from llama_cffi import ArgumentTypeError, ClosedError, errors
from llama_cffi._native import Handle, ffi, lib, log
from llama_cffi.isolation import WorkerError
from tests.interrupts import call_with_interrupt
from tests.models import write_tiny_lora
from tests.reference import assert_close, compute_reference_logits

PARENT, CHILD = ffi.cast("void *", 1), ffi.cast("void *", 2)


def test_an_object_is_freed_after_its_last_borrow_and_its_children():
    freed = []
    parent = Handle("parent", PARENT, freed.append)
    child = Handle("child", CHILD, freed.append, parent)
    with child.borrow() as pointer:
        parent.close()
        child.close()
        assert (pointer, freed) == (CHILD, [])
    assert freed == [CHILD, PARENT]
    with pytest.raises(ClosedError, match="the child is closed"):
        child.borrow()


def test_the_cycle_collector_frees_a_child_before_its_parent():
    freed = []
    cycle = [Handle("parent", PARENT, freed.append)]
    cycle += [Handle("child", CHILD, freed.append, cycle[0]), cycle]
    del cycle
    gc.collect()
    assert freed == [CHILD, PARENT]


def test_an_interrupt_never_skips_or_repeats_a_free():
    def borrow_and_close(handles):
        for handle in handles:
            with handle.borrow():
                handle.close()

    generator = random.Random(0)
    for _ in range(300):
        freed = []
        handles = [Handle("object", CHILD, freed.append) for _ in range(200)]
        call_with_interrupt(partial(borrow_and_close, iter(handles)), generator.uniform(2e-5, 1e-4))
        del handles
        assert len(freed) == 200


def test_an_interrupt_in_the_log_callback_is_raised_after_the_native_call(caplog, monkeypatch):
    def interrupt_once(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(log.logger, "log", interrupt_once)
    with caplog.at_level(logging.ERROR), pytest.raises(KeyboardInterrupt):
        lib.gguf_init_from_file(b"/no/such/file.gguf", {})


@pytest.mark.filterwarnings(
    "ignore::pytest.PytestUnraisableExceptionWarning", "ignore::ResourceWarning"
)
def test_interrupted_context_and_lora_creation_leave_no_lock_held(model, tmp_path):
    path, generator = write_tiny_lora(tmp_path / "lora.gguf"), random.Random(0)
    expected = compute_reference_logits(model, [5, 6])
    for create in (lambda: model.context(n_ctx=16).close(), lambda: model.load_lora(path)):
        for _ in range(100):
            call_with_interrupt(create, generator.uniform(1e-4, 4e-3))
            native_model = model._native_model
            locks = native_model._writer_lock, *native_model._reader_locks
            assert not any(lock.locked() for lock in locks)
    assert_close(compute_reference_logits(model, [5, 6]), expected)


def test_pickling_native_objects_raises_a_clear_error(model, tmp_path):
    lora = model.load_lora(write_tiny_lora(tmp_path / "lora.gguf"))
    for value in (model, model.tokenizer, model.context(n_ctx=16), lora):
        with pytest.raises(ArgumentTypeError, match=f"cannot pickle a {type(value).__name__}"):
            pickle.dumps(value)


EXCEPTION_ARGUMENTS = {
    errors.ContextFullError: (9, 8),
    errors.IncompleteOutputError: ("message", "length"),
    errors.OutOfMemoryError: ("message", "CPU", 2, 1),
    errors.OutputError: ("message", "text"),
    errors.ToolCallError: ("message", {"completion": 1}),
    WorkerError: ("crash", "message"),
}
EXCEPTION_TYPES = [getattr(llama_cffi, name) for name in vars(errors) if name.endswith("Error")]


@pytest.mark.parametrize("error_type", [*EXCEPTION_TYPES, WorkerError])
def test_exceptions_survive_pickling(error_type):
    error = error_type(*EXCEPTION_ARGUMENTS.get(error_type, ["message"]))
    restored = pickle.loads(pickle.dumps(error))
    assert (type(restored), str(restored), vars(restored)) == (error_type, str(error), vars(error))
