"""Hypothesis strategies for tokenizer edge cases."""

import re
import string
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

from hypothesis import strategies as st

from llama_cffi.tokenizer import Attribute, Tokenizer

_EDGE_CASES = (
    *(" ", "  ", "\n", "\n\n", "\r\n", "\t", "\xa0", "\u3000", "\u2028", "\x85"),  # whitespace
    *(" .", " ,", " ?", " !", " 's", " n't", "'ll", "'S"),  # changed by clean_up_spaces
    *("1", "1234567", "3.14", "٣", "½"),
    *("é", "e\u0301", "İ", "ß", "ﬁ", "Ａ"),  # changed by normalization
    *("語", "한국어", "ไทย", "हिन्दी", "مرحبا", "🦊", "👩\u200d👩\u200d👧", "🇳🇿"),
    *("\x00", "\x04", "\x7f", "\ufeff", "\ufffd", "\u200b", "\U00040000", "\U0010ffff"),
    *("▁", "Ġ", "##", "<0x41>", "<s>", "<|", "|>"),  # syntax inside vocabularies
)


def awkward_text(tokenizer: Tokenizer | None = None) -> st.SearchStrategy[str]:
    """Draw text with frequent whitespace, runs, tokens scripts and special tokens."""
    edge_case = st.sampled_from(_EDGE_CASES)
    fragments = [
        st.text(string.ascii_letters, min_size=1, max_size=8),
        edge_case,
        st.text(st.characters(codec="utf-8"), min_size=1, max_size=4),
        st.builds(str.__mul__, edge_case, st.integers(2, 70)),
    ]
    if tokenizer and tokenizer.special_tokens:
        fragments.append(st.sampled_from(list(tokenizer.special_tokens)))
    return st.lists(st.one_of(fragments), max_size=10).map("".join)


def representable_text(tokenizer: Tokenizer) -> st.SearchStrategy[str]:
    """Draw `awkward_text` without the vocabulary's known losses, so that it must round-trip.

    The losses are derived from the vocabulary. Filtering by a round trip instead would make
    every round-trip test pass.
    """
    if tokenizer.normalises:
        word = st.text(string.ascii_lowercase, min_size=1, max_size=12)
        return st.lists(word, max_size=10).map(" ".join)
    return awkward_text(tokenizer).map(_make_loss_filter(tokenizer))


def token_lists(tokenizer: Tokenizer, max_size: int = 24) -> st.SearchStrategy[list[int]]:
    """Draw arbitrary ids, mixed with special tokens and tokens of partial characters."""
    runs = [
        st.lists(st.integers(0, tokenizer.n_vocab - 1), min_size=1, max_size=4),
        st.builds(
            lambda text, count: tokenizer.encode(text)[:count],
            st.sampled_from(_EDGE_CASES).map(_make_loss_filter(tokenizer)),
            st.integers(1, 8),
        ),
    ]
    if special := list(tokenizer.special_tokens.values()):
        runs.append(st.sampled_from(special).map(lambda token: [token]))
    return st.lists(st.one_of(runs), max_size=8).map(
        lambda drawn: [token for run in drawn for token in run][:max_size]
    )


def chunkings[Sliceable: Sequence[Any]](whole: Sliceable) -> st.SearchStrategy[list[Sliceable]]:
    """Draw splits of a string, bytes or a list into consecutive, possibly empty chunks."""
    sliceable: Any = whole
    return st.lists(st.integers(0, len(whole)), max_size=len(whole) + 1).map(
        lambda offsets: [sliceable[a:b] for a, b in pairwise([0, *sorted(offsets), len(whole)])]
    )


def _make_loss_filter(tokenizer: Tokenizer) -> Callable[[str], str]:
    missing_bytes = tokenizer.missing_bytes
    escapes_spaces = tokenizer.kind == "sentencepiece" or _has_byte_tokens(tokenizer)
    stripped = [
        pattern.format(re.escape(text))
        for text, token in tokenizer.special_tokens.items()
        for flag, pattern in ((Attribute.LSTRIP, r"\s+(?={})"), (Attribute.RSTRIP, r"(?<={})\s+"))
        if flag in tokenizer.attributes(token)
    ]
    if tokenizer.kind == "bpe" and tokenizer.adds_prefix_space:
        stripped.append(r"\A +")  # an existing leading space is used as the prefix space
    stripped_space = re.compile("|".join(stripped), re.ASCII)

    def remove_losses(text: str) -> str:
        text = "".join(c for c in text if missing_bytes.isdisjoint(c.encode()))
        return stripped_space.sub("", text.replace("▁", "") if escapes_spaces else text)

    return remove_losses


def _has_byte_tokens(tokenizer: Tokenizer) -> bool:
    """Return True for byte fallback, which implies that spaces are escaped as U+2581."""
    tokens = tokenizer.encode("\U0010ffff")
    return any(Attribute.BYTE in tokenizer.attributes(token) for token in tokens)
