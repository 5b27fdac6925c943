"""A byte-level DFA for a grammar. Rows of its transition table are computed on first use."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from llama_cffi.constraints.gbnf.rules import CharacterClass
from llama_cffi.constraints.gbnf.stacks import EMPTY_STACK, StackSet, StackTable
from llama_cffi.constraints.ranges import END_OF_UNICODE, Ranges

type AutomatonState = StackSet | PartialCharacterState
type StateIds = NDArray[np.int32]

DEAD_STATE: StackSet = frozenset()
DEAD_STATE_ID = 0

_NOT_COMPUTED = -1
_WORK_PER_STATE = 25
_SURROGATES = range(0xD800, 0xE000)
_CODE_POINT_BOUNDARIES = (0, 1, 0x80, _SURROGATES.start, _SURROGATES.stop, END_OF_UNICODE)
# For each multi-byte UTF-8 length: lead bytes, continuation byte count and minimum code point.
_UTF8_SEQUENCES = (
    (range(0xC0, 0xE0), 1, 0x80),
    (range(0xE0, 0xF0), 2, 0x800),
    (range(0xF0, 0xF5), 3, 2**16),
)


class CodePointTransitions(NamedTuple):
    """The code points from `starts[i]` up to `starts[i + 1]` lead to `targets[i]`."""

    starts: tuple[int, ...]
    targets: tuple[StackSet, ...]


class PartialCharacterState(NamedTuple):
    """A state inside a UTF-8 sequence. Code points are relative to the lowest one it can encode."""

    remaining_byte_count: int
    transitions: CodePointTransitions


def is_accepting(state: AutomatonState) -> bool:
    return isinstance(state, frozenset) and EMPTY_STACK in state


class Automaton:
    def __init__(self, stack_table: StackTable) -> None:
        self._stack_table = stack_table
        self.states: list[AutomatonState] = [DEAD_STATE]
        self._state_ids: dict[AutomatonState, int] = {DEAD_STATE: DEAD_STATE_ID}
        self._table = np.full((64, 256), _NOT_COMPUTED, np.int32)
        self._table[DEAD_STATE_ID] = DEAD_STATE_ID

    def intern_state(self, state: AutomatonState) -> int:
        """Return the id of `state`, adding the state if it is new."""
        if state not in self._state_ids:
            self._stack_table.charge_work(_WORK_PER_STATE)
            if len(self.states) == len(self._table):
                self._table = np.vstack([self._table, np.full_like(self._table, _NOT_COMPUTED)])
            # Append first, so that an interrupt cannot leave an id without its state.
            self.states.append(state)
            self._state_ids[state] = len(self.states) - 1
        return self._state_ids[state]

    def get_row(self, state_id: int) -> StateIds:
        """Return the id of the next state for each byte value."""
        if self._table[state_id, 0] == _NOT_COMPUTED:
            state = self.states[state_id]
            if isinstance(state, PartialCharacterState):
                computed_row = self._compute_continuation_row(state)
            else:
                computed_row = self._compute_lead_row(state)
            self._table[state_id] = computed_row
        row: StateIds = self._table[state_id]
        return row

    def advance_states(self, state_ids: StateIds, data: NDArray[np.uint8]) -> StateIds:
        """Return the id of the next state for each pair of `state_ids[i]` and `data[i]`."""
        indices = state_ids << 8 | data
        next_ids: StateIds = self._table.take(indices)
        if next_ids.min(initial=DEAD_STATE_ID) == _NOT_COMPUTED:
            missing_ids = state_ids[next_ids == _NOT_COMPUTED]
            for state_id in np.flatnonzero(np.bincount(missing_ids)).tolist():
                self.get_row(state_id)
            next_ids = self._table.take(indices)
        return next_ids

    def _compute_lead_row(self, stacks: StackSet) -> StateIds:
        starts, targets = self._compute_transitions(stacks)
        row = np.full(256, DEAD_STATE_ID, np.int32)
        ascii_range_count = bisect_left(starts, 0x80)
        for index, target in enumerate(targets[:ascii_range_count]):
            if target:
                row[starts[index] : starts[index + 1]] = self.intern_state(target)
        if any(targets[ascii_range_count:]):
            for lead_bytes, continuation_count, min_code_point in _UTF8_SEQUENCES:
                # A code point below the minimum would be an overlong encoding.
                index = bisect_right(starts, min_code_point)
                valid_transitions = CodePointTransitions(
                    (0, min_code_point, *starts[index:]), (DEAD_STATE, *targets[index - 1 :])
                )
                row[lead_bytes.start : lead_bytes.stop] = self._split_by_byte(
                    valid_transitions, len(lead_bytes), continuation_count
                )
        return row

    def _compute_continuation_row(self, state: PartialCharacterState) -> StateIds:
        row = np.full(256, DEAD_STATE_ID, np.int32)
        value_count = 1 if len(state.transitions.starts) == 1 else 64  # one value is broadcast
        row[0x80:0xC0] = self._split_by_byte(
            state.transitions, value_count, state.remaining_byte_count - 1
        )
        return row

    def _split_by_byte(
        self, transitions: CodePointTransitions, value_count: int, remaining_byte_count: int
    ) -> list[int]:
        """Return the next state ids for the first `value_count` payload values of a UTF-8 byte."""
        starts = transitions.starts
        self._stack_table.charge_work(2 * value_count + len(starts))
        block_size, state_ids = 64**remaining_byte_count, []
        for block_start in range(0, value_count * block_size, block_size):
            first = bisect_right(starts, block_start)
            end = bisect_left(starts, block_start + block_size)
            targets = transitions.targets[first - 1 : end]
            state: AutomatonState = targets[0]
            if remaining_byte_count and any(targets):
                offsets = (0, *[start - block_start for start in starts[first:end]])
                state = PartialCharacterState(
                    remaining_byte_count, CodePointTransitions(offsets, targets)
                )
            state_ids.append(self.intern_state(state))
        return state_ids

    def _compute_transitions(self, stacks: StackSet) -> CodePointTransitions:
        tails_by_class: dict[Ranges, list[int]] = defaultdict(list)
        for terminal, tail in self._stack_table.pop_terminals(stacks):
            if isinstance(terminal, CharacterClass):
                self._stack_table.charge_work(len(terminal.ranges))
                tails_by_class[terminal.ranges].append(tail)
        boundaries = (boundary for ranges in tails_by_class for span in ranges for boundary in span)
        starts = sorted({*_CODE_POINT_BOUNDARIES, *boundaries})
        tails_by_interval: list[list[int]] = [[] for _ in starts]
        for ranges, tails in tails_by_class.items():
            for start, end in ranges:
                covered = tails_by_interval[bisect_left(starts, start) : bisect_left(starts, end)]
                self._stack_table.charge_work(len(covered) * (1 + len(tails) // 8))
                for interval_tails in covered:
                    interval_tails += tails
        expand_stacks = cache(self._stack_table.expand_stacks)
        targets = (
            expand_stacks(frozenset(tails)) if tails and _is_valid_character(start) else DEAD_STATE
            for start, tails in zip(starts, tails_by_interval, strict=True)
        )
        return CodePointTransitions(tuple(starts), tuple(targets))


def _is_valid_character(code_point: int) -> bool:
    """Return whether it is a Unicode scalar value other than NUL, which llama.cpp also rejects."""
    return 0 < code_point < END_OF_UNICODE and code_point not in _SURROGATES
