"""Running a kernel over seeds and settings."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from saddlebench.contract.pytrees import tree_leaves
from saddlebench.engines.fused.codegen import SimdLayout, compile_kernel
from saddlebench.engines.fused.guards import FAULT_MESSAGES, Fault
from saddlebench.engines.fused.integers import require_exact_integers
from saddlebench.engines.fused.program import KernelProgram
from saddlebench.engines.fused.tile import FusedTile, allocate_aligned_zeros, needs_python_between_intervals, pack_lanes
from saddlebench.engines.jit.llvm_builder import get_vector_width
from saddlebench.engines.job import Job
from saddlebench.engines.phase_costs import PhaseCosts
from saddlebench.engines.phases import IterateAccumulator, count_running_sums
from saddlebench.engines.tiled_simulation import TiledSimulation, get_balanced_chunk_size
from saddlebench.engines.tracing import EagerRequiredError
from saddlebench.engines.worker_game import SharedProblemData

_MAX_GROUPS_PER_TILE, _OPERATIONS_PER_INTERVAL = 16, 4_000_000


def select_simd_layout(seeds: int, job: Job, program: KernelProgram) -> SimdLayout:
    """Seeds fill the lanes, since a communication round is then a plain sum. With few seeds, workers do.

    If `program` reads individual messages, a vector holds one worker, so that a message's element is one load.
    """
    width, workers = get_vector_width(), 1 if program.reads_messages else job.workers
    choices = [together for together in (1, 2, 4, 8) if workers % together == 0 and together <= width]
    together = min(choices, key=lambda together: -(-seeds * together // width) / together)
    while width > 2 and width >= 2 * seeds * together:
        width //= 2
    return SimdLayout(width, together)


class FusedSimulation(TiledSimulation):
    """Jobs that differ only in the program's options. They meet the same noise, which is drawn once."""

    tiles: list[FusedTile]

    def __init__(
        self,
        jobs: Sequence[Job],
        seeds: Sequence[int],
        phase_costs: PhaseCosts,
        program: KernelProgram,
        layout: SimdLayout,
        threads: int,
    ) -> None:
        super().__init__(jobs[0], seeds, phase_costs, threads)
        self.settings = len(jobs)
        self._program, self._layout = program, layout
        common = np.stack(
            [_flatten_leaves(tree_leaves(SharedProblemData.from_problem(problem)), rows=1) for problem in self.problems]
        )
        common = np.concatenate([common, np.tile(program.constants, (len(seeds), 1, 1))], axis=2)
        worker_rows = map(self.job.select_worker_rows, self.problems)
        local = np.stack([_flatten_leaves(tree_leaves(rows), rows=self.job.workers) for rows in worker_rows])
        options = np.array([[getattr(job.algorithm, name) for name in program.options] for job in jobs])
        common_lanes = pack_lanes(np.repeat(common, layout.together, axis=1), layout)
        local_lanes = pack_lanes(local, layout)
        groups, vectors, local_slots, _ = local_lanes.shape
        self._worker_slots = allocate_aligned_zeros(groups, len(jobs), vectors, program.worker_slot_count, layout.width)
        self._worker_slots[:, :, :, :local_slots] = local_lanes[:, None]
        self._worker_slots[:, :, :, local_slots : program.carry_slots.start] = options[:, None, :, None]
        kernel, seeds_per_group = compile_kernel(program, layout), layout.width // layout.together
        groups_per_tile = get_balanced_chunk_size(groups, self._count_groups_per_tile(len(jobs) * vectors))
        self.tiles = []
        for first in range(0, groups, groups_per_tile):
            group_slice = slice(first, first + groups_per_tile)
            seed_slice = slice(first * seeds_per_group, group_slice.stop * seeds_per_group)
            arrays = common_lanes[group_slice], self._worker_slots[group_slice]
            rows = seeds[seed_slice], self.problems[seed_slice]
            self.tiles.append(FusedTile(self.job, phase_costs, kernel, layout, *rows, program.state_slots, *arrays))

    def _count_groups_per_tile(self, vectors_per_group: int) -> int:
        """Python's time between intervals is about the same for any tile, and threads cannot share it."""
        if not needs_python_between_intervals(self.job):
            return 1
        operation_count = self._program.operation_count + self._program.looped_operation_count
        group_operations = operation_count * self.job.steps_per_interval * vectors_per_group
        return min(_MAX_GROUPS_PER_TILE, _OPERATIONS_PER_INTERVAL // max(1, group_operations))

    def advance_to(self, rounds: int) -> None:
        super().advance_to(rounds)
        self.require_no_fault()

    def require_no_fault(self) -> None:
        """Raises `EagerRequiredError` if a guard has failed for any worker. Padding lanes are not read."""
        if code := int(self.get_carry(slice(1)).max()):
            raise EagerRequiredError(FAULT_MESSAGES[Fault(code)])

    def get_carry(self, slots: slice = slice(None)) -> Tensor:
        """Some of the carry's numbers, as (settings, seeds, workers, numbers)."""
        chosen = self._program.carry_slots[slots]
        worker_slots = self._worker_slots[:, :, :, chosen.start : chosen.stop]
        lanes = worker_slots.reshape(*worker_slots.shape[:-1], -1, self._layout.together).transpose(1, 0, 4, 2, 5, 3)
        return torch.from_numpy(lanes.reshape(len(lanes), -1, self.job.workers, len(chosen))[:, : len(self.seeds)])

    def _get_accumulators(self) -> IterateAccumulator:
        size = self.job.task.domain.size
        sizes = [size, 1, size, 1, size, 1, count_running_sums(self.job)]
        parts = self.get_carry(slice(-sum(sizes), None)).split(sizes, dim=-1)
        total, weight, tail_total, tail_weight, last, state_is_iterate, running = parts
        return IterateAccumulator(
            total, weight[..., 0], tail_total, tail_weight[..., 0], last, state_is_iterate[..., 0], running.unbind(-1)
        )


def _flatten_leaves(leaves: list[Tensor], rows: int) -> Any:
    require_exact_integers(leaves)
    return np.concatenate(
        [np.empty((rows, 0)), *(leaf.numpy().reshape(rows, leaf.numel() // rows) for leaf in leaves)], axis=1
    )
