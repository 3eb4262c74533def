"""The coordinates in which tuning searches: one per hyperparameter, with its declared range mapped to [0, 1]."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import fields
from typing import Any, NamedTuple, get_args, get_type_hints

from saddlebench.contract.options import TASK_SCALES
from saddlebench.planning.plan import PlannedCell
from saddlebench.planning.task_scales import get_range_factor, get_task_scales, round_significant

_MIN_EXTENSION_FACTOR = 100


class SearchAxis(NamedTuple):
    """One hyperparameter. A positive range is searched on a logarithmic scale."""

    name: str
    low: float
    high: float
    unit: float | str
    """The factor of `low` and `high`, or the name of the option that is that factor."""
    default: float | None
    """In multiples of `unit`. None is passed to the algorithm as it is."""
    is_integer: bool
    grid_multiple: float | None
    """Its value in the grid along the first axis, in multiples of `unit`. None selects the default."""

    @property
    def default_coordinate(self) -> float:
        return self._compute_coordinate(self.default)

    @property
    def grid_coordinate(self) -> float:
        return self._compute_coordinate(self.grid_multiple)

    def _compute_coordinate(self, multiple: float | None) -> float:
        """Returns NaN if `multiple` is None or has no logarithm."""
        if multiple is None or multiple <= 0 < self.low:
            return math.nan
        if self.low > 0:
            return math.log(multiple / self.low, self.high / self.low)
        return (multiple - self.low) / (self.high - self.low)

    @property
    def extension_length(self) -> float:
        """The distance by which one extension moves an edge: the range's width, or a factor of 100 if that is more."""
        return max(1, math.log(_MIN_EXTENSION_FACTOR, self.high / self.low)) if self.low > 0 else 1

    def compute_value(self, coordinate: float, options: dict[str, Any]) -> float | None:
        """Returns the option's value at `coordinate`, or its default at NaN. `options` has the earlier axes' values."""
        if math.isnan(coordinate):
            multiple = self.default
        elif self.low > 0:
            multiple = self.low * (self.high / self.low) ** coordinate
        else:
            multiple = self.low + (max(coordinate, 0) if self.low == 0 else coordinate) * (self.high - self.low)
        unit = options[self.unit] if isinstance(self.unit, str) else self.unit
        if multiple is None or unit is None:
            return None
        if self.is_integer:
            return max(round(multiple * unit), 1) if self.low > 0 else round(multiple * unit)
        return round_significant(multiple * unit, 12 if math.isnan(coordinate) else 4)


def compute_options(axes: Sequence[SearchAxis], coordinates: Iterable[float]) -> dict[str, Any]:
    """Returns each axis's value at its coordinate. NaN stands for the default."""
    options: dict[str, Any] = {}
    for axis, coordinate in zip(axes, coordinates, strict=True):
        options[axis.name] = axis.compute_value(float(coordinate), options)
    return options


def list_search_axes(cell: PlannedCell) -> list[SearchAxis]:
    """Returns the axes in the order of the algorithm's fields, so the first is normally the step size."""
    options = {field.name: field for field in fields(cell.algorithm)}
    hints, axes = get_type_hints(type(cell.algorithm)), []
    for name, (low, high) in cell.specification.search_space.items():
        scale, value = options[name].metadata.get("scale"), getattr(cell.algorithm, name)
        unit: float | str = scale or 1.0
        if scale in TASK_SCALES:
            unit = get_task_scales(cell.task, cell.specification.setting.honest_workers)[scale]
        if value is None:
            default = 1.0 if scale else None
        else:
            default = value / (getattr(cell.algorithm, unit) if isinstance(unit, str) else unit)
        types = get_args(hints[name])
        is_integer = isinstance(value, int) or (value is None and int in types and float not in types)
        factor = get_range_factor(options[name], cell.task)
        axes.append(SearchAxis(name, low, high, unit, default, is_integer, None if factor == 1 else factor))
    return axes
