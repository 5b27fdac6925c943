import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llama_cffi._native.context import NativeContext
from llama_cffi.embeddings import TextTooLongError, TruncationWarning
from llama_cffi.embeddings.packing import pack_batches
from llama_cffi.errors import ArgumentError, ArgumentTypeError, ClosedError
from llama_cffi.media.cache import MediaCache
from llama_cffi.platforms.locks import InterruptSafeLock
from tests import models
from tests.models import references
from tests.models.tiny import HIDDEN_SIZE, LEARNED_POSITIONS, NO_TOKEN, YES_TOKEN
from tests.random_interrupts import check_after_random_interrupts
from tests.subprocesses import run_python

TEXTS = [
    "The cat sat on the mat.",
    "Berlin has about 3.7 million inhabitants, which makes it Germany's largest city.",
    "Ça va? Très bien, merci. 東京",
    "x",
    "A long text goes on and on. " * 40,
]
QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Bananas are rich in potassium.",
    "Berlin is known for its museums.",
    "Berlin has a population of 3,520,031 registered inhabitants.",
    "",
    "About two million people live in Paris.",
    "The Berlin Wall fell in 1989. " * 40,
]
POOLING_FUNCTIONS = {
    "mean": lambda rows: rows.mean(axis=0),
    "cls": lambda r: r[0],
    "last": lambda r: r[-1],
}


def compute_cosines(a, b):
    a, b = np.asarray(a), np.asarray(b)
    return (a * b).sum(axis=-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)


@pytest.fixture
def minilm(load):
    return load(models.get_embedding_model())


@pytest.fixture
def reranker(load):
    return load(models.get_reranker_model())


@pytest.fixture
def batches(monkeypatch):
    """A list that records the tokens of each processed batch."""
    recorded, process = [], NativeContext.process_batch

    def record_batch(context, kind, tokens, spans):
        recorded.append(tokens)
        process(context, kind, tokens, spans)

    monkeypatch.setattr(NativeContext, "process_batch", record_batch)
    return recorded


@pytest.mark.parametrize("pooling", [None, "cls", "last"])
def test_vectors_match_transformers_batched_and_unbatched(minilm, pooling):
    states = references.compute_hidden_states(models.MINILM, [*TEXTS, ""])
    expected = [POOLING_FUNCTIONS[pooling or "mean"](rows) for rows in states]
    batched = minilm.embed([*TEXTS, ""], pooling=pooling)
    unbatched = [minilm.embed(text, pooling=pooling) for text in [*TEXTS, ""]]
    assert (batched.dtype, batched.shape, unbatched[0].shape) == (np.float32, (6, 384), (384,))
    assert np.linalg.norm(batched, axis=1) == pytest.approx(1, abs=1e-5)
    assert min(*compute_cosines(batched, expected), *compute_cosines(unbatched, expected)) > 0.999


def test_unnormalized_token_embeddings_match_transformers(minilm):
    expected = references.compute_hidden_states(models.MINILM, [*TEXTS, ""])
    actual = minilm.embed([*TEXTS, ""], pooling="none", normalize=False)
    for rows, expected_rows in zip(actual, expected, strict=True):
        np.testing.assert_allclose(rows, expected_rows, atol=0.05)


@pytest.mark.parametrize(("repo", "outtype"), [(models.SMOL_135M, "f16"), (models.FLAN_T5, "f32")])
def test_decoders_and_encoder_decoders_match_transformers(load, repo, outtype):
    model = load(models.get_converted_model(repo, outtype), n_ctx=64)
    states = references.compute_hidden_states(repo, TEXTS[:2])
    for pooling in ("mean", "last"):
        expected = [POOLING_FUNCTIONS[pooling](rows) for rows in states]
        assert compute_cosines(model.embed(TEXTS[:2], pooling=pooling), expected).min() > 0.999


def test_300_packed_texts_match_their_unbatched_vectors(minilm, batches):
    texts = ["", *(f"{n} " + "word " * (n * n % 7) for n in range(298)), TEXTS[-1]]
    batched = minilm.embed(iter(texts))
    assert len(batches) < 12
    for index in [0, 1, *range(17, 300, 47)]:
        assert compute_cosines(batched[index], minilm.embed(texts[index])) > 0.9999


@pytest.mark.parametrize("kind", models.TINY_KINDS)
def test_chunked_prefill_matches_a_single_pass(load, tiny, kind):
    texts = [list(range(5, 65)), [7, 8, 9], [9], list(range(100, 117)), [7, 8, 10]]
    single_pass, small = load(tiny(kind)), load(tiny(kind), batch_size=16)
    rows = [single_pass.embed(text, pooling="none", normalize=False) for text in texts]
    for actual, expected_rows in zip(small.embed(texts, pooling="none"), rows, strict=True):
        assert compute_cosines(actual, expected_rows).min() > 0.999
    for pooling, pool in POOLING_FUNCTIONS.items():
        actual = small.embed(texts, pooling=pooling, normalize=False)
        np.testing.assert_allclose(actual, [pool(text_rows) for text_rows in rows], atol=0.03)


def test_an_encoder_processes_a_text_longer_than_the_batch_in_one_pass(load, minilm):
    small = load(models.get_embedding_model(), micro_batch_size=32)
    texts = ["word " * 30, "word " * 31, "other " * 100]
    assert compute_cosines(small.embed(texts), minilm.embed(texts)).min() > 0.9999


def test_empty_inputs(minilm, load, smol_path):
    assert minilm.embed([]).shape == (0, 384)
    assert minilm.embed([], pooling="none") == []
    without_bos = load(smol_path, n_ctx=64)
    assert np.linalg.norm(without_bos.embed("", pooling="last")) == pytest.approx(1, abs=1e-5)


def test_equal_texts_are_computed_once_but_share_no_memory(minilm, batches):
    first, second = minilm.embed(["a b", "a b"], pooling="none", normalize=False)
    assert [len(batch) for batch in batches] == [4]
    assert np.array_equal(first, second)
    assert not np.shares_memory(first, second)


def test_token_lists_are_accepted_as_texts(minilm):
    tokens = [item.tokens for item in minilm.embedder.tokenize(TEXTS[:2])]
    assert list(tokens[0]) == minilm.encode(TEXTS[0], add_special=True)
    assert np.array_equal(minilm.embed(tokens), minilm.embed(TEXTS[:2]))
    assert np.array_equal(minilm.embed(np.array(tokens[0])), minilm.embed(TEXTS[0]))


def test_text_never_becomes_a_control_token(minilm, batches):
    minilm.embed("one [SEP] two [CLS] [MASK]")
    special = set(minilm.tokenizer.special_tokens.values())
    assert [token for token in batches[0] if token in special] == [101, 102]


def test_an_overlong_text_is_reported_before_any_batch_runs(minilm, batches):
    with pytest.raises(
        TextTooLongError, match=r"texts\[1\] has 513 tokens.* at most 512"
    ) as caught:
        minilm.embed(["short", "word " * 511])
    assert not batches
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    assert minilm.embed("word " * 510).shape == (384,)


def test_truncation_keeps_the_suffix_token_and_is_reported(load):
    model = load(models.get_embedding_model(), n_ctx=8)
    with pytest.warns(
        TruncationWarning, match=r"1 of 2 .* 8 tokens.*texts\[1\].* 3 dropped"
    ) as warned:
        truncated = model.embed(["a", "a b c d e f g h i"], truncate=True)
    assert warned[0].filename == __file__
    assert np.array_equal(truncated, model.embed(["a", "a b c d e f"]))


def test_no_text_exceeds_the_position_embedding_table(load, tiny):
    with pytest.raises(TextTooLongError):
        load(tiny("gpt2")).embed([5] * (LEARNED_POSITIONS + 1), pooling="last")


@pytest.mark.parametrize(
    ("texts", "options", "error", "message"),
    [
        ("a", {"pooling": None}, ArgumentError, "has no default pooling"),
        ("a", {"pooling": "max"}, ArgumentError, "pooling must be one of"),
        ("a", {"normalise": True}, ArgumentTypeError, "unknown option 'normalise'"),
        ("a", {"truncate": "yes"}, ArgumentTypeError, "truncate must be"),
        (b"a", {}, ArgumentTypeError, "texts must be a list"),
        ({"id": "a"}, {}, ArgumentTypeError, "texts must be a list of strings, not dict"),
        (bytearray(b"a"), {}, ArgumentTypeError, "token ids, not bytearray"),
        ({5, 6}, {}, ArgumentTypeError, "token ids, not set"),
        (["a", None], {}, ArgumentTypeError, r"texts\[1\] must be a string or"),
        ([[1], []], {}, ArgumentError, r"texts\[1\] has no tokens"),
        ([[1, 10**6]], {}, ArgumentError, r"texts\[0\] has the token id"),
    ],
)
def test_bad_arguments(model, texts, options, error, message):
    with pytest.raises(error, match=message):
        model.embed(texts, **{"pooling": "mean", **options})


def test_threads_share_a_model_that_also_generates(model):
    texts = [f"text {n} " * (n + 1) for n in range(16)]
    calls = [(texts[n:], pooling) for n in range(0, 16, 4) for pooling in POOLING_FUNCTIONS]
    with ThreadPoolExecutor(4) as pool:
        generated = pool.submit(model.generate, "one", max_tokens=8)
        actual = list(pool.map(lambda call: model.embed(call[0], pooling=call[1]), calls))
    assert len(generated.result().tokens) == 8
    for vectors, (subset, pooling) in zip(actual, calls, strict=True):
        assert compute_cosines(vectors, model.embed(subset, pooling=pooling)).min() > 0.9999


def test_an_interrupt_or_a_close_between_batches(model, monkeypatch):
    texts = [[token] * 200 for token in range(5, 10)]
    expected, process = model.embed(texts, pooling="mean"), NativeContext.process_batch

    def run_after_each_batch(action):
        monkeypatch.setattr(NativeContext, "process_batch", lambda *a: (process(*a), action()))

    def raise_interrupt():
        raise KeyboardInterrupt

    run_after_each_batch(raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.embed(texts, pooling="mean")
    monkeypatch.undo()
    assert np.array_equal(model.embed(texts, pooling="mean"), expected)
    run_after_each_batch(model.close)
    for remaining in (texts, []):
        with pytest.raises(ClosedError):
            model.embed(remaining, pooling="mean")


def test_a_forked_child_gets_an_error_that_says_to_reload(tiny):
    code = """
        import os, sys, warnings
        from llama_cffi import LlamaError, Model
        warnings.simplefilter("ignore", DeprecationWarning)
        model = Model(sys.argv[1], threads=1)
        model.embed("a", pooling="mean")
        if not os.fork():
            try:
                model.embed("a", pooling="mean")
            except LlamaError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
        print(len(model.embed("a", pooling="mean")))
    """
    assert run_python(code, tiny()).endswith(f"load it again in the child process\n{HIDDEN_SIZE}")


@given(st.lists(st.integers(1, 150)), st.integers(1, 200), st.integers(1, 8))
def test_packing_keeps_every_text_and_both_limits(lengths, max_tokens, max_texts):
    texts = [[index] * length for index, length in enumerate(lengths)]
    packed = list(pack_batches(texts, max_tokens, max_texts))
    assert sorted(text for batch in packed for text in batch) == texts
    for batch in packed:
        assert 1 <= len(batch) <= max_texts
        assert len(batch) == 1 or sum(map(len, batch)) <= max_tokens


def test_rerank_matches_the_scores_and_order_of_transformers(reranker):
    expected = references.compute_pair_scores(models.MINILM_RERANKER, QUERY, DOCUMENTS)
    results = reranker.rerank(QUERY, DOCUMENTS)
    assert [result.index for result in results] == list(np.argsort(-expected))
    assert [result.score for result in results] == pytest.approx(sorted(expected)[::-1], abs=0.03)
    assert [result.document for result in results] == [DOCUMENTS[r.index] for r in results]


def test_rerank_options(load, tiny):
    model = load(models.get_reranker_model(), n_ctx=16)
    assert model.rerank("a", []) == []
    assert [r.index for r in model.rerank("dog", ["tax", "a dog", "a dog"], top_n=2)] == [1, 2]
    with pytest.raises(TextTooLongError, match=r"documents\[1\] with the query has 24 tokens"):
        model.rerank("dog", ["", "dog " * 20])
    untruncated, truncated = model.rerank("dog", ["dog " * 12, "dog " * 20], truncate=True)
    assert (truncated.score, truncated.n_tokens, truncated.n_dropped, untruncated.n_dropped) == (
        untruncated.score,
        16,
        8,
        0,
    )
    with pytest.raises(TextTooLongError, match="query"):
        model.rerank("dog " * 13, ["a"], truncate=True)
    with pytest.raises(ArgumentTypeError, match="documents must be a list"):
        model.rerank("dog", "a dog")
    with pytest.raises(ArgumentTypeError, match="documents must be a list of strings, not dict"):
        model.rerank("dog", {"id": "a dog"})
    with pytest.raises(ArgumentTypeError, match="unknown option 'top_k'"):
        model.rerank("dog", ["a"], top_k=1)
    with pytest.raises(ArgumentError, match="is a reranker"):
        load(tiny("qwen3")).embed("dog")


@pytest.mark.parametrize("batch_size", [None, 8])
def test_a_templated_reranker_returns_the_probability_of_yes(load, tiny, batch_size):
    model = load(tiny("qwen3"), batch_size=batch_size)
    results = model.rerank("{document}", ["abc", "two</s>", "xyz " * 9])
    assert len(results) == 3
    for result in results:
        tokens = [1, *model.encode(f"one {{document}}.\ntwo {result.document}"), 2]
        tokens += model.encode("abc")
        yes, no = (score.logprob for score in model.score(tokens, [[YES_TOKEN], [NO_TOKEN]]))
        assert result.n_tokens == len(tokens)
        assert result.score == pytest.approx(1 / (1 + np.exp(no - yes)), abs=0.01)


def test_truncation_keeps_the_end_of_the_template(load, tiny, batches):
    model = load(tiny("qwen3"), n_ctx=24)
    model.rerank("q", ["xyz" * 20], truncate=True)
    suffix = [2, *model.encode("abc")]
    assert (len(batches[-1]), batches[-1][-len(suffix) :]) == (24, suffix)


def test_models_that_cannot_rerank_are_rejected(load, model, minilm, tmp_path):
    labels = {"qwen3.classifier.output_labels": ["happy", "sad"]}
    for unsupported, reason in {
        model: "no ranking head",
        minilm: "no ranking head",
        load(models.get_converted_model(models.MINILM_RERANKER, "f16")): "dropped the pooler",
        load(
            models.write_tiny_model("qwen3", tmp_path / "a", metadata=labels)
        ): "labels happy, sad",
    }.items():
        with pytest.raises(ArgumentError, match=f"cannot rerank: .*{reason}"):
            unsupported.rerank("a", ["b"])


def test_a_replaced_file_is_not_mixed_with_the_loaded_model(load, tmp_path):
    shutil.copy(models.get_reranker_model(), path := tmp_path / "model.gguf")
    model = load(path)
    models.write_tiny_model("qwen3", tmp_path / "new.gguf").replace(path)
    assert model.rerank("a", ["b"]) == load(models.get_reranker_model()).rerank("a", ["b"])


def test_results_are_picklable(load, tiny):
    model = load(tiny("qwen3"))
    results = [model.rerank("a", ["b", "c"]), model.embedder.tokenize(["a"])]
    assert pickle.loads(pickle.dumps(results)) == results


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_random_interrupts_leave_no_held_lock_and_no_wrong_vector(load, tiny):
    model = load(tiny("qwen3"), batch_size=8)
    texts = [[5], [6, 7], list(range(5, 15))]  # a packed batch, and a chunked text

    def embed_and_rerank():
        scores = [result.score for result in model.rerank("a", ["b"])]
        return [*model.embed(texts, pooling="mean").ravel(), *scores]

    expected = embed_and_rerank()

    def check_vectors():
        assert embed_and_rerank() == expected

    check_after_random_interrupts(embed_and_rerank, check_vectors)


def test_the_locks_are_interrupt_safe(model):
    """A standard lock fails on about one interrupt in a thousand, which a short run would miss."""
    for lock in model.embedder._runner._lock, MediaCache()._lock:
        assert isinstance(lock, InterruptSafeLock)
