"""The slider for the memory budget."""

import anywidget
import numpy as np
import traitlets

from explorer.units import binary_unit, format_bytes, parse_bytes
from explorer.views.markup import script

_STOPS_THAT_MATTER, _STOPS_BEYOND = 60, 25


class BudgetSlider(anywidget.AnyWidget):
    """A slider over budgets, of which most are below `enough`, where more memory stops helping.

    `budget` may be any number, on a stop or not. The traits are in bytes. `value`, `min`, `max` and `step` are as an
    ipywidgets slider's, in the unit that `description` names.
    """

    _esm = script("slider")
    budget = traitlets.Int().tag(sync=True)
    stops = traitlets.List[int]().tag(sync=True)
    enough = traitlets.Int(None, allow_none=True).tag(sync=True)

    def set_range(self, least: int, enough: int | None, most: int) -> None:
        """Every stop is a number that reads as it is. The lowest and the mark are rounded up, so that they suffice."""
        least, enough = _rounded_up(least), enough and _rounded_up(enough)
        if enough and enough > most:
            enough = None
        knee = enough or max(most, least)
        stops = {_rounded_up(stop) for stop in np.linspace(least, knee, _STOPS_THAT_MATTER)[1:-1]}
        stops |= {_round(stop) for stop in np.geomspace(knee, max(most, knee), _STOPS_BEYOND)[1:-1]}
        with self.hold_sync():
            self.stops = sorted({least, knee, max(most, least), *(stop for stop in stops if least < stop < most)})
            self.enough = enough

    @property
    def description(self) -> str:
        return f"Memory budget ({binary_unit(self.stops[0])[0]})"

    @property
    def value(self) -> float:
        return self.budget / self._scale

    @value.setter
    def value(self, value: float) -> None:
        self.budget = round(value * self._scale)

    @property
    def min(self) -> float:
        return self.stops[0] / self._scale

    @property
    def max(self) -> float:
        return max(self.stops[-1], self.budget) / self._scale

    @property
    def step(self) -> float:
        return (self.stops[:2][-1] - self.stops[0]) / self._scale

    @property
    def _scale(self) -> int:
        return binary_unit(self.stops[0])[1]


def _rounded_up(nbytes: float) -> int:
    return parse_bytes("memory_budget", format_bytes(nbytes, round_up=True))


def _round(nbytes: float) -> int:
    """To two digits."""
    _, scale = binary_unit(nbytes)
    return int(float(f"{nbytes / scale:.2g}") * scale)
