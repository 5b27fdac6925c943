"""The nodes of a parsed grammar. They compare by identity, since rules can be recursive."""

from collections import defaultdict
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter

from llama_cffi.constraints.ranges import Ranges

type Nonterminal = Concatenation | Alternation | Repetition | Permutation
type GrammarNode = CharacterClass | TokenClass | Nonterminal


@dataclass(eq=False, slots=True)
class CharacterClass:
    ranges: Ranges


@dataclass(eq=False, slots=True)
class TokenClass:
    ranges: Ranges
    negated: bool

    def contains_token(self, token: int) -> bool:
        return any(start <= token < end for start, end in self.ranges) != self.negated


@dataclass(eq=False, slots=True)
class Concatenation:
    children: list[GrammarNode]


@dataclass(eq=False, slots=True)
class Alternation:
    """A rule or a parenthesized group."""

    children: list[GrammarNode] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Repetition:
    body: GrammarNode
    min_count: int
    max_count: int | None


@dataclass(eq=False, slots=True)
class Permutation:
    """Members in any order. Each has a `min_count` of 0 or 1, and a `max_count` of 1 or None."""

    separator: GrammarNode
    members: list[Repetition]


def find_left_recursion(nodes: list[GrammarNode]) -> list[GrammarNode]:
    """Return a cycle of nodes that reach each other without consuming input, or []."""
    nullable = _find_nullable_nodes(nodes)
    leftmost_children = {node: _list_leftmost_children(node, nullable) for node in nodes}
    try:
        TopologicalSorter(leftmost_children).prepare()
    except CycleError as error:
        return list(error.args[1])
    return []


def _list_children(node: GrammarNode) -> list[GrammarNode]:
    if isinstance(node, Repetition):
        return [node.body]
    if isinstance(node, Permutation):
        return [*node.members]
    return node.children if isinstance(node, Concatenation | Alternation) else []


def _list_leftmost_children(node: GrammarNode, nullable: set[GrammarNode]) -> list[GrammarNode]:
    """Return the children that can start matching at the same position as `node`."""
    children = _list_children(node)
    if isinstance(node, Concatenation):
        for index, child in enumerate(children):
            if child not in nullable:
                return children[: index + 1]
    if isinstance(node, Permutation) and any(member.body in nullable for member in node.members):
        return [*children, node.separator]
    return children


def _find_nullable_nodes(nodes: list[GrammarNode]) -> set[GrammarNode]:
    """Return the nodes that match the empty string."""
    parents: dict[GrammarNode, list[GrammarNode]] = defaultdict(list)
    pending_counts: dict[GrammarNode, int] = {}  # nullable children that each node still needs
    for node in nodes:
        is_optional = isinstance(node, Repetition) and node.min_count == 0
        needs_all = isinstance(node, Concatenation | Permutation)
        pending_counts[node] = len(_list_children(node)) if needs_all else int(not is_optional)
        for child in _list_children(node):
            parents[child].append(node)
    nullable = [node for node in nodes if not pending_counts[node]]
    for node in nullable:  # grows during the loop
        for parent in parents[node]:
            pending_counts[parent] -= 1
            if pending_counts[parent] == 0:
                nullable.append(parent)
    return set(nullable)
