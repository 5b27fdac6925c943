import random

from llama_cffi.platforms.locks import InterruptSafeLock, call_with_locks
from tests.interrupts import call_with_interrupt


def test_an_interrupt_never_leaves_the_lock_held():
    lock, generator = InterruptSafeLock(), random.Random(0)

    def acquire_twice():
        with lock, lock:
            assert lock.locked()

    for _ in range(1000):
        call_with_interrupt(acquire_twice, generator.uniform(2e-5, 1e-4))
        assert not lock.locked()


def test_an_interrupt_never_leaves_one_of_several_locks_held():
    locks, generator = [InterruptSafeLock() for _ in range(3)], random.Random(0)

    def check_all_locked():
        assert all(lock.locked() for lock in locks)

    for _ in range(1000):
        delay_seconds = generator.uniform(2e-5, 1e-4)
        call_with_interrupt(lambda: call_with_locks(locks, check_all_locked), delay_seconds)
        assert not any(lock.locked() for lock in locks)
