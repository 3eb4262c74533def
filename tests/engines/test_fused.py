import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from engine_helpers import FULL_CONTRACT_PLUGIN, assert_same_points, get_final_rows, make_job, simulate_job
from numpy_references import create_stream

import saddlebench as sb
from saddlebench.algorithms.local_sgda import LocalSGDA
from saddlebench.algorithms.periodic_averaging import IterateState
from saddlebench.engines.cost_probe import measure_phase_costs
from saddlebench.engines.fused import lowering, tile
from saddlebench.engines.fused.codegen import SimdLayout
from saddlebench.engines.fused.program import trace_program
from saddlebench.engines.jit import random_fill
from saddlebench.plugins.loader import PluginLoader


@pytest.mark.parametrize("normal", [True, False])
def test_inline_rng_is_bit_identical_to_numpy(normal):
    count = 2_000_000  # enough for about 500 draws from the ziggurat's tail
    rng, reference_rng = create_stream(3, 2), create_stream(3, 2)
    table, positions, out = random_fill.create_lane_table([rng], [0]), np.arange(count), np.ones(count)
    fill = random_fill.get_fill_function(normal)
    fill(table.ctypes.data, positions.ctypes.data, out.ctypes.data, 1, 1, 0, count, 0, 0, 0)
    np.testing.assert_array_equal(out, reference_rng.standard_normal(count) if normal else reference_rng.random(count))
    assert rng.random() == reference_rng.random()


@pytest.mark.parametrize(
    "layout", [SimdLayout(2, 1), SimdLayout(2, 2), SimdLayout(4, 2), SimdLayout(8, 1), SimdLayout(8, 4)], ids=str
)
@pytest.mark.parametrize("numbers_per_block", [1, 700, 2**17])
def test_every_vector_width_and_block_size_agrees_with_eager(layout, numbers_per_block, monkeypatch):
    monkeypatch.setattr(tile, "_NUMBERS_PER_BLOCK", numbers_per_block)
    with PluginLoader() as plugins:
        plugins.load([FULL_CONTRACT_PLUGIN])
        job = make_job("demanding[k=2]", "bilinear[n=2,heterogeneity=0.5]", workers=4, local_steps=7, active=3)
    assert_same_points(simulate_job(job, "fused", beside=range(1, 10), layout=layout)[0], simulate_job(job)[0])


@pytest.mark.parametrize("algorithm", ["local-adaseg", "mb-ump"])
@pytest.mark.parametrize("shape", [(16, 16), (5, 43), (150, 1)])
@pytest.mark.slow
def test_looped_matmul_matches_eager(algorithm, shape):
    rng = np.random.default_rng(0)
    np.savez("game.npz", A=rng.normal(size=shape), b=rng.normal(size=shape[0]), c=rng.normal(size=shape[1]))
    job = make_job(algorithm, "bilinear[data=game.npz]", rounds=2)
    assert trace_program(job, measure_phase_costs(job), ()).looped_operation_count >= 4 * shape[0] * shape[1]
    assert_same_points(simulate_job(job, "fused")[0], simulate_job(job)[0])


def test_averages_stored_or_reordered_batch():
    class StoredBatchAlgorithm(sb.Algorithm):
        def init(self, game):
            return game.start, game.sample(3)

        def step(self, game, state):
            (z, old), new = state, game.sample(3)
            reversed_batch = sb.Sample(new.normal.flip(0) * 2, new.uniform)
            z = z - 0.1 * (game.gradient(z, old) + game.gradient(z, reversed_batch))
            z = game.project(z - 0.1 * game.gradient(z - game.gradient(z, new), new))
            return (z, new), z

        def sync(self, game, state):
            return game.mean(state[0]), state[1]

    job = make_job(StoredBatchAlgorithm())
    assert_same_points(simulate_job(job, "fused")[0], simulate_job(job)[0])


@pytest.mark.slow
def test_sweep_shares_kernel_and_matches_single_cells(run):
    algorithms = [f"local-segda[lr={lr}]" for lr in (0.01, 0.1, 0.3)]
    sweep = run(algorithms=algorithms, seeds=9, jobs=2)
    assert [cell.record.execution.place for cell in sweep.cells] == [(0, 3), (1, 3), (2, 3)]
    for algorithm, cell in zip(algorithms, sweep.cells, strict=True):
        for engine in ("fused", "eager"):
            single = run(algorithms=algorithm, seeds=9, jobs=1, engine=engine, out=engine).curves
            np.testing.assert_allclose(cell.curves.duality_gap, single.duality_gap, rtol=1e-13)


@pytest.mark.parametrize("style", ["branch", "derived"])
def test_untraceable_options_compile_separate_kernels(style, run):
    @sb.register_algorithm("untraceable-option")
    class UntraceableOptionAlgorithm(LocalSGDA):
        if style == "derived":

            def __post_init__(self):
                object.__setattr__(self, "rate", self.lr)

        def step(self, game, state):
            rate = self.rate if style == "derived" else max(self.lr, 0.0)
            z = game.project(state.z - rate * game.gradient(state.z))
            return IterateState(z), z

    results = run(algorithms=[f"{name}[lr={lr}]" for name in ("untraceable-option", "local-sgda") for lr in (0.1, 0.2)])
    assert {cell.record.execution.engine for cell in results.cells} == {"fused"}
    np.testing.assert_allclose(*get_final_rows(results).duality_gap.to_numpy().reshape(2, -1), rtol=1e-13)


def decay_rate_in_place(self, game):
    lr = self.lr
    lr /= (1 + game.round).sqrt()
    return lr


def suppress_trace_error(self, game):
    try:
        return self.lr * (0.1 if game.round == 2 else 1)
    except Exception:
        return self.lr


@pytest.mark.parametrize(
    "compute_rate",
    [
        decay_rate_in_place,
        suppress_trace_error,
        lambda self, game: self.lr * (torch.where(game.round >= 5, 0.1, 1.0) if isinstance(self.lr, float) else 1),
        lambda self, game: self.lr * 2 ** -(game.round.long() % 2),
    ],
)
def test_untraceable_python_matches_eager(compute_rate, run):
    def step(self, game, state):
        z = game.project(state.z - (compute_rate(self, game) + compute_rate(self, game)) * game.gradient(state.z))
        return IterateState(z), z

    algorithm = sb.register_algorithm("untraceable")(type("UntraceableSGDA", (LocalSGDA,), {"step": step}))
    auto, eager = (run(algorithms=algorithm, steps=30, engine=name, out=name).curves for name in ("auto", "eager"))
    np.testing.assert_allclose(auto.duality_gap, eager.duality_gap, rtol=1e-10)


@pytest.mark.slow
def test_incorrect_kernel_falls_back_to_batched(run, monkeypatch):
    expected = run(algorithms=["local-adam", "local-adam[lr=0.1]"], out="expected")
    monkeypatch.setitem(lowering.ELEMENTWISE, "sqrt", lambda x: x.apply_op("sqrt") * 1.000001)
    results = run(algorithms=["local-adam", "local-adam[lr=0.1]"])
    execution = results.cells[1].record.execution
    assert (execution.engine, execution.engine_reason) == ("batched", "its kernel disagreed with the eager engine")
    np.testing.assert_allclose(results.curves.duality_gap, expected.curves.duality_gap, rtol=1e-12)
    with pytest.raises(sb.CellsFailed, match="the fused engine cannot run it: its kernel disagreed"):
        run(algorithms="local-adam", engine="fused", out="requested")


@pytest.mark.parametrize(
    ("task", "reason"),
    [
        ("wgan[width=4]", "it computes in torch.float32"),
        ("bilinear[n=400]", "a step reads over 100,000 numbers"),
        ("bilinear[n=80,noise=finite-sum,components=8]", "it takes over 20,000 operations"),
        ("bilinear[n=200]", "the fused engine would take longer"),
    ],
)
@pytest.mark.slow
def test_large_job_falls_back_to_batched(task, reason, run):
    execution = run(algorithms="local-sgda", tasks=task).cells[0].record.execution
    assert (execution.engine, execution.engine_reason) == ("batched", reason)


@pytest.mark.slow
def test_ctrl_c_interrupts_long_run():
    command = "run -a local-adaseg -t bilinear --steps 1000000000000 --local-steps 1000000000 --no-mlflow"
    with subprocess.Popen([sys.executable, "-m", "saddlebench", *command.split()], stderr=subprocess.PIPE) as process:
        try:
            assert process.stderr.readline().startswith(b"Cells")
            threading.Timer(2, os.kill, (process.pid, signal.SIGINT)).start()
            assert process.wait(timeout=60) == 130
        finally:
            process.kill()


def test_tasks_that_differ_in_a_constant_share_a_program_but_not_their_results():
    jobs = [make_job("local-sgda", f"bilinear[n=3,sigma={sigma}]") for sigma in (0.3, 0.7)]
    first, second = (trace_program(job, measure_phase_costs(job), ("lr",)) for job in jobs)
    assert first == second
    for job in jobs:
        assert_same_points(simulate_job(job, "fused")[0], simulate_job(job)[0])
