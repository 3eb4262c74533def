"""Ranking of the cells that share a task and a configuration."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from saddlebench.analysis.curves import compute_mean_curve
from saddlebench.analysis.ranked_scores import RankedScores, ScoreScale
from saddlebench.analysis.ranks import compute_ranks
from saddlebench.analysis.scores import Floats, get_column_by_seed
from saddlebench.schema.cell_record import COST_COLUMNS, CellRecord, CellResult
from saddlebench.schema.cell_spec import (
    CONTROL_COLUMNS,
    Aggregation,
    Budget,
    ByteBudget,
    CellConfig,
    CostBudget,
    PluginSpec,
)
from saddlebench.schema.scoring import Scoring

MIN_SEEDS_TO_TIE = 10
"""With fewer seeds, a table that separates no pair of methods has too few seeds, and not a tie."""


@dataclass(frozen=True)
class LeaderboardTable:
    """One leaderboard table. `rows`, `cells` and `scores` have the same order, best first."""

    task: PluginSpec
    setting: CellConfig
    scale: ScoreScale
    rows: pd.DataFrame
    cells: list[CellResult]
    scores: list[RankedScores]
    controls: list[CellResult]
    reference: RankedScores | None
    """The SAA baseline's scores."""
    not_applicable: tuple[str, ...]
    """The methods of other tables that do not support this task's feasible sets."""

    @property
    def scoring(self) -> Scoring:
        return self.scale.scoring

    @property
    def title(self) -> str:
        return f"{self.task.label}: {self.setting}"

    @cached_property
    def records(self) -> list[dict[str, Any]]:
        """`rows` as dictionaries. This conversion is several times faster than `to_dict`."""
        names = self.rows.columns.tolist()
        return [dict(zip(names, values, strict=True)) for values in self.rows.to_numpy(object).tolist()]

    @property
    def rank_limits(self) -> list[int]:
        """For each row, the worst rank up to it. It exceeds the rank of a method whose scores vary widely."""
        return self.rows["rank"].cummax().tolist()

    @cached_property
    def cells_by_label(self) -> dict[str, CellResult]:
        return {cell.record.specification.algorithm.label: cell for cell in self.cells}

    @cached_property
    def scores_by_label(self) -> dict[str, RankedScores]:
        return dict(zip(self.cells_by_label, self.scores, strict=True))


def has_equal_cost(rows: pd.DataFrame, budget: Budget) -> bool:
    """Returns whether no row's communication rounds or oracle calls are more than one round below another's."""
    if isinstance(budget, ByteBudget):
        return True
    local_rounds = (rows["step"] / rows["local_steps"]).clip(lower=1)
    tolerances = {name: rows[name] / local_rounds for name in ("rounds", "oracle_calls")}
    if isinstance(budget, CostBudget):  # K is an integer, so up to one step in each round may not fit.
        tolerances["oracle_calls"] += rows["oracle_calls"] / rows["local_steps"]
    return all((rows[name] + tolerance >= rows[name].max()).all() for name, tolerance in tolerances.items())


def get_identity_columns(record: CellRecord) -> dict[str, object]:
    specification, setting = record.specification, record.specification.setting
    return {
        "task": specification.task.name,
        "algorithm": specification.algorithm.name,
        "task_label": specification.task.label,
        "algorithm_label": specification.algorithm.label,
        "track": setting.track,
        "workers": setting.workers,
        "active_workers": setting.active_workers,
        "stragglers": setting.stragglers or "none",
        "client_weights": setting.client_weights,
        "topology": setting.topology.name if setting.topology else "none",
        **(setting.aggregation or Aggregation()).model_dump(),
        "attack": (setting.aggregation and setting.aggregation.attack) or "none",
        "local_steps": record.local_steps,
        "budget": str(setting.budget),
        "seeds": setting.seeds,
        "first_seed": setting.first_seed,
        "cell": record.name,
    }


def build_leaderboard_tables(cells: Sequence[CellResult], controls: Sequence[CellResult]) -> list[LeaderboardTable]:
    groups, control_groups = _group_by_table(cells), _group_by_table(controls)
    keys = sorted(groups, key=lambda key: (*key[:2], key[2].order))
    method_records = {cell.record.specification.algorithm.label: cell.record for cell in cells}
    return [_build_table(groups[key], control_groups[key], method_records) for key in keys]


def _is_applicable(method_record: CellRecord, task_record: CellRecord) -> bool:
    """Returns whether the method of `method_record` is defined on the task of `task_record`."""
    kinds = method_record.supported_sets
    has_structure = method_record.required_structure in (None, *task_record.task_structures)
    return has_structure and (kinds is None or set(kinds).issuperset(task_record.task_sets))


def _group_by_table(cells: Sequence[CellResult]) -> dict[tuple[str, str, CellConfig], list[CellResult]]:
    groups = defaultdict(list)
    for cell in sorted(cells, key=lambda cell: cell.record.specification.algorithm.label):
        task, setting = cell.record.specification.task, cell.record.specification.setting
        groups[task.name, task.label, setting].append(cell)
    return groups


def _build_table(
    cells: list[CellResult], controls: list[CellResult], method_records: dict[str, CellRecord]
) -> LeaderboardTable:
    record, scores = cells[0].record, list(map(RankedScores.from_cell, cells))
    task, setting = record.specification.task, record.specification.setting
    scale = ScoreScale.from_scores(record.scoring, [*scores, *map(RankedScores.from_cell, controls)])
    losses = np.stack(list(map(scale.compute_losses, scores)))
    order = np.argsort(losses.mean(1), kind="stable")
    cells, scores = [cells[index] for index in order], [scores[index] for index in order]
    ranks = compute_ranks(losses[order], [entry.pairing_key for entry in scores])
    rows = pd.DataFrame(list(map(_build_row, ranks, cells, scores, scale.summarize_scores(scores), strict=True)))

    reference = None
    if values := next(filter(None, (cell.record.reference_scores for cell in cells)), None):
        reference = scores[0]._replace(final=np.array(values), diverged=np.zeros(len(values), dtype=bool))
    baselines = {"reference": reference, **dict.fromkeys(CONTROL_COLUMNS.values())}
    for control in controls:
        baselines[CONTROL_COLUMNS[control.record.specification.algorithm.name]] = RankedScores.from_cell(control)
    for name, baseline in baselines.items():
        rows[name] = math.nan if baseline is None else scale.summarize_scores([baseline])[0, 0]
    rows["equal_cost"] = has_equal_cost(rows, setting.budget)
    rows["too_few_seeds"] = len(cells) > 1 and max(ranks) == 1 and setting.seeds < MIN_SEEDS_TO_TIE
    not_applicable = tuple(
        label for label in sorted(method_records) if not _is_applicable(method_records[label], record)
    )
    return LeaderboardTable(task, setting, scale, rows, cells, scores, controls, reference, not_applicable)


def _build_row(rank: int, cell: CellResult, scores: RankedScores, summary: Floats) -> dict[str, object]:
    scoring, tuning = cell.record.scoring, cell.record.tuning
    provenance = cell.record.method.provenance if cell.record.method else None
    costs = {name: compute_mean_curve(cell, name) for name in COST_COLUMNS}
    reached = _find_target_index(compute_mean_curve(cell, scoring.primary.name), scoring)
    measured = {
        name: get_column_by_seed(cell, name)[:, -1].mean() if name in cell.curves else math.nan
        for name in (*(metric.name for metric in scoring.metrics), "consensus_error")
    }
    return {
        "rank": rank,
        **get_identity_columns(cell.record),
        "metric": scoring.primary.name,
        "metric_title": scoring.primary.title,
        "point": cell.record.ranked_point,
        **dict(zip(("mean", "low", "high"), summary, strict=True)),
        "diverged": scores.diverged_count,
        **{name: round(cost[-1]) for name, cost in costs.items()},
        "target": scoring.target,
        **{f"{name}_to_target": math.nan if reached is None else cost[reached] for name, cost in costs.items()},
        "tuned": tuning.chosen_text if tuning else None,
        "spectral_gap": cell.record.spectral_gap or math.nan,
        "link_load": cell.record.link_load,
        "uses_horizon": cell.record.uses_horizon,
        "outside_guarantee": ", ".join(cell.record.outside_guarantee),
        "provenance": provenance.checked_against if provenance else "",
        **measured,
    }


def _find_target_index(means: Floats, scoring: Scoring) -> int | None:
    """Return the index of the first evaluation point from which the mean always meets the target."""
    meets_target = means <= scoring.target if scoring.primary.lower_is_better else means >= scoring.target
    always_meets_target = np.logical_and.accumulate(meets_target[::-1])[::-1]
    return int(always_meets_target.argmax()) if always_meets_target[-1] else None
