"""The engine that vectorizes over workers and seeds.

Each phase is traced once through `vmap` with `make_fx`, which avoids the overhead of vmap and autograd at each step.
On a CPU the graph is compiled to fused loops, and on a GPU it is captured as a CUDA graph.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched
from threading import Event
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from saddlebench.contract.options import list_float_options
from saddlebench.contract.pytrees import list_tensors, stack_trees, tree_flatten, tree_map, tree_unflatten
from saddlebench.contract.task import Problem, Sample
from saddlebench.engines.client_sampling import ClientSampler
from saddlebench.engines.cost_probe import measure_phase_costs
from saddlebench.engines.cuda_graphs import CudaGraphFunction
from saddlebench.engines.devices import CPU, copy_to_device
from saddlebench.engines.fx_passes import optimize_graph, trace_graph
from saddlebench.engines.interface import MAX_BYTES_PER_BATCH, Engine, EngineRequest
from saddlebench.engines.jit.random_fill import BatchedRandomStream
from saddlebench.engines.job import Job, Phase
from saddlebench.engines.loops.verification import compile_verified_graph
from saddlebench.engines.participation import ParticipationSchedule
from saddlebench.engines.phase_costs import PhaseCosts
from saddlebench.engines.phases import IterateAccumulator
from saddlebench.engines.random_streams import Floats, Mask, RandomStream, StreamKind
from saddlebench.engines.simulation import iterate_phases
from saddlebench.engines.tiled_simulation import TiledSimulation, get_balanced_chunk_size
from saddlebench.engines.tracing import (
    EagerRequiredError,
    PhaseTracer,
    PreallocatedChannel,
    UnsupportedJobError,
    check_traceable,
    wrap_tracing_errors,
)
from saddlebench.engines.worker_game import SharedProblemData, StepCounters, WorkerGame

_MAX_GRADIENT_ELEMENTS = 2**22
# A tile's problems should fit in the cache, but its tensors must be large enough to amortize the dispatch overhead.
_BYTES_PER_TILE, _COORDINATES_PER_TILE = 2**20, 2**13
_MAX_NOISE_BLOCK_BYTES = 2**26
_OPERAND_ERROR = re.compile("out of (bounds|range)|ZeroDivisionError")


def get_sample_chunk_size(job: Job, lane_count: int) -> int:
    """Returns how many samples of a minibatch each of `lane_count` workers evaluates at once."""
    return max(1, _MAX_GRADIENT_ELEMENTS // (lane_count * job.task.domain.size))


def _get_noise_block_bytes(device: str) -> int:
    """Blocks amortize the upload to a GPU. On the CPU they would only add a copy."""
    return 0 if device == CPU else _MAX_NOISE_BLOCK_BYTES


class _SumOverWorkers(torch.autograd.Function):
    """`worker` is batched over workers only, so vmap calls the rule at that level even for an unbatched `message`."""

    @staticmethod
    def forward(message: Tensor, worker: Tensor) -> Tensor:
        raise UnsupportedJobError("game.mean was called outside the vmap over workers")

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, int], *inputs: Tensor) -> tuple[Tensor, None]:
        message, _ = inputs
        total = message * info.batch_size if in_dims[0] is None else message.sum(in_dims[0])
        return total, None


class _GatherOverWorkers(_SumOverWorkers):
    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, int], *inputs: Tensor) -> tuple[Tensor, None]:
        message, _ = inputs
        if in_dims[0] is None:
            return message.expand(info.batch_size, *message.shape), None
        return message.movedim(in_dims[0], 0), None


class _BatchedChannel(PreallocatedChannel):
    def __init__(self, random_numbers: dict[StreamKind, Tensor], worker: Tensor, sample_chunk_size: int) -> None:
        super().__init__(random_numbers)
        self._worker, self._sample_chunk_size = worker, sample_chunk_size

    def sum_over_workers(self, tensors: list[Tensor]) -> list[Tensor]:
        return [_SumOverWorkers.apply(tensor, self._worker) for tensor in tensors]

    def gather_over_workers(self, tensors: list[Tensor], *, neighbors_only: bool = False) -> list[Tensor]:
        return [_GatherOverWorkers.apply(tensor, self._worker) for tensor in tensors]

    def get_worker_index(self) -> Tensor:
        return self._worker

    def average_over_batch(self, oracle: Callable[[Sample], Tensor], batch: Sample) -> Tensor:
        chunks = map(Sample, *(field.split(self._sample_chunk_size) for field in batch), strict=True)
        first, *others = (torch.vmap(oracle)(chunk).sum(0) for chunk in chunks)
        mean: Tensor = sum(others, first) / len(batch.normal)
        return mean


class _PhaseInputs(NamedTuple):
    """The arguments of a phase. Axis 0 indexes lanes, and axis 1 of the per-worker tensors indexes workers."""

    common: list[Tensor]
    local: list[Tensor]
    carry: list[Tensor]
    random_numbers: dict[StreamKind, Tensor]
    counters: StepCounters

    def list_leaves(self) -> list[Tensor]:
        """Equals `tree_leaves(self)`, which is too slow to call at every step."""
        return [*self.common, *self.local, *self.carry, *self.random_numbers.values(), *self.counters]


Options = Mapping[str, Sequence[float]]


class _BatchLane(NamedTuple):
    """One seed of one hyperparameter set."""

    seed: int
    problem: Problem
    options: dict[str, Tensor]


class BatchedSimulation(TiledSimulation):
    tiles: list[_BatchedTile]

    def __init__(
        self,
        job: Job,
        seeds: Sequence[int],
        phase_costs: PhaseCosts,
        threads: int = 1,
        options: Options | None = None,
        *,
        should_compile: bool = True,
    ) -> None:
        """`options` maps the name of each varying float option to its value in each hyperparameter set.

        Without `should_compile`, torch replays the graphs on a CPU.

        Raises:
            UnsupportedJobError: A phase cannot be traced, or its usage differs from `phase_costs`.
        """
        super().__init__(job, seeds, phase_costs, threads)
        options = options or {}
        self.settings = max(map(len, options.values()), default=1)
        lanes = [
            _BatchLane(seed, problem, {name: problem.start.new_tensor(options[name][index]) for name in options})
            for index in range(self.settings)
            for seed, problem in zip(seeds, self.problems, strict=True)
        ]
        example = self.problems[0]
        problem_bytes = sum(t.nbytes for t in list_tensors((example[:3], job.select_worker_rows(example))))
        min_tile_size = _COORDINATES_PER_TILE // (job.workers * job.task.domain.size)
        tile_size = get_balanced_chunk_size(len(lanes), max(min_tile_size, _BYTES_PER_TILE // problem_bytes))
        if job.device != CPU:
            tile_size = len(lanes)
            # A task may copy its data to the GPU in its first call. The trace must not record that copy.
            measure_phase_costs(job)
        self._tracer = PhaseTracer(job, phase_costs)
        self.tiles = [
            _BatchedTile(job, chunk, phase_costs, self._tracer) for chunk in batched(lanes, tile_size, strict=False)
        ]
        tiles_by_size = {len(tile.seeds): tile for tile in self.tiles}
        with job.enter_compute_context():
            graphs = {
                size: {p: tile.trace_phase(p, should_compile=should_compile) for p in job.phases}
                for size, tile in tiles_by_size.items()
            }
        for tile in self.tiles:
            tile.graphs = graphs[len(tile.seeds)]

    def _get_accumulators(self) -> IterateAccumulator:
        accumulators = [self._tracer.get_carry(tile.carry).accumulator for tile in self.tiles]
        merged: IterateAccumulator = tree_map(lambda *x: torch.cat(x).unflatten(0, (self.settings, -1)), *accumulators)
        return merged


class _BatchedTile:
    graphs: dict[Phase, Callable[..., list[Tensor]]]

    def __init__(self, job: Job, lanes: Sequence[_BatchLane], phase_costs: PhaseCosts, tracer: PhaseTracer) -> None:
        self.job, self._phase_costs, self._tracer = job, phase_costs, tracer
        self.seeds, problems = [lane.seed for lane in lanes], [lane.problem for lane in lanes]
        self.schedule = ParticipationSchedule(job, self.seeds)
        skips_draws = job.has_idle_workers or (job.algorithm.random_rounds and phase_costs.sync.drawn)
        stream_class = RandomStream if skips_draws else BatchedRandomStream
        self._row_counts = {kind: 1 if kind.shared else job.workers for kind in sorted(phase_costs.streams)}
        self._streams = {kind: stream_class(kind, self.seeds, range(rows)) for kind, rows in self._row_counts.items()}
        self.generators = [rng for stream in self._streams.values() for rng in stream.generators]
        common = [(SharedProblemData.from_problem(lane.problem), lane.options) for lane in lanes]
        self._common, self._common_structure = tree_flatten(stack_trees(common))
        self._local, self._local_structure = tree_flatten(stack_trees(list(map(job.select_worker_rows, problems))))
        generators = {kind: stream.generators for kind, stream in self._streams.items()}
        self.sampler = ClientSampler(job, self.seeds, problems, self.schedule, generators)
        self.carry: list[Tensor] = []

    def load_state(self, carry: list[Tensor]) -> None:
        self.carry = [tensor.to(self.job.device) for tensor in carry]

    def load_worker_rows(self, leaves: list[Tensor]) -> None:
        self._local = leaves

    def get_state_leaves(self, *, of_client: bool) -> list[Tensor]:
        return [self.carry[index] for index in self._tracer.state_leaves[of_client]]

    def set_client_leaves(self, leaves: list[Tensor]) -> None:
        replacements = dict(zip(self._tracer.state_leaves[True], leaves, strict=True))
        self.carry = [replacements.get(index, leaf) for index, leaf in enumerate(self.carry)]

    def get_sampling_weights(self) -> Tensor:
        return self.carry[-1][:, 0]

    def _upload_array(self, array: Floats) -> Tensor:
        return copy_to_device(self.job.device, torch.from_numpy(array))

    def _upload_quotas(self) -> Tensor:
        return copy_to_device(self.job.device, torch.from_numpy(self.schedule.step_quotas).to(self.job.task.dtype))

    def _build_inputs(
        self, phase: Phase, step: int, interval: int, random_numbers: dict[StreamKind, Tensor], quotas: Tensor
    ) -> _PhaseInputs:
        shape = (len(self.seeds),)
        # The counters are batched too, so that a Python branch on them raises instead of being fixed in the graph.
        counters = StepCounters(torch.full(shape, float(step)), torch.full(shape, float(interval)), quotas)
        return _PhaseInputs(self._common, self._local, [] if phase == "init" else self.carry, random_numbers, counters)

    def trace_phase(self, phase: Phase, *, should_compile: bool) -> Callable[..., list[Tensor]]:
        counts = self._phase_costs.get_usage(phase).drawn
        rng = np.random.default_rng(0)
        shapes = {kind: (len(self.seeds), self._row_counts[kind], count) for kind, count in counts.items()}
        random_numbers = {kind: self._upload_array(rng.random(shape)) for kind, shape in shapes.items()}
        inputs = self._build_inputs(phase, 0, 0, random_numbers, self._upload_quotas())
        placeholders, structure = tree_flatten(inputs)
        examples = [tensor.clone() for tensor in placeholders]  # make_fx distinguishes inputs by identity.
        stream_axes = {kind: None if kind.shared else 0 for kind in counts}
        worker_axes = _PhaseInputs._make((None, 0, 0, stream_axes, StepCounters._make((None, None, 0))))
        over_workers = torch.vmap(partial(self._run_worker_phase, phase), in_dims=(0, worker_axes))
        over_seeds = torch.vmap(over_workers, in_dims=(None, 0))

        def run_all_lanes(*leaves: Tensor) -> list[Tensor]:
            carry = over_seeds(torch.arange(self.job.workers), tree_unflatten(leaves, structure))
            return [tensor.contiguous() for tensor in carry]  # The graph's views assume these strides.

        with wrap_tracing_errors(phase):
            traced = trace_graph(run_all_lanes, examples)
            if should_compile and phase != "init" and self.job.device == CPU:
                # The initial state has many zeros, which could hide a wrong term.
                self.carry = traced.forward(*examples)
                later_examples = self._build_inputs(phase, 1, 1, random_numbers, inputs.counters[-1]).list_leaves()
                if compiled := compile_verified_graph(traced, [examples, later_examples]):
                    return compiled
        optimize_graph(traced)
        if phase == "init":
            self.carry = traced.forward(*examples)
        elif self.job.device != CPU:
            with wrap_tracing_errors(phase):
                return CudaGraphFunction(traced.forward, examples)
        return traced.forward

    def _run_worker_phase(self, phase: Phase, worker: Tensor, inputs: _PhaseInputs) -> list[Tensor]:
        random_numbers = {kind: rows[0] if kind.shared else rows for kind, rows in inputs.random_numbers.items()}
        chunk_size = get_sample_chunk_size(self.job, self.schedule.step_quotas.size)
        channel = _BatchedChannel(random_numbers, worker, chunk_size)
        common, options = tree_unflatten(inputs.common, self._common_structure)
        local = tree_unflatten(inputs.local, self._local_structure)
        job = replace(self.job, algorithm=replace(self.job.algorithm, **options)) if options else self.job
        return self._tracer.run_phase(phase, WorkerGame(job, common, local, inputs.counters, channel), inputs.carry)

    def _get_drawing_mask(self, kind: StreamKind, phase: Phase, step: int, interval: int) -> Mask | None:
        """Returns which generators of the stream `kind` advance in `phase`, or None if all do."""
        if phase == "sync" and self.job.algorithm.random_rounds:
            return self.schedule.step_quotas[:, : self._row_counts[kind]] > 0
        if phase == "step" and self.job.has_idle_workers and not kind.shared:
            return self.schedule.get_stepping_mask(step, interval)
        return None

    def _draw_noise(self, phase: Phase, step: int, interval: int) -> dict[StreamKind, Floats]:
        return {
            kind: self._streams[kind].draw_numbers(count, self._get_drawing_mask(kind, phase, step, interval))
            for kind, count in self._phase_costs.get_usage(phase).drawn.items()
        }

    def _iterate_step_noise(self, interval: int) -> Iterator[dict[StreamKind, Tensor]]:
        """Yields the random numbers of each step of `interval`. Those of several steps are uploaded together."""
        job, counts = self.job, self._phase_costs.step.drawn
        step_bytes = 8 * len(self.seeds) * sum(self._row_counts[kind] * count for kind, count in counts.items())
        block_size = max(1, _get_noise_block_bytes(job.device) // max(1, step_bytes))
        steps = range(interval * job.steps_per_interval, (interval + 1) * job.steps_per_interval)
        for block in batched(steps, block_size, strict=False):
            drawn = [self._draw_noise("step", step, interval) for step in block]
            if len(block) == 1:
                yield {kind: self._upload_array(array) for kind, array in drawn[0].items()}
                continue
            stacks = {kind: self._upload_array(np.stack([arrays[kind] for arrays in drawn])) for kind in counts}
            for index in range(len(block)):
                yield {kind: stack[index] for kind, stack in stacks.items()}

    @torch.inference_mode()
    def run_intervals(self, first_interval: int, last_interval: int, stop_event: Event) -> None:
        job = self.job
        for phase, step, interval in iterate_phases(job, first_interval, last_interval):
            if stop_event.is_set():
                return
            self.sampler.prepare_phase(self, phase, step, interval)
            if phase == "sync" and not self.schedule.step_quotas.any():
                continue
            if phase == "init" or job.is_interval_start(phase, step):
                quotas, step_noise = self._upload_quotas(), self._iterate_step_noise(interval)
            if phase == "step":
                noise = next(step_noise)
            else:
                noise = {kind: self._upload_array(a) for kind, a in self._draw_noise(phase, step, interval).items()}
            inputs = self._build_inputs(phase, step, interval, noise, quotas).list_leaves()
            try:
                self.carry = self.graphs[phase](*inputs)
            except (IndexError, RuntimeError) as error:
                # The graph also runs the workers that eager skips, so only eager can confirm the error.
                if not _OPERAND_ERROR.search(str(error)):
                    raise
                raise EagerRequiredError(f"{phase} raised {type(error).__name__}: {error}") from error


class BatchedEngine(Engine):
    """Traces each phase once through `vmap` over workers and seeds, and replays the graph."""

    name: ClassVar = "batched"
    is_vectorized: ClassVar = True

    @classmethod
    def is_suitable(cls, job: Job) -> bool:
        return not job.has_expensive_oracle

    @classmethod
    def prepare(cls, request: EngineRequest) -> Self:
        """Tuning trials share one trace. A stored cell runs alone, so that its rounding depends on no other cell."""
        check_traceable(request)
        max_bytes = request.max_batch_bytes or MAX_BYTES_PER_BATCH
        max_count = max_bytes // request.bytes_per_seed if request.is_trial else 1
        engine = cls(request.limit_algorithms(get_balanced_chunk_size(len(request.algorithms), max_count)))
        return engine if engine._get_varying_options() else super().prepare(request)

    def create_simulation(self, seeds: Sequence[int], thread_count: int) -> BatchedSimulation:
        request = self.request
        return BatchedSimulation(request.job, seeds, request.phase_costs, thread_count, self._get_varying_options())

    def check_support(self) -> None:
        BatchedSimulation(self.request.job, self.request.seeds[:1], self.request.phase_costs, should_compile=False)

    def _get_varying_options(self) -> Options:
        algorithms = self.request.algorithms
        options = {name: [getattr(each, name) for each in algorithms] for name in list_float_options(algorithms[0])}
        return {name: values for name, values in options.items() if len(set(values)) > 1}
