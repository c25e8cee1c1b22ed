"""pandas frames that can hold any name."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd


def data_frame(rows: Any, columns: Sequence[str] | None = None) -> "pd.DataFrame":
    """A name that came from a file may hold half of a surrogate pair, which pyarrow's strings refuse."""
    import pandas as pd  # a machine that only replays may lack it

    with pd.option_context("mode.string_storage", "python"):
        return pd.DataFrame(rows, columns=columns)
