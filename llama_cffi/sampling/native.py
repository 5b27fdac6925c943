"""Base classes of the samplers that llama.cpp implements."""

import copy
from collections.abc import Sequence
from typing import Self

from llama_cffi import checks
from llama_cffi._native import Handle, Pointer, lib, log
from llama_cffi.errors import SamplingError
from llama_cffi.platforms.locks import InterruptSafeLock
from llama_cffi.sampling.base import Sampler, Setup
from llama_cffi.sampling.candidates import Candidates


class _SamplerHandle(Handle):
    def __init__(self, sampler: Pointer) -> None:
        super().__init__("sampler", sampler, lib.llama_sampler_free)
        # Native calls release the GIL, and threads can share a chain. Acquire it inside borrow(),
        # which raises in a forked child, where the lock can be held by a thread that is gone.
        self.lock = InterruptSafeLock()


class NativeSampler(Sampler):
    """Wraps a `llama_sampler`, created on first use because some need the vocabulary size."""

    _setup: Setup | None = None
    _handle: _SamplerHandle | None = None
    _pending_tokens: tuple[int, ...] = ()  # not yet passed to llama_sampler_accept

    def create(self, setup: Setup, n_vocab: int) -> Pointer:
        """Return a new `llama_sampler *`."""
        raise NotImplementedError

    def start(self, setup: Setup) -> None:
        self.reset()
        self._setup = setup
        if setup.tokenizer:  # keeps errors and slow initialization off the engine thread
            self._get_or_create_handle(setup.tokenizer.n_vocab)

    def apply(self, candidates: Candidates) -> None:
        handle = self._get_or_create_handle(candidates.n_vocab)
        with handle.borrow() as sampler, handle.lock, candidates.raw() as array:
            pending_tokens, token_count = self._pending_tokens, len(self._pending_tokens)
            # No call, and so no signal handler, comes between this and shim_sampler_accept.
            self._pending_tokens = ()
            if not (
                lib.shim_sampler_accept(sampler, pending_tokens, token_count)
                and lib.shim_sampler_apply(sampler, array)
            ):
                raise SamplingError(f"{type(self).__name__} failed: {log.pop_error_message()}")

    def reset(self) -> None:
        self._handle, self._pending_tokens = None, ()

    def __deepcopy__(self, memo: object) -> Self:
        duplicate = copy.copy(self)
        if handle := self._handle:
            with handle.borrow() as sampler, handle.lock:
                duplicate._handle = _SamplerHandle(lib.llama_sampler_clone(sampler))
        return duplicate

    def _get_or_create_handle(self, n_vocab: int) -> _SamplerHandle:
        if not self._handle:
            self._handle = _SamplerHandle(self.create(self._setup or Setup(), n_vocab))
        return self._handle


class TokenHistorySampler(NativeSampler):
    """A native sampler whose state depends on the token history, including the prompt."""

    def observe(self, tokens: Sequence[int]) -> None:
        self._pending_tokens += tuple(checks.require_token_ids("tokens", tokens, checks.INT32_MAX))

    def accept(self, token: int) -> None:
        self._pending_tokens += (checks.require_integer("token", token),)


def to_native_seed(seed: int) -> int:
    """Reduce `seed` to 32 bits, avoiding LLAMA_DEFAULT_SEED, which requests a random seed."""
    return seed % 0xFFFFFFFF
