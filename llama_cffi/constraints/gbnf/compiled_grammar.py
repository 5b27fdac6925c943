"""A grammar compiled for one vocabulary. Requests share it, with its DFA and cached masks."""

import re
from functools import lru_cache

import numpy as np

from llama_cffi.constraints.gbnf.automaton import (
    DEAD_STATE,
    DEAD_STATE_ID,
    Automaton,
    AutomatonState,
    PartialCharacterState,
    is_accepting,
)
from llama_cffi.constraints.gbnf.parser import GbnfParser
from llama_cffi.constraints.gbnf.rules import TokenClass
from llama_cffi.constraints.gbnf.stacks import StackSet, StackTable
from llama_cffi.constraints.process_local_lock import ProcessLocalLock
from llama_cffi.constraints.tokenizer_info import TokenizerInfo, TokenMask

NO_TOKEN = -1

_MAX_STATES = 16_000  # each takes a kilobyte
_MASK_CACHE_SIZE = 256
_MAX_FORCED_BYTES = 256


class PieceColumns:
    """All token pieces, longest first, transposed: column i has byte i of each that has one."""

    def __init__(self, tokenizer_info: TokenizerInfo) -> None:
        lengths = np.fromiter(map(len, tokenizer_info.pieces), np.intp)
        data = np.frombuffer(b"".join(tokenizer_info.pieces), np.uint8)
        self._tokens = np.argsort(-lengths, kind="stable")
        offsets = (lengths.cumsum() - lengths)[self._tokens]
        row_counts = len(lengths) - np.bincount(lengths).cumsum()
        self._columns = [data[offsets[:count] + index] for index, count in enumerate(row_counts)]
        self.empty_tokens = self._tokens[len(self._columns[0]) :]

    def match_pieces(self, automaton: Automaton, state_id: int) -> TokenMask:
        """Return the mask of non-empty pieces that lead from `state_id` to a live state."""
        mask = np.zeros(len(self._tokens), bool)
        state_ids = automaton.get_row(state_id).take(self._columns[0])
        rows = np.arange(len(state_ids))
        for column in self._columns[1:]:
            if 2 * np.count_nonzero(state_ids) < len(state_ids):
                live_indices = np.flatnonzero(state_ids != DEAD_STATE_ID)
                rows, state_ids = rows[live_indices], state_ids[live_indices]
            unfinished_count = rows.searchsorted(len(column))
            finished_tokens = self._tokens[rows[unfinished_count:]]
            mask[finished_tokens] = state_ids[unfinished_count:] != DEAD_STATE_ID
            if not unfinished_count:
                break
            rows = rows[:unfinished_count]
            state_ids = automaton.advance_states(state_ids[:unfinished_count], column.take(rows))
        return mask


class CompiledGrammar:
    """The caller must hold `lock` for every call that takes a state."""

    def __init__(self, tokenizer_info: TokenizerInfo, gbnf: str, root: str) -> None:
        self.tokenizer_info = tokenizer_info
        self.lock = ProcessLocalLock()
        self._piece_columns = tokenizer_info.get_or_create(PieceColumns)
        parser = GbnfParser(
            gbnf, lambda text: tokenizer_info.encode(text.encode(), allow_markers=True)
        )
        self.stack_table = StackTable()
        self.initial_state = self.stack_table.create_initial_stacks(parser.parse(root))
        self._automaton = Automaton(self.stack_table)
        # As in llama.cpp, a token that any rule references matches only by id, not by its text.
        self._is_referenced = np.zeros(len(tokenizer_info.pieces), bool)
        token_classes = (node for node in parser.nodes if isinstance(node, TokenClass))
        for start, end in {span for node in token_classes for span in node.ranges}:
            self._is_referenced[start:end] = True
        self._referenced_special_tokens = {
            piece: token
            for token in tokenizer_info.tokenizer.special_tokens.values()
            if self._is_referenced[token] and (piece := tokenizer_info.pieces[token])
        }
        self.get_packed_mask = lru_cache(_MASK_CACHE_SIZE)(self._compute_packed_mask)

    def split_into_symbols(self, data: bytes) -> list[tuple[int, bytes]]:
        """Return `data` as (token, piece) pairs: referenced special tokens, and single bytes."""
        special_tokens = self._referenced_special_tokens
        present = sorted((piece for piece in special_tokens if piece in data), key=len)
        pieces = re.findall(b"|".join([*map(re.escape, reversed(present)), b"."]), data, re.DOTALL)
        return [(special_tokens.get(piece, NO_TOKEN), piece) for piece in pieces]

    def advance_states(
        self, states: frozenset[AutomatonState], token: int, piece: bytes
    ) -> frozenset[AutomatonState]:
        """Return the states after matching `piece` or `token`. The set is empty on a mismatch."""
        matches_text = token == NO_TOKEN or not self._is_referenced[token]
        next_states = [self._consume_bytes(state, piece) for state in states if matches_text]
        tails = [
            tail
            for state in states
            for token_class, tail in self._list_token_terminals(state)
            if token_class.contains_token(token)
        ]
        next_states.append(self.stack_table.expand_stacks(tails))
        partial_states: list[AutomatonState] = [
            state for state in next_states if isinstance(state, PartialCharacterState)
        ]
        stacks = DEAD_STATE.union(*(state for state in next_states if isinstance(state, frozenset)))
        return frozenset([*partial_states, stacks] if stacks else partial_states)

    def compute_forced_bytes(self, state: AutomatonState) -> bytes:
        """Return the bytes that must follow `state`, up to a limit."""
        automaton, data = self._get_automaton(), bytearray()
        while len(data) < _MAX_FORCED_BYTES:
            if is_accepting(state) or self._list_token_terminals(state):
                break
            row = automaton.get_row(automaton.intern_state(state))
            if np.count_nonzero(row) != 1:
                break
            data.append(row.argmax())
            state = automaton.states[row[data[-1]]]
        return bytes(data)

    def _compute_packed_mask(self, state: AutomatonState) -> bytes:
        automaton = self._get_automaton()
        mask = self._piece_columns.match_pieces(automaton, automaton.intern_state(state))
        mask &= ~self._is_referenced
        token_classes = {
            (node.ranges, node.negated) for node, _ in self._list_token_terminals(state)
        }
        for ranges, negated in token_classes:
            self.stack_table.charge_work(20 + 4 * len(ranges))
            in_ranges = np.zeros_like(mask)
            for start, end in ranges:
                in_ranges[start:end] = True
            mask |= in_ranges != negated
        mask[self._piece_columns.empty_tokens] = False
        return np.packbits(mask).tobytes()

    def _consume_bytes(self, state: AutomatonState, data: bytes) -> AutomatonState:
        automaton = self._get_automaton()
        state_id = automaton.intern_state(state)
        for byte in data:
            state_id = automaton.get_row(state_id)[byte]
        return automaton.states[state_id]

    def _list_token_terminals(self, state: AutomatonState) -> list[tuple[TokenClass, int]]:
        stacks: StackSet = DEAD_STATE if isinstance(state, PartialCharacterState) else state
        terminals = [
            (terminal, tail)
            for terminal, tail in self.stack_table.pop_terminals(stacks)
            if isinstance(terminal, TokenClass)
        ]
        self.stack_table.charge_work(sum(len(terminal.ranges) for terminal, _ in terminals))
        return terminals

    def _get_automaton(self) -> Automaton:
        """Return the automaton, after discarding its table if that has grown past the limit."""
        if len(self._automaton.states) > _MAX_STATES:
            self._automaton = Automaton(self.stack_table)
        return self._automaton
