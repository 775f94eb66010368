"""Unix time that never jumps, and the signs of progress that the watchdog reads."""

import time

_offset = time.time() - time.monotonic()
beats = 0


def now() -> float:
    """The wall clock as the command began, plus monotonic time since."""
    return _offset + time.monotonic()


def start() -> float:
    """Set the clock from the wall clock, before anything is timed."""
    global _offset
    _offset = time.time() - time.monotonic()
    return now()


def beat(*_: object) -> None:
    """Takes any arguments, so that it can stand in for any callback."""
    global beats
    beats += 1
