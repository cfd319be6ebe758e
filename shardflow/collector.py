"""Keeping Python's garbage collector out of bulk work."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Making thousands of records sets off collections that find nothing, and walk all of torch to find it."""
    was_enabled = gc.isenabled()
    # One that is nearly due runs now. Afterwards it would count the new records as old, and bring on a full one.
    if was_enabled and gc.get_count()[1] >= gc.get_threshold()[1]:
        gc.collect(1)
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
