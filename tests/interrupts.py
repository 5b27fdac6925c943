"""Raises KeyboardInterrupt from a real signal handler at a chosen time."""

import signal
import sys


def call_with_interrupt(function, delay_seconds):
    """Call `function` repeatedly until a KeyboardInterrupt arrives, and return that exception.

    The interrupt is raised again every 50 ms, since Python discards one raised in a finalizer.
    """
    armed = True

    def raise_interrupt(*_):
        if armed:
            raise KeyboardInterrupt

    # A C function as the hook, because the next interrupt could arrive inside a Python one.
    unraisables = []
    previous_hook, sys.unraisablehook = sys.unraisablehook, unraisables.append
    previous_handler = signal.signal(signal.SIGALRM, raise_interrupt)
    try:
        signal.setitimer(signal.ITIMER_REAL, delay_seconds, 0.05)
        while True:
            function()
    except KeyboardInterrupt as interrupt:
        armed = False
        return interrupt
    finally:
        armed = False
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)
        sys.unraisablehook = previous_hook
        while unraisables:
            if unraisables[-1].exc_type is not KeyboardInterrupt:
                previous_hook(unraisables[-1])
            unraisables.pop()
