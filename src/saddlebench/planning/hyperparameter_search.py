"""Successive halving over seeds, with new trials near the best ones. docs/scoring.md states the rules."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from saddlebench.analysis.ranked_scores import RankedScores, ScoreScale
from saddlebench.analysis.scores import Floats
from saddlebench.contract.task import bind_worker_count
from saddlebench.engines.cost_probe import measure_phase_costs
from saddlebench.planning.budget import create_job
from saddlebench.planning.plan import PlannedCell
from saddlebench.planning.search_space import SearchAxis, compute_options, list_search_axes
from saddlebench.plugins.configuration import ConfiguredPlugin, replace_options
from saddlebench.plugins.registry import TASKS
from saddlebench.schema.cell_record import CellResult, TuningRecord, TuningTrial
from saddlebench.schema.cell_spec import FIRST_TUNING_SEED, TuningBudget
from saddlebench.schema.scoring import POINTS, Point


class Rung(NamedTuple):
    """One stage of the search. Counts are fractions of the budget's trials and seeds."""

    new_trials: float
    promoted_trials: float
    seeds: float
    radius: float
    """The standard deviation of a new trial's distance from one of the best, as a fraction of a range."""


RUNGS = (
    Rung(new_trials=3 / 8, promoted_trials=0, seeds=1 / 8, radius=math.inf),
    Rung(new_trials=1 / 4, promoted_trials=0, seeds=1 / 8, radius=0.15),
    Rung(new_trials=1 / 4, promoted_trials=1 / 16, seeds=1 / 4, radius=0.08),
    Rung(new_trials=1 / 8, promoted_trials=1 / 16, seeds=1 / 2, radius=0.04),
    Rung(new_trials=0, promoted_trials=1 / 20, seeds=1, radius=0),
)
_PARENT_COUNT = 4
_EDGE_WIDTH = 0.05
_DIVERGENCE_DISTANCE, _BACKOFF_FACTOR = 2, 1.5
"""Both are factors of the first hyperparameter."""
_DIVERGENCE_GAP_COUNT = 1.5
"""The least divergence distance, in mean gaps between trials. A small budget rarely has a trial that is nearer."""
_ASSUMED_DIVERGENCE_RATE = 1 / 64


@dataclass(eq=False)
class _Trial:
    coordinates: Floats
    """NaN stands for an axis's default."""
    cell: PlannedCell
    seed_count: int = 0
    scores: dict[Point, RankedScores] = field(default_factory=dict)


class _RankedTrial(NamedTuple):
    trial: _Trial
    point: Point
    """The trial's best iterate."""
    score: float
    expected_loss: float
    """The mean loss at `point`, with the assumed risk of divergence."""


class HyperparameterSearch:
    """The search for one algorithm on one task. Call `plan_rung` and `record_rung` once for each of `RUNGS`."""

    def __init__(self, cell: PlannedCell, budget: TuningBudget) -> None:
        self._cell, self._budget = cell, budget
        self.specification = cell.specification.replace_seeds(FIRST_TUNING_SEED, budget.seeds)
        """The untuned cell on the tuning seeds, so the search is independent of the scored seeds."""
        self._rng = np.random.default_rng(0)
        self._trials: list[_Trial] = []
        self._pending: list[_Trial] = []
        self._backoff_trial: _Trial | None = None
        self._inputs: dict[str, str] = {}
        self._seconds = 0.0

    @cached_property
    def _axes(self) -> list[SearchAxis]:
        return list_search_axes(self._cell)

    @cached_property
    def _trial_cell(self) -> PlannedCell:
        cell, setting = self._cell, self.specification.setting
        task = ConfiguredPlugin(cell.task, cell.specification.task, frozenset())
        if cell.task.tuning_options:
            task = replace_options(TASKS, task, cell.task.tuning_options)
        setting = setting.model_copy(update={"budget": setting.budget.scale_rounds(self._budget.share)})
        cell = replace(
            cell, task=bind_worker_count(task.instance, setting.honest_workers), records_curves=False, reference=None
        )
        return cell.replace_specification(task=task.spec, setting=setting)

    @property
    def total_seed_runs(self) -> int:
        """The most runs of one seed, summed over the rungs, apart from the default and the backoff in the last one."""
        return sum(
            (self._count_new_trials(index) + self._count_promoted_trials(rung)) * self._count_seeds(rung)
            for index, rung in enumerate(RUNGS)
        )

    def _count_seeds(self, rung: Rung) -> int:
        return math.ceil(rung.seeds * self._budget.seeds)

    def _count_new_trials(self, index: int) -> int:
        trial_count = self._budget.trials if self._axes else 1
        before, after = (sum(rung.new_trials for rung in RUNGS[:end]) for end in (index, index + 1))
        return math.ceil(after * trial_count) - math.ceil(before * trial_count)

    def _count_promoted_trials(self, rung: Rung) -> int:
        if not (rung.promoted_trials and self._axes) or self._budget.seeds == 1:
            return 0
        return max(2, math.ceil(rung.promoted_trials * self._budget.trials))

    def plan_rung(self, index: int) -> list[PlannedCell]:
        """Returns the cells that rung `index` runs."""
        rung, count = RUNGS[index], self._count_new_trials(index)
        ranking = [entry.trial for entry in self._rank_trials()]
        proposals = (
            self._propose_local_trials(ranking, count, rung.radius) if index else self._propose_initial_trials(count)
        )
        new_trials = [_Trial(coordinates, self._create_cell(coordinates)) for coordinates in proposals]
        if rung is RUNGS[-1] and (coordinates := self._propose_backoff(ranking[0])) is not None:
            self._backoff_trial = _Trial(coordinates, self._create_cell(coordinates))
            new_trials.append(self._backoff_trial)
        self._trials += new_trials
        promoted = ranking[: self._count_promoted_trials(rung)]
        if rung is RUNGS[-1] and self._trials[0] not in promoted:
            promoted.append(self._trials[0])  # The default is always a finalist.
        seed_count = self._count_seeds(rung)
        self._pending = [trial for trial in promoted + new_trials if trial.seed_count < seed_count]
        return [
            replace(trial.cell, specification=trial.cell.specification.replace_seeds(FIRST_TUNING_SEED, seed_count))
            for trial in self._pending
        ]

    def record_rung(self, cells: Sequence[CellResult]) -> None:
        """Records the results of the cells that `plan_rung` returned, in the same order."""
        fixed_point = self.specification.setting.point
        points = [fixed_point] if fixed_point else [self._cell.task.scoring.default_ranked_point, *POINTS]
        for trial, cell in zip(self._pending, cells, strict=True):
            trial.seed_count = cell.record.specification.setting.seeds
            trial.scores = {point: RankedScores.from_cell(cell, point) for point in dict.fromkeys(points)}
            self._inputs |= cell.record.inputs
            self._seconds += cell.record.execution.seconds

    def _rank_trials(self) -> list[_RankedTrial]:
        """Sorts the trials: most seeds first, and then best first."""
        if not self._trials:
            return []
        all_scores = [scores for trial in self._trials for scores in trial.scores.values()]
        scale = ScoreScale.from_scores(self._cell.task.scoring, all_scores)
        ranking = []
        for trial in self._trials:
            losses = {point: scale.compute_losses(scores).mean() for point, scores in trial.scores.items()}
            point = min(losses, key=losses.__getitem__)
            scores, expected_loss = trial.scores[point], losses[point]
            if self._backoff_trial not in (None, trial):
                divergence_loss = scale.compute_losses(scores._replace(diverged=scores.diverged | True)).mean()
                expected_loss += _ASSUMED_DIVERGENCE_RATE * (divergence_loss - expected_loss)
            ranking.append(_RankedTrial(trial, point, float(scale.to_scores(np.array(losses[point]))), expected_loss))
        return sorted(ranking, key=lambda entry: (-entry.trial.seed_count, entry.expected_loss))

    def _propose_backoff(self, leader: _Trial) -> Floats | None:
        """Returns `leader` with a smaller first hyperparameter, if a trial with a similar value diverged.

        The limit of stability differs between instances, so a choice next to it diverges on some scored seeds.
        """
        if not self._axes or (axis := self._axes[0]).low <= 0:
            return None
        unit_length, position = 1 / math.log(axis.high / axis.low), self._fill_defaults(leader.coordinates)[0]
        distances = [
            abs(self._fill_defaults(trial.coordinates)[0] - position)
            for trial in self._trials
            if all(scores.diverged.any() for scores in trial.scores.values())
        ]
        max_distance = max(unit_length * math.log(_DIVERGENCE_DISTANCE), _DIVERGENCE_GAP_COUNT / self._budget.trials)
        if min(distances, default=math.inf) > max_distance:
            return None
        return np.append(position - unit_length * math.log(_BACKOFF_FACTOR), leader.coordinates[1:])

    def _propose_initial_trials(self, count: int) -> list[Floats]:
        """Returns the default, a grid along the first axis, and quasi-random points in all the axes."""
        from scipy.stats import qmc

        proposals = np.full((count, len(self._axes)), np.nan)
        grid_count = count - 1 if len(self._axes) == 1 or count < 8 else count // 3
        if grid_count:
            proposals[1 : 1 + grid_count] = [axis.grid_coordinate for axis in self._axes]
            proposals[1 : 1 + grid_count, 0] = (np.arange(grid_count) + 0.5) / grid_count
        if random_count := count - 1 - grid_count:
            with warnings.catch_warnings(action="ignore"):  # SciPy warns unless the count is a power of two.
                proposals[-random_count:] = qmc.Sobol(len(self._axes), rng=0).random(random_count)
        return list(proposals)

    def _propose_local_trials(self, ranking: list[_Trial], count: int, radius: float) -> list[Floats]:
        # Other options can mask that the first one is at an edge, so the best trial that varies only it also counts.
        grid = [axis.grid_coordinate for axis in self._axes[1:]]
        grid_trials = (trial for trial in ranking if np.array_equal(trial.coordinates[1:], grid, equal_nan=True))
        best_on_grid = next(grid_trials, ranking[0])
        proposals = self._propose_extensions(best_on_grid.coordinates, math.ceil(count / 4))
        if best_on_grid is not ranking[0]:
            proposals += self._propose_extensions(ranking[0].coordinates, count // 4)
        axis_count = len(self._axes)
        # A small budget leaves wide gaps between the first trials.
        radius = max(radius, 1 / len(self._trials))
        while len(proposals) < count:
            parent = ranking[min(self._rng.geometric(0.5), _PARENT_COUNT, len(ranking)) - 1].coordinates
            # The first axis is the most sensitive. Each other one moves in half of the trials, twice as far.
            moves = self._rng.random(axis_count) < 0.5
            moves[0] |= not moves.any() or self._rng.random() < 0.5
            offsets = radius * self._rng.standard_normal(axis_count) * np.where(np.arange(axis_count), 2, 1)
            proposals.append(np.where(moves, self._fill_defaults(parent) + offsets, parent))
        return proposals

    def _propose_extensions(self, best: Floats, count: int) -> list[Floats]:
        """Returns `count` points beyond the edges of the searched region that `best` lies at, if there are any."""
        searched = np.array([self._fill_defaults(trial.coordinates) for trial in self._trials])
        position, edges = self._fill_defaults(best), []
        for index, axis in enumerate(self._axes):
            margin = max(_EDGE_WIDTH, 1 / len(self._trials))
            if position[index] >= max(1, searched[:, index].max()) - margin:
                edges.append((index, axis.extension_length))
            elif position[index] <= min(0, searched[:, index].min()) + margin and axis.low != 0:
                edges.append((index, -axis.extension_length))
        proposals = []
        for number in range(count if edges else 0):
            step, edge = divmod(number, len(edges))
            index, length = edges[edge]
            proposals.append(best.copy())
            proposals[-1][index] = position[index] + length * (step + 1) / math.ceil(count / len(edges))
        return proposals

    def _fill_defaults(self, coordinates: Floats) -> Floats:
        defaults = np.nan_to_num([axis.default_coordinate for axis in self._axes], nan=0.5)
        return np.where(np.isnan(coordinates), defaults, coordinates)

    def _create_cell(self, coordinates: Floats) -> PlannedCell:
        """Clips `coordinates` to the declared ranges, in place, if the algorithm rejects the values beyond them."""
        if (coordinates < 0).any() or (coordinates > 1).any():
            try:
                cell = self._trial_cell.replace_options(compute_options(self._axes, coordinates))
                if not type(cell.algorithm).__module__.startswith("saddlebench.algorithms."):
                    # A plugin may check an option only when it runs, as a torch optimizer does, or exceed the budget.
                    measure_phase_costs(create_job(cell))
                return cell
            except Exception:
                coordinates.clip(0, 1, out=coordinates)
        return self._trial_cell.replace_options(compute_options(self._axes, coordinates))

    def build_record(self) -> TuningRecord:
        ranking = self._rank_trials()
        outcomes = {entry.trial: (entry.point, entry.score) for entry in ranking}
        trials = []
        for trial in self._trials:
            point, score = outcomes[trial]
            options = {axis.name: trial.cell.specification.algorithm.options[axis.name] for axis in self._axes}
            diverged_count = trial.scores[point].diverged_count
            trials.append(
                TuningTrial(options=options, mean=score, diverged=diverged_count, seeds=trial.seed_count, point=point)
            )
        return TuningRecord(
            specification=self.specification,
            ranges=self.specification.search_space,
            trials=trials,
            best=self._trials.index(ranking[0].trial),
            inputs=self._inputs,
            seconds=round(self._seconds, 3),
        )
