"""Attacks and robust aggregators, against numpy implementations."""

from dataclasses import replace
from itertools import product
from typing import get_args

import numpy as np
import pytest
import scipy.optimize
import scipy.stats
import torch
from engine_helpers import assert_same_points, get_final_rows, make_job, simulate_job
from numpy_references import NoisyGame, create_stream, project_to_box

import saddlebench as sb
from saddlebench.engines.byzantine import aggregate_messages, corrupt_messages
from saddlebench.schema.cell_spec import Aggregation, Attack


def simulate_attacked_sgda(job, seed, attack, aggregator):
    """Two of ten workers attack. Robust aggregators use buckets of two."""
    game, z = NoisyGame(job, seed), np.zeros(6)
    noise, shuffling = create_stream(seed, 10), create_stream(seed, 11)
    for _ in range(job.rounds):
        messages = np.array([project_to_box(z - 0.1 * game.call_oracle(worker, z)) for worker in range(10)])
        honest = messages[:8]
        messages[8:] = {
            "sign-flip": -messages[8:],
            "gaussian": 10 * noise.standard_normal((2, 6)),
            "ipm": -0.1 * honest.mean(0),
            "alie": honest.mean(0) - max(1, scipy.stats.norm.ppf(4 / 8)) * honest.std(0, ddof=1),
        }[attack]
        buckets = messages[shuffling.random(10).argsort()].reshape(2, 5, 6).mean(0)
        z = messages.mean(0) if aggregator == "mean" else np.median(buckets, axis=0)
    return project_to_box(z)


@pytest.mark.parametrize("engine", ["eager", "batched", "fused"])
@pytest.mark.parametrize(("attack", "aggregator"), list(product(get_args(Attack), ["mean", "median"])))
def test_attack_matches_reference_trajectory(attack, aggregator, engine):
    rule = Aggregation(aggregator=aggregator, bucket_size=1 if aggregator == "mean" else 2, byzantine=2, attack=attack)
    job = make_job("local-sgda[lr=0.1]", "bilinear[n=3,sigma=0.5,heterogeneity=0.3]", workers=10, local_steps=1)
    job = replace(job, aggregation=rule)
    expected = simulate_attacked_sgda(job, 5, attack, aggregator)
    assert_same_points(simulate_job(job, engine, seed=5)[0], {"last": expected})


@pytest.mark.parametrize("aggregator", ["median", "trimmed-mean", "geometric-median"])
@pytest.mark.parametrize(
    ("algorithm", "workers", "bucket_size", "attack"),
    [("local-adaseg", 7, 1, "alie"), ("mb-segda", 11, 2, "gaussian"), ("sagda", 13, 3, "ipm"), ("sagda", 1, 1, None)],
)
def test_fused_aggregator_matches_eager(aggregator, algorithm, workers, bucket_size, attack):
    rule = Aggregation(aggregator=aggregator, bucket_size=bucket_size, byzantine=2 * bool(attack), attack=attack)
    job = replace(make_job(algorithm, "quadratic[n=2,heterogeneity=0.5]", workers=workers), aggregation=rule)
    assert_same_points(simulate_job(job, "fused", beside=range(5, 10))[0], simulate_job(job)[0])


@pytest.mark.parametrize("aggregator", ["median", "geometric-median"])
def test_fused_aggregator_orders_nan_as_eager_does(aggregator):
    class RootSGDA(sb.Algorithm):
        def init(self, game):
            return game.start

        def step(self, game, z):
            return z, z

        def sync(self, game, z):
            return game.mean((game.uniform(len(z)) - 0.3).sqrt())

    job = make_job("local-sgda", "bilinear[n=10]", workers=5, local_steps=1)
    job = replace(job, algorithm=RootSGDA(), aggregation=Aggregation(aggregator=aggregator))
    actual, expected = (simulate_job(job, engine)[0]["last"] for engine in ("fused", "eager"))
    assert np.isnan(expected).any()
    assert np.isfinite(expected).any() == (aggregator == "median")
    np.testing.assert_allclose(actual, expected)


def test_alie_shifts_by_the_papers_quantile():
    messages = torch.from_numpy(np.random.default_rng(0).normal(size=(50, 3)))
    actual = corrupt_messages(messages, Aggregation(byzantine=24, attack="alie"), None)[-1]
    # Baruch et al. (2019) give z = 1.43 for 24 of 50 workers.
    shifts = (messages[:26].mean(0) - actual) / messages[:26].std(0)
    assert shifts.tolist() == pytest.approx([1.43] * 3, abs=0.005)


def test_trimmed_mean_and_geometric_median_match_scipy():
    messages = np.random.default_rng(0).normal(size=(10, 4))
    trimmed, geometric = (
        aggregate_messages(torch.from_numpy(messages), Aggregation(aggregator=name, byzantine=2), None)
        for name in ("trimmed-mean", "geometric-median")
    )
    np.testing.assert_allclose(trimmed, scipy.stats.trim_mean(messages, 0.2))
    optimum = scipy.optimize.minimize(lambda center: np.linalg.norm(messages - center, axis=1).sum(), np.zeros(4))
    np.testing.assert_allclose(geometric, optimum.x, atol=0.01)


@pytest.mark.parametrize("aggregator", ["mean", "median", "trimmed-mean", "geometric-median"])
@pytest.mark.parametrize("algorithm", ["local-segda", "mb-ump", "sagda"])
def test_only_robust_aggregators_reproduce_the_fault_free_run(algorithm, aggregator, run):
    request = {"algorithms": algorithm, "tasks": "bilinear[n=3,sigma=0]", "engine": "eager", "seeds": 1}
    expected = run(**request, workers=3).curves.duality_gap
    actual = run(**request, workers=4, byzantine=1, attack="gaussian", aggregator=aggregator).curves.duality_gap
    assert np.allclose(actual, expected, rtol=1e-9) == (aggregator != "mean")


def test_time_average_counts_only_honest_workers(run):
    request = {"algorithms": "local-sgda[lr=0.01]", "tasks": "nc-pl[n=2,heterogeneity=1]", "steps": 3, "seeds": 1}
    expected, actual = run(**request, workers=3), run(**request, workers=4, byzantine=1)
    expected, actual = (get_final_rows(results, "tail") for results in (expected, actual))
    columns = ["mean_stationarity", "stationarity"]
    np.testing.assert_allclose(actual[columns], expected[columns], rtol=1e-10)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"byzantine": 2}, "no honest majority"),
        ({"attack": "ipm"}, "needs the number of byzantine"),
        ({"byzantine": 1, "aggregator": "median", "bucket_size": 2}, "half of the buckets"),
        ({"bucket_size": 2}, "needs a robust aggregator"),
        ({"byzantine": 1, "topology": "ring"}, "need a server"),
        ({"byzantine": 1, "attack": "flip"}, "sign-flip"),
    ],
)
def test_rejects_impossible_attack_before_running(settings, message, run, tmp_path):
    with pytest.raises(sb.InputError, match=message):
        run(algorithms="local-sgda", **settings)
    assert not (tmp_path / "out").exists()
