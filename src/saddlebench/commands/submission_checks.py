"""The checks that `pack` and `verify` apply to every cell of a submission, without rerunning it."""

import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from saddlebench.analysis.scores import get_column_by_seed
from saddlebench.commands.replay import rebuild_plugin
from saddlebench.engines.cost_probe import measure_phase_costs
from saddlebench.errors import InputError
from saddlebench.planning.budget import create_job
from saddlebench.planning.hyperparameter_search import HyperparameterSearch
from saddlebench.planning.plan import PlannedCell, plan_cell, plan_cells
from saddlebench.plugins.configuration import resolve_plugin
from saddlebench.plugins.loader import PluginLoader
from saddlebench.plugins.registry import ALGORITHMS, TASKS
from saddlebench.plugins.source_digest import is_user_module
from saddlebench.schema.cell_record import FORMAT_VERSION, CellRecord, CellResult, TuningRecord
from saddlebench.schema.cell_spec import CellConfig, CellSpec
from saddlebench.schema.scoring import POINTS
from saddlebench.schema.suite_config import SuiteConfig

COUNTED_COLUMNS = ("seed", "step", "rounds", "oracle_calls", "bytes_sent", "bytes_up", "bytes_down")

type TableRow = tuple[str, str, CellConfig]


class SubmittedCell(NamedTuple):
    stored: CellResult
    planned: PlannedCell
    """As planned from the plugin's code, before tuning."""
    has_predicted_costs: bool
    """Whether its total costs follow from those of the method's first round."""


def get_table_row(specification: CellSpec) -> TableRow:
    return specification.task.label, specification.algorithm.label, specification.setting


def format_cell(specification: CellSpec) -> str:
    return "{1} on {0}: {2}".format(*get_table_row(specification))


def collect_dependencies(algorithms: Sequence[str]) -> dict[str, str]:
    """Return everything besides its source that the version of a loaded plugin depends on."""
    digests = {module: digest for name in algorithms for module, digest in ALGORITHMS[name].files.items()}
    packages = {module: digest for module, digest in sorted(digests.items()) if not is_user_module(module)}
    return {"python": f"{sys.version_info.major}.{sys.version_info.minor}", **packages}


def plan_suite(
    suite: str | Path, algorithms: Sequence[str], cells: Sequence[CellResult], loader: PluginLoader
) -> dict[TableRow, PlannedCell]:
    """Return the cells that `suite` requires in the defaults track, and in the tuned one if `cells` has it."""
    tracks = {False, *(cell.record.specification.setting.tuning is not None for cell in cells)}
    overrides = [SuiteConfig(algorithms=list(algorithms), tune=tune) for tune in sorted(tracks)]
    planned = [cell for override in overrides for cell in plan_cells(suite, override, (), loader)]
    return {get_table_row(cell.specification): cell for cell in planned}


def check_cells(
    cells: Sequence[CellResult], required: dict[TableRow, PlannedCell] | None, *, compare_versions: bool
) -> tuple[list[SubmittedCell], list[str]]:
    """Return the cells that pass, and a message for each other cell and each missing one of `required`."""
    passed, errors, seen = [], [], set()
    for cell in cells:
        specification = cell.record.specification
        row = get_table_row(specification)
        try:
            if row in seen or (required is not None and row not in required):
                raise InputError("it is duplicated, or is not a cell of the suite")
            seen.add(row)
            planned = _plan_recorded_cell(specification) if required is None else required[row]
            _check_cell(cell, planned, compare_versions=compare_versions)
            passed.append(SubmittedCell(cell, planned, _check_costs(cell, apply_tuning(planned, cell.record.tuning))))
        except InputError as error:
            errors.append(f"{format_cell(specification)}: {error}")
    missing = [cell for row, cell in (required or {}).items() if row not in seen]
    return passed, errors + [
        f"{format_cell(cell.specification)}: this cell of the suite is missing" for cell in missing
    ]


def apply_tuning(planned: PlannedCell, tuning: TuningRecord | None) -> PlannedCell:
    if tuning is None:
        return planned.select_point()
    return planned.replace_options(tuning.chosen).select_point(tuning.trials[tuning.best].point)


def _plan_recorded_cell(specification: CellSpec) -> PlannedCell:
    """The algorithm is resolved from its label, so an option that the label does not show must have its default."""
    task = rebuild_plugin(TASKS, specification.task, Path())
    return plan_cell(task, resolve_plugin(ALGORITHMS, specification.algorithm.label), specification.setting)


def _check_cell(cell: CellResult, planned: PlannedCell, *, compare_versions: bool) -> None:
    record = cell.record
    if record.inputs:
        names = ", ".join(key.partition(":")[2] for key in record.inputs)
        raise InputError(f"the plugin read {names} at run time, but a submission must be self-contained")
    if record.format != FORMAT_VERSION or record.specification.semantics != planned.specification.semantics:
        raise InputError("it was computed by another release of saddlebench; run it again")
    if compare_versions and record.specification.algorithm.version != planned.specification.algorithm.version:
        raise InputError("it was computed with other code than the plugin's; run it again")
    if (record.tuning is None) != (planned.specification.setting.tuning is None):
        raise InputError(f"its tuning record does not match the {planned.specification.setting.track} track")
    if record.tuning and (budget := planned.specification.setting.tuning):
        _check_specification(record.tuning.specification, HyperparameterSearch(planned, budget).specification)
        _check_tuning(record.tuning, record)
    tuned = apply_tuning(planned, record.tuning)
    _check_specification(record.specification, tuned.specification)
    if record.scoring != tuned.task.scoring or record.reference_scores:
        raise InputError("its scoring rules or reference scores are not the task's")
    _check_layout(cell)


def _check_specification(recorded: CellSpec, expected: CellSpec) -> None:
    if recorded.task.version != expected.task.version:
        raise InputError(f"it has task version {recorded.task.version!r}; expected {expected.task.version!r}")
    for role in ("task", "algorithm"):
        recorded_plugin, expected_plugin = getattr(recorded, role), getattr(expected, role)
        if (recorded_plugin.name, recorded_plugin.label) != (expected_plugin.name, expected_plugin.label):
            raise InputError(f"it names the {role} {recorded_plugin.name!r}; expected {expected_plugin.label!r}")
        for name in recorded_plugin.options | expected_plugin.options:
            value, expected_value = recorded_plugin.options.get(name), expected_plugin.options.get(name)
            if not are_options_close(value, expected_value):
                raise InputError(f"it has the {role} option {name}={value!r}; expected {expected_value!r}")
    for name in ("setting", "semantics", "search_space", "point"):
        if getattr(recorded, name) != getattr(expected, name):
            raise InputError(f"it has {name}={getattr(recorded, name)}; expected {getattr(expected, name)}")


def are_options_close(first: object, second: object) -> bool:
    """A default or a trial is computed from the task's constants, whose rounding depends on the processor."""
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=1e-9)
    return first == second


def _check_tuning(tuning: TuningRecord, record: CellRecord) -> None:
    budget = record.specification.setting.tuning
    assert budget is not None
    expected_count = budget.trials if tuning.ranges else 1
    if len(tuning.trials) - expected_count not in (0, 1) or tuning.ranges != record.specification.search_space:
        raise InputError(f"its tuning record does not have {expected_count} trials over the declared ranges")
    best = tuning.trials[tuning.best]
    means = [trial.mean for trial in tuning.trials if trial.seeds == budget.seeds and trial.mean is not None]
    select_best = min if record.scoring.primary.lower_is_better else max
    is_backoff = tuning.best == expected_count  # The additional trial may be chosen with a worse mean.
    if best.seeds != budget.seeds or not (is_backoff or best.mean == select_best(means, default=None)):
        raise InputError("its tuning record does not choose the best of the trials that ran on all tuning seeds")


def _check_layout(cell: CellResult) -> None:
    curves, setting = cell.curves, cell.record.specification.setting
    metrics = [metric.name for metric in cell.record.scoring.metrics]
    kinds = {
        **dict.fromkeys(COUNTED_COLUMNS, "i"),
        **dict.fromkeys([*metrics, "consensus_error"], "f"),
        "diverged": "b",
    }
    has_columns = sorted(curves.columns) == sorted([*kinds, "point"]) and pd.api.types.is_string_dtype(curves["point"])
    if not has_columns or any(curves[name].dtype.kind != kind for name, kind in kinds.items()):
        raise InputError(f"its curves do not have the columns point, {', '.join(kinds)}")
    evaluation_count = len(curves) // (setting.seeds * len(POINTS))
    has_seeds = np.array_equal(curves["seed"], np.repeat(setting.seed_range, evaluation_count * len(POINTS)))
    if not (evaluation_count and has_seeds and list(curves["point"]) == [*POINTS] * setting.seeds * evaluation_count):
        raise InputError("its curves do not have one row for each seed, evaluation point and iterate")


def _check_costs(cell: CellResult, planned: PlannedCell) -> bool:
    """Return whether the totals are the predicted ones. Others are valid if the cost varies between rounds."""
    job, curves = create_job(planned), cell.curves
    step_count = job.rounds * job.local_steps
    if cell.record.local_steps != job.local_steps or np.any(get_column_by_seed(cell, "step")[:, -1] != step_count):
        raise InputError(f"it does not have the budget's {step_count:,} steps with local_steps={job.local_steps}")
    if np.any(curves["bytes_sent"] != curves["bytes_up"] + curves["bytes_down"]):
        raise InputError("bytes_sent is not the sum of bytes_up and bytes_down")
    totals = measure_phase_costs(job).compute_total_cost(job, job.rounds).totals
    columns = ("rounds", "oracle_calls", "bytes_up", "bytes_down")
    return np.array_equal(
        np.unique([get_column_by_seed(cell, name)[:, -1] for name in columns], axis=1).ravel(), totals
    )
