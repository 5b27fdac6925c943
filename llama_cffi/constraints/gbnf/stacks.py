"""The parser stacks of a nondeterministic pushdown automaton. Each holds the unmatched nodes."""

from collections.abc import Iterable

from llama_cffi.constraints.gbnf.rules import (
    Alternation,
    CharacterClass,
    Concatenation,
    GrammarNode,
    Nonterminal,
    Permutation,
    TokenClass,
)
from llama_cffi.errors import SamplingError

type StackSet = frozenset[int]
"""Stack ids. Each stack is empty or has a terminal (a character or token class) on top."""

type _Frame = tuple[GrammarNode, int, int]
"""The top node, its next child index, repeat count or member bitmask, and the stack id below it."""

EMPTY_STACK = 0
MAX_WORK = 1_000_000  # one unit takes about a microsecond
MAX_STACKS = 2_000_000


class StackTable:
    """Interns stacks as linked frames with shared tails, so no operation depends on the depth."""

    def __init__(self) -> None:
        self.work_budget = MAX_WORK
        self._frames: list[_Frame] = [(Concatenation([]), 0, EMPTY_STACK)]
        self._stack_ids: dict[_Frame, int] = {}

    def __len__(self) -> int:
        return len(self._frames)

    def charge_work(self, work: int) -> None:
        """Subtract `work` from the budget, and raise SamplingError if a limit is exceeded."""
        self.work_budget -= work
        if self.work_budget < 0 or len(self._frames) > MAX_STACKS:
            raise SamplingError(
                f"the grammar is too ambiguous: matching exceeded its limit of {MAX_WORK:,} steps "
                f"or {MAX_STACKS:,} parser stacks; remove ambiguous alternatives"
            )

    def create_initial_stacks(self, root: GrammarNode) -> StackSet:
        return self.expand_stacks([self._push_frame(root, 0, EMPTY_STACK)])

    def pop_terminals(self, stacks: StackSet) -> list[tuple[GrammarNode, int]]:
        """Return the top node of each non-empty stack, with the id of the stack below it."""
        self.charge_work(len(stacks))
        return [self._frames[stack][::2] for stack in stacks if stack != EMPTY_STACK]

    def expand_stacks(self, stacks: Iterable[int]) -> StackSet:
        """Return the epsilon closure: expand nonterminals until no stack has one on top."""
        closure, visited = [], set()
        pending = list(stacks)
        while pending:
            stack = pending.pop()
            if stack in visited:
                continue
            visited.add(stack)
            node, progress, tail = self._frames[stack]
            if stack == EMPTY_STACK or isinstance(node, CharacterClass | TokenClass):
                closure.append(stack)
            else:
                successors = self._expand_nonterminal(node, progress, tail)
                self.charge_work(2 * len(successors) + 1)
                pending += successors
        return frozenset(closure)

    def _expand_nonterminal(self, node: Nonterminal, progress: int, tail: int) -> list[int]:
        if isinstance(node, Permutation):
            return self._expand_permutation(node, progress, tail)
        if isinstance(node, Alternation):
            return [self._push_frame(child, 0, tail) for child in node.children]
        if isinstance(node, Concatenation):
            if not node.children:
                return [tail]
            is_last = progress + 1 == len(node.children)
            continuation = tail if is_last else self._push_frame(node, progress + 1, tail)
            return [self._push_frame(node.children[progress], 0, continuation)]
        successors = [tail] if progress >= node.min_count else []
        if progress != node.max_count:
            # An unbounded count saturates at min_count, so further repeats reuse one stack.
            count = min(progress + 1, node.min_count) if node.max_count is None else progress + 1
            continuation = tail if count == node.max_count else self._push_frame(node, count, tail)
            successors.append(self._push_frame(node.body, 0, continuation))
        return successors

    def _expand_permutation(self, node: Permutation, matched_bits: int, tail: int) -> list[int]:
        """Only the subsets of members that a match reaches get frames, of the 2**n possible."""
        self.charge_work(len(node.members))
        successors, is_complete = [], True
        for index, member in enumerate(node.members):
            if not matched_bits >> index & 1:
                is_complete &= member.min_count == 0
            elif member.max_count == 1:
                continue
            continuation = self._push_frame(node, matched_bits | 1 << index, tail)
            stack = self._push_frame(member.body, 0, continuation)
            successors.append(self._push_frame(node.separator, 0, stack) if matched_bits else stack)
        return [*successors, tail] if is_complete else successors

    def _push_frame(self, node: GrammarNode, progress: int, tail: int) -> int:
        frame = (node, progress, tail)
        stack = self._stack_ids.get(frame)
        if stack is None:
            # Append first, so that an interrupt cannot leave an id without its frame.
            self._frames.append(frame)
            stack = self._stack_ids[frame] = len(self._frames) - 1
        return stack
