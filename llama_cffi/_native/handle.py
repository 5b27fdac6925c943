"""Reference-counted ownership of native objects.

Every finalizer here is a built-in callable. No bytecode runs between dropping the last reference
and freeing the object, so a KeyboardInterrupt can neither skip the free nor get lost in it.
"""

import os
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NoReturn, Self

from llama_cffi._native.library import ffi
from llama_cffi.errors import ArgumentTypeError, ClosedError
from llama_cffi.platforms.threads import register_after_fork, register_around_fork

type Pointer = Any


class _Owner:
    """The native object is freed when the last reference to its owner is dropped."""

    def __init__(self, pointer: Pointer) -> None:
        self._pointer = pointer

    def __enter__(self) -> Pointer:
        return self._pointer

    def __exit__(self, *exception: object) -> None:
        """Do nothing: the `with` statement itself holds the reference."""


# The ffi.gc pointer of each owner. It is kept here because the cycle collector, which finalizes
# in arbitrary order, could otherwise free a parent before its child.
_managed_pointers: dict[weakref.ref[_Owner], Pointer] = {}
_pointers_during_fork: list[list[Pointer]] = []
# For objects with close_at_exit: the handles, and the owner of each destructor yet to return.
_exit_handles: set[weakref.ref[Handle]] = set()
_exit_destructors: dict[weakref.ref[Any], weakref.ref[_Owner]] = {}


class CopyByReference:
    """Base of objects that hold native memory. A deep copy of a sampler refers to the original."""

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise ArgumentTypeError(
            f"cannot pickle a {type(self).__name__}, which holds native memory; "
            "create it in the process that uses it"
        )


class Handle:
    """Owns a native object, which is never freed while it is borrowed or before its children.

    It takes no lock, so it can be closed from any thread, including by the garbage collector.
    """

    def __init__(
        self,
        name: str,
        pointer: Pointer,
        free: Callable[[Pointer], object],
        parent: Handle | None = None,
        *,
        close_at_exit: bool = False,
    ) -> None:
        """Take ownership of `pointer`. A child inherits `close_at_exit` from `parent`."""
        self._name = name
        self._pid = os.getpid()
        self._close_at_exit: bool = close_at_exit or bool(parent and parent._close_at_exit)
        destructor = partial(free)
        vars(destructor)["parent"] = parent._get_owner() if parent else None  # outlives `free`
        owner = _Owner(pointer)
        self._owner: _Owner | None = owner
        owner_reference = weakref.ref(owner, _managed_pointers.pop)
        _managed_pointers[owner_reference] = ffi.gc(pointer, destructor)
        if self._close_at_exit:
            _exit_handles.add(weakref.ref(self, _exit_handles.discard))
            _exit_destructors[weakref.ref(destructor, _exit_destructors.pop)] = owner_reference

    def borrow(self) -> AbstractContextManager[Pointer]:
        """Return a context manager whose pointer stays valid even if another thread closes."""
        return self._get_owner()

    def check_open(self) -> None:
        """Raise ClosedError if the object was closed or belongs to the parent process."""
        self._get_owner()

    @property
    def is_inherited(self) -> bool:
        """True in a fork of the process that created the object."""
        return os.getpid() != self._pid

    def close(self) -> None:
        self._owner = None

    def _get_owner(self) -> _Owner:
        owner = self._owner
        if owner is None:
            raise ClosedError(f"the {self._name} is closed")
        if self.is_inherited:
            raise ClosedError(
                f"the {self._name} was created before this process forked; "
                "load it again in the child process"
            )
        return owner


def close_exit_handles() -> bool:
    """Close every handle with `close_at_exit`, and return True if all their objects are freed."""
    for reference in _exit_handles.copy():
        if handle := reference():
            handle.close()
    return not _exit_destructors


def is_free_in_progress() -> bool:
    """Return True while another thread is freeing an object with `close_at_exit`."""
    return any(owner() is None for owner in _exit_destructors.copy().values())


def abandon_native_objects() -> None:
    """Remove the destructor of every existing object, so that it is never freed."""
    for pointer in _managed_pointers.copy().values():
        ffi.gc(pointer, None)
    _exit_destructors.clear()  # after a fork, a free that was in progress never returns


# Freeing a thread pool joins its threads, which do not exist in a forked child. The child drops
# the other threads' thread-local data before its fork handlers run, so hold every pointer.
register_after_fork(abandon_native_objects)
register_around_fork(
    lambda: _pointers_during_fork.append(list(_managed_pointers.values())),
    _pointers_during_fork.pop,
)
