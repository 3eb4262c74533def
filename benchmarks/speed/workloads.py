"""What is timed: LocalAdaSEG on the bilinear game, over a grid of D and some seeds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from tempfile import TemporaryDirectory
from typing import Any, Literal, NamedTuple

import loky
import numpy as np

import saddlebench as sb
from saddlebench.engines.job import Job
from saddlebench.engines.participation import sample_cohorts
from saddlebench.engines.random_streams import Floats, Indices, StreamKind, create_generator
from saddlebench.execution.evaluation import list_evaluation_rounds
from saddlebench.plugins.configuration import resolve_plugin
from saddlebench.plugins.registry import ALGORITHMS, TASKS

CORES: int = loky.cpu_count()
BYZANTINE_COUNT, POPULATION = 3, 1000


class GameBatch(NamedTuple):
    """Each has one row per seed."""

    a: Floats
    b: Floats
    c: Floats
    g0: Floats


@dataclass(frozen=True)
class Workload:
    seeds: int
    steps: int
    local_steps: int = 50
    settings: int = 1
    n: int = 10
    workers: int = 4
    sigma: float = 0.1
    federation: Literal["", "gossip", "Byzantine", "cross-device"] = ""
    """Other than "", it makes the workers heterogeneous, and adds the entry of `federation_settings`."""
    bucket_size: int = 2

    @property
    def federation_settings(self) -> dict[str, Any]:
        attack = {"byzantine": BYZANTINE_COUNT, "attack": "alie", "aggregator": "geometric-median"}
        settings: dict[str, dict[str, Any]] = {
            "gossip": {"topology": "ring"},
            "Byzantine": attack | {"bucket_size": self.bucket_size},
            "cross-device": {"workers": POPULATION, "cohort": self.workers},
        }
        return {"workers": self.workers} | settings.get(self.federation, {})

    @property
    def honest_workers(self) -> int:
        return self.workers - BYZANTINE_COUNT * (self.federation == "Byzantine")

    def __str__(self) -> str:
        grid = f"{self.settings} settings x " * (self.settings > 1)
        seeds = f"{self.seeds} seed{'s' * (self.seeds > 1)}"
        prefix = f"{self.federation}, M={self.workers}, " * bool(self.federation) + f"n={self.n:,}, " * (self.n != 10)
        return f"{prefix}{grid}{seeds}, K={self.local_steps}, T={self.steps:,}"

    @property
    def sizes(self) -> Floats:
        """The values of D."""
        return np.geomspace(self.n**0.5, 0.1 * self.n**0.5, self.settings)

    @property
    def rates(self) -> Floats:
        """D alpha, by Theorem 5.2."""
        rates: Floats = self.sizes / np.sqrt(self.workers)
        return rates

    @cached_property
    def job(self) -> Job:
        heterogeneity = 0.5 * bool(self.federation)
        task = resolve_plugin(TASKS, f"bilinear[n={self.n},sigma={self.sigma},heterogeneity={heterogeneity}]").instance
        algorithm, rounds = resolve_plugin(ALGORITHMS, "local-adaseg").instance, self.steps // self.local_steps
        job = Job(algorithm, task, self.workers, self.workers, self.local_steps, rounds)
        if self.federation == "cross-device":
            return replace(job, population=POPULATION)
        return replace(job, problem_workers=self.honest_workers) if self.federation else job

    @property
    def evaluation_intervals(self) -> list[int]:
        """The rounds from each checkpoint to the next."""
        return list(map(int, np.diff(list_evaluation_rounds(self.job))))

    @cached_property
    def instances(self) -> GameBatch:
        """Made once, outside the peers' timing. saddlebench makes its own in every run."""
        return self.create_instances(range(self.seeds))

    @cached_property
    def client_coefficients(self) -> Floats:
        """Every client's b and c, with shape (2, seeds, clients, n). Like `instances`, they are not timed."""
        rows = [self.job.build_problem(seed).local[:2] for seed in range(self.seeds)]
        return np.array(rows).swapaxes(0, 1)

    @cached_property
    def cohorts(self) -> Indices:
        """saddlebench's own, with shape (rounds, seeds, workers). They are not timed either."""
        return sample_cohorts(self.job, range(self.seeds), range(self.job.rounds))

    def create_instances(self, seeds: Sequence[int]) -> GameBatch:
        problems = map(self.job.build_problem, seeds)
        rows = [(*problem.data[:3], problem.constants.gradient_guess) for problem in problems]
        return GameBatch(*map(np.stack, zip(*rows, strict=True)))

    def select_games(self, seeds: Sequence[int]) -> GameBatch:
        return GameBatch(*(rows[seeds[0] : seeds[-1] + 1] for rows in self.instances))

    def create_generators(self, seeds: Sequence[int]) -> list[np.random.Generator]:
        """saddlebench's own noise, by seed and then worker."""
        return [create_generator(seed, StreamKind.SAMPLE_NORMAL, m) for seed in seeds for m in range(self.workers)]


def score(games: GameBatch, z: Floats) -> Floats:
    """The duality gap and the KKT residual of points of shape (..., seeds, 2n)."""
    x, y = np.split(z[..., None], 2, axis=-2)
    field = np.concatenate([(games.a @ y)[..., 0] + games.b, -(games.a.mT @ x)[..., 0] - games.c], axis=-1)
    residual = np.linalg.norm(z - np.clip(z - field, -1, 1), axis=-1)
    return np.stack([(np.abs(field) + field * z).sum(-1), residual])


def run_workload(workload: Workload, algorithms: list[str]) -> sb.Results:
    with TemporaryDirectory() as out:
        return sb.run(
            algorithms=algorithms,
            tasks=workload.job.task,
            **workload.federation_settings,
            controls=False,
            seeds=workload.seeds,
            steps=workload.steps,
            local_steps=workload.local_steps,
            out=out,
            mlflow=False,
            progress=False,
        )


def saddlebench(workload: Workload) -> Floats:
    """Like each peer, it returns the final gaps of the average, as (settings, seeds)."""
    results = run_workload(workload, [f"local-adaseg[d={d}]" for d in workload.sizes])
    by_seed = [cell.curves["duality_gap"].to_numpy().reshape(workload.seeds, -1, 3) for cell in results.cells]
    return np.array(by_seed)[:, :, -1, 0]
