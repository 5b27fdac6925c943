import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from llama_cffi.testing.strategies import _EDGE_CASES
from llama_cffi.tokenizer import splitting
from tests.subprocesses import run_python
from tests.tokenizer.vocabularies import (
    VOCABULARY_NAMES,
    get_vocabulary_path,
    llama_tokenize,
    load_tokenizer,
    load_tokenizer_with_overrides,
)

WORDS = [" the", " a b ", "Word", " it's Ok", " я б", "    ", "x"]


def make_mixed_text(tokenizer, fragments=1000):
    generator = random.Random(0)
    special = list(tokenizer.special_tokens)
    kinds = generator.choices([_EDGE_CASES, WORDS, special], [8, 10, 1], k=fragments)
    text = "".join(map(generator.choice, kinds))
    # llama_tokenize, the reference, drops missing bytes.
    missing_bytes = tokenizer.missing_bytes if tokenizer.kind == "bpe" else frozenset()
    return "".join(c for c in text if missing_bytes.isdisjoint(c.encode()))


def test_all_the_vocabularies_are_found():
    assert len(VOCABULARY_NAMES) == 19


@pytest.mark.parametrize(
    "name",
    [n for n in VOCABULARY_NAMES if get_vocabulary_path(n).with_suffix(".gguf.inp").exists()],
)
def test_tokens_match_upstream_test_vectors(name, tokenizer):
    path = get_vocabulary_path(name)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    expected = [list(map(int, line.split())) for line in lines]
    assert tokenizer.encode_batch(texts[: len(lines)]) == expected


@pytest.mark.parametrize("special", [False, True])
def test_splitting_long_text_changes_no_token(tokenizer, special, monkeypatch):
    monkeypatch.setattr(splitting, "MIN_CHUNK_LENGTH", 24)
    text = make_mixed_text(tokenizer)
    tokens = tokenizer.encode(text, add_special=special, parse_special=special)
    assert tokens == llama_tokenize(tokenizer, text, special, special)


@pytest.mark.parametrize("pre", ["gpt-4o", "tekken", "deepseek-v3", "bloom", "exaone-moe"])
def test_splitting_changes_no_token_with_other_pre_tokenizers(pre, monkeypatch):
    monkeypatch.setattr(splitting, "MIN_CHUNK_LENGTH", 24)
    tokenizer = load_tokenizer_with_overrides("gpt-2", pre=pre)
    text = make_mixed_text(tokenizer)
    assert tokenizer.encode(text) == llama_tokenize(tokenizer, text)


def test_prefix_space_only_at_the_start_of_text(monkeypatch):
    monkeypatch.setattr(splitting, "MIN_CHUNK_LENGTH", 24)
    tokenizer = load_tokenizer_with_overrides("gemma-4", **{"metaspace.prepend_scheme": "first"})
    text = "a" + make_mixed_text(tokenizer).replace("▁", "")
    tokens = tokenizer.encode(text, parse_special=True)
    assert tokens == llama_tokenize(tokenizer, text, parse_special=True)
    assert tokenizer.piece(tokens[0]).startswith(b" a")
    assert tokenizer.decode(tokens) == text


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm"])
def test_threads_change_no_token(tokenizer):
    text = make_mixed_text(tokenizer, 20_000)
    lines = [text[start : start + 99] for start in range(0, len(text), 99)]
    assert tokenizer.encode_batch([text], threads=3) == [llama_tokenize(tokenizer, text)]
    expected = [llama_tokenize(tokenizer, line, add_special=True) for line in lines]
    assert tokenizer.encode_batch(lines, add_special=True, threads=3) == expected
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda x: tokenizer.encode(x, add_special=True), lines)) == expected


def test_with_bos_prepends_once_and_only_if_adds_bos():
    tokenizer = load_tokenizer("llama-spm")
    assert tokenizer.with_bos([7]) == tokenizer.with_bos([1, 7]) == [1, 7]
    assert tokenizer.with_bos([1, 1, 7]) == tokenizer.deduplicate_bos([1, 1, 1, 7]) == [1, 1, 7]
    assert load_tokenizer("gpt-2").with_bos([7]) == [7]


def test_special_tokens_are_added_and_parsed_only_when_asked():
    tokenizer = load_tokenizer("llama-spm")
    assert (tokenizer.bos, tokenizer.eos, tokenizer.adds_bos) == (1, 2, True)
    assert tokenizer.special_tokens == {"<unk>": 0, "<s>": 1, "</s>": 2}
    assert tokenizer.encode("") == []
    assert tokenizer.encode("", add_special=True) == [1]
    assert tokenizer.encode("a", add_special=True, strict=True) == [1, 263]
    assert 2 not in tokenizer.encode("</s>")
    assert tokenizer.encode("</s>", parse_special=True) == [2]


@pytest.mark.parametrize(
    ("name", "text", "expected_texts"),
    [
        ("gpt-2", "Hé 語<|endoftext|>", ["H", "é", b" \xe8", b"\xaa", b"\x9e", "<|endoftext|>"]),
        ("llama-spm", "a▁b</s>c", ["", "a", "▁b", "</s>", "c"]),
        ("phi-3", "a<|end|>\n b", ["", "a", "<|end|>\n ", "b"]),
        ("falcon", "a\x04b\U00080000c", ["a", "\x04", "", "b", "\U00080000", "", "c"]),
        ("bert-bge", " Héllo,  ab🦊c a", ["", "Héllo", ",", "ab🦊c", "a", ""]),
        ("nomic-bert-moe", "ﬁne  e\u0301 x🜁🜁y", ["", "ﬁne", "e\u0301", "x", "🜁🜁", "y", ""]),
    ],
)
def test_offsets_point_into_the_given_text(tokenizer, text, expected_texts):
    spans = tokenizer.encode_with_offsets(text, add_special=True, parse_special=True)
    expected = [part.encode() if isinstance(part, str) else part for part in expected_texts]
    assert [text.encode()[span.start : span.end] for span in spans] == expected


def test_offsets_of_long_text_are_in_order(tokenizer, monkeypatch):
    monkeypatch.setattr(splitting, "MIN_CHUNK_LENGTH", 100)
    text = make_mixed_text(tokenizer, 600)
    spans = tokenizer.encode_with_offsets(text, add_special=True, parse_special=True)
    assert [span.token for span in spans] == llama_tokenize(tokenizer, text, True, True)
    edges = [0, *(edge for span in spans for edge in span[1:]), len(text.encode())]
    assert edges == sorted(edges)


def test_long_text_is_encoded_after_the_main_thread_exits():
    code = """
        import sys, threading
        from llama_cffi import Tokenizer

        def encode_after_exit():
            threading.main_thread().join()
            print(len(tokenizer.encode_batch(["word " * 5000] * 4, threads=2)))

        tokenizer = Tokenizer(sys.argv[1])
        threading.Thread(target=encode_after_exit).start()
    """
    assert run_python(code, get_vocabulary_path("llama-spm")) == "4"
