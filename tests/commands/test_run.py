import math
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from engine_helpers import ENGINES, EXAMPLE_PLUGIN, get_final_rows

import saddlebench as sb
from saddlebench.algorithms.local_sgda import LocalSGDA
from saddlebench.algorithms.periodic_averaging import IterateState
from saddlebench.backends import local
from saddlebench.planning import batching


def sort_curves(results):
    curves = results.curves.sort_values(["task", "algorithm", "seed", "step", "point"], ignore_index=True)
    return curves.sort_index(axis="columns")


def test_curves_have_documented_columns_and_rows(run):
    curves = run(algorithms=["local-sgda[lr=0.01]", "mb-ump"], tasks="bilinear[sigma=0.5]", workers=[1, 2]).curves
    promised = "task algorithm workers local_steps seed step rounds oracle_calls bytes_sent point"
    assert {*promised.split(), "duality_gap", "kkt_residual", "sigma", "lr"} <= set(curves)
    assert set(curves.algorithm) == {"local-sgda", "mb-ump"}
    assert set(curves.algorithm_label) == {"local-sgda[lr=0.01]", "mb-ump"}
    assert set(zip(curves.task, curves.sigma, strict=True)) == {("bilinear", 0.5)}
    assert set(curves.step) == {0, 3, 6, 9, 12}
    assert len(curves) == len(curves.drop_duplicates(["algorithm", "workers", "seed", "step", "point"])) == 120


def test_option_never_overwrites_another_column(run):
    @sb.register_algorithm("clashing")
    class ColumnNameCollision(LocalSGDA):
        sigma: float = 7.0
        rounds: int = 9

    row = get_final_rows(run(algorithms=ColumnNameCollision)).iloc[0]
    assert (row.task_sigma, row.algorithm_sigma, row.rounds, row.algorithm_rounds) == (0.1, 7, 4, 9)


@pytest.mark.slow
def test_results_depend_on_neither_jobs_nor_order(run):
    offset = 0.01

    @sb.register_algorithm("from-a-closure")
    class ClosureAlgorithm(LocalSGDA):
        def init(self, game):
            return IterateState(game.start + offset)

    algorithms = ["local-adaseg", "mb-asmp", "my-extragradient", ClosureAlgorithm]
    tasks = ["bilinear", "wgan[width=8,split=heterogeneous]"]
    serial = run(algorithms=algorithms, tasks=tasks, plugins=EXAMPLE_PLUGIN, jobs=1)
    parallel = run(algorithms=algorithms[::-1], tasks=tasks[::-1], plugins=EXAMPLE_PLUGIN, jobs=2, out="parallel")
    assert sort_curves(serial).equals(sort_curves(parallel))


@pytest.mark.slow
def test_many_fused_batches_share_one_process_pool_and_give_the_same_results(run, monkeypatch):
    request = {"algorithms": "local-sgda", "tasks": "bilinear[n=2,sigma=[0.1,0.2,0.3,0.4,0.5,0.6,0.7,0.8,0.9]]"}
    request |= {"tune": True, "trials": 3, "tuning_seeds": 1, "engine": "fused"}
    serial = run(**request, jobs=1)
    create_pool = Mock(wraps=local.create_process_pool)
    monkeypatch.setattr(local, "create_process_pool", create_pool)
    monkeypatch.setattr(local, "_MIN_SECONDS_FOR_POOL", 0)
    monkeypatch.setattr(local, "get_core_count", lambda _: 2)
    parallel = run(**request, out="parallel")
    create_pool.assert_called_once_with(2)
    assert sort_curves(serial).equals(sort_curves(parallel))


@pytest.mark.parametrize("engine", ["batched", "fused"])
def test_seeds_split_into_batches_give_same_curves(engine, run, monkeypatch):
    whole = run(algorithms="local-adaseg", seeds=5)
    monkeypatch.setattr(batching, "MAX_BYTES_PER_BATCH", 15_000)
    split = run(algorithms="local-adaseg", seeds=5, out="split", engine=engine)
    assert split.cells[0].record.execution.seeds_per_batch == 2
    np.testing.assert_allclose(split.curves.duality_gap, whole.curves.duality_gap, rtol=1e-12)


@pytest.mark.parametrize("engine", ENGINES)
def test_diverged_seed_is_recorded_and_ranked_last_while_others_continue(engine, run):
    @sb.register_algorithm("fragile")
    class DivergingSGDA(LocalSGDA):
        def step(self, game, state):
            state, z = super().step(game, state)
            return state, torch.where((game.step == 6) & (game.uniform(shared=True) < 0.5), math.nan, z)

    results = run(algorithms=[DivergingSGDA, "local-sgda", "local-sgda[lr=1e-9]"], seeds=8, engine=engine)
    record = results.cells[0].record
    assert 0 < len(record.divergences) < 8
    assert set(record.divergences.values()) == {"a point was not finite by step 9"}
    fragile, sound = (results.curves.query(f"algorithm_label == '{name}'") for name in ("fragile", "local-sgda"))
    lost = (fragile.seed.isin(record.divergences) & (fragile.step >= 9)).to_numpy()
    assert fragile.diverged.tolist() == fragile.duality_gap.isna().tolist() == lost.tolist()
    np.testing.assert_allclose(fragile.duality_gap[~lost], sound.duality_gap[~lost], rtol=1e-12)
    last = results.leaderboard().iloc[-1]
    assert (last.algorithm, last.diverged) == ("fragile", len(record.divergences))
    assert math.isnan(last.duality_gap)


def test_point_outside_feasible_set_is_never_scored(run):
    @sb.register_algorithm("unprojected")
    class UnprojectedSGDA(LocalSGDA):
        def step(self, game, state):
            z = state.z - game.gradient(state.z)
            return IterateState(z), z

    results = run(algorithms=UnprojectedSGDA)
    assert get_final_rows(results).duality_gap.isna().all()
    assert "left the feasible set" in results.cells[0].record.divergences[0]


def test_network_that_overflows_is_recorded_as_diverged(run):
    results = run(algorithms="local-sgda[lr=1e6]", tasks="wgan[width=4]")
    assert results.leaderboard().diverged.tolist() == [2]


@pytest.mark.parametrize("fails_from", [0, 5])
def test_cell_that_raises_exits_1_with_its_traceback_after_others(fails_from, cli, write):
    write(
        "faulty.py",
        f"""
        import saddlebench as sb
        from saddlebench.algorithms.local_sgda import LocalSGDA

        @sb.register_algorithm("faulty")
        class FailingSGDA(LocalSGDA):
            def step(self, game, state):
                return super().step(game, state) if game.step < {fails_from} else 1 / 0
        """,
    )
    result = cli("run --plugin faulty.py -a faulty -a mb-ump -t bilinear --steps 8 --local-steps 2 --no-mlflow")
    assert result.exit_code == 1
    assert 'faulty.py", line 8' in result.stderr
    assert "ZeroDivisionError" in result.stderr
    assert set(sb.load("results/local").curves.algorithm) == {"mb-ump"}
