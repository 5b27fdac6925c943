"""The GBNF constraint, and its per-request matcher."""

import copy
from collections.abc import Callable, Iterable
from typing import Self

import numpy as np

from llama_cffi import checks
from llama_cffi.constraints.base import Constraint, Matcher, check_source_size
from llama_cffi.constraints.gbnf.automaton import AutomatonState, is_accepting
from llama_cffi.constraints.gbnf.compiled_grammar import CompiledGrammar
from llama_cffi.constraints.gbnf.stacks import EMPTY_STACK, MAX_STACKS, MAX_WORK
from llama_cffi.constraints.tokenizer_info import TokenizerInfo, TokenMask
from llama_cffi.errors import GrammarError, SamplingError

_WORK_PER_TOKEN = 20_000
_TERMINATED_STATES = frozenset([frozenset([EMPTY_STACK])])


class Grammar(Constraint):
    """Constrains the output to a sentence of the GBNF grammar, with `root` as the start rule."""

    _kind = "grammar"

    def __init__(self, gbnf: str, *, root: str = "root") -> None:
        check_source_size(self._kind, len(checks.encode_c_string("grammar", gbnf)))
        checks.encode_c_string("root", root)
        self._gbnf, self._root = gbnf, root

    def _compile_matcher(self, tokenizer_info: TokenizerInfo) -> Matcher:
        try:
            grammar = tokenizer_info.get_or_create(CompiledGrammar, self._gbnf, self._root)
            if len(grammar.stack_table) > MAX_STACKS // 4:  # filled by earlier requests
                tokenizer_info.clear_cache()
                grammar = tokenizer_info.get_or_create(CompiledGrammar, self._gbnf, self._root)
            matcher = GrammarMatcher(grammar)
            matcher.compute_token_mask()  # the first is the slowest: keep it off the engine thread
        except SamplingError as error:
            raise GrammarError(str(error)) from None
        return matcher


class GrammarMatcher:
    """One request's state and work budget in a shared CompiledGrammar."""

    def __init__(self, grammar: CompiledGrammar) -> None:
        self._grammar = grammar
        # Several only after a token that ends inside a character also matched a token class.
        self._states: frozenset[AutomatonState] = frozenset([grammar.initial_state])
        self._work_budget = MAX_WORK

    @property
    def is_accepting(self) -> bool:
        return any(map(is_accepting, self._states))

    @property
    def is_terminated(self) -> bool:
        return self._states == _TERMINATED_STATES

    def compute_token_mask(self) -> TokenMask:
        masks = [
            np.frombuffer(self._call_with_budget(self._grammar.get_packed_mask, state), np.uint8)
            for state in self._states
        ]
        n_vocab = len(self._grammar.tokenizer_info.pieces)
        return np.unpackbits(np.bitwise_or.reduce(masks), count=n_vocab).view(bool)

    def compute_forced_tokens(self) -> list[int]:
        if len(self._states) != 1:
            return []
        (state,) = self._states
        data = self._call_with_budget(self._grammar.compute_forced_bytes, state)
        tokenizer_info, lookahead, forced_tokens = self._grammar.tokenizer_info, self.copy(), []
        for token in tokenizer_info.encode(data, allow_markers=True) if data else ():
            if (
                # The model may prefer a token that extends past the forced bytes.
                tokenizer_info.is_prefix_of_longer_piece(data)
                or token in tokenizer_info.end_tokens
                or not lookahead.consume_token(token)
            ):
                break
            forced_tokens.append(token)
            data = data[len(tokenizer_info.pieces[token]) :]
        return forced_tokens

    def consume_token(self, token: int) -> bool:
        piece = self._grammar.tokenizer_info.pieces[token]
        return bool(piece) and self._consume_symbols([(token, piece)])

    def consume_bytes(self, data: bytes) -> bool:
        return self._consume_symbols(self._grammar.split_into_symbols(data))

    def copy(self) -> Self:
        return copy.copy(self)

    def _consume_symbols(self, symbols: Iterable[tuple[int, bytes]]) -> bool:
        states = self._states
        for token, piece in symbols:
            self._work_budget = min(self._work_budget + _WORK_PER_TOKEN, MAX_WORK)
            states = self._call_with_budget(self._grammar.advance_states, states, token, piece)
            if not states:
                return False
        self._states = states
        return True

    def _call_with_budget[*Args, T](self, method: Callable[[*Args], T], *arguments: *Args) -> T:
        """Call a method of the shared grammar under its lock, with this matcher's work budget."""
        with self._grammar.lock.get_lock():
            self._grammar.stack_table.work_budget = self._work_budget
            result = method(*arguments)
            self._work_budget = self._grammar.stack_table.work_budget
        return result
