"""The contract, on every registered algorithm with every registered task."""

import dataclasses

import numpy as np
import pytest
import torch
from engine_helpers import (
    assert_same_points,
    get_final_rows,
    list_algorithm_names,
    make_job,
    make_small_task,
    simulate_job,
)

from saddlebench.algorithms.compression import Compression
from saddlebench.conformance.algorithm_checks import list_test_games
from saddlebench.engines.cohort_probe import restrict_to_cohort
from saddlebench.plugins.registry import ALGORITHMS, REFERENCES, TASKS

ALGORITHM_NAMES, TASK_NAMES = ([entry.name for entry in registry] for registry in (ALGORITHMS, TASKS))
UNFUSED_ALGORITHMS = ("drfa",)


@pytest.mark.parametrize(
    ("algorithm", "task"), [(algorithm, task) for task in TASK_NAMES for algorithm in list_algorithm_names(task)]
)
@pytest.mark.slow
def test_pair_runs_and_is_scored_within_its_budget(algorithm, task, run):
    """Tracing is slow, so only an eighth of each method's tasks, and of each task's methods, run on all engines."""
    small_task, float64_task = make_small_task(task), make_small_task(task, dtype=torch.float64)
    # A network's updates hold exact ties, among which last bits decide what top-k keeps.
    tied = small_task.neural and issubclass(ALGORITHMS[algorithm].cls, Compression)
    compared = f"{algorithm}[compressor=rand-k]" if tied else algorithm
    job = restrict_to_cohort(make_job(compared, float64_task, workers=2, local_steps=2, rounds=2))
    eager = simulate_job(job, "eager")[0]
    assert 1e-4 < np.abs(eager["last"] - job.build_problem(0).start.numpy()).max() < np.inf
    if (ALGORITHM_NAMES.index(algorithm) + TASK_NAMES.index(task)) % 8 and not job.algorithm.required_structure:
        return
    assert_same_points(simulate_job(job, "batched")[0], eager)

    # The fused engine takes the small tasks in float64, and itself checks each kernel against eager.
    is_fused = small_task.dtype == torch.float64 and task != "auc" and algorithm not in UNFUSED_ALGORITHMS
    engine = "fused" if is_fused else "batched"
    budget = {"steps": None, "local_steps": None, "rounds": 3, "calls": 4}
    results = run(algorithms=algorithm, tasks=small_task, workers=2, seeds=1, engine=engine, **budget)
    record, (row,) = results.cells[0].record, get_final_rows(results).itertuples()
    assert record.certified_seeds == ([0] if REFERENCES.get(task) else [])
    assert row.rounds in (2, 3)
    assert 0 < row.oracle_calls <= 2 * 4 * row.rounds
    assert np.isfinite(results.curves[[metric.name for metric in record.scoring.metrics]]).all(axis=None)


@pytest.mark.parametrize("algorithm", ALGORITHM_NAMES)
def test_float_hyperparameters_may_be_tensors(algorithm):
    task = list_test_games(ALGORITHMS[algorithm].cls())[0]
    job = restrict_to_cohort(make_job(algorithm, task, workers=2, local_steps=2, rounds=2))
    options = {
        field.name: field.metadata["range"][0] if "range" in field.metadata else field.default
        for field in dataclasses.fields(job.algorithm)
    }
    tensors = {k: torch.tensor(v, dtype=torch.float64) for k, v in options.items() if isinstance(v, float)}
    as_floats = dataclasses.replace(job, algorithm=dataclasses.replace(job.algorithm, **options))
    as_tensors = dataclasses.replace(job, algorithm=dataclasses.replace(as_floats.algorithm, **tensors))
    assert_same_points(simulate_job(as_tensors)[0], simulate_job(as_floats)[0])
