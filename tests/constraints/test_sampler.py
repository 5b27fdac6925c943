"""Behaviour common to JsonSchema, Regex and Grammar."""

import gc
import re
import weakref

import numpy as np
import pytest

from llama_cffi import Sampling, Tokenizer
from llama_cffi.constraints import Grammar, JsonSchema, Regex, constraint_for
from llama_cffi.errors import ArgumentError, SamplingError
from llama_cffi.sampling import Sampler
from tests.constraints.helpers import get_allowed_tokens, start_constraint
from tests.forcing import encode_byte_tokens
from tests.subprocesses import run_python
from tests.tokenizer import vocabularies

# Each factory returns a constraint that allows only `text` in double quotes.
CONSTRAINT_FACTORIES = {
    "schema": lambda text: JsonSchema({"const": text}),
    "regex": lambda text: Regex(re.escape(f'"{text}"')),
    "grammar": lambda text: Grammar(f'root ::= ["] "{text}" ["]'),
}


@pytest.fixture(params=CONSTRAINT_FACTORIES)
def kind(request):
    return request.param


class StepRecorder(Sampler):
    def __init__(self, select=None):
        self.select, self.steps = select, []

    def apply(self, candidates):
        self.steps.append(len(candidates))
        if self.select is not None:
            candidates.select(self.select)

    def copy(self):
        return self


@pytest.mark.parametrize("logprobs", [None, 1])
def test_output_is_independent_of_the_prompt_and_penalties(model, kind, logprobs):
    options = {kind: CONSTRAINT_FACTORIES[kind]("abc 語🦊 ▁two"), "logprobs": logprobs}
    completion = model.generate("abc abc abc", Sampling(repeat_penalty=50), **options)
    assert (completion.text, completion.finish_reason) == ('"abc 語🦊 ▁two"', "stop")
    assert completion.parsed == ("abc 語🦊 ▁two" if kind == "schema" else None)


def test_forced_text_and_end_token_need_no_sampling_step(model, kind):
    recorder = StepRecorder()
    completion = model.generate("a", recorder, **{kind: CONSTRAINT_FACTORIES[kind]("one two")})
    assert completion.text == '"one two"'
    assert recorder.steps == []


@pytest.mark.parametrize("name", ["llama-spm", "gpt-2"])
@pytest.mark.parametrize("text", [" Hello big world 1", "Hello big world 1"])
@pytest.mark.parametrize("create_constraint", [Regex, lambda text: Grammar(f'root ::= "{text}"')])
def test_forced_tokens_are_canonical_and_preserve_leading_space(name, text, create_constraint):
    tokenizer = vocabularies.load_tokenizer(name)
    pieces = list(
        map(tokenizer.piece, start_constraint(create_constraint(text), tokenizer).forced())
    )
    assert pieces[:3] == [text.partition(" big")[0].encode(), b" big", b" world"]


def test_forced_text_keeps_a_marker_token_and_adds_no_prefix_space():
    tokenizer = vocabularies.load_tokenizer("llama-spm")
    forced = start_constraint(Grammar('root ::= "Hello<s>big world 1"'), tokenizer).forced()
    assert list(map(tokenizer.piece, forced[:4])) == [b"Hello", b"<s>", b"big", b" world"]


def test_accept_text_copy_and_reset_inside_a_utf8_sequence(tokenizer, kind):
    constraint = start_constraint(CONSTRAINT_FACTORIES[kind]("語"), tokenizer)
    initial_tokens = get_allowed_tokens(constraint, tokenizer).tolist()
    data = '"語"'.encode()
    constraint.accept_text(data[:2])
    duplicate = constraint.copy()
    with pytest.raises(SamplingError, match="does not allow"):
        constraint.accept_text(data[2:3] + b"x")
    constraint.accept_text(data[2:])
    assert constraint.complete
    assert (
        constraint.forced() == get_allowed_tokens(constraint, tokenizer).tolist() == [tokenizer.eos]
    )
    assert get_allowed_tokens(duplicate, tokenizer).tolist() == encode_byte_tokens(data[2:3])
    duplicate.reset()
    assert get_allowed_tokens(duplicate, tokenizer).tolist() == initial_tokens


@pytest.mark.parametrize("token", [0, 1, 2, *encode_byte_tokens(b"x\xff\0")])
def test_rejected_token_raises_and_leaves_the_state_unchanged(tokenizer, kind, token):
    constraint = start_constraint(CONSTRAINT_FACTORIES[kind]("a"), tokenizer)
    with pytest.raises(SamplingError, match=f"does not allow token {token}"):
        constraint.accept(token)
    constraint.accept_text(b'"a"')
    assert constraint.complete


@pytest.mark.parametrize(
    "options",
    [{"schema": {"enum": [1, 2]}}, {"regex": "[12]"}, {"grammar": "root ::= [12]"}],
)
def test_sampling_error_fails_only_its_own_request(model, options):
    concurrent_stream = model.stream("a", **options)
    banned = dict.fromkeys(encode_byte_tokens(b"12"), -np.inf)
    with pytest.raises(SamplingError, match="masked"):
        model.generate("a", Sampling(logit_bias=banned), **options)
    with pytest.raises(SamplingError, match="does not allow"):
        model.generate("a", StepRecorder(select=2), **options)
    assert "".join(chunk.text for chunk in concurrent_stream) in ("1", "2")


@pytest.mark.parametrize("constraint", [Regex('".*"'), JsonSchema({"type": "string"})])
def test_marker_tokens_never_match_as_text(constraint):
    tokenizer = vocabularies.load_tokenizer("command-r")
    start_constraint(constraint, tokenizer).accept_text(b'"')
    markers = [tokenizer.special_tokens[text] for text in ("<|START_OF_TURN_TOKEN|>", "<PAD>")]
    assert set(get_allowed_tokens(constraint, tokenizer).tolist()).isdisjoint(markers)


def test_forced_text_is_never_a_control_token(model):
    completion = model.generate("a", regex="<s></s><unk>")
    assert completion.text == "<s></s><unk>"
    assert min(completion.tokens) > 2


def test_constraint_arguments_are_mutually_exclusive():
    assert constraint_for() is None
    with pytest.raises(ArgumentError, match="only one"):
        constraint_for(schema={}, regex="")


def test_caches_do_not_keep_a_tokenizer_alive(tiny, kind):
    tokenizer = Tokenizer(tiny())
    start_constraint(CONSTRAINT_FACTORIES[kind]("a"), tokenizer)
    reference = weakref.ref(tokenizer)
    del tokenizer
    gc.collect()
    assert reference() is None


def test_llguidance_is_imported_only_when_needed():
    code = "import sys, llama_cffi.constraints; print('llguidance' in sys.modules)"
    assert run_python(code).strip() == "False"


def test_a_precomputed_mask_is_dropped_when_the_state_changes(tokenizer):
    plain, eager = (start_constraint(Regex("[ab][cd][ef]"), tokenizer) for _ in range(2))
    for change_state in (
        lambda constraint: None,
        lambda constraint: constraint.accept(encode_byte_tokens(b"a")[0]),
        lambda constraint: constraint.accept_text(b"c"),
        lambda constraint: constraint.reset(),
    ):
        eager._precompute()
        change_state(plain)
        change_state(eager)
        expected = get_allowed_tokens(plain, tokenizer).tolist()
        assert get_allowed_tokens(eager, tokenizer).tolist() == expected
