"""The interface of a running simulation, which every engine implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from saddlebench.contract.pytrees import tree_map
from saddlebench.contract.task import Problem
from saddlebench.engines.cost import Cost
from saddlebench.engines.job import Job, Phase
from saddlebench.engines.participation import ParticipationSchedule
from saddlebench.engines.phases import Carry, IterateAccumulator
from saddlebench.schema.scoring import POINTS, Point

SEMANTICS = 6
"""Part of every cell's key. Raise it with any change to the library that alters a result."""


class CheckpointRestoreError(Exception):
    """The method's state cannot be saved or restored in the middle of a run."""


class Simulation(ABC):
    """Some seeds of a job. `cost` is one seed's cost so far, or where seeds differ, the most it can be."""

    settings = 1
    reads_horizon = False
    """Whether an untraced method has read the run's total steps or rounds, which a probe of one round can miss."""

    def __init__(self, job: Job, seeds: Sequence[int], problems: list[Problem] | None = None) -> None:
        self.job, self.seeds = job, seeds
        self.problems = problems or [job.build_problem(seed) for seed in seeds]
        self.rounds_done = 0
        self.cost = Cost()

    @property
    @abstractmethod
    def schedules(self) -> Sequence[ParticipationSchedule]:
        """Together they cover the seeds in their order, perhaps once for each setting."""

    @abstractmethod
    def get_state(self) -> Any:
        """The workers' states and the states of their generators, in lists and dicts."""

    @abstractmethod
    def resume(self, rounds: int, cost: Cost, saved_state: Any, example: Carry) -> None:
        """From what `get_state` returned after these rounds. `example` is any worker's carry after a round."""
        self.rounds_done, self.cost = rounds, cost
        for schedule in self.schedules:
            schedule.skip_intervals(rounds * self.job.intervals_per_round)

    @abstractmethod
    def advance_to(self, rounds: int) -> None: ...

    def get_seed_costs(self) -> NDArray[np.int64]:
        """Each seed's `Cost.totals`."""
        return np.tile(self.cost.totals, (len(self.seeds), 1))

    def compute_time_averages(self) -> Tensor:
        """Of the metrics that ask for it, as (settings, seeds, metrics)."""
        sums = torch.stack(self._get_honest_accumulators().running, dim=-1).sum(2)
        return sums[..., :-1] / sums[..., -1:]

    def get_iterates(self) -> dict[Point, Tensor]:
        """Returns the iterates in the order of `POINTS`, each with shape (settings, seeds, coordinates)."""
        if self.rounds_done == 0:
            start = torch.stack([problem.start for problem in self.problems]).expand(self.settings, -1, -1)
            return dict.fromkeys(POINTS, start)
        accumulator = self._get_honest_accumulators()
        last = self._average_active_workers(accumulator.last)
        weight = accumulator.weight.sum(2, keepdim=True)
        average = torch.where(weight == 0, last, accumulator.total.sum(2) / weight)
        tail = accumulator.tail_total.sum(2) / accumulator.tail_weight.sum(2, keepdim=True)
        dtype = self.job.task.dtype
        return {"average": average.to(dtype), "last": last.to(dtype), "tail": tail.to(dtype)}

    def compute_mean_buffers(self) -> Tensor | None:
        """Returns the active workers' mean as (settings, seeds, values), or None if there are no trained buffers."""
        buffers = self._get_honest_accumulators().buffers if self.rounds_done else ()
        return self._average_active_workers(buffers) if isinstance(buffers, Tensor) else None

    def compute_consensus_errors(self) -> Tensor:
        """Returns the active workers' mean squared distance from the last iterate, with shape (settings, seeds)."""
        if self.rounds_done == 0:
            return torch.zeros(self.settings, len(self.seeds), dtype=torch.float64)
        points = self._get_honest_accumulators().last.double()
        deviations = points - self._average_active_workers(points).unsqueeze(2)
        return self._average_active_workers(deviations.square()).sum(-1)

    def _get_honest_accumulators(self) -> IterateAccumulator:
        honest: IterateAccumulator = tree_map(
            lambda leaf: leaf[:, :, : self.job.honest_workers], self._get_accumulators()
        )
        return honest

    def _average_active_workers(self, values: Tensor) -> Tensor:
        job, shape = self.job, (-1, len(self.seeds), self.job.workers, 1)
        if job.partial:
            active = np.concatenate([schedule.active for schedule in self.schedules]).reshape(shape)
            is_active = torch.from_numpy(active).to(job.device)
            values = torch.where(is_active, values, 0)
        if not job.weights_clients:
            return values.sum(2) / min(job.active_workers, job.honest_workers)
        clients = np.concatenate([schedule.clients for schedule in self.schedules]).reshape(shape)
        counts: list[Any] = [problem.sample_counts for problem in self.problems]
        weights = torch.stack([counts[index][clients[:, index]] for index in range(len(counts))], dim=1)
        weights = weights * is_active if job.partial else weights
        return (weights * values).sum(2) / weights.sum(2)

    @abstractmethod
    def _get_accumulators(self) -> IterateAccumulator:
        """Every worker's accumulator, stacked as (settings, seeds, workers, ...)."""


def iterate_phases(job: Job, first_interval: int, last_interval: int) -> Iterator[tuple[Phase, int, int]]:
    """Yields each phase of these sync intervals, with the counts of completed steps and intervals before it."""
    for interval in range(first_interval, last_interval):
        if interval == 0:
            yield "init", 0, 0
        first = interval * job.steps_per_interval
        if "start" in job.phases:
            yield "start", first, interval
        for step in range(first, first + job.steps_per_interval):
            yield "step", step, interval
        yield "sync", first + job.steps_per_interval, interval
