"""Compares every tuned entry of the leaderboard's games with guessed hyperparameters, on the scored seeds.

Usage: python -m benchmarks.protocol.tuning RESULTS_DIRECTORY OUTPUT.csv. It resumes from OUTPUT.csv.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import saddlebench as sb
from saddlebench.analysis.leaderboard import LeaderboardTable
from saddlebench.analysis.ranked_scores import RankedScores
from saddlebench.commands.runner import Runner, enter_command_scope
from saddlebench.planning.plan import PlannedCell, plan_cells
from saddlebench.planning.search_space import compute_options, list_search_axes
from saddlebench.schema.cell_record import CellResult
from saddlebench.schema.scoring import POINTS
from saddlebench.schema.suite_config import SuiteConfig

GAME_SEEDS, SCREENING_SEEDS = 32, 4
GRID_SIZE, CHOICE_FACTORS = 8, (0.1, 0.3, 3, 10)
TIMESCALE_RATIOS = (30, 1000)
SCREENING_RATIO = 1.3
"""A guess runs on all seeds if it beats the tuned entry by this factor on the first few."""

Options = dict[str, Any]


def generate_guesses(cell: PlannedCell, chosen: Options) -> Iterator[Options]:
    """Yields the default, grids of the first hyperparameter, and `chosen` with multiples of its values."""
    first, *others = axes = list_search_axes(cell)
    scaled_names = [axis.name for axis in others if axis.unit == first.name]
    for coordinate in (np.nan, *(np.arange(GRID_SIZE) + 0.5) / GRID_SIZE):
        yield (options := compute_options(axes, [coordinate, *[np.nan] * len(others)]))
        for name, ratio in product(scaled_names, TIMESCALE_RATIOS):
            yield options | {name: ratio * options[first.name]}
    for factor in CHOICE_FACTORS if chosen[first.name] else ():
        yield chosen | {name: factor * chosen[name] for name in (first.name, *scaled_names)}
        for name in scaled_names:
            # Stability often depends on the product of the two learning rates.
            yield chosen | {first.name: factor * chosen[first.name], name: chosen[name] / factor}
    for axis, factor in product(others, (CHOICE_FACTORS[0], CHOICE_FACTORS[-1])):
        if chosen[axis.name] and not axis.is_integer:
            yield chosen | {axis.name: factor * chosen[axis.name]}


def find_best_guess(
    table: LeaderboardTable, scores: RankedScores, cells: Sequence[PlannedCell], seed_count: int
) -> tuple[float, PlannedCell]:
    """Returns the tuned entry's score over the best guess's on the first `seed_count` seeds, and that guess."""
    trials = [replace(cell, specification=cell.specification.replace_seeds(0, seed_count)) for cell in cells]
    by_key, runner = {trial.specification.key: trial for trial in trials}, Runner("auto", 1, progress=False)
    results = [result for result in runner.run(runner.prepare_batches(trials)) if isinstance(result, CellResult)]
    loss, key = min(
        (table.scale.compute_losses(RankedScores.from_cell(result, point)).mean(), result.record.specification.key)
        for result, point in product(results, POINTS)
    )
    return float(np.exp(table.scale.compute_losses(scores)[:seed_count].mean() - loss)), by_key[key]


def measure_entry(table: LeaderboardTable, cell: PlannedCell, siblings: Sequence[LeaderboardTable]) -> Options:
    """The guesses include the method's choices on `siblings`, the tables of the same task family."""
    label = cell.specification.algorithm.label
    tuning, *sibling_tunings = (each.cells_by_label[label].record.tuning for each in (table, *siblings))
    assert tuning is not None
    cell, guesses = replace(cell, records_curves=False, reference=None), []
    for options in (*generate_guesses(cell, tuning.chosen), *(other.chosen for other in sibling_tunings if other)):
        with suppress(sb.InputError):
            guesses.append(cell.replace_options(options))
    ratio, best = find_best_guess(table, table.scores_by_label[label], guesses, SCREENING_SEEDS)
    if is_confirmed := ratio > SCREENING_RATIO:
        ratio, best = find_best_guess(table, table.scores_by_label[label], [best], GAME_SEEDS)
    return {
        "task": table.task.label,
        "algorithm": label,
        "ratio": ratio,
        "seeds": GAME_SEEDS if is_confirmed else SCREENING_SEEDS,
        "chosen": tuning.chosen_text,
        "guess": {name: best.specification.algorithm.options[name] for name in tuning.ranges},
    }


def main(directory: Path, output_path: Path) -> None:
    tables = {t.task.label: t for t in sb.load(directory).boards if t.setting.tuning and t.setting.seeds == GAME_SEEDS}
    rows: list[Any] = pd.read_csv(output_path).to_dict("records") if output_path.exists() else []
    finished = {(row["task"], row["algorithm"]) for row in rows}
    with enter_command_scope(()) as (loader, files):
        for cell in plan_cells("leaderboard", SuiteConfig.from_fields({"tune": True}), files, loader):
            task, label = cell.specification.task, cell.specification.algorithm.label
            if task.label in tables and (task.label, label) not in finished:
                siblings = [other for other in tables.values() if other.task.name == task.name]
                rows.append(measure_entry(tables[task.label], cell, siblings))
                pd.DataFrame(rows).to_csv(output_path, index=False)
    ratios = pd.DataFrame(rows)["ratio"]
    for factor in (1.5, 2):
        print(f"A guess is better by a factor of over {factor}: {(ratios > factor).sum()} of {len(ratios)}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
