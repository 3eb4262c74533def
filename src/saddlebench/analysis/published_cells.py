"""The compact form in which cells are published. docs/results.md states what it keeps."""

import numpy as np
import pandas as pd

from saddlebench.analysis.curves import compute_confidence_bands, compute_mean_curve
from saddlebench.analysis.scores import Floats
from saddlebench.schema.cell_record import COST_COLUMNS, CellRecord, CellResult

_VALUE_BITS, _BAND_BITS = 13, 7
"""The mantissa lengths: about four and two decimal digits."""


def compact_cell(cell: CellResult) -> CellResult:
    """Returns the cell with its mean curves. Only the ranked metric at the ranked iterate keeps full precision."""
    if cell.means is not None:
        return cell
    return CellResult(_round_trial_means(cell.record), round_unranked_values(cell), means=_compute_means(cell))


def round_unranked_values(cell: CellResult) -> pd.DataFrame:
    """Returns the curves, with all scores rounded except those of the ranked metric at the ranked iterate."""
    curves, scoring = cell.curves, cell.record.scoring
    names = [name for name in (*(metric.name for metric in scoring.metrics), "consensus_error") if name in curves]
    columns = {name: _round_mantissa(curves[name].to_numpy(), _VALUE_BITS) for name in names}
    is_ranked, ranked_name = curves["point"] == cell.record.ranked_point, scoring.primary.name
    columns[ranked_name] = np.where(is_ranked, curves[ranked_name], columns[ranked_name])
    return curves.assign(**columns)


def _round_trial_means(record: CellRecord) -> CellRecord:
    if record.tuning is None:
        return record
    trials = [
        trial.model_copy(update={"mean": trial.mean and float(f"{trial.mean:.4g}")}) for trial in record.tuning.trials
    ]
    return record.model_copy(update={"tuning": record.tuning.model_copy(update={"trials": trials})})


def _compute_means(cell: CellResult) -> pd.DataFrame:
    columns = {name: compute_mean_curve(cell, name) for name in COST_COLUMNS}
    for metric in cell.record.scoring.metrics:
        (low, high), name = compute_confidence_bands([cell], metric.name)[0], metric.name
        mean = compute_mean_curve(cell, name)
        # Rounding must not move the cost to the target.
        is_near_target = np.isclose(mean, cell.record.scoring.target, rtol=1e-3)
        columns |= {
            name: np.where(is_near_target, mean, _round_mantissa(mean, _VALUE_BITS)),
            f"{name} low": _round_mantissa(low, _BAND_BITS),
            f"{name} high": _round_mantissa(high, _BAND_BITS),
        }
    return pd.DataFrame(columns)


def _round_mantissa(values: Floats, bits: int) -> Floats:
    fraction, exponent = np.frexp(values)
    rounded: Floats = np.ldexp(np.round(fraction * 2**bits), exponent - bits)
    return rounded
