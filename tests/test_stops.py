import re
from itertools import count, pairwise
from types import SimpleNamespace

import pytest
import regex
from hypothesis import given, settings
from hypothesis import strategies as st

from llama_cffi import ArgumentError, ArgumentTypeError, stops
from llama_cffi.stops import StopMatcher

PATTERNS = [r"a+b", r"abc|b", r"\bab\b", r"c$", r"a(?!b)", r"a(?=bc)", r"(?<=b)c", r"b.*?c", r"^b"]
PATTERNS += [r"(?i)AB", r"(?m)a$", r"(a|b)\1", r"\n\n", r"a(?!$)"]
texts = st.text("abc \n", max_size=14)
stop_lists = st.lists(
    st.text("abc\n", min_size=1, max_size=4) | st.sampled_from(PATTERNS).map(re.compile), max_size=3
)


@settings(max_examples=1500)
@given(texts, stop_lists, st.lists(st.integers(0, 14)))
def test_output_ends_at_the_earliest_match_for_any_chunking(text, stop_list, split_offsets):
    patterns = [re.compile(re.escape(s)) if isinstance(s, str) else s for s in stop_list]
    starts = [match.start() for pattern in patterns if (match := pattern.search(text))]
    matcher = StopMatcher(stop_list)
    emitted = [matcher.push(text[a:b]) for a, b in pairwise([0, *sorted(split_offsets), len(text)])]
    assert "".join(emitted) + matcher.push("", final=True) == text[: min(starts, default=None)]
    assert (matcher.matched_text is not None) == bool(starts)


def test_only_a_partial_match_is_buffered():
    matcher = StopMatcher("two!")
    assert [matcher.push(piece) for piece in ("one t", "wo", "?", "tw", "o!")] == [
        *("one ", "", "two?", "", "")
    ]
    assert matcher.matched_text == "two!"


@pytest.mark.parametrize("module", [re, regex])
def test_pattern_flags_are_preserved(module):
    matcher = StopMatcher(module.compile(r"\w X  # comment", module.I | module.A | module.X))
    assert matcher.push("éx ax b") == "éx "


@pytest.mark.parametrize(
    ("stop", "error"),
    [
        ("", ArgumentError),
        ("x" * 5000, ArgumentError),
        (["x"] * 300, ArgumentError),
        (re.compile("(a{1000}){1000}"), ArgumentError),
        ([b"x"], ArgumentTypeError),
        (re.compile(b"x"), ArgumentTypeError),
        (3, ArgumentTypeError),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_stop_is_rejected(stop, error):
    with pytest.raises(error, match="stop"):
        StopMatcher(stop)


def test_patterns_share_one_cpu_time_limit_per_request(monkeypatch):
    # With this clock each search takes one second.
    monkeypatch.setattr(stops, "time", SimpleNamespace(thread_time=count().__next__))
    stop_list = [re.compile(r"(?s)(.{20,})\1"), re.compile("x+y"), "literal"]
    for _ in range(2):
        matcher = StopMatcher(stop_list)
        for piece in "abcde":
            matcher.push(piece)
        with pytest.raises(ArgumentError, match="limit of 10 s of CPU time"):
            matcher.push("f")


def test_has_patterns_is_false_for_strings():
    assert not StopMatcher(["a", "b+"]).has_patterns
    assert StopMatcher(["a", re.compile("b+")]).has_patterns


def test_catastrophic_backtracking_times_out(monkeypatch):
    monkeypatch.setattr(stops, "SEARCH_TIMEOUT_SECONDS", 0.02)
    with pytest.raises(ArgumentError, match="too slow"):
        StopMatcher(re.compile(r"(a|aa)+\1b")).push("a" * 200 + "cb")
