"""After KeyboardInterrupt at any bytecode, the logits match the tokens and no lock is held."""

import os
import random
import threading
from functools import partial

import pytest

from llama_cffi import Sampling
from tests.interrupts import call_with_interrupt
from tests.reference import MEMORY_KINDS, assert_close, compute_reference_logits, make_random_tokens

INTERRUPT_COUNT = int(os.environ.get("LLAMA_CFFI_TEST_INTERRUPTS", "120"))
TOKENS = make_random_tokens(24)

# Python discards an interrupt that is raised in a finalizer, and reports it as unraisable.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def assert_finishes_on_another_thread(function):
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    thread.join(30)
    assert not thread.is_alive()


def choose_delay(generator):
    return 10 ** generator.uniform(-5, -2.5)


@pytest.mark.parametrize("kind", MEMORY_KINDS)
def test_sequence_calls(load, tiny, kind):
    model = load(tiny(kind))
    expected_logits = compute_reference_logits(model, TOKENS)
    context = model.context(n_ctx=256, parallel=6, batch_size=8)
    sequence, bystander = context.sequence(), context.sequence()
    bystander.extend(TOKENS[:5])
    state, generator = bystander.save(), random.Random(0)

    def call_random_method():
        match generator.randrange(7):
            case 0 | 1:
                sequence.extend(TOKENS[len(sequence) : len(sequence) + 11], all_logits=True)
            case 2:
                sequence.truncate(generator.choice([0, len(sequence) // 2]))
            case 3:
                sequence.fork().close()
            case 4:
                context.restore(state)
            case 5:
                sequence.save()
            case 6:
                context.sequence().extend([5])

    for _ in range(INTERRUPT_COUNT):
        call_with_interrupt(call_random_method, choose_delay(generator))
        assert sequence.tokens == TOKENS[: len(sequence)]
        assert_finishes_on_another_thread(partial(context.extend, {}))
        for each in (sequence, bystander):
            length = min(len(each), len(TOKENS) - 1)
            with each.fork() as fork:
                fork.truncate(length)
                assert_close(fork.extend([TOKENS[length]]), expected_logits[length])


def test_remove(load, one_layer):
    model = load(one_layer)
    context = model.context(n_ctx=256, parallel=2)
    sequence, generator = context.sequence(), random.Random(0)

    def remove_and_extend():
        sequence.extend(make_random_tokens(24 - len(sequence), generator.randrange(99)))
        sequence.remove(3, 9)

    for _ in range(INTERRUPT_COUNT // 2):
        call_with_interrupt(remove_and_extend, choose_delay(generator))
        if len(sequence):
            assert_close(sequence.logits, compute_reference_logits(model, sequence.tokens)[-1])
            sequence.truncate(min(len(sequence), 18))


@pytest.mark.parametrize("kind", MEMORY_KINDS)
def test_generating_calls(load, tiny, kind):
    model, generator = load(tiny(kind), n_ctx=256), random.Random(0)
    greedy = Sampling(temperature=0)
    expected = model.generate(TOKENS, greedy, max_tokens=3, logprobs=0).logprobs

    def call_random_method():
        prompt = TOKENS[: generator.randrange(1, len(TOKENS))]
        match generator.randrange(3):
            case 0:
                model.generate(prompt, greedy, max_tokens=3)
            case 1:
                list(model.stream(prompt, greedy, max_tokens=3))
            case 2:
                model.predict(prompt, greedy).next()

    for _ in range(INTERRUPT_COUNT // 2):
        call_with_interrupt(call_random_method, choose_delay(generator))
        actual = model.generate(TOKENS, greedy, max_tokens=3, logprobs=0).logprobs
        assert_close([each.logprob for each in actual], [each.logprob for each in expected])
