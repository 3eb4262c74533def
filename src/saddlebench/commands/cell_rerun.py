"""Reruns a submitted cell with its tuning, and compares the results. CONTRIBUTING.md states the rules."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from saddlebench.analysis.ranked_scores import RankedScores, ScoreScale
from saddlebench.analysis.scores import Floats
from saddlebench.commands.runner import Runner
from saddlebench.commands.submission_checks import COUNTED_COLUMNS, SubmittedCell, apply_tuning, are_options_close
from saddlebench.contract.task import bind_worker_count
from saddlebench.errors import InputError
from saddlebench.planning.hyperparameter_search import RUNGS, HyperparameterSearch
from saddlebench.planning.plan import PlannedCell
from saddlebench.plugins.configuration import ConfiguredPlugin, replace_options
from saddlebench.plugins.registry import TASKS
from saddlebench.schema.cell_record import CellRecord, CellResult, TuningRecord, TuningTrial
from saddlebench.schema.cell_spec import Option
from saddlebench.schema.scoring import POINTS

_RELATIVE_TOLERANCE = 1e-6
_ABSOLUTE_TOLERANCE = 1e-10
"""Relative to a curve's initial value, since a converged error consists of rounding errors."""
_PERTURBATION, _NEURAL_PERTURBATION = 1e-12, 1e-5
"""About 4,000 units in the last place of float64, and 100 of float32."""
_SENSITIVITY_FACTOR = 10
_SIGNIFICANCE_LEVEL = 1e-3
_PLATFORM_KEYS = ("system", "cpu", "cpu_capability", "gpu", "torch", "numpy", "llvmlite", "cvxpy", "highspy")
_COMPARED_FIELDS = ("local_steps", "uses_horizon", "task_sets", "supported_sets", "noise_fingerprint", "inputs")

type Outcome = Literal["same", "consistent", "differs", "not run"]


class RerunResult(NamedTuple):
    outcome: Outcome
    remark: str = ""


class _MismatchError(Exception):
    """The stored results differ from the rerun by more than rounding can explain."""


def rerun_cell(submitted: SubmittedCell, runner: Runner) -> RerunResult:
    """The engine and the batch size are chosen here, because the recorded ones are not trusted."""
    stored = submitted.stored
    try:
        planned = apply_tuning(submitted.planned, stored.record.tuning)
        repeated = _run_cells([planned], runner)[0]
        _compare_exact_values(stored, repeated)
        changes = _list_platform_changes(stored.record, repeated.record)
        is_same = _compare_scores(stored, repeated, planned, runner, may_round_differently=bool(changes))
        if stored.record.tuning:
            is_same &= _compare_tunings(submitted, runner, may_round_differently=bool(changes))
    except _MismatchError as error:
        return RerunResult("differs", str(error))
    except InputError as error:
        return RerunResult("not run", str(error))
    if is_same:
        return RerunResult("same")
    return RerunResult("consistent", f"compared statistically, because it ran with another {', '.join(changes)}")


def _run_cells(cells: list[PlannedCell], runner: Runner) -> list[CellResult]:
    runner.failures.clear()
    outcomes = runner.run(runner.prepare_batches(cells))
    results = {result.record.specification.key: result for result in outcomes if isinstance(result, CellResult)}
    if runner.failures:
        raise InputError(runner.failures[0].report)
    return [results[cell.specification.key] for cell in cells]


def _compare_exact_values(stored: CellResult, repeated: CellResult) -> None:
    for name in COUNTED_COLUMNS:
        if not np.array_equal(stored.curves[name], repeated.curves[name]):
            raise _MismatchError(f"the column {name} differs from the rerun's")
    for name in _COMPARED_FIELDS:
        if getattr(stored.record, name) != getattr(repeated.record, name):
            raise _MismatchError(f"{name} differs from the rerun's {getattr(repeated.record, name)}")
    for name in ("spectral_gap", "link_load"):
        if not are_options_close(getattr(stored.record, name), getattr(repeated.record, name)):
            raise _MismatchError(f"{name} differs from the rerun's {getattr(repeated.record, name)}")


def _list_platform_changes(stored: CellRecord, repeated: CellRecord) -> list[str]:
    changes = [name for name in _PLATFORM_KEYS if stored.provenance.get(name) != repeated.provenance.get(name)]
    names = ("engine", "device", "seeds_per_batch", "place")
    return changes + [name for name in names if getattr(stored.execution, name) != getattr(repeated.execution, name)]


def _get_values(cell: CellResult, column: str) -> Floats:
    """Return shape (seeds, evaluation points, iterates)."""
    return cell.curves[column].to_numpy(float).reshape(cell.record.specification.setting.seeds, -1, len(POINTS))


def _measure_distances(first: Floats, second: Floats) -> Floats:
    """The distance is infinite where only one value is NaN, which marks a diverged seed."""
    with np.errstate(invalid="ignore", over="ignore"):
        distances = np.nan_to_num(np.abs(first - second), nan=np.inf, posinf=np.inf)
    return np.where((first == second) | (np.isnan(first) & np.isnan(second)), 0, distances)


def _find_mismatches(stored: Floats, repeated: Floats, sensitivity: Floats | float = 0) -> NDArray[np.bool_]:
    magnitudes = np.abs(np.nan_to_num(repeated, posinf=0, neginf=0))
    tolerance = _RELATIVE_TOLERANCE * magnitudes + _ABSOLUTE_TOLERANCE * np.maximum(magnitudes[:, :1], 1e-3)
    return _measure_distances(stored, repeated) > tolerance + _SENSITIVITY_FACTOR * sensitivity


def _compare_scores(
    stored: CellResult, repeated: CellResult, planned: PlannedCell, runner: Runner, *, may_round_differently: bool
) -> bool:
    """Return whether all values agree. Others must be explained by the cell's sensitivity, as measured here."""
    names = [*(metric.name for metric in planned.task.scoring.metrics), "consensus_error", "diverged"]
    differing = [
        name for name in names if _find_mismatches(_get_values(stored, name), _get_values(repeated, name)).any()
    ]
    if not differing:
        return True
    perturbed = _run_cells([_perturb_cell(planned)], runner)[0] if may_round_differently else repeated
    for name in differing:
        values, expected = _get_values(stored, name), _get_values(repeated, name)
        distances = _measure_distances(_get_values(perturbed, name), expected).max(axis=(0, 2), keepdims=True)
        sensitivity = np.maximum.accumulate(distances, axis=1)
        if may_round_differently and planned.task.neural:  # Even the initial scores are computed in float32.
            sensitivity = sensitivity + _NEURAL_PERTURBATION * np.abs(np.nan_to_num(expected))
        if (mismatches := _find_mismatches(values, expected, sensitivity).ravel()).any():
            index = np.flatnonzero(mismatches)[-1]
            row = stored.curves.iloc[index]
            raise _MismatchError(
                f"{name} is {values.flat[index]:.8g} at seed {row['seed']}, step {row['step']}, point {row['point']}; "
                f"the rerun gives {expected.flat[index]:.8g}"
            )
    if _is_significantly_better(stored, repeated, paired=True):
        raise _MismatchError("the final score is significantly better than the rerun's")
    return False


def _perturb_cell(cell: PlannedCell) -> PlannedCell:
    """Return `cell` with its first float option, of the method or else of the task, changed as if by rounding."""
    factor = 1 - (_NEURAL_PERTURBATION if cell.task.neural else _PERTURBATION)

    def scale_first_float(options: Mapping[str, Option]) -> dict[str, float]:
        floats = [(name, value * factor) for name, value in options.items() if isinstance(value, float) and value]
        return dict(floats[:1])

    if options := scale_first_float(cell.specification.algorithm.options):
        return cell.replace_options(options)
    task = ConfiguredPlugin(cell.task, cell.specification.task, frozenset())
    task = replace_options(TASKS, task, scale_first_float(task.spec.options))
    instance = bind_worker_count(task.instance, cell.specification.setting.honest_workers)
    return dataclasses.replace(cell, task=instance).replace_specification(task=task.spec)


def _is_significantly_better(stored: CellResult, repeated: CellResult, *, paired: bool) -> bool:
    from scipy import stats

    scores = [RankedScores.from_cell(repeated), RankedScores.from_cell(stored)]
    repeated_losses, stored_losses = map(ScoreScale.from_scores(repeated.record.scoring, scores).compute_losses, scores)
    test = stats.ttest_rel if paired else stats.ttest_ind
    with warnings.catch_warnings(action="ignore"):  # One seed, or no variance, gives NaN.
        return bool(test(stored_losses, repeated_losses, alternative="less").pvalue < _SIGNIFICANCE_LEVEL)


def _compare_tunings(submitted: SubmittedCell, runner: Runner, *, may_round_differently: bool) -> bool:
    """Return whether the whole search repeats. Rounding can reorder trials, and so change the later rungs."""
    stored, budget = submitted.stored.record.tuning, submitted.planned.specification.setting.tuning
    assert stored is not None
    assert budget is not None
    search, rung_sizes = HyperparameterSearch(submitted.planned, budget), []
    for index in range(len(RUNGS)):
        rung_sizes.append(len(trials := search.plan_rung(index)))
        search.record_rung(_run_cells(trials, runner))
    repeated = search.build_record()
    pairs = list(zip(stored.trials, repeated.trials, strict=False))  # Either may have the backoff trial.
    floor = _ABSOLUTE_TOLERANCE * abs(np.nan_to_num(RankedScores.from_cell(submitted.stored).initial).mean())
    differing = [index for index, pair in enumerate(pairs) if not _are_trials_close(*pair, floor)]
    if not differing and (stored.best, len(stored.trials)) == (repeated.best, len(repeated.trials)):
        return True
    if not may_round_differently or not all(_have_close_options(*pair) for pair in pairs[: rung_sizes[0]]):
        raise _MismatchError(_describe_tuning_mismatch(stored, repeated, differing))
    retuned = _run_cells([apply_tuning(submitted.planned, repeated)], runner)[0]
    if _is_significantly_better(submitted.stored, retuned, paired=False):
        raise _MismatchError(
            f"the score is significantly better than with {repeated.chosen_text}, which tuning chooses"
        )
    return False


def _have_close_options(first: TuningTrial, second: TuningTrial) -> bool:
    names = first.options | second.options
    return all(are_options_close(first.options.get(name), second.options.get(name)) for name in names)


def _are_trials_close(first: TuningTrial, second: TuningTrial, floor: float) -> bool:
    means = np.array([first.mean, second.mean], dtype=float)
    has_close_mean = bool(np.isclose(means[0], means[1], rtol=_RELATIVE_TOLERANCE, atol=floor, equal_nan=True))
    has_same_counts = (first.seeds, first.diverged, first.point) == (second.seeds, second.diverged, second.point)
    return has_close_mean and has_same_counts and _have_close_options(first, second)


def _describe_tuning_mismatch(stored: TuningRecord, repeated: TuningRecord, differing: list[int]) -> str:
    if not differing:
        return (
            f"the tuning record chooses trial {stored.best} of {len(stored.trials)}; "
            f"the rerun chooses trial {repeated.best} of {len(repeated.trials)}"
        )
    index = differing[0]
    return f"tuning trial {index} has {stored.trials[index]}; the rerun has {repeated.trials[index]}"
