"""Interrupts a function at random times. LLAMA_CFFI_TEST_INTERRUPTS sets how often."""

import os
import random
import threading
from concurrent.futures import Future

from tests.interrupts import call_with_interrupt

INTERRUPT_COUNT = int(os.environ.get("LLAMA_CFFI_TEST_INTERRUPTS", "60"))


def check_after_random_interrupts(function, check):
    """Call `check` after each interrupt, on another thread, where a leaked RLock would block."""

    def run_check(outcome):
        try:
            outcome.set_result(check())
        except BaseException as error:
            outcome.set_exception(error)

    check()  # lazy imports happen here
    delays = random.Random(0)
    for _ in range(INTERRUPT_COUNT):
        call_with_interrupt(function, delays.uniform(1e-5, 5e-3))
        threading.Thread(target=run_check, args=[outcome := Future()], daemon=True).start()
        outcome.result(timeout=60)
