"""A hand-written layout."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Recipe:
    name: str
