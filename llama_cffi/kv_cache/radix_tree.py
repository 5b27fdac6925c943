"""A radix tree over token lists. A lookup's cost does not depend on the number of entries."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from llama_cffi.kv_cache.sequence import count_common_tokens


@dataclass(eq=False, slots=True)
class _Node[Value]:
    """Every node but a root has a value or at least two children."""

    parent: _Node[Value] | None
    key: Hashable  # among its siblings: the first token of `edge`, or a root's namespace
    edge: list[int]
    children: dict[Hashable, _Node[Value]] = field(default_factory=dict)
    values: dict[Value, None] = field(default_factory=dict)  # those whose tokens end here


class RadixTree[Value: Hashable]:
    def __init__(self) -> None:
        self.token_count = 0  # a shared prefix counts once
        self._roots: dict[Hashable, _Node[Value]] = {}
        self._nodes_by_value: dict[Value, _Node[Value]] = {}

    def insert(self, namespace: Hashable, tokens: list[int], value: Value) -> None:
        """Store `value` under `tokens`, in place of its previous entry."""
        self.remove(value)
        if not tokens:
            return
        node = self._roots.get(namespace) or _Node(None, namespace, [])
        self._roots[namespace] = node
        offset = 0
        while offset < len(tokens):
            if child := node.children.get(tokens[offset]):
                length = _count_matching_tokens(child.edge, tokens, offset, len(tokens))
                node = child if length == len(child.edge) else _split_edge(node, child, length)
            else:
                child = node.children[tokens[offset]] = _Node(node, tokens[offset], tokens[offset:])
                self.token_count += len(child.edge)
                node = child
            offset += len(node.edge)
        node.values[value] = None
        self._nodes_by_value[value] = node

    def remove(self, value: Value) -> None:
        if not (node := self._nodes_by_value.pop(value, None)):
            return
        del node.values[value]
        if node.parent and not (node.values or node.children):
            self.token_count -= len(node.edge)
            del node.parent.children[node.key]
            node = node.parent
        if not node.parent:
            if not node.children:
                del self._roots[node.key]
        elif not node.values and len(node.children) == 1:
            (child,) = node.children.values()
            child.parent, child.key, child.edge = node.parent, node.key, node.edge + child.edge
            node.parent.children[node.key] = child

    def find_matches(
        self, namespace: Hashable, tokens: list[int], stop: int
    ) -> list[tuple[int, Value]]:
        """Return (common length, value) pairs for `tokens[:stop]`, shortest first.

        There is one for each entry length that is a prefix of the tokens. The last pair has the
        longest common prefix of all entries.
        """
        matches, offset = [], 0
        node = self._roots.get(namespace)
        while node and offset < stop and (child := node.children.get(tokens[offset])):
            node, length = child, _count_matching_tokens(child.edge, tokens, offset, stop)
            offset += length
            if length < len(node.edge):
                break
            if node.values:
                matches.append((offset, next(reversed(node.values))))
        if node and offset > (matches[-1][0] if matches else 0):
            while not node.values:
                node = next(reversed(node.children.values()))
            matches.append((offset, next(reversed(node.values))))
        return matches


def _count_matching_tokens(edge: list[int], tokens: list[int], start: int, stop: int) -> int:
    candidate = tokens[start : min(stop, start + len(edge))]
    return len(edge) if candidate == edge else count_common_tokens(edge, candidate)


def _split_edge[Value](parent: _Node[Value], child: _Node[Value], length: int) -> _Node[Value]:
    """Insert a node `length` tokens into the edge of `child`, and return it."""
    middle = parent.children[child.key] = _Node(parent, child.key, child.edge[:length])
    child.parent, child.key, child.edge = middle, child.edge[length], child.edge[length:]
    middle.children[child.key] = child
    return middle
