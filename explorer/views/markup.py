"""The templates, styles and scripts in `assets`."""

import base64
import gzip
import json
from functools import cache
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup

from explorer.units import format_bytes, format_time
from explorer.views.theme import COLOURS, MEMORY_COLOURS

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("explorer.views", "assets"),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    undefined=jinja2.StrictUndefined,
)
_TEMPLATES.filters.update(time=format_time, bytes=format_bytes)
_TEMPLATES.policies["json.dumps_kwargs"] = {"separators": (",", ":")}


@cache
def asset(name: str) -> str:
    return resources.files("explorer.views").joinpath("assets", name).read_text(encoding="utf-8")


def render(template: str, **context: Any) -> Markup:
    """Everything in `context` is escaped, but for what `render` itself made."""
    return Markup(_TEMPLATES.get_template(template).render(**context))


def styled(fragment: str) -> str:
    """A fragment that can stand alone, as a notebook's output."""
    return f"<style>{asset('style.css')}</style>{fragment}"


def script(*names: str) -> str:
    """The named scripts in one scope, after the colours and what they all use."""
    colours = f"const COLOURS = {json.dumps(COLOURS)}, MEMORY_COLOURS = {json.dumps(MEMORY_COLOURS)};"
    return "\n".join([colours, *(asset(f"{name}.js") for name in ("common", *names))])


def pack(text: str) -> str:
    """What `unpack` in common.js undoes."""
    return base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()


def packed_json(data: Any) -> str:
    return pack(json.dumps(data, separators=(",", ":")))
