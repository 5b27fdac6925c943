"""`Context` and `Sequence`: the public, validated and thread-safe interface to a KV cache."""

import os
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Self, overload

import numpy as np
from numpy.typing import NDArray

from llama_cffi import checks
from llama_cffi._native import CopyByReference, Pointer
from llama_cffi._native.context import KVCacheFullError, NativeContext
from llama_cffi.adapters import Adapters, AdapterSet
from llama_cffi.context import saved
from llama_cffi.engine.model_runner import ModelRunner, PendingTokenRange, ScheduledSequence
from llama_cffi.errors import ArgumentError, CancelledError, ClosedError, ContextFullError
from llama_cffi.kv_cache.manager import KVCacheManager
from llama_cffi.kv_cache.sequence import SequenceState
from llama_cffi.platforms.locks import InterruptSafeLock
from llama_cffi.sampling import Logits


class Context(CopyByReference):
    """A KV cache of `n_ctx` tokens that its sequences share. Created by `Model.context`."""

    def __init__(self, native: NativeContext, hidden_layers: Iterable[int] = ()) -> None:
        self._native = native
        self._kv_cache = KVCacheManager(native)
        self._model_runner = ModelRunner(self._kv_cache)
        self._lock = InterruptSafeLock()
        self._open_sequences: dict[weakref.ref[Sequence], SequenceState] = {}
        self._released_sequences: deque[weakref.ref[Sequence]] = deque()  # from any thread
        self._needs_recovery = False
        self._lengths_to_restore: dict[Sequence, int] = {}  # undoes an unfinished `extend`
        self._hidden_layers = [
            checks.require_integer("a hidden layer", layer, 0, native.config.n_layer)
            for layer in checks.require_list("hidden_layers", hidden_layers, "layer numbers")
        ]
        if self._hidden_layers:
            native.enable_hidden_states(self._hidden_layers)

    @property
    def n_ctx(self) -> int:
        return self._native.n_ctx

    def sequence(
        self, *, adapters: Adapters | None = None, source: Iterable[int] | None = None
    ) -> Sequence:
        """Return a new, empty sequence.

        An encoder-decoder model needs the `source` tokens for its encoder; the sequence then
        begins with the decoder's start token.
        """
        state = self._create_state(adapters, source)
        return self._run_operation(lambda: self._open_sequence(state))

    def restore(
        self,
        state: bytes | bytearray | memoryview | str | os.PathLike[str],
        *,
        adapters: Adapters | None = None,
    ) -> Sequence:
        """Return a new sequence from what `Sequence.save` returned or wrote.

        If it was saved with other cache settings or another llama.cpp, its tokens are recomputed.
        """
        stored = saved.read_saved_sequence(state)
        stored.check_model(self._native.model)
        n_vocab = self._native.config.n_vocab
        tokens = checks.require_token_ids("the saved sequence", stored.tokens, n_vocab)
        if len(tokens) > self.n_ctx:
            raise ContextFullError(len(tokens), self.n_ctx)
        new_state = self._create_state(adapters, stored.source or None)
        stored.check_adapters(new_state.adapters)
        new_state.tokens = tokens

        def restore_sequence() -> Sequence:
            sequence = self._open_sequence(new_state)
            try:
                if tokens and stored.layout == self._native.describe_cache_layout():
                    self._kv_cache.import_sequence(new_state, stored.cells)
                if new_state.computed_token_count:
                    new_state.shifted_from = stored.shifted_from
                    sequence._logits = stored.logits
                self._compute_pending_tokens({sequence: len(tokens)})
            except BaseException:
                sequence.close()
                raise
            return sequence

        return self._run_operation(restore_sequence)

    def extend(
        self, additions: Mapping[Sequence, Iterable[int]], *, all_logits: bool = False
    ) -> dict[Sequence, Logits]:
        """Append tokens to several sequences in one batch. If it fails, none of them changes.

        Returns each one's next-token logits; with `all_logits`, a row for each appended token.
        """
        if not isinstance(additions, Mapping):
            raise checks.make_type_error("additions", "a mapping of sequences to tokens", additions)
        if not all(isinstance(each, Sequence) and each._context is self for each in additions):
            raise ArgumentError("each key of additions must be a sequence of this context")
        new_tokens = {
            sequence: checks.require_token_ids("tokens", tokens, self._native.config.n_vocab)
            for sequence, tokens in additions.items()
        }

        def extend_sequences() -> dict[Sequence, Logits]:
            for sequence, tokens in new_tokens.items():
                sequence._check_open()
                if len(sequence) + len(tokens) > self.n_ctx:
                    raise ContextFullError(len(sequence) + len(tokens), self.n_ctx)
            self._lengths_to_restore = lengths = {each: len(each) for each in new_tokens}
            for sequence, tokens in new_tokens.items():
                if tokens:
                    sequence._logits = None
                    sequence._state.tokens += tokens
            if all_logits:
                return self._compute_pending_tokens(lengths)
            self._compute_pending_tokens({each: len(each) for each in new_tokens})
            return {sequence: sequence._copy_logits() for sequence in new_tokens}

        return self._run_operation(extend_sequences)

    def raw(self) -> AbstractContextManager[Pointer]:
        """Return the `llama_context *`, valid for the duration of a `with` block."""
        return self._native.handle.borrow()

    def close(self) -> None:
        """Abort a running call, and free the KV cache."""
        if not self._native.handle.is_inherited:
            self._native.set_interrupt(True)
            with self._lock:
                self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run_operation[Result](self, operation: Callable[[], Result]) -> Result:
        """Run `operation` under the lock. It must not call this method again.

        KeyboardInterrupt can arrive between any native call and its bookkeeping. Recovery is
        idempotent, and the next operation repeats it if it is itself interrupted.
        """
        self._native.handle.check_open()  # in a forked child, the lock may be held for ever
        with self._lock:
            self._native.handle.check_open()
            if self._needs_recovery:
                self._recover()
            self._needs_recovery = True
            try:
                self._free_released_sequences()
                result = operation()
            except ClosedError:
                raise
            except BaseException:
                self._recover()
                raise
            self._lengths_to_restore = {}
            self._needs_recovery = False
            return result

    def _recover(self) -> None:
        self._kv_cache.reconcile_bookkeeping()
        for sequence, length in self._lengths_to_restore.items():
            sequence._truncate(length)
        self._lengths_to_restore = {}
        self._needs_recovery = False

    def _create_state(
        self, adapters: Adapters | None, source: Iterable[int] | None
    ) -> SequenceState:
        native = self._native
        state = SequenceState(adapters=AdapterSet.from_adapters(adapters, native.model))
        start_token, architecture = native.config.decoder_start_token, native.model.architecture
        if start_token is None and source is not None:
            raise ArgumentError(f"source= must be None for decoder-only model {architecture}")
        if start_token is not None:
            if source is None:
                raise ArgumentError(f"source= is required for encoder-decoder model {architecture}")
            state.tokens, state.encoder_tokens = [start_token], native.require_encoder_input(source)
        return state

    def _open_sequence(self, state: SequenceState, parent: SequenceState | None = None) -> Sequence:
        """Allocate a seq_id for `state`, which shares the cells of `parent` if that is given."""
        if not self._kv_cache.has_free_sequence_id:
            raise ArgumentError(
                f"this context holds {self._native.max_sequences} sequences; "
                "close one, or create the context with a higher `parallel`"
            )
        sequence = Sequence(self, state)  # first, so that an interrupt cannot leak the seq_id
        if parent:
            self._kv_cache.copy_prefix(parent, state, len(state.tokens))
        else:
            self._kv_cache.allocate_sequence_id(state)
        return sequence

    def _free_released_sequences(self) -> None:
        while self._released_sequences:
            reference = self._released_sequences[0]
            if state := self._open_sequences.get(reference):
                self._kv_cache.free_sequence(state)
                del self._open_sequences[reference]
            self._released_sequences.popleft()

    def _compute_pending_tokens(
        self, start_indexes: Mapping[Sequence, int]
    ) -> dict[Sequence, Logits]:
        """Return the logits of each sequence's tokens from its start index on."""
        results = {
            sequence: np.empty((len(sequence) - start, self._native.config.n_vocab), np.float32)
            for sequence, start in start_indexes.items()
        }
        sequences_by_state = {sequence._state: sequence for sequence in start_indexes}
        for sequence in start_indexes:
            if sequence._logits is None and len(sequence):
                self._kv_cache.roll_back(sequence._state, len(sequence) - 1)
        ranges = [
            PendingTokenRange(sequence._state, len(sequence), min(start, len(sequence) - 1))
            for sequence, start in start_indexes.items()
        ]
        while batch := self._model_runner.build_batch(ranges):
            batch_logits = self._execute_batch(batch)
            if self._hidden_layers:
                self._store_hidden_states(batch, sequences_by_state)
            for (state, *_), rows in zip(batch, batch_logits, strict=True):
                sequence = sequences_by_state[state]
                if len(result := results[sequence]) and len(rows):
                    stop = state.computed_token_count - start_indexes[sequence]
                    result[stop - len(rows) : stop] = rows
                if not state.pending_token_count:
                    sequence._logits = rows[-1].copy()
        return results

    def _execute_batch(self, batch: list[ScheduledSequence]) -> list[Logits]:
        try:
            return self._model_runner.compute_logits(batch)
        except CancelledError:
            raise ClosedError("the context is closed") from None
        except KVCacheFullError:
            token_count = sum(len(state.tokens) for state in self._kv_cache.allocated_sequences)
            raise ContextFullError(token_count, self.n_ctx) from None

    def _store_hidden_states(
        self, batch: list[ScheduledSequence], sequences_by_state: Mapping[SequenceState, Sequence]
    ) -> None:
        batch_size = sum(scheduled.token_count for scheduled in batch)
        layers = [self._native.copy_layer_input(each, batch_size) for each in self._hidden_layers]
        rows = np.stack(layers, axis=1)
        for state, token_count, *_ in batch:
            hidden_states = sequences_by_state[state]._hidden_states
            start = state.computed_token_count - token_count
            if start <= len(hidden_states):
                hidden_states[start:] = rows[:token_count]
            rows = rows[token_count:]


class Sequence:
    """A list of tokens in a context. Its logits and hidden states always match its tokens."""

    def __init__(self, context: Context, state: SequenceState) -> None:
        self._context = context
        self._state = state
        self._logits: Logits | None = None
        self._hidden_states: list[NDArray[np.float32]] = []  # per token, a row for each layer
        # The callback is a built-in method, so a signal handler cannot interrupt it.
        self._reference = weakref.ref(self, context._released_sequences.append)
        context._open_sequences[self._reference] = state

    def __len__(self) -> int:
        return len(self._state.tokens)

    @property
    def tokens(self) -> list[int]:
        return self._state.tokens.copy()

    @property
    def logits(self) -> Logits:
        """The logits for the next token, as a new array."""
        return self._run_operation(self._copy_logits)

    @property
    def hidden_states(self) -> dict[int, NDArray[np.float32]]:
        """The input of each of the context's `hidden_layers`, with a row per token."""
        layers = self._context._hidden_layers
        if not layers:
            raise ArgumentError("create the context with hidden_layers=[...] to get hidden states")

        def collect_states() -> NDArray[np.float32]:
            self._context._kv_cache.roll_back(self._state, len(self._hidden_states))
            self._compute_pending_tokens()
            shape = (len(self), len(layers), self._context._native.config.n_embd)
            return np.array(self._hidden_states, np.float32).reshape(shape)

        states = self._run_operation(collect_states)
        return {layer: states[:, index] for index, layer in enumerate(layers)}

    def extend(self, tokens: Iterable[int], *, all_logits: bool = False) -> Logits:
        """Append `tokens` and return `logits`; with `all_logits`, a row for each new token."""
        return self._context.extend({self: tokens}, all_logits=all_logits)[self]

    def fork(self) -> Sequence:
        """Return a copy that shares this sequence's KV cells."""

        def fork_sequence() -> Sequence:
            self._compute_pending_tokens()
            fork = self._context._open_sequence(self._state.clone_prefix(len(self)), self._state)
            fork._logits, fork._hidden_states = self._logits, self._hidden_states.copy()
            return fork

        return self._run_operation(fork_sequence)

    def __copy__(self) -> Sequence:
        return self.fork()

    def __deepcopy__(self, memo: object) -> Sequence:
        return self.fork()

    def truncate(self, length: int) -> None:
        """Keep the first `length` tokens."""
        self._run_operation(
            lambda: self._truncate(checks.require_integer("length", length, 0, len(self)))
        )

    def remove(self, start: int, stop: int) -> None:
        """Remove `tokens[start:stop]` and shift the later tokens down, without recomputing them."""

        def remove_tokens() -> None:
            checks.require_integer("start", start, 0, len(self))
            if checks.require_integer("stop", stop, start, len(self)) == len(self):
                self._truncate(start)
            elif start < stop:
                self._context._native.check_can_shift()
                # Detached meanwhile, so that an interrupt cannot misalign them with the tokens.
                hidden_states, self._hidden_states, self._logits = self._hidden_states, [], None
                self._context._kv_cache.shift_context(self._state, start, stop)
                self._hidden_states = hidden_states[:start] + hidden_states[stop:]

        self._run_operation(remove_tokens)

    @overload
    def save(self) -> bytes: ...
    @overload
    def save(self, path: str | os.PathLike[str]) -> None: ...
    def save(self, path: str | os.PathLike[str] | None = None) -> bytes | None:
        """Return the state for `Context.restore` as bytes, or write it to `path`."""

        def export_state() -> saved.SavedSequence:
            self._compute_pending_tokens()
            return saved.SavedSequence.from_sequence(
                self._state, self._logits, self._context._native
            )

        state = self._run_operation(export_state)
        if path is None:
            return b"".join(state.serialize())
        saved.write_saved_sequence(state, path)
        return None

    def close(self) -> None:
        """Release the sequence's KV cells. Dropping the last reference does the same."""
        self._context._released_sequences.append(self._reference)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run_operation[Result](self, operation: Callable[[], Result]) -> Result:
        def run_if_open() -> Result:
            self._check_open()
            return operation()

        return self._context._run_operation(run_if_open)

    def _export_prefix(self, target: NativeContext) -> tuple[SequenceState, memoryview | None]:
        """Return a copy of the tokens, with their cells if `target` can use those."""
        native = self._context._native
        if native.model is not target.model:
            raise ArgumentError("the sequence belongs to another Model")

        def export_prefix() -> tuple[SequenceState, memoryview | None]:
            self._compute_pending_tokens()
            state, prefix = self._state, self._state.clone_prefix(len(self))
            has_same_layout = native.describe_cache_layout() == target.describe_cache_layout()
            if not (len(self) and has_same_layout and state.shifted_from is None):
                return prefix, None
            return prefix, native.export_state(state.allocated_seq_id)

        return self._run_operation(export_prefix)

    def _check_open(self) -> None:
        if self._reference not in self._context._open_sequences:
            raise ClosedError("the sequence is closed")

    def _compute_pending_tokens(self) -> None:
        self._context._compute_pending_tokens({self: len(self)})

    def _copy_logits(self) -> Logits:
        self._compute_pending_tokens()
        if self._logits is None:
            raise ArgumentError("an empty sequence has no logits; extend it first")
        return self._logits.copy()

    def _truncate(self, length: int) -> None:
        if length < len(self):
            self._logits = None
            del self._hidden_states[length:]
            self._context._kv_cache.truncate(self._state, length)
