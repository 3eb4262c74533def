"""Seeds that one thread advances, with their generators and noise. Each group of them fills one kernel call."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from threading import Event, local
from typing import Any

import numpy as np
import torch

from saddlebench.contract.task import Problem
from saddlebench.engines.client_sampling import ClientSampler
from saddlebench.engines.fused.codegen import Kernel, SimdLayout
from saddlebench.engines.fused.guards import INTEGER_LIMIT
from saddlebench.engines.fused.integers import require_exact_integers
from saddlebench.engines.jit.random_fill import create_lane_table, get_fill_function
from saddlebench.engines.job import Job
from saddlebench.engines.participation import ParticipationSchedule
from saddlebench.engines.phase_costs import PhaseCosts
from saddlebench.engines.random_streams import Floats, Indices, StreamKind, create_generator

_NUMBERS_PER_BLOCK = 2**17
"""Small enough that a block of noise fits in the cache, and large enough to amortize the Python overhead."""

_NO_DRAWS: Counter[StreamKind] = Counter()
_thread_local = local()


def allocate_aligned_zeros(*shape: int) -> Floats:
    """Returns zeros aligned to 64 bytes, so that no SIMD vector spans two cache lines."""
    padded = np.zeros(math.prod(shape) + 8)
    first = -padded.ctypes.data % 64 // 8
    return padded[first : first + math.prod(shape)].reshape(shape)


def pack_lanes(rows: Any, layout: SimdLayout) -> Floats:
    """Reshapes (seeds, workers, numbers) to (groups, vectors, numbers, lanes), padded with copies of the last seed."""
    (seeds, workers, numbers), per_group = rows.shape, layout.width // layout.together
    groups, vectors = math.ceil(seeds / per_group), workers // layout.together
    padded = rows[np.arange(groups * per_group).clip(max=seeds - 1)]
    lanes = allocate_aligned_zeros(groups, vectors, numbers, per_group, layout.together)
    lanes[:] = padded.reshape(groups, per_group, vectors, layout.together, numbers).transpose(0, 2, 4, 1, 3)
    return lanes.reshape(groups, vectors, numbers, layout.width)


def _find_positions(counts: Counter[StreamKind], kind: StreamKind) -> Any:
    """Returns the indices of the stream `kind` among the random numbers of a phase that draws `counts`."""
    return np.flatnonzero(np.repeat(list(counts), list(counts.values())) == kind)


def needs_python_between_intervals(job: Job) -> bool:
    """Whether Python code must run between any two sync intervals."""
    return job.samples_clients or "start" in job.phases


class FusedTile:
    def __init__(
        self,
        job: Job,
        phase_costs: PhaseCosts,
        kernel: Kernel,
        layout: SimdLayout,
        seeds: Sequence[int],
        problems: Sequence[Problem],
        state_slots: Sequence[Sequence[int]],
        common: Floats,
        private: Floats,
    ) -> None:
        """`private` has shape (groups, hyperparameter sets, vectors, slots, lanes). `common` has a row per group."""
        self._job, self._phase_costs, self._kernel, self._layout = job, phase_costs, kernel, layout
        # The kernel receives only addresses, so these references keep the arrays alive.
        self._common, self.carry = common, [torch.from_numpy(private)]
        self._addresses = [
            (shared.ctypes.data, slots.ctypes.data, group)
            for group, (shared, sets) in enumerate(zip(common, private, strict=True))
            for slots in sets
        ]
        """The kernel's first two arguments and the group's index, for each group and hyperparameter set."""
        self._vector_count = private.shape[2]
        self.schedule = ParticipationSchedule(job, seeds)

        init_size, self._step_size, self._sync_size, start_size = (usage.drawn.total() for usage in phase_costs)
        min_capacity = 1 + max(init_size, start_size, self._step_size + self._sync_size)
        # An odd stride avoids cache set conflicts between the noise of different vectors.
        self._capacity = max(min_capacity, _NUMBERS_PER_BLOCK // (self._vector_count * layout.width)) | 1
        self._noise_shape = (len(private), self._vector_count, self._capacity, layout.width)
        self._group_noise_bytes = 8 * math.prod(self._noise_shape[1:])
        seed_indices, workers = np.indices((len(seeds), job.workers))
        groups, positions = np.divmod(seed_indices, layout.width // layout.together)
        vectors, lanes = workers // layout.together, positions * layout.together + workers % layout.together
        offsets = np.ravel_multi_index((groups, vectors, 0, lanes), self._noise_shape).ravel()
        generators, self._lane_tables = {}, {}
        for kind in sorted(phase_costs.streams):
            rngs = [create_generator(seed, kind, 0 if kind.shared else m) for seed in seeds for m in range(job.workers)]
            generators[kind], self._lane_tables[kind] = rngs, create_lane_table(rngs, offsets.tolist())
        self.generators = [rng for rngs in generators.values() for rng in rngs]
        self.sampler = ClientSampler(job, seeds, problems, self.schedule, generators)
        self._flat_slots = private.reshape(-1)
        first_slots = np.ravel_multi_index((groups, 0, vectors, 0, lanes), private.shape)
        self._first_slots = np.add.outer(first_slots, private[0, 0].size * np.arange(private.shape[1]))[..., None]
        """The index of slot 0 in `_flat_slots`, with shape (seeds, workers, hyperparameter sets, 1)."""
        self._state_indices = [self._first_slots + layout.width * np.array(slots, int) for slots in state_slots]
        self._row_indices: Indices | None = None
        self._fill_calls: dict[tuple[int, int], list[Any]] = {}

    def load_state(self, carry: list[torch.Tensor]) -> None:
        self.carry[0].copy_(carry[0])

    def load_worker_rows(self, leaves: list[torch.Tensor]) -> None:
        shape = *self._first_slots.shape[:2], 1, -1
        values = np.concatenate([leaf.numpy().reshape(shape) for leaf in leaves if leaf.numel()], axis=-1)
        if not np.abs(values).max() < INTEGER_LIMIT:
            require_exact_integers(leaves)
        if self._row_indices is None:
            self._row_indices = self._first_slots + self._layout.width * np.arange(values.shape[-1])
        self._flat_slots[self._row_indices] = values

    def get_state_leaves(self, *, of_client: bool) -> list[torch.Tensor]:
        indices = self._state_indices[of_client]
        return [torch.from_numpy(self._flat_slots[indices])] if indices.size else []

    def set_client_leaves(self, leaves: list[torch.Tensor]) -> None:
        for leaf in leaves:
            self._flat_slots[self._state_indices[True]] = leaf.numpy()

    def run_intervals(self, first_interval: int, last_interval: int, stop_event: Event) -> None:
        if first_interval == 0:
            self.sampler.begin_init(self)
            self.run_init()
        job, steps = self._job, self._job.steps_per_interval
        # Blocks have a bounded length even if a step draws no numbers, so that Ctrl-C is handled promptly.
        step_size = max(1, self._step_size)
        intervals_per_block = max(1, self._capacity // (1 + steps * step_size + self._sync_size))
        if needs_python_between_intervals(job):
            intervals_per_block = 1
        steps_per_block = max(1, (self._capacity - 1 - self._sync_size) // step_size)
        for interval in range(first_interval, last_interval, intervals_per_block):
            count = min(intervals_per_block, last_interval - interval)
            self.sampler.begin_round(self, interval)
            quotas = self.pack_quotas(self.schedule.draw_quotas(count)) if job.has_variable_quotas else None
            self.run_start(interval, quotas)
            for start in range(0, steps, steps_per_block):
                if stop_event.is_set():
                    return
                stop = min(start + steps_per_block, steps)
                self.run_block(interval, count, range(start, stop), quotas, with_sync=stop == steps)

    def pack_quotas(self, quotas: Floats) -> Any:
        return pack_lanes(quotas.transpose(0, 2, 1), self._layout)

    def run_init(self) -> None:
        self._run_once(self._kernel.run_init, self._phase_costs.init.drawn, 0, self._job.steps_per_round)

    def run_start(self, interval: int, quotas: Any) -> None:
        if self._kernel.run_start is not None:
            self._run_once(self._kernel.run_start, self._phase_costs.start.drawn, interval, quotas)

    def _run_once(self, function: Callable[..., None], drawn: Counter[StreamKind], interval: int, quotas: Any) -> None:
        noise, step = self._fill_noise(1, range(0), drawn, quotas), interval * self._job.steps_per_interval
        for common, private, group in self._addresses:
            quota = noise + group * self._group_noise_bytes
            function(
                common,
                private,
                quota + 8 * self._layout.width,
                quota,
                self._vector_count,
                self._capacity,
                step,
                interval,
            )

    def run_block(self, interval: int, interval_count: int, steps: range, quotas: Any, *, with_sync: bool) -> None:
        """Runs `steps` of each of `interval_count` sync intervals, from `interval`. Only one may be incomplete."""
        final_counts = self._phase_costs.sync.drawn if with_sync else _NO_DRAWS
        noise = self._fill_noise(interval_count, steps, final_counts, quotas)
        frame = (0, self._vector_count, self._capacity, interval * self._job.steps_per_interval + steps.start)
        sizes = (interval_count, len(steps), self._step_size, 1 + len(steps) * self._step_size + final_counts.total())
        for common, private, group in self._addresses:
            self._kernel.run_intervals(
                common, private, noise + group * self._group_noise_bytes, *frame, interval, *sizes, with_sync
            )

    def _fill_noise(self, interval_count: int, steps: range, final_counts: Counter[StreamKind], quotas: Any) -> int:
        """Fills this thread's noise buffer and returns its address.

        Each interval consists of `steps`, followed by a phase that draws `final_counts`.
        """
        width, interval_size = self._layout.width, 1 + len(steps) * self._step_size + final_counts.total()
        shape = self._noise_shape
        if getattr(_thread_local, "shape", None) != shape:
            _thread_local.shape, _thread_local.buffer = shape, allocate_aligned_zeros(*shape)
            _thread_local.address = _thread_local.buffer.ctypes.data
        address: int = _thread_local.address
        if quotas is not None:
            _thread_local.buffer[:, :, : interval_count * interval_size : interval_size] = quotas
        key = (len(steps), id(final_counts))
        if key not in self._fill_calls:
            self._fill_calls[key] = [self._prepare_fill(kind, len(steps), final_counts) for kind in self._lane_tables]
        for fill, table, positions, lane_count, counts, _ in self._fill_calls[key]:
            fill(table, positions, address, lane_count, interval_count, interval_size * width, *counts, steps.start)
        return address

    def _prepare_fill(self, kind: StreamKind, step_count: int, final_counts: Counter[StreamKind]) -> Any:
        """Returns the fill function of the stream `kind`, its constant arguments, and an array to keep alive."""
        step_positions, table = _find_positions(self._phase_costs.step.drawn, kind), self._lane_tables[kind]
        all_step_positions = (self._step_size * np.arange(step_count)[:, None] + step_positions).ravel()
        final_positions = step_count * self._step_size + _find_positions(final_counts, kind)
        positions = (1 + np.append(all_step_positions, final_positions)) * self._layout.width
        can_skip_steps = self._job.has_idle_workers and not kind.shared
        counts = (len(positions), len(all_step_positions) * can_skip_steps, len(step_positions))
        return get_fill_function(kind.normal), table.ctypes.data, positions.ctypes.data, len(table), counts, positions
