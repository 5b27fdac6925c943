from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from llama_cffi import ArgumentError, ArgumentTypeError, ClosedError, ContextFullError, quantize
from llama_cffi._native.context import NativeContext
from llama_cffi.native import ffi, lib
from tests.reference import MEMORY_KINDS, assert_close, compute_reference_logits, make_random_tokens

TOKENS = make_random_tokens(60)


@pytest.fixture
def context(model):
    return model.context(n_ctx=256, parallel=4)


def start_sequence(context, tokens=TOKENS):
    sequence = context.sequence()
    sequence.extend(tokens)
    return sequence


def test_logits_belong_to_the_caller_and_outlast_other_batches(context):
    sequence = start_sequence(context)
    first = sequence.logits
    expected = first.copy()
    start_sequence(context, [5, 6])
    np.testing.assert_array_equal(first, expected)
    first[:] = 0
    np.testing.assert_array_equal(sequence.logits, expected)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_lone_q8_0_token_has_the_same_logits_on_few_threads_as_on_many(
    load, tiny, tmp_path, threads
):
    # With AVX-512, the tuned build gives few threads another of ggml's kernels.
    path = quantize(tiny(), tmp_path / "q8_0.gguf", "q8_0")
    few, many = (start_sequence(load(path, threads=n).context(), [5]).logits for n in (threads, 5))
    np.testing.assert_array_equal(few, many)


def test_more_tokens_and_rows_than_one_batch_holds(model):
    tokens = make_random_tokens(700)
    rows = model.context(batch_size=300).sequence().extend(tokens, all_logits=True)
    assert rows.shape == (700, model.n_vocab)
    for length in (1, 128, 129, 301, 700):
        assert_close(rows[length - 1], start_sequence(model.context(), tokens[:length]).logits)


def test_sequences_are_extended_in_one_batch_and_forks_compute_nothing(context, monkeypatch):
    a, batches, decode = start_sequence(context), [], NativeContext.decode
    monkeypatch.setattr(
        NativeContext,
        "decode",
        lambda self, tokens, *rest: batches.append(tokens) or decode(self, tokens, *rest),
    )
    b, c = a.fork(), context.restore(a.save())
    context.extend({a: [5], b: [6, 7], c: [8]})
    assert batches == [[5, 6, 7, 8]]


def test_remove_shifts_the_rest_and_does_not_change_forks(load, one_layer):
    model = load(one_layer)
    context = model.context()
    sequence = start_sequence(context)
    fork = sequence.fork()
    sequence.remove(10, 25)
    shortened = TOKENS[:10] + TOKENS[25:]
    assert sequence.tokens == shortened
    restored = context.restore(sequence.save())
    for each, tokens in ((sequence, shortened), (restored, shortened), (fork, TOKENS)):
        assert_close(each.logits, compute_reference_logits(model, tokens)[-1])
        assert_close(each.extend([5]), compute_reference_logits(model, [*tokens, 5])[-1])


def test_remove_keeps_the_later_cells_as_they_were_computed(model, context):
    sequence = start_sequence(context)
    sequence.remove(10, 25)
    assert (
        np.abs(sequence.logits - compute_reference_logits(model, sequence.tokens)[-1]).max() > 0.05
    )
    sequence.truncate(10)
    assert_close(sequence.logits, compute_reference_logits(model, TOKENS[:10])[-1])


@pytest.mark.parametrize("kind", ["mamba", "lfm2", "gpt2"])
def test_remove_is_refused_where_positions_cannot_move(load, tiny, kind):
    sequence = start_sequence(load(tiny(kind)).context())
    with pytest.raises(ArgumentError, match="cannot shift"):
        sequence.remove(1, 2)
    sequence.remove(50, 60)
    assert sequence.tokens == TOKENS[:50]


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_hidden_states_follow_the_tokens(load, tiny, kind):
    model = load(tiny(kind))
    context = model.context(hidden_layers=[2], batch_size=16)
    a, b = start_sequence(context, TOKENS[:30]), start_sequence(context, TOKENS[:5])
    context.extend({a: TOKENS[30:], b: TOKENS[5:20]})
    fork, restored = a.fork(), context.restore(a.save())
    fork.truncate(10)
    restored.extend([5])
    expected = start_sequence(model.context(hidden_layers=[2]), [*TOKENS, 5]).hidden_states[2]
    for sequence in (a, b, fork, restored, context.sequence()):
        assert_close(sequence.hidden_states[2], expected[: len(sequence)])


def test_hidden_states_that_llama_cpp_does_not_provide(load, tiny, model):
    mamba = load(tiny("mamba"))
    with pytest.raises(ArgumentError, match="no hidden states for layers"):
        mamba.context(hidden_layers=[1])
    assert start_sequence(mamba.context()).logits.shape == (mamba.n_vocab,)
    with pytest.raises(ArgumentError, match="at most"):
        model.context(hidden_layers=[99])
    with pytest.raises(ArgumentError, match="hidden_layers="):
        _ = model.context().sequence().hidden_states


@pytest.mark.parametrize("kind", MEMORY_KINDS)
def test_an_extension_that_does_not_fit_changes_nothing(load, tiny, kind):
    model = load(tiny(kind))
    context = model.context(n_ctx=256, batch_size=64)
    a, b = start_sequence(context), start_sequence(context)
    with pytest.raises(ContextFullError, match="257 tokens"):
        context.extend({a: [5], b: [5] * 197})
    if kind != "mamba":  # which has no cells to run out of
        with pytest.raises(ContextFullError, match="420 tokens"):
            context.extend({a: [5] * 150, b: [5] * 150})
    assert a.tokens == b.tokens == TOKENS
    assert_close(a.extend([6]), compute_reference_logits(model, [*TOKENS, 6])[-1])


@pytest.mark.parametrize("kind", MEMORY_KINDS)
def test_ctrl_c_just_after_a_batch_changes_nothing(load, tiny, kind, monkeypatch):
    model, decode = load(tiny(kind)), NativeContext.decode
    sequence = start_sequence(model.context())

    def decode_and_interrupt(*arguments):
        decode(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(NativeContext, "decode", decode_and_interrupt)
        sequence.extend([5, 6])
    assert_close(sequence.extend([7]), compute_reference_logits(model, [*TOKENS, 7])[-1])


def test_seq_ids_are_released_when_sequences_are_closed_or_dropped(context):
    sequences = [start_sequence(context) for _ in range(4)]
    with pytest.raises(ArgumentError, match="holds 4 sequences"):
        sequences[0].fork()
    sequences[1].close()
    with pytest.raises(ClosedError, match="sequence is closed"):
        sequences[1].extend([5])
    del sequences[2]
    assert len([sequences[0].fork(), sequences[0].fork()]) == 2


def test_what_would_abort_in_c_is_an_error(model, context):
    sequence, foreign = start_sequence(context), start_sequence(model.context())
    for call, error in (
        (lambda: sequence.extend([model.n_vocab]), ArgumentError),
        (lambda: sequence.extend([-1]), ArgumentError),
        (lambda: sequence.extend("abc"), ArgumentTypeError),
        (lambda: sequence.truncate(61), ArgumentError),
        (lambda: sequence.truncate(-1), ArgumentError),
        (lambda: sequence.remove(5, 4), ArgumentError),
        (lambda: context.extend({foreign: [5]}), ArgumentError),
        (lambda: context.extend([sequence]), ArgumentTypeError),
        (lambda: context.sequence().logits, ArgumentError),
        (lambda: context.sequence(source=[5]), ArgumentError),
        (lambda: model.context(parallel=0), ArgumentError),
        (lambda: model.context(gpu_layers=0), ArgumentTypeError),
    ):
        with pytest.raises(error):
            call()
    assert context.extend({}) == {}
    assert_close(sequence.extend([]), foreign.logits)


def test_threads_on_one_context_and_on_several(model):
    shared = model.context()

    def run_sequence(seed):
        sequence = (shared if seed % 2 else model.context()).sequence()
        return [sequence.extend([token]) for token in make_random_tokens(30, seed)]

    with ThreadPoolExecutor(6) as pool:
        for seed, rows in enumerate(pool.map(run_sequence, range(6))):
            assert_close(rows, compute_reference_logits(model, make_random_tokens(30, seed)))


def test_raw_handles(model, context):
    sequence = start_sequence(context)
    with model.raw() as raw_model, context.raw() as raw_context, model.tokenizer.raw() as vocab:
        assert lib.llama_get_model(raw_context) == raw_model
        assert lib.llama_model_get_vocab(raw_model) == vocab
        logits = ffi.unpack(lib.llama_get_logits_ith(raw_context, -1), model.n_vocab)
        assert logits == sequence.logits.tolist()
        model.close()  # the handles stay valid to the end of the block
        assert lib.llama_n_ctx(raw_context) == 256
