"""Drafts from a smaller model, and from a model's own multi-token-prediction head."""

import functools
from pathlib import Path

import numpy as np
import pytest

from llama_cffi import ArgumentError, ArgumentTypeError, LoadError, Model, Sampling
from llama_cffi._native import ffi, lib
from llama_cffi._native.context import NativeContext
from llama_cffi.engine.speculative import mtp
from llama_cffi.engine.speculative.draft_runner import select_greedy_token
from tests.forcing import ForcedOutputSampler
from tests.models import draw_shape, get_tiny_vocabulary, write_tiny_model, write_tiny_projector
from tests.models.mtp import get_cycle_tokens, write_mtp_model
from tests.models.tiny import FEED_FORWARD_SIZE, RandomGguf
from tests.reference import assert_close, make_random_tokens

PROMPT = make_random_tokens(50)
GREEDY = Sampling(temperature=0)
CONTENT_ONLY_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


@pytest.fixture(scope="module")
def write_confident_model(tmp_path_factory):
    """Writes models with peaked logits. Padding enlarges a model without changing its output."""
    directory, write = tmp_path_factory.mktemp("confident"), RandomGguf.write

    @functools.cache
    def create_model(kind="llama", padding=0, seed=0):
        def padded_write(model, path):
            model.tensors["output.weight"] *= 20
            model.set_hyperparameters({"feed_forward_length": FEED_FORWARD_SIZE + padding})
            for name, values in model.tensors.items():
                pad_widths = [(0, padding * (size == FEED_FORWARD_SIZE)) for size in values.shape]
                model.tensors[name] = np.pad(values, pad_widths)
            return write(model, path)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(RandomGguf, "write", padded_write)
            return write_tiny_model(kind, directory / f"{kind}-{padding}-{seed}.gguf", seed=seed)

    return create_model


@pytest.fixture
def load_with_draft(load, write_confident_model):
    """A model whose draft model has the same weights, unless it gets a seed of its own."""
    return lambda kind="llama", seed=0, **options: load(
        write_confident_model(kind, padding=14 * FEED_FORWARD_SIZE),
        **{"draft": write_confident_model(kind, seed=seed), **options},
    )


@pytest.fixture
def draft_batches(monkeypatch):
    """The tokens of each batch that a draft model or a head computes, and their logits."""
    batches, decode = [], NativeContext.decode

    def record_batch(native, tokens, spans, overlapped_work):
        logits = decode(native, tokens, spans, overlapped_work)
        if isinstance(native, mtp.MtpContext) or "-0-" in native.model.path.name:
            batches.append((list(tokens), logits.tobytes()))
        return logits

    monkeypatch.setattr(NativeContext, "decode", record_batch)
    return batches


def count_tokens(draft_batches):
    return sum(len(tokens) for tokens, _ in draft_batches)


@pytest.mark.parametrize("kind", ["llama", "gemma3", "lfm2"])
def test_a_draft_model_is_accepted_and_changes_nothing(load_with_draft, kind):
    plain = load_with_draft(kind, draft=False).generate(PROMPT, GREEDY, max_tokens=80)
    drafted = load_with_draft(kind, batch_size=32).generate(PROMPT, GREEDY, max_tokens=80)
    assert drafted.tokens == plain.tokens
    assert drafted.usage.accepted_tokens > max(50, 0.9 * drafted.usage.drafted_tokens)


def test_a_draft_model_with_low_acceptance_backs_off(load_with_draft, draft_batches):
    plain = load_with_draft(draft=False).generate(PROMPT, GREEDY, max_tokens=150)
    assert load_with_draft(seed=1).generate(PROMPT, GREEDY, max_tokens=150).tokens == plain.tokens
    assert 0 < len(draft_batches) < 60


def test_a_draft_model_that_computes_nan_fails_no_request(load_with_draft, tmp_path, monkeypatch):
    plain = load_with_draft(draft=False).generate(PROMPT, GREEDY, max_tokens=20)
    with monkeypatch.context() as patch:
        patch.setattr("tests.models.tiny.LOGIT_STD", np.nan)
        patch.setattr("tests.models.tiny._CONTROL_TOKENS", {})
        corrupt = write_tiny_model("llama", tmp_path / "corrupt.gguf")
    model = load_with_draft(draft=corrupt)
    for _ in range(2):
        assert model.generate(PROMPT, GREEDY, max_tokens=20).tokens == plain.tokens


def test_a_draft_model_does_not_run_where_it_is_unprofitable(
    load, write_confident_model, load_with_draft, draft_batches
):
    similar_size_model = load(write_confident_model(padding=32), draft=write_confident_model())
    similar_size_model.generate(PROMPT, GREEDY, max_tokens=20)
    load_with_draft().generate_many([[token] for token in range(10, 26)], GREEDY, max_tokens=4)
    assert not draft_batches


def test_a_long_ngram_match_skips_the_draft_model(load_with_draft, draft_batches):
    passage = make_random_tokens(100)
    output = load_with_draft().generate(
        passage + passage[:30], ForcedOutputSampler(passage[30:]), max_tokens=70
    )
    assert output.usage.accepted_tokens > 60
    assert not draft_batches


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_requests_that_preempt_each_other(load_with_draft, kind):
    prompts = [make_random_tokens(10, seed) for seed in range(5)]
    plain = load_with_draft(kind, draft=False).generate_many(prompts, GREEDY, max_tokens=40)
    model = load_with_draft(kind, n_ctx=64, parallel=2)
    streams = [model.stream(prompt, GREEDY, max_tokens=40) for prompt in prompts]
    first_tokens = [next(iter(stream)).tokens for stream in streams]
    for first, stream, expected in zip(first_tokens, streams, plain, strict=True):
        assert first + [token for chunk in stream for token in chunk.tokens] == expected.tokens
    together = load_with_draft(kind, parallel=3).generate_many(prompts, GREEDY, max_tokens=40)
    assert [each.tokens for each in together] == [each.tokens for each in plain]
    assert sum(each.usage.accepted_tokens for each in together) > 50


def test_a_draft_model_follows_a_shifted_context(load_with_draft):
    options = {"n_ctx": 64, "context_shift": True}
    plain = load_with_draft(draft=False, **options).generate(PROMPT, GREEDY, max_tokens=70)
    drafted = load_with_draft(**options).generate(PROMPT, GREEDY, max_tokens=70)
    assert drafted.tokens == plain.tokens
    assert drafted.usage.accepted_tokens


def test_a_draft_model_computes_a_shared_prefix_once(load_with_draft, draft_batches):
    model, prefix = load_with_draft(), make_random_tokens(200)
    model.generate([*prefix, 5], GREEDY, max_tokens=20)
    assert count_tokens(draft_batches) > 200
    draft_batches.clear()
    assert model.generate([*prefix, 6], GREEDY, max_tokens=20).usage.accepted_tokens
    assert count_tokens(draft_batches) < 40


@pytest.fixture(scope="module")
def mtp_model_path(tmp_path_factory):
    return write_mtp_model(tmp_path_factory.mktemp("mtp") / "qwen35.gguf")


@pytest.mark.parametrize("source", ["model", "mtp"])
def test_drafts_repeat_exactly_for_a_seed(
    load, load_with_draft, mtp_model_path, draft_batches, source
):
    model = (
        load_with_draft(batch_size=16)
        if source == "model"
        else load(mtp_model_path, draft="mtp", batch_size=16)
    )

    def run_seeded():
        draft_batches.clear()
        output = model.generate(PROMPT, Sampling(temperature=1, seed=1), max_tokens=40)
        return output.tokens, output.usage.accepted_tokens, list(draft_batches)

    cold = run_seeded()
    assert cold[1]
    for prompt in (PROMPT[:21], PROMPT + cold[0], make_random_tokens(30, seed=1)):
        model.generate(prompt, GREEDY, max_tokens=20)
        assert run_seeded() == cold


@pytest.mark.parametrize("source", ["model", "mtp"])
def test_drafts_skip_an_image(
    load, load_with_draft, mtp_model_path, draft_batches, tmp_path, source
):
    kind = "gemma3" if source == "model" else "qwen2vl"
    options = {
        "mmproj": write_tiny_projector(kind, tmp_path / "mmproj.gguf"),
        "chat_template": CONTENT_ONLY_TEMPLATE,
    }
    create_model = (
        functools.partial(load_with_draft, kind)
        if source == "model"
        else functools.partial(load, mtp_model_path)
    )
    parts = [
        {"type": "image", "data": draw_shape("red", "circle")},
        {"type": "text", "text": "one two"},
    ]
    plain, drafted = (
        model.chat([{"role": "user", "content": parts}], GREEDY, max_tokens=30)
        for model in (
            create_model(draft=False, **options),
            create_model(**options, **({"draft": "mtp"} if source == "mtp" else {})),
        )
    )
    assert drafted.tokens == plain.tokens
    assert draft_batches


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's /proc")
def test_a_draft_model_adds_no_threads_and_is_freed(write_confident_model, tmp_path):
    (draft := tmp_path / "draft.gguf").write_bytes(write_confident_model().read_bytes())
    target, maps = write_confident_model(padding=14 * FEED_FORWARD_SIZE), Path("/proc/self/maps")

    def list_threads():
        return set(Path("/proc/self/task").iterdir())

    before = list_threads()
    with Model(target, draft=draft, threads=2) as model:
        assert len(list_threads() - before) <= 2  # the engine's, and a worker unless each is shared
        assert model.generate(PROMPT, GREEDY, max_tokens=9).usage.accepted_tokens
        assert str(draft) in maps.read_text()
    assert str(draft) not in maps.read_text()


def test_the_head_is_accepted_and_changes_nothing(load, mtp_model_path):
    prompts = [PROMPT + get_cycle_tokens(start, 2) for start in (0, 9, 30)]
    expected = [get_cycle_tokens(start + 2, 50) for start in (0, 9, 30)]
    assert load(mtp_model_path).generate(prompts[0], GREEDY, max_tokens=50).tokens == expected[0]
    drafted = load(mtp_model_path, draft="mtp", batch_size=24).generate(
        prompts[0], GREEDY, max_tokens=50
    )
    assert drafted.tokens == expected[0]
    assert drafted.usage.accepted_tokens == drafted.usage.drafted_tokens > 35
    together = load(mtp_model_path, draft="mtp").generate_many(prompts, GREEDY, max_tokens=50)
    assert [each.tokens for each in together] == expected
    assert sum(each.usage.accepted_tokens for each in together) > 35


def test_the_head_matches_a_reference_on_the_c_api(load, mtp_model_path, monkeypatch):
    """After rejected drafts too, after a reused prefix, and in shared batches."""
    drafts, sync_tokens = [], mtp.AutoregressiveHead.sync_tokens

    def record_tokens(head, draft_sequence, sequence):
        drafts.append((list(sequence.tokens), []))
        return sync_tokens(head, draft_sequence, sequence)

    def record_logits(logits):
        drafts[-1][1].append(logits.copy())
        return select_greedy_token(logits)

    monkeypatch.setattr(mtp.AutoregressiveHead, "sync_tokens", record_tokens)
    monkeypatch.setattr(mtp, "select_greedy_token", record_logits)
    model = load(mtp_model_path, draft="mtp", batch_size=24)
    answer = get_cycle_tokens(1, 20) + get_cycle_tokens(40, 12)
    first = model.generate(PROMPT + get_cycle_tokens(0, 1), ForcedOutputSampler(answer))
    assert first.usage.drafted_tokens > first.usage.accepted_tokens > 0
    earlier_draft_count = len(drafts)
    prompts = [PROMPT + get_cycle_tokens(start, 2) for start in (25, 55)]
    assert all(
        each.usage.cached_tokens > 30 for each in model.generate_many(prompts, GREEDY, max_tokens=9)
    )
    assert any(rows for _, rows in drafts[earlier_draft_count:])
    for tokens, rows in drafts:
        for actual, expected in zip(
            rows, compute_head_logits(model, tokens, len(rows)), strict=True
        ):
            assert_close(actual, expected)


def compute_head_logits(model, tokens, steps):
    """Run the head through the C API, one token at a time, from an empty KV cache."""
    params = lib.llama_context_default_params()
    params.n_ctx, params.n_threads, params.n_threads_batch = 256, 1, 1
    with model.raw() as weights:
        target = ffi.gc(lib.llama_init_from_model(weights, params), lib.llama_free)
        params.ctx_type = lib.LLAMA_CONTEXT_TYPE_MTP
        head = ffi.gc(lib.llama_init_from_model(weights, params), lib.llama_free)
    lib.llama_set_embeddings_nextn(target, True, False)
    lib.llama_set_embeddings_nextn(head, True, True)

    def run_step(context, token, position, state=None):
        with ffi.gc(lib.llama_batch_ext_init(context), lib.llama_batch_ext_free) as batch:
            lib.llama_batch_ext_add_token(batch, 0, token)
            lib.llama_batch_ext_set_pos(batch, 0, [position] * 4)
            lib.llama_batch_ext_set_output_logits(batch, 0, True)
            if state is not None:
                row = ffi.new("float[]", state)
                assert lib.llama_batch_ext_set_embd_state(batch, 0, (row, 1, len(row)))
            assert lib.llama_process(context, lib.LLAMA_PROCESS_TYPE_DECODE, batch) == 0
        return ffi.unpack(lib.llama_get_embeddings_nextn_ith(context, 0), model.n_embd)

    with target, head:
        state, rows = [0.0] * model.n_embd, []
        for position, token in enumerate(tokens[:-1]):
            run_step(head, token, position, state)
            state = run_step(target, token, position)
        for position in range(len(tokens) - 1, len(tokens) - 1 + steps):
            state = run_step(
                head, int(np.argmax(rows[-1])) if rows else tokens[-1], position, state
            )
            rows.append(ffi.unpack(lib.llama_get_logits_ith(head, 0), model.n_vocab))
        return rows


def test_heads_that_cannot_run_are_refused(load, tiny, tmp_path):
    with pytest.raises(ArgumentError, match="this llama model has none"):
        load(tiny(), draft="mtp")
    with pytest.raises(LoadError, match=r"cannot run the MTP head of .*eh_proj"):
        load(write_mtp_model(tmp_path / "target.gguf", head_tensors=False), draft="mtp")
    chained = {"qwen35.block_count": 10, "qwen35.nextn_predict_layers": 2}
    with pytest.raises(ArgumentError, match="this qwen35 model chains 2"):
        load(
            write_mtp_model(tmp_path / "two.gguf", head_tensors=False, metadata=chained),
            draft="mtp",
        )
    claimed = {"llama.block_count": 5, "llama.nextn_predict_layers": 1}
    with pytest.raises(ArgumentError, match="cannot run the head of llama models"):
        load(write_tiny_model("llama", tmp_path / "llama.gguf", metadata=claimed), draft="mtp")


def test_other_drafts_are_refused(load, write_confident_model, load_with_draft, tmp_path):
    for invalid in (0, 1, 2.5, [1]):
        with pytest.raises(ArgumentTypeError, match='draft must be True, False, "mtp"'):
            load_with_draft(draft=invalid)
    for invalid in ("MTP", "", b"mtp", tmp_path):
        with pytest.raises(LoadError, match=r'draft is True, False, "mtp", .*cannot load'):
            load_with_draft(draft=invalid)
    with pytest.raises(ArgumentError, match="must be smaller than the model"):
        load(write_confident_model(), draft=write_confident_model())
    changed_vocabulary = {"tokenizer.ggml.tokens": [*get_tiny_vocabulary()[:-1], "new"]}
    with pytest.raises(ArgumentError, match=r"another vocabulary .* is 'new', not '▁two'"):
        load_with_draft(
            draft=write_tiny_model(
                "llama", tmp_path / "changed_vocabulary.gguf", metadata=changed_vocabulary
            )
        )
    encoder = {"llama.attention.causal": False}
    with pytest.raises(ArgumentError, match="two decoder-only models"):
        load_with_draft(
            draft=write_tiny_model("llama", tmp_path / "encoder.gguf", metadata=encoder)
        )
