"""Expecting a warning on ranks."""

import warnings
from contextlib import contextmanager

import pytest
import torch.distributed as dist

from explorer import ExplorerWarning


@contextmanager
def warns(match):
    """The first rank warns so, and no other does. With None, none does."""
    if match and not dist.get_rank():
        with pytest.warns(ExplorerWarning, match=match):
            yield
    else:
        with warnings.catch_warnings(action="error", category=ExplorerWarning):
            yield
