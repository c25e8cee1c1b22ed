"""What a trace, a comparison and a replay share: a report, in a file or in a notebook."""

import os
from pathlib import Path
from typing import Any

from explorer import deferred


class Reported:
    """A measurement that has a report."""

    def to_html(self: Any, path: str | os.PathLike[str]) -> Path:
        """Write a report that opens with no network."""
        return deferred.measurement_page(self).write(path)

    def _repr_html_(self: Any) -> str | None:
        """A machine that only replays may have no plotly. A notebook then shows the text."""
        try:
            page = deferred.measurement_page
        except ModuleNotFoundError:
            return None
        return page(self).notebook_html()
