"""A cell's mean over seeds at each evaluation point, for the ranked iterate."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from saddlebench.analysis.scores import Floats, get_column_by_seed
from saddlebench.analysis.statistics import compute_mean_intervals
from saddlebench.schema.cell_record import CellResult


def compute_mean_curve(cell: CellResult, column: str) -> Floats:
    """Return the mean over seeds, which is NaN after any seed diverges."""
    curve: Floats = get_column_by_seed(cell, column).mean(0) if cell.means is None else _get_column(cell.means, column)
    return curve


def _get_column(means: pd.DataFrame, name: str) -> Floats:
    """Indexing the array is several times faster than `means[name]`, which constructs a Series."""
    column: Floats = means.to_numpy()[:, means.columns.get_loc(name)]
    return column


def compute_confidence_bands(cells: Sequence[CellResult], metric: str) -> list[Floats]:
    """Return each cell's confidence intervals, clipped to the range of its seeds' values.

    Each has shape (2, evaluation points). All cells must have the same seed count.
    """
    values = [get_column_by_seed(cell, metric).T for cell in cells if cell.means is None]
    together = np.array(compute_mean_intervals(np.concatenate(values))) if values else np.empty((2, 0))
    parts = np.split(together, np.cumsum(list(map(len, values)), dtype=int), axis=1)
    computed = (band.clip(scores.min(1), scores.max(1)) for scores, band in zip(values, parts, strict=False))
    band_columns = f"{metric} low", f"{metric} high"
    return [
        next(computed) if cell.means is None else np.array([_get_column(cell.means, name) for name in band_columns])
        for cell in cells
    ]
