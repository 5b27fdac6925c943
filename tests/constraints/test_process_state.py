"""Constraints under pickling, forks, interrupts and concurrently starting threads."""

import gc
import os
import pickle
import random
import threading
import weakref

import pytest
from pydantic import BaseModel

from llama_cffi import Sampling, Tokenizer
from llama_cffi.constraints import Grammar, JsonSchema, Regex
from llama_cffi.constraints.tokenizer_info import TokenizerInfo
from tests.constraints.helpers import get_allowed_tokens, start_constraint
from tests.interrupts import call_with_interrupt
from tests.subprocesses import run_python

requires_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")


class Answer(BaseModel):
    is_correct: bool


@pytest.mark.parametrize(
    "options",
    [
        {"schema": {"enum": [[1], [2]]}},
        {"schema": Answer},
        {"regex": "[12]"},
        {"grammar": "root ::= [12]"},
    ],
    ids=["schema", "pydantic", "regex", "grammar"],
)
def test_constrained_completion_pickles_as_plain_data(model, options):
    completion = model.generate("a", Sampling(seed=0), **options)
    data = pickle.dumps(completion)
    assert len(data) < 1500
    restored = pickle.loads(data)
    assert (restored, restored.parsed) == (completion, completion.parsed)
    assert (restored.parsed is not None) == ("schema" in options)


@pytest.mark.parametrize(
    "create_constraint", [lambda: JsonSchema({}), lambda: Regex("a"), lambda: Grammar("root ::= .")]
)
def test_parse_callable_does_not_keep_the_constraint_alive(tokenizer, create_constraint):
    constraint = start_constraint(create_constraint(), tokenizer)
    parse, reference = constraint.parse, weakref.ref(constraint)
    del constraint
    gc.collect()
    assert reference() is None
    assert parse("null") is None


def test_compiling_never_sets_the_process_wide_stack_size(tokenizer, monkeypatch):
    monkeypatch.delattr(threading, "stack_size")
    for constraint in (JsonSchema({"const": "stack size"}), Regex("stack size")):
        assert start_constraint(constraint, tokenizer).forced()


@requires_fork
def test_a_child_forked_during_compilation_can_use_its_own_model(tiny):
    code = """
        import itertools, os, signal, sys, threading, time, warnings
        from llama_cffi import Model
        from llama_cffi.constraints import JsonSchema

        def compile_schemas():
            for index in itertools.takewhile(lambda _: not finished.is_set(), itertools.count()):
                JsonSchema({"const": index})

        warnings.simplefilter("ignore", DeprecationWarning)  # for forking with threads
        finished = threading.Event()
        thread = threading.Thread(target=compile_schemas)
        thread.start()
        while "llguidance" not in sys.modules:  # the first fork happens during this import
            time.sleep(0)
        for _ in range(4):
            if not (pid := os.fork()):
                signal.alarm(30)
                with Model(sys.argv[1], threads=1, n_ctx=64) as model:
                    os._exit(model.generate("a", schema={"const": 7}).parsed)
            print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        finished.set()
        thread.join()
    """
    assert run_python(code, tiny()).split() == ["7"] * 4


@requires_fork
def test_a_forked_child_inherits_no_held_lock(tiny):
    code = """
        import os, signal, sys, threading, warnings
        from llama_cffi import ClosedError, Tokenizer
        from llama_cffi.constraints import Grammar
        from llama_cffi.sampling import Chain, TopK

        tokenizer, gbnf = Tokenizer(sys.argv[1]), "root ::= [ab]+"
        grammar, top_k = Grammar(gbnf), TopK(1)
        Chain(grammar, top_k, tokenizer=tokenizer).sample([0] * tokenizer.n_vocab)
        cache_lock = grammar._tokenizer_info._lock.get_lock()
        grammar_lock = grammar._matcher._grammar.lock.get_lock()
        acquired = threading.Event()

        def hold_locks():
            with cache_lock, grammar_lock, top_k._handle.lock:
                acquired.set()
                threading.Event().wait()

        threading.Thread(target=hold_locks, daemon=True).start()
        acquired.wait()
        warnings.simplefilter("ignore", DeprecationWarning)  # for forking with threads
        if not (pid := os.fork()):
            signal.alarm(30)
            Chain(Grammar(gbnf), tokenizer=tokenizer).transform([0] * tokenizer.n_vocab)
            try:
                top_k.copy()
            except ClosedError:
                os._exit(7)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    """
    assert run_python(code, tiny()) == "7"


def test_interrupts_leave_a_shared_grammar_correct_and_unlocked(tiny):
    gbnf = 'root ::= "(" root ")" | [a-zé語]{1,40} root? "."'
    text, generator = "((abé語cdefgh(x.)".encode(), random.Random(0)

    def compute_masks():
        grammar = start_constraint(Grammar(gbnf), tokenizer)
        masks = []
        for byte in text:
            grammar.accept_text(bytes([byte]))
            masks.append(get_allowed_tokens(grammar, tokenizer).tolist())
        return masks

    with Tokenizer(tiny()) as tokenizer:
        expected, results = compute_masks(), []
        for _ in range(50):
            TokenizerInfo.from_tokenizer(tokenizer).clear_cache()
            call_with_interrupt(compute_masks, generator.uniform(1e-5, 3e-3))
            # On another thread, which a lock that the interrupt left held would block.
            thread = threading.Thread(target=lambda: results.append(compute_masks()), daemon=True)
            thread.start()
            thread.join(30)
            assert results.pop() == expected
