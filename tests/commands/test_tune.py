import json
from pathlib import Path

import numpy as np
import pytest
import torch

import saddlebench as sb
from saddlebench.algorithms.local_sgda import LocalSGDA
from saddlebench.backends import batch_runner
from saddlebench.tasks.gaussian_wgan import GaussianWGAN
from saddlebench.tasks.vision.datasets import load_train_test_split


@pytest.fixture
def executed_batches(monkeypatch):
    """The work that is really done, as (method, seeds, cells)."""
    done, execute = [], batch_runner.execute_batch

    def record_batch(work, *rest):
        done.append((work.cells[0].specification.algorithm.name, work.seeds, len(work.cells)))
        return execute(work, *rest)

    monkeypatch.setattr(batch_runner, "execute_batch", record_batch)
    return done


def test_every_method_gets_equal_trials_and_is_scored_on_other_seeds(run, executed_batches):
    results = run(algorithms=["local-sgda", "local-adaseg"], tune=True, trials=16, tuning_seeds=8, controls=False)
    assert {seeds.start for _, seeds, _ in executed_batches[:-2]} == {10**9}
    assert executed_batches[-2:] == [("local-sgda", range(2), 1), ("local-adaseg", range(2), 1)]
    assert results.trials().groupby("algorithm").size().tolist() == [16, 16]
    trials = results.trials().query("algorithm == 'local-sgda'")
    assert set(trials.trial_seeds) == {1, 2, 4, 8}
    (best,) = trials[trials.chosen].itertuples()
    assert (best.trial_seeds, best.mean) == (8, trials["mean"][trials.trial_seeds == 8].min())
    (tuned,) = results.leaderboard().query("algorithm == 'local-sgda'").itertuples()
    by_hand = run(algorithms=f"local-sgda[{tuned.tuned}]", point=tuned.point).leaderboard()
    assert (tuned.point, tuned.mean) == (best.point, by_hand["mean"][0])


def test_default_is_a_finalist(run):
    default = run(algorithms="local-sgda").curves.lr[0]
    first = run(algorithms="local-sgda", tune=True, trials=16, tuning_seeds=8).trials().iloc[0]
    assert (first.lr, first.lr_y, first.trial_seeds) == (default, default, 8)


@pytest.mark.parametrize(("point", "expected"), [(None, "last"), ("average", "average")])
def test_tuning_selects_the_iterate_unless_it_is_fixed(point, expected, run):
    request = {"tasks": "quadratic[n=2,sigma=0]", "steps": 300, "tune": True, "tuning_seeds": 2, "point": point}
    assert run(algorithms="local-sgda[lr=0.1]", **request).leaderboard().point[0] == expected


def test_networks_tune_on_validation_images(run, monkeypatch):
    holdouts, execute = [], batch_runner.execute_batch
    monkeypatch.setattr(
        batch_runner,
        "execute_batch",
        lambda batch, *rest: holdouts.append(batch.job.task.holdout) or execute(batch, *rest),
    )
    run(algorithms="local-sgda", tasks="fair-classification[width=4]", tune=True, trials=1, tuning_seeds=1, jobs=1)
    assert holdouts == ["validation", "test"]
    (training, test), (reduced, validation) = (load_train_test_split("digits", name) for name in ("test", "validation"))
    assert len(reduced.labels) + len(validation.labels) == len(training.labels)
    assert not (validation.raw_pixels[:, None] == test.raw_pixels).all(-1).any()


def test_defaults_and_ranges_scale_with_the_task(run):
    gaps = []
    for factor in (1, 1000):
        np.savez("game.npz", A=factor * np.array([[1, 2.0], [-1, 1]]), b=[factor, 0.0], c=[0.0, factor / 2])
        request = {"algorithms": "local-segda", "tasks": "bilinear[data=game.npz,sigma=0]", "seeds": 1}
        rows = [run(**request), run(**request, tune=True, trials=8, tuning_seeds=1)]
        gaps.append([results.leaderboard().duality_gap[0] / factor for results in rows])
    assert gaps[0] == pytest.approx(gaps[1], rel=1e-6, abs=1e-12)


@pytest.mark.parametrize("algorithm", ["local-sgda[lr=1]", LocalSGDA(lr=1.0)])
def test_value_equal_to_the_default_multiple_is_not_scaled(algorithm, run):
    curves = run(algorithms=[algorithm, LocalSGDA()], controls=False).curves.groupby("algorithm_label").lr.first()
    assert curves["local-sgda[lr=1]"] == 1 != curves["local-sgda"]


@pytest.mark.slow
def test_adding_method_or_seeds_reuses_tuning(run, executed_batches):
    run(algorithms="local-sgda")
    run(algorithms="local-sgda", tune=True, trials=8)
    executed_batches.clear()
    run(algorithms=["local-sgda", "mb-ump"], tune=True, trials=8, controls=False)
    assert {name for name, _, _ in executed_batches} == {"mb-ump"}
    executed_batches.clear()
    run(algorithms="local-sgda", tune=True, trials=8, seeds=3)
    assert executed_batches == [("local-sgda", range(3), 1)]
    tables = [(table.setting.track, len(table.cells)) for table in sb.load("out").boards]
    assert tables == [("defaults", 1), ("tuned", 2), ("tuned", 1)]


def test_fixed_option_is_not_tuned(run):
    board = run(algorithms=["local-sgda", "local-sgda[lr=0.05]"], tune=True, trials=4, controls=False).leaderboard()
    assert dict(zip(board.algorithm_label, board.tuned != "", strict=True)) == {
        "local-sgda": True,
        "local-sgda[lr=0.05]": False,
    }


def test_joint_search_avoids_diverged_trials(run):
    @sb.register_algorithm("cliff")
    class DivergesAboveThreshold(LocalSGDA):
        shift: float = sb.tuned(0.0, low=-1, high=1)
        repeats: int = sb.tuned(1, low=1, high=4)

        def step(self, game, state):
            state, z = super().step(game, state)
            return state, torch.where(game.step + self.shift > 11, torch.nan, z)

    trials = run(algorithms=DivergesAboveThreshold, tune=True, trials=24, tuning_seeds=1).trials()
    assert (trials.diverged > 0).tolist() == (trials["shift"] > 0).tolist()
    assert trials.diverged.any()
    assert trials[trials.chosen].diverged.tolist() == [0]
    assert all(repeats == round(repeats) >= 1 for repeats in trials.repeats)


@pytest.mark.parametrize(("ratio", "expected_range"), [(100, (0.03, 3000)), (1, (0.03, 30)), (0.1, (0.003, 30))])
def test_timescale_ratio_sets_the_range_and_grid_of_lr_y_but_not_its_default(ratio, expected_range, run):
    sb.register_task("mine")(type("Mine", (GaussianWGAN,), {"timescale_ratio": ratio}))
    results = run(algorithms="local-sgda", tasks="mine", tune=True, trials=16, tuning_seeds=1, controls=False)
    tuning = results.cells[0].record.tuning
    assert tuning.ranges["lr_y"] == pytest.approx(expected_range)
    ratios = [trial.options["lr_y"] / trial.options["lr"] for trial in tuning.trials[:6]]
    assert ratios == pytest.approx([1] + [ratio] * 5, rel=1e-3)


@pytest.mark.parametrize("ratio", [0, -1, float("inf"), float("nan")])
def test_invalid_timescale_ratio_is_rejected(ratio, run):
    sb.register_task("invalid")(type("Invalid", (GaussianWGAN,), {"timescale_ratio": ratio}))
    with pytest.raises(sb.InputError, match=f"timescale_ratio={ratio} must be positive"):
        run(algorithms="local-sgda", tasks="invalid", tune=True, controls=False)


def test_changed_range_is_tuned_again(run, executed_batches):
    for high in (1e-3, 1.0):
        executed_batches.clear()
        sb.register_algorithm("mine")(type("Mine", (LocalSGDA,), {"lr": sb.tuned(1e-4, low=1e-4, high=high)}))
        run(algorithms="mine", tune=True, trials=4, tuning_seeds=1)
        assert executed_batches[0][1].start == 10**9


@pytest.mark.slow
@pytest.mark.parametrize(("low", "high"), [(1e-6, 1e-5), (30, 100)])
def test_best_value_at_edge_extends_the_search(low, high, run):
    sb.register_algorithm("narrow")(type("Narrow", (LocalSGDA,), {"lr": sb.tuned(low, low=low, high=high)}))
    request = {"tasks": "quadratic[n=3]", "steps": 300, "seeds": 8, "tune": True, "controls": False}
    scores = run(algorithms=["narrow", "local-sgda"], **request).leaderboard()["mean"]
    assert scores.max() < 1.5 * scores.min()


def test_search_stays_where_a_plugin_accepts_its_options(run):
    @sb.register_algorithm("bounded")
    class BoundedSGDA(LocalSGDA):
        lr: float = sb.tuned(1e-4, low=1e-5, high=1e-3)

        def init(self, game):
            if self.lr > 1e-3:
                raise ValueError("lr is too large")
            return super().init(game)

    results = run(algorithms=BoundedSGDA, tune=True, trials=16, tuning_seeds=1, engine="eager")
    assert results.trials().lr.max() == results.curves.lr[0] == 1e-3
    assert "at the edge of the search, with lr=0.001" in results.cells[0].record.tuning.warning


def test_sweep_is_one_mlflow_run_with_table_of_trials(run):
    from mlflow import MlflowClient

    client = MlflowClient(run(algorithms="local-sgda", tune=True, trials=5, mlflow=True).mlflow_uri)
    runs = client.search_runs([client.get_experiment_by_name("saddlebench").experiment_id])
    (sweep,) = (actual for actual in runs if actual.info.run_name.startswith("tuning"))
    table = json.loads(Path(client.download_artifacts(sweep.info.run_id, "trials.json", ".")).read_text())
    assert (len(runs), table["columns"], len(table["data"])) == (
        3,
        ["lr", "lr_y", "mean", "diverged", "trial_seeds", "point", "chosen"],
        5,
    )


def test_dry_run_lists_cells_and_writes_nothing(run, cli, executed_batches):
    command = "run -a local-sgda -a mb-ump -t bilinear[n=3] --seeds 2 --steps 12 --local-steps 3"
    command += " --out out --dry-run"
    assert "Cells: 2 to run, 0 reused; tunings: 2 to run" in cli(f"{command} --tune").stdout
    assert not executed_batches
    assert not Path("out").exists()
    run(algorithms="mb-ump")
    assert "Cells: 1 to run, 1 reused" in cli(command).stdout
    short, long = (sb.estimate(algorithms="mb-ump", tasks="bilinear", rounds=r).seconds.sum() for r in (10**5, 10**6))
    assert long / short == pytest.approx(10, rel=0.1)


def test_estimate_of_sweep_counts_recording_of_each_cell():
    sweep = {"algorithms": [f"local-sgda[lr={n / 100}]" for n in range(1, 31)], "tasks": "bilinear[n=3]"}
    tracked, stored = (sb.estimate(**sweep, rounds=2, mlflow=flag).seconds for flag in (True, False))
    assert (tracked > 2 * stored).all()


@pytest.mark.parametrize(
    ("method", "more"), [("local-adam", {}), ("sagda", {"participation": 0.5}), ("proxskip-vip", {})]
)
def test_batched_trials_share_one_trace_and_score_as_they_do_alone(method, more, run, executed_batches):
    request = {"algorithms": method, "tune": True, "trials": 5, "tuning_seeds": 3, **more}
    together = run(**request, engine="batched").trials()
    assert max(cells for *_, cells in executed_batches) > 1
    assert list(together["mean"]) == pytest.approx(list(run(**request, engine="eager", out="alone").trials()["mean"]))


def test_short_trials_run_share_of_rounds(run):
    short = run(algorithms="local-sgda", tune=True, trials=2, tuning_seeds=2, trial_share=0.5)
    assert "2 trials of 50% length" in short.boards[0].title
    lr, mean, point = short.trials().loc[0, ["lr", "mean", "point"]]
    by_hand = run(algorithms=f"local-sgda[lr={lr}]", steps=6, first_seed=10**9, point=point)
    assert by_hand.leaderboard()["mean"][0] == pytest.approx(mean)


def test_integer_option_is_not_extended_beyond_the_budget(run):
    @sb.register_algorithm("batched")
    class BatchedSGDA(LocalSGDA):
        batch: int | None = sb.tuned(None, low=1, high=8)

        def direction(self, game, state):
            return game.gradient(state.z, batch=self.batch or 1)

    budget = {"steps": None, "local_steps": None, "rounds": 3, "calls": 8}
    request = {"tasks": "quadratic[n=2,sigma=50]", "tune": True, "trials": 12, "tuning_seeds": 1, "engine": "eager"}
    batches = run(algorithms=BatchedSGDA(lr=0.5), **request, **budget).trials().batch.dropna()
    assert batches.max() == 8


@pytest.mark.parametrize(("best", "expected"), [(1, ""), (2, "with g0=28")])
def test_default_of_a_secondary_option_is_not_an_edge(best, expected, run):
    tuning = run(algorithms="local-adaseg", tune=True, trials=3, tuning_seeds=1).cells[0].record.tuning
    options = [{"d": 1.0, "g0": 10.0}, {"d": 2.0, "g0": 10.0}, {"d": 3.0, "g0": 28.0}, {"d": 4.0, "g0": 10.0}]
    trials = [tuning.trials[0].model_copy(update={"options": each}) for each in options]
    warning = tuning.model_copy(update={"trials": trials, "best": best}).warning
    assert warning.removeprefix("the best trial lies at the edge of the search, ") == expected


@pytest.mark.slow
def test_flat_optimum_is_not_chosen_at_the_limit_of_stability():
    request = {"algorithms": "scaffold-s", "tasks": "quadratic[noise=finite-sum]", "rounds": 100, "calls": 100}
    results = sb.run(**request, tune=True, seeds=128, first_seed=5000, out="out", mlflow=False, progress=False)
    assert results.leaderboard().diverged.sum() <= 1  # The finalist with the best mean diverges on 8 seeds.
    assert results.trials().chosen.tolist() == [False] * 128 + [True]


def test_small_budget_backs_off_from_a_more_distant_divergence(run):
    @sb.register_algorithm("unstable-sgda")
    class UnstableSGDA(LocalSGDA):
        lr: float = sb.tuned(0.5, low=0.1, high=100)

    request = {"tasks": "quadratic[n=2]", "steps": 60, "tune": True, "trials": 4, "tuning_seeds": 1}
    trials = run(algorithms=UnstableSGDA, **request).trials()
    assert len(trials) == 5
    leader = trials.lr[trials["mean"][:4].idxmin()]
    assert trials.lr[trials.diverged > 0].min() > 2 * leader
    assert trials.lr[4] == pytest.approx(leader / 1.5, rel=1e-3)
