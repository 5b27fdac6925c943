from hypothesis import given
from hypothesis import strategies as st

from llama_cffi.kv_cache.radix_tree import RadixTree
from llama_cffi.kv_cache.sequence import count_common_tokens

token_lists = st.lists(st.integers(0, 1), max_size=6)
namespaces = st.sampled_from("ab")


@given(st.lists(st.tuples(st.integers(0, 5), namespaces, token_lists)), namespaces, token_lists)
def test_it_agrees_with_a_linear_scan(insertions, namespace, query):
    tree, entries = RadixTree(), {}
    for value, space, tokens in insertions:  # inserting no tokens removes the value
        tree.insert(space, tokens, value)
        entries[value] = space, tokens
    prefixes = {(s, *t[:stop]) for s, t in entries.values() for stop in range(1, len(t) + 1)}
    assert tree.token_count == len(prefixes)
    lengths = {v: count_common_tokens(t, query) for v, (s, t) in entries.items() if s == namespace}
    expected = {length for value, length in lengths.items() if length == len(entries[value][1])}
    expected.add(max(lengths.values(), default=0))
    matches = tree.find_matches(namespace, query, len(query))
    assert [length for length, _ in matches] == sorted(expected - {0})
    assert all(lengths[value] == length for length, value in matches)
