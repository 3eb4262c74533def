"""Running an engine directly, and reading results."""

import dataclasses
from pathlib import Path

import numpy as np
import torch

from saddlebench.contract.algorithm import find_unmet_requirement
from saddlebench.contract.options import ScaledDefault, get_options
from saddlebench.contract.task import bind_worker_count
from saddlebench.engines.batched import BatchedSimulation
from saddlebench.engines.concurrent import ConcurrentSimulation
from saddlebench.engines.cost_probe import measure_phase_costs
from saddlebench.engines.eager import EagerSimulation
from saddlebench.engines.fused.program import trace_program
from saddlebench.engines.fused.simulation import FusedSimulation, select_simd_layout
from saddlebench.engines.job import Job
from saddlebench.planning.task_scales import compute_scaled_defaults
from saddlebench.plugins.configuration import ConfiguredPlugin, resolve_plugin
from saddlebench.plugins.registry import ALGORITHMS, TASKS
from saddlebench.tasks.vision import datasets

ENGINES = ["eager", "batched", "fused"]
LIAO_ALGORITHMS = ["local-adaseg", "local-segda", "local-sgda", "local-adam", "mb-segda", "mb-ump", "mb-asmp"]
REPOSITORY = Path(__file__).parents[2]
EXAMPLE_PLUGIN = REPOSITORY / "docs" / "examples" / "my_extragradient.py"
FULL_CONTRACT_PLUGIN = Path(__file__).with_name("full_contract_algorithm.py")


def make_job(algorithm, task="bilinear[n=3]", workers=3, local_steps=4, rounds=5, active=None):
    task = bind_worker_count(resolve_plugin(TASKS, task).instance if isinstance(task, str) else task, workers)
    if isinstance(algorithm, str):
        plugin = resolve_plugin(ALGORITHMS, algorithm)
    else:
        fixed = {name for name, value in get_options(algorithm).items() if not isinstance(value, ScaledDefault)}
        plugin = ConfiguredPlugin(algorithm, None, fixed)
    defaults = compute_scaled_defaults(plugin, task, workers)
    algorithm = dataclasses.replace(plugin.instance, **defaults) if defaults else plugin.instance
    return Job(algorithm, task, workers, active or workers, local_steps, rounds)


def list_algorithm_names(task):
    """The registered methods that are applicable to the task with this name."""
    instance = bind_worker_count(make_small_task(task), 2)
    return [entry.name for entry in ALGORITHMS if not find_unmet_requirement(entry.cls(), instance)]


def make_small_task(name, options=None, **attributes):
    """The task at a size that is quick to trace."""
    cls = TASKS[name].cls
    sizes = {"n": 3, "width": 4, "batch": 4, "bins": 1, "samples": 100}
    sizes = {option: size for option, size in sizes.items() if option in cls.__dataclass_fields__}
    if name == "auc":  # The linear model has a reference solver.
        sizes = {"model": "linear", "batch": 4}
    return (type("Changed", (cls,), attributes) if attributes else cls)(**sizes | (options or {}))


def mock_mnist(monkeypatch):
    """The digits, enlarged, so that the tests need no download."""
    sets = tuple(
        images._replace(raw_pixels=torch.nn.functional.interpolate(images.raw_pixels.view(-1, 1, 8, 8), 28).flatten(1))
        for images in datasets.load_train_test_split("digits")
    )
    monkeypatch.setattr(datasets, "_load_from_files", lambda *_: sets)


def simulate_job(job, engine="eager", seed=0, beside=(11,), layout=None):
    """One seed's points and cost as arrays, and its bill. Except on `eager`, it has other seeds beside it."""
    seeds, phase_costs = [*beside, seed], measure_phase_costs(job)
    if engine == "fused":
        program = trace_program(job, phase_costs, ())
        layout = layout or select_simd_layout(len(seeds), job, program)
        simulation = FusedSimulation([job], seeds, phase_costs, program, layout, threads=2)
    elif engine == "concurrent":
        simulation = ConcurrentSimulation(job, seed, threads=2)
    else:
        simulation = EagerSimulation(job, seed) if engine == "eager" else BatchedSimulation(job, seeds, phase_costs)
    simulation.advance_to(job.rounds)
    actual = {name: z[0, -1].cpu().numpy() for name, z in simulation.get_iterates().items()}
    if job.task.scoring.time_averages:
        actual["time averages"] = simulation.compute_time_averages()[0, -1].numpy()
    return actual | {"spent": simulation.get_seed_costs()[-1]}, simulation.cost


def assert_same_points(actual, expected, tolerance=1e-10, *, at_any_cost=False):
    for name in expected.keys() - {"spent"} if at_any_cost else expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=0, atol=tolerance, equal_nan=False)


def get_final_rows(results, point="average"):
    curves = results.curves
    return curves[(curves.step == curves.groupby("cell").step.transform("max")) & (curves.point == point)]
