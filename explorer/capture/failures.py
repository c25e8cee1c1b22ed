"""The errors of a trace, in words that name the model's line."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from torch._subclasses import fake_tensor

from explorer.capture.known import data_dependent_branch
from explorer.capture.provenance import user_line
from explorer.errors import ExplorerError


class NoBackwardError(ExplorerError):
    """The call has nothing to differentiate."""


@contextmanager
def explained() -> Iterator[None]:
    """Turn a failure of the trace into an error that names the model's line."""
    log = logging.getLogger(fake_tensor.__name__)  # it would print the traceback of a shape error a second time
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    except NoBackwardError:  # no line of the model is at fault
        raise
    except Exception as error:
        frames = list(traceback.walk_tb(error.__traceback__))[::-1]
        if isinstance(error, ExplorerError):
            cause = str(error)
        elif isinstance(error, fake_tensor.DataDependentOutputException) or ".numpy()" in str(error):
            cause = str(data_dependent_branch())
        elif isinstance(error, fake_tensor.DynamicOutputShapeException):
            cause = (
                f"the shape that {error.func} returns depends on the data, so no one graph describes the step. "
                "Keep the shape fixed: multiply by a mask, or use torch.where(mask, a, b)."
            )
        else:
            cause = (
                f"the model raised {type(error).__name__}: {error}\n"
                "  Check that the same call runs on one device. A custom op needs a fake kernel (register_fake)."
            )
        line = user_line(frames)
        raise ExplorerError(f"{line}: {cause}" if line else cause) from error
    finally:
        log.disabled = was_disabled
