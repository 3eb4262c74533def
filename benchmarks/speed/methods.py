"""Every registered method: its time for one oracle call, and for compiling."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from saddlebench.contract.algorithm import find_unmet_requirement
from saddlebench.engines.cost_probe import measure_phase_costs
from saddlebench.engines.fused.codegen import compile_kernel
from saddlebench.engines.fused.program import trace_program
from saddlebench.engines.fused.simulation import select_simd_layout
from saddlebench.engines.tracing import UnsupportedJobError
from saddlebench.plugins.registry import ALGORITHMS

from .timing import time_round_robin
from .workloads import Workload, run_workload

WORKLOAD = Workload(seeds=128, steps=20_000)


def _compile_method(name: str) -> None:
    compile_kernel.cache_clear()
    job = replace(WORKLOAD.job, algorithm=ALGORITHMS[name].cls())
    with suppress(UnsupportedJobError):  # The method then runs on the batched engine.
        program = trace_program(job, measure_phase_costs(job), ())
        compile_kernel(program, select_simd_layout(WORKLOAD.seeds, job, program))


def generate_table_rows() -> Iterator[list[str]]:
    yield ["method", "ns for a call", "against local-adaseg", "tracing and compiling"]
    applicable = [entry.name for entry in ALGORITHMS if not find_unmet_requirement(entry.cls(), WORKLOAD.job.task)]
    names = dict.fromkeys(["local-adaseg", *applicable])
    compiling = time_round_robin({name: partial(_compile_method, name) for name in names})
    running = time_round_robin({name: partial(run_workload, WORKLOAD, [name]) for name in names})
    per_call = {}
    for name in names:
        calls = run_workload(WORKLOAD, [name]).leaderboard()["oracle_calls"][0] * WORKLOAD.seeds
        per_call[name] = running[name] / calls
        ratio = per_call[name] / per_call["local-adaseg"]
        yield [name, f"{per_call[name] * 1e9:.0f}", f"{ratio:.1f}x", f"{compiling[name]:.2f} s"]
