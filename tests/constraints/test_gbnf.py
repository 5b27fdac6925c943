import random
from contextlib import suppress

import pytest

from llama_cffi import Sampling
from llama_cffi.constraints import Grammar
from llama_cffi.constraints.gbnf import compiled_grammar
from llama_cffi.errors import GrammarError, SamplingError
from llama_cffi.native import lib
from llama_cffi.sampling.native import TokenHistorySampler
from tests.constraints.helpers import accepts_text, get_allowed_tokens, start_constraint
from tests.tokenizer import vocabularies

JSON = r"""
root ::= "[" (value ("," " "? value)*)? "]"  # a comment
value ::= root | "-"? [0-9]+ | "null" |
    "\"" ([^"\\\x00-\x1F] | "\\" ["\\nt]){0,12} "\""
"""
GRAMMARS = [
    JSON,
    'root ::= ([a-c-] | "ab" | [α-ω語\\U0001F98A]){2,} "." .{3}',
    'root ::= a{1,3} "b"\r\na ::= "a"? "on"+ | "o" [^a-z]',
    'root ::= "<s>" [a-z]? "<unk>" .*',
    'root ::= <s> [a-z<>]{1,4} !<[1,200-258]>{2} <[0]> "<s>"?',
]


class LlamaCppGrammarSampler(TokenHistorySampler):
    def __init__(self, gbnf):
        self.gbnf = gbnf

    def create(self, setup, n_vocab):
        with setup.tokenizer.raw() as vocab:
            return lib.llama_sampler_init_grammar(vocab, self.gbnf.encode(), b"root")


def is_utf8_prefix(data):
    """Return whether `data` starts valid UTF-8. llama.cpp also allows some invalid sequences."""
    for suffix in (b"", b"\x80", b"\x80\x80", b"\xa0\x80", b"\x80\x80\x80", b"\x90\x80\x80"):
        with suppress(UnicodeDecodeError):
            return "\0" not in (data + suffix).decode()
    return False


def assert_masks_match_llama_cpp(gbnf, tokenizer, seed, steps):
    constraint, reference = (
        start_constraint(Grammar(gbnf), tokenizer),
        start_constraint(LlamaCppGrammarSampler(gbnf), tokenizer),
    )
    choose_token, text = random.Random(seed).choice, b""
    for _ in range(steps):
        actual, expected = (
            set(get_allowed_tokens(sampler, tokenizer).tolist())
            for sampler in (constraint, reference)
        )
        assert not [
            token for token in actual ^ expected if is_utf8_prefix(text + tokenizer.piece(token))
        ]
        token = choose_token(sorted(actual & expected))
        text += tokenizer.piece(token)
        if token in tokenizer.end_tokens or not is_utf8_prefix(text):
            break
        constraint.accept(token)
        reference.accept(token)


@pytest.mark.parametrize("gbnf", GRAMMARS)
def test_masks_match_llama_cpp(tokenizer, gbnf):
    for seed in range(8):
        assert_masks_match_llama_cpp(gbnf, tokenizer, seed, 25)


@pytest.mark.parametrize("gbnf", GRAMMARS[:2])
def test_masks_match_llama_cpp_on_a_real_vocabulary(gbnf):
    assert_masks_match_llama_cpp(gbnf, vocabularies.load_tokenizer("gpt-2"), 1, 10)


def test_masks_are_correct_after_the_transition_table_is_discarded(tokenizer, monkeypatch):
    monkeypatch.setattr(compiled_grammar, "_MAX_STATES", 3)
    assert_masks_match_llama_cpp(JSON + "\n", tokenizer, 1, 25)


def test_accept_text_matches_a_referenced_special_token(tokenizer):
    grammar = start_constraint(Grammar('root ::= <s> "a" !<unk>* <unk>'), tokenizer)
    assert accepts_text(grammar, "<s>a thinking<unk>")
    assert not accepts_text(grammar, "<s>a thinking")


def test_custom_root_rule(model):
    assert model.generate("a", grammar=Grammar('root ::= "x"\nb ::= "y"', root="b")).text == "y"


def test_large_repeats_are_exact(tokenizer):
    grammar = start_constraint(Grammar('root ::= "a"{1,2001} "b"{0,99999999999}'), tokenizer)
    assert accepts_text(grammar, "a" * 2001)
    assert not accepts_text(grammar, "a" * 2002)


def test_a_starred_group_may_be_empty(tokenizer):
    grammar = start_constraint(Grammar('root ::= ("a" | )* ("b"?)* "c"'), tokenizer)
    assert accepts_text(grammar, "aabbc")
    assert not accepts_text(grammar, "bac")


def test_permutation_matches_its_members_in_any_order(tokenizer):
    grammar = start_constraint(Grammar('root ::= &("," | "a" | "b"? | "c"*)'), tokenizer)
    texts = ["a", "b,a", "c,a,c,b", "", "b,c", "a,a", "b,a,b", "ab", ",a", "a,"]
    assert [text for text in texts if accepts_text(grammar, text)] == texts[:3]


def test_deep_recursion_in_the_output(tokenizer):
    grammar = start_constraint(Grammar('root ::= "(" root ")" | "x"'), tokenizer)
    assert accepts_text(grammar, "(" * 3000 + "x" + ")" * 3000)


def build_exponential_rules(levels):
    rules = "".join(f'r{i} ::= r{i + 1} "a" | r{i + 1} "b"\n' for i in range(levels))
    return f'{rules}r{levels} ::= "x"\n'


@pytest.mark.parametrize(
    ("gbnf", "message"),
    [
        ("", "no rule named 'root'"),
        ('root ::= "a"\nb ::= "b" c', "line 2, column 11: the rule 'c' is not defined"),
        ('root ::= root "a" | "b"', "line 1, column 1: the rule 'root' is left-recursive"),
        ('root ::= "x" a\na ::= b a "x"\nb ::= c\nc ::= "c"?', "line 2.*'a' is left-recursive"),
        ('root ::= &(root | "a"?  | ""*)', "'root' is left-recursive"),
        ('root ::= "a', "column 12: expected a character"),
        (r'root ::= "\q"', "column 11: .*escape"),
        ('root = "a"', "expected ::="),
        ('root ::= ("a"', r"expected \)"),
        ('root ::= "a")', "unexpected '\\)'"),
        ("root ::= *", "nothing to repeat"),
        ('root ::= "a"{3,2}', "below its minimum"),
        ("root ::= [z-a]", "end is below its start"),
        ("root ::= <none>", "not one token"),
        pytest.param("root ::= " + "(" * 100_000, "column 139: .*nested", id="deep"),
        pytest.param("#" * 2**21, "limit", id="huge"),
        pytest.param(
            "root ::= r0\n" + build_exponential_rules(60), "too ambiguous", id="exponential"
        ),
    ],
)
def test_invalid_grammar_raises_before_generation_and_prints_nothing(model, gbnf, message, capfd):
    with pytest.raises(GrammarError, match=message):
        model.stream("a", grammar=gbnf)
    assert capfd.readouterr() == ("", "")


def test_ambiguity_that_grows_with_the_output_fails_only_that_request(model):
    with pytest.raises(SamplingError, match="too ambiguous"):
        model.generate("a", grammar='root ::= "x" root "a" | "x" root "b"')
    assert model.generate("a", Sampling(seed=0), grammar='root ::= "abc"').text == "abc"
