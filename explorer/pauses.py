"""Holding off Python's cycle collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def no_collection() -> Iterator[None]:
    """Planning makes many small objects that live on. They set off full collections, each of which walks all of torch
    and transformers and finds nothing: a third of the time of a solve."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
