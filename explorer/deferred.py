"""The only way from a layer to one above it.

A result's convenience methods, such as `plan.to_html()`, need code that is built on that result. They find it here,
where each name is imported on first use. The names are the imports in deferred.pyi, which type checkers read too.
"""

import ast
import importlib
from functools import cache
from importlib import resources
from typing import Any


@cache
def _homes() -> dict[str, str]:
    stub = ast.parse(resources.files("explorer").joinpath("deferred.pyi").read_text("utf-8"))
    imports = [line for line in stub.body if isinstance(line, ast.ImportFrom)]
    return {alias.name: str(line.module) for line in imports for alias in line.names}


def __getattr__(name: str) -> Any:
    if name not in _homes():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_homes()[name]), name)
