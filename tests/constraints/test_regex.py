import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llama_cffi import Sampling
from llama_cffi.constraints import Regex
from llama_cffi.errors import ArgumentTypeError, GrammarError
from tests.constraints.helpers import accepts_text, start_constraint

PATTERNS = [
    r"^\d{1,2}-\w\Z",
    r"a{,2}|\Ab$",
    r"[^\d\s]\W?|\S\s",
    r"[^\W_]/\D",
    r"(?i:a)B?.",
    r"(a|){2}?é|",
    re.compile(r"a.b?", re.IGNORECASE | re.DOTALL),
    re.compile(r"a b? # comment", re.VERBOSE),
    re.compile(r"\w\W?", re.ASCII),
]


@pytest.mark.parametrize("pattern", PATTERNS)
@settings(max_examples=40)
@given(text=st.text("aAbB1é-/ \n_", max_size=3))
def test_constraint_agrees_with_re_fullmatch(tokenizer, pattern, text):
    assert accepts_text(start_constraint(Regex(pattern), tokenizer), text) == bool(
        re.fullmatch(pattern, text)
    )


@pytest.mark.parametrize("pattern", PATTERNS)
def test_generated_output_matches_the_pattern(model, pattern):
    for seed in range(3):
        completion = model.generate("a", Sampling(seed=seed), regex=pattern)
        assert re.fullmatch(pattern, completion.text)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("ab(c", "position 2"),
        (r"(a)\1", "backreference"),
        ("(?=a)a", "lookahead"),
        ("a*+a", "possessive"),
        (r"a\b", "word boundary"),
        ("a^b", "anchor"),
        (re.compile("k", re.IGNORECASE | re.ASCII), "IGNORECASE"),
        ("a{99999999999}", "too large"),
        pytest.param("(" * 5000 + ")" * 5000, "nested", id="deep"),
        pytest.param("a" * 300_000, "limit", id="huge"),
    ],
)
def test_unsupported_pattern_is_rejected(pattern, message):
    with pytest.raises(GrammarError, match=message):
        Regex(pattern)


def test_bytes_pattern_is_rejected():
    with pytest.raises(ArgumentTypeError, match="regex must be a string"):
        Regex(re.compile(b"a"))
