"""The fused engine's implementation of the engine interface."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import ClassVar, Self

from saddlebench.contract.module_task import ModuleTask
from saddlebench.contract.options import list_float_options
from saddlebench.engines.devices import CPU
from saddlebench.engines.fused.codegen import SimdLayout
from saddlebench.engines.fused.program import KernelProgram, trace_program
from saddlebench.engines.fused.simulation import FusedSimulation, select_simd_layout
from saddlebench.engines.fused.verification import verify_kernel
from saddlebench.engines.interface import Engine, EngineRequest
from saddlebench.engines.job import Job
from saddlebench.engines.tracing import UnsupportedJobError, check_traceable
from saddlebench.schema.suite_config import MAX_SEEDS


def _check_module_support(job: Job) -> None:
    if not isinstance(job.task, ModuleTask):
        return
    problem = job.example_problem
    if job.task._get_buffers(problem.data):
        raise UnsupportedJobError("the task's networks have mutable buffers")
    with job.enter_compute_context():
        if job.task._draws_random_numbers(problem.start, problem.data):
            raise UnsupportedJobError("the task's dropout needs 64-bit integers")


@lru_cache(maxsize=64)
def _get_trial_layouts(program: KernelProgram, job_key: Hashable) -> set[SimdLayout]:
    """The rungs of a search share one verification. The scored cell has its own."""
    return set()


@dataclass(frozen=True)
class FusedEngine(Engine):
    """Compiles the phases to one SIMD loop, whose inputs include the float options."""

    program: KernelProgram

    name: ClassVar = "fused"
    is_vectorized: ClassVar = True
    supports_gpu: ClassVar = False
    parallelism: ClassVar = "threads"

    @classmethod
    def is_suitable(cls, job: Job) -> bool:
        return not job.has_expensive_oracle

    @classmethod
    def prepare(cls, request: EngineRequest) -> Self:
        job, phase_costs = request.job, request.phase_costs
        check_traceable(request)
        if job.device != CPU:
            raise UnsupportedJobError("the fused engine does not run on a GPU")
        _check_module_support(job)
        try:
            return cls(request, trace_program(job, phase_costs, list_float_options(job.algorithm)))
        except UnsupportedJobError:  # The algorithm may need its options as Python floats.
            return cls(request.limit_algorithms(1), trace_program(job, phase_costs, ()))

    def create_simulation(self, seeds: Sequence[int], thread_count: int) -> FusedSimulation:
        request = self.request
        jobs = [replace(request.job, algorithm=algorithm) for algorithm in request.algorithms]
        # The layout affects rounding. It follows the batch, so that a batch is the same in a run with more seeds.
        layout = select_simd_layout(len(seeds), request.job, self.program)
        if request.verifies_kernel and layout not in self._verified_layouts:
            self._verify_any_job(jobs if request.is_trial else jobs[:1], layout)
            self._verified_layouts.add(layout)
        return FusedSimulation(jobs, seeds, request.phase_costs, self.program, layout, thread_count)

    @cached_property
    def _verified_layouts(self) -> set[SimdLayout]:
        job = self.request.job
        plugin_types = type(job.algorithm), type(job.task)
        return (
            _get_trial_layouts(self.program, (self.program.constants, plugin_types)) if self.request.is_trial else set()
        )

    def _verify_any_job(self, jobs: Sequence[Job], layout: SimdLayout) -> None:
        """A trial's extreme step size may amplify rounding beyond any tolerance, although the kernel is right."""
        for job in jobs[:-1]:
            with suppress(UnsupportedJobError):
                return verify_kernel(job, self.request.phase_costs, self.program, layout)
        return verify_kernel(jobs[-1], self.request.phase_costs, self.program, layout)

    @property
    def bytes_per_seed(self) -> int:
        request = self.request
        return (
            request.bytes_per_seed + 8 * len(request.algorithms) * request.job.workers * self.program.worker_slot_count
        )

    @property
    def state_layout(self) -> SimdLayout:
        """That of the largest batch, which determines that of every other batch size."""
        return select_simd_layout(MAX_SEEDS, self.request.job, self.program)

    def estimate_seconds(self) -> float:
        request, program = self.request, self.program
        operations_per_lane = (program.operation_count + program.looped_operation_count) * request.phase_count
        total_operations = operations_per_lane * request.lane_count
        noise_seconds = 2e-9 * request.call_count * request.job.task.domain.size
        return noise_seconds + 1e-4 * program.operation_count + 1e-10 * total_operations * len(request.algorithms)
