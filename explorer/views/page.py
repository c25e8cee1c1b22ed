"""The frame of every HTML page: one file that opens with no network, or a notebook's output that needs no kernel."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import pandas as pd
import plotly.graph_objects as go
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from explorer.files import write_atomically
from explorer.plan.summary.headline import Figure
from explorer.version import __version__
from explorer.views.markup import asset, pack, render, script, styled


@dataclass(frozen=True)
class Section:
    """A table's cells are shown as `str` gives them. A figure takes the page's fonts and background."""

    title: str
    text: str = ""
    content: go.Figure | pd.DataFrame | None = None
    code: str = ""


@dataclass(frozen=True)
class Page:
    """One HTML page.

    Attributes:
        head: What a reader needs first. A notebook shows it even where scripts may not run.
        scripts: The last of them defines `start(root, data)`, which fills the body.
    """

    title: str
    head: Markup
    body: Markup
    scripts: Sequence[str]
    data: Any = field(repr=False)
    controls: Markup = field(default_factory=Markup)

    def write(self, path: str | os.PathLike[str]) -> Path:
        return write_atomically(path, self._html(framed=False))

    def notebook_html(self) -> str:
        """The figures are in a frame with their own plotly, so they show in any front end."""
        return styled(render("notebook.html", page=self, html=str(self._html(framed=True))))

    def _html(self, framed: bool) -> Markup:
        return render(
            "page.html",
            page=self,
            framed=framed,
            style=asset("style.css"),
            plotly=packed_plotly() if framed else get_plotlyjs(),
            script=script(*self.scripts, "page"),
            versions=versions(),
        )


def page_of(
    title: str,
    sections: Sequence[Section],
    *,
    sentence: str = "",
    figures: Sequence[Figure] = (),
    notes: Sequence[str] = (),
) -> Page:
    """A title, a sentence, cards and notes, and then the sections. All text stays text, but for labels in a plotly
    figure: pass those through `theme.label`."""
    plots = {}
    for index, section in enumerate(sections):
        if isinstance(section.content, go.Figure):
            plots[index] = json.loads(section.content.to_json())
            plots[index]["layout"].pop("template", None)
    head = render("head.html", title=title, sentence=sentence, caption="", figures=figures, lines=(), notes=notes)
    return Page(title, head, render("sections.html", sections=sections, plots=plots), ["sections"], plots)


@cache
def packed_plotly() -> str:
    """A notebook holds a copy for each output, and packed it is two fifths of the size."""
    return pack(get_plotlyjs())


def versions() -> str:
    texts = [f"Explorer {__version__}"]
    for name in ("torch", "transformers", "cvxpy", "highspy", "plotly"):
        texts += [f"{name} {package.version}" for package in metadata.distributions(name=name)][:1]
    return ", ".join(texts)
