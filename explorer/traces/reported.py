"""What a trace, a comparison and a replay share: a report, in a file or in a notebook."""

import os
from pathlib import Path
from typing import Any


class Reported:
    def to_html(self: Any, path: str | os.PathLike[str]) -> Path:
        """Write a report that opens with no network."""
        from explorer.views.run_report import write_report

        return write_report(self, path)

    def _repr_html_(self: Any) -> str | None:
        """A machine that only replays may have no plotly. A notebook then shows the text."""
        try:
            from explorer.views.run_report import notebook_html
        except ModuleNotFoundError:
            return None
        return notebook_html(self)
