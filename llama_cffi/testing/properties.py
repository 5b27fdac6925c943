"""Property checks. Each raises CheckFailedError with the shrunk counterexample if it fails."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import hypothesis
from hypothesis import strategies as st

from llama_cffi import checks
from llama_cffi.errors import LlamaError
from llama_cffi.testing.strategies import representable_text, token_lists
from llama_cffi.tokenizer import Tokenizer


class CheckFailedError(LlamaError, AssertionError):
    """A property does not hold for `example`."""

    def __init__(self, example: object, problem: str) -> None:
        super().__init__(example, problem)
        self.example = example
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.example!r} {self.problem}"


def check_round_trip(
    tokenizer: Tokenizer,
    texts: st.SearchStrategy[str] | None = None,
    *,
    examples: int = 200,
    seed: int = 0,
) -> None:
    """Check that text decodes to itself, with and without `parse_special`."""

    def find_problem(text: str) -> str | None:
        for parse_special in (False, True):
            tokens = tokenizer.encode(text, parse_special=parse_special)
            if (decoded := tokenizer.decode(tokens)) != text:
                return f"encodes to {tokens}, which decodes to {decoded!r}"
        return None

    _search_counterexample(
        representable_text(tokenizer) if texts is None else texts, find_problem, examples, seed
    )


def check_incremental(tokenizer: Tokenizer, *, examples: int = 200, seed: int = 0) -> None:
    """Check that incremental decoding returns the same text as `decode`."""

    def find_problem(tokens: list[int]) -> str | None:
        for special in (True, False):
            decoder = tokenizer.decoder(special=special)
            streamed = "".join(map(decoder.push, tokens)) + decoder.flush()
            if streamed != (decoded := tokenizer.decode(tokens, special=special)):
                return f"streams as {streamed!r} but decodes to {decoded!r} with {special=}"
        return None

    _search_counterexample(token_lists(tokenizer), find_problem, examples, seed)


def check_offsets(tokenizer: Tokenizer, *, examples: int = 200, seed: int = 0) -> None:
    """Check that the spans have the tokens of `encode`, in order, and each covers its piece."""

    def find_problem(text: str) -> str | None:
        spans, data = tokenizer.encode_with_offsets(text, parse_special=True), text.encode()
        if [span.token for span in spans] != tokenizer.encode(text, parse_special=True):
            return f"has the spans {spans}, whose tokens are not those of encode"
        if any(left.end > right.start for left, right in pairwise(spans)):
            return f"has spans that overlap: {spans}"
        for token, start, end in spans:
            if (piece := tokenizer.piece(token)) not in (data[start:end], b" " + data[start:end]):
                return f"has the piece {piece!r} over the bytes {data[start:end]!r}"
        return None

    _search_counterexample(representable_text(tokenizer), find_problem, examples, seed)


def check_agreement(
    tokenizer: Tokenizer,
    reference: Callable[[str], Sequence[int]],
    texts: st.SearchStrategy[str] | None = None,
    *,
    examples: int = 200,
    seed: int = 0,
) -> None:
    """Check against `reference(text)`, which must parse special tokens and add none."""
    if not callable(reference):
        raise checks.make_type_error("reference", "a function from text to token ids", reference)

    def find_problem(text: str) -> str | None:
        actual, expected = tokenizer.encode(text, parse_special=True), list(reference(text))
        return (
            None
            if actual == expected
            else f"encodes to {actual}, but the reference gives {expected}"
        )

    _search_counterexample(
        representable_text(tokenizer) if texts is None else texts, find_problem, examples, seed
    )


def _search_counterexample[Example](
    inputs: st.SearchStrategy[Example],
    find_problem: Callable[[Example], str | None],
    examples: int,
    seed: int,
) -> None:
    @hypothesis.seed(checks.require_integer("seed", seed))
    @hypothesis.settings(
        max_examples=checks.require_integer("examples", examples, low=1),
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        # The checks may be called from inside the user's own property test.
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(inputs)
    def check_example(example: Example) -> None:
        if problem := find_problem(example):
            raise CheckFailedError(example, problem)

    check_example()
