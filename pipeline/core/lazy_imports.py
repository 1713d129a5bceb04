"""Support for the large imports that commands defer until their input is validated."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def suspend_gc_for_imports() -> Iterator[None]:
    """Exclude from garbage collection the million permanent objects that large imports create."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
