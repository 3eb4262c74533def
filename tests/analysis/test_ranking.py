import math

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from simulation import DISTRIBUTIONS, measure_coverage, measure_false_separation
from synthetic_results import make_cell, make_results

import saddlebench as sb
from saddlebench.analysis.ranks import compute_ranks
from saddlebench.analysis.scores import SeedScores
from saddlebench.analysis.statistics import LogRatioEstimate, compute_mean_intervals
from saddlebench.report.leaderboard_tables import build_ranking_table

rng = np.random.default_rng(0)
INSTANCES = rng.lognormal(0, 1, 20)


def generate_noisy_scores(factor, spread=0.02, seed=0):
    return INSTANCES * factor * np.random.default_rng([seed, round(1000 * factor)]).lognormal(0, spread, 20)


def get_ranks(results):
    return dict(results.leaderboard()[["algorithm_label", "rank"]].to_numpy())


@pytest.mark.parametrize("seeds", [3, 10, 32])
def test_bootstrap_intervals_cover_the_mean(seeds):
    low, high = compute_mean_intervals(np.random.default_rng(seeds).gamma(6, 1 / 6, (600, seeds)))
    assert 0.92 <= np.mean((low <= 1) & (high >= 1)) <= 0.975


def test_pairing_separates_methods_whose_intervals_overlap():
    board = make_results(
        a=generate_noisy_scores(1), b=generate_noisy_scores(1.1), c=generate_noisy_scores(1.101)
    ).leaderboard()
    assert board["rank"].tolist() == [1, 2, 2]
    assert board["high"][0] > board["low"][1]


def test_cells_with_different_noise_are_unpaired():
    assert get_ranks(
        sb.Results(
            [make_cell("a", generate_noisy_scores(1)), make_cell("b", generate_noisy_scores(1.1), noise="other")]
        )
    ) == {"a": 1, "b": 1}


def test_contrast_is_scipys_paired_t_test_on_logarithms():
    mine, other = generate_noisy_scores(1, 0.3), generate_noisy_scores(1.1, 0.3)
    contrast = LogRatioEstimate.from_scores(
        SeedScores.from_cell(make_cell("a", mine)), SeedScores.from_cell(make_cell("b", other))
    )
    expected = scipy.stats.ttest_rel(np.log(mine), np.log(other))
    assert contrast.compute_interval(0.9) == pytest.approx(np.exp(expected.confidence_interval(0.9)))


@pytest.mark.parametrize(
    ("distribution", "seeds"),
    [("lognormal", 5), ("log-t, 3 degrees", 5), ("lognormal", 32), ("Pareto, index 1", 32), ("log-t, 3 degrees", 32)],
)
def test_intervals_cover_the_geometric_mean_under_heavy_tails(distribution, seeds):
    assert measure_coverage(distribution, seeds, repetitions=4000) >= 0.94


def test_intervals_stay_in_the_metrics_range():
    accuracy = make_cell("a", [1, 1, 0.6], lower_is_better=False, bounds=(0, 1), task="classifier")
    rows = sb.Results([accuracy, make_cell("a", [1, 400, 20], task="gan")]).leaderboard()
    assert (rows["high"][0], rows["mean"][0]) == (1, pytest.approx(2.6 / 3))
    assert (rows["low"] >= 0).all()


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_identical_methods_are_rarely_separated(distribution):
    assert measure_false_separation(distribution, method_count=8, seed_count=32, repetitions=400) <= 0.05


def test_noisy_method_does_not_merge_two_separated_ones():
    erratic = generate_noisy_scores(1.1) * np.tile([2, 0.5], 10)
    ranks = get_ranks(make_results(a=generate_noisy_scores(1), b=erratic, c=generate_noisy_scores(1.2)))
    assert ranks == {"a": 1, "b": 1, "c": 2}


def test_erratic_method_below_a_separated_one_shows_a_range_and_is_not_bold():
    erratic = generate_noisy_scores(1.5) * np.tile([20, 0.05], 10)
    results = make_results(a=generate_noisy_scores(1), b=generate_noisy_scores(1.2), erratic=erratic)
    assert [row[0].text for row in build_ranking_table(results.boards[0]).rows] == ["1", "2", "1 to 2"]
    sb.write_report(results, "report", "csv")
    assert pd.read_csv("report/summary.csv").filter(like="best").squeeze().tolist() == [True, False, False]


def test_results_from_another_processor_are_unpaired():
    cells = [
        make_cell(name, generate_noisy_scores(factor), provenance={"cpu": name})
        for name, factor in {"a": 1, "b": 1.1}.items()
    ]
    (row,) = sb.Results(cells).compare("a", "b").itertuples()
    assert (row.paired, row.outcome) == (False, "tie")


def test_table_with_too_few_seeds_shows_no_ranks():
    table = build_ranking_table(make_results(a=[1, 3], b=[2, 5]).boards[0])
    assert [row[0].text for row in table.rows] == ["-", "-"]
    assert "No ranks: too few seeds (2) to separate any two methods." in table.notes


@pytest.mark.parametrize(("a", "b"), [(INSTANCES, INSTANCES * (1 + 1e-15)), ([1e-16] * 20, [0] * 20), ([1], [9])])
def test_rounding_and_single_seed_separate_nothing(a, b):
    assert get_ranks(make_results(a=a, b=b)) == {"a": 1, "b": 1}


@pytest.mark.parametrize("failure", [math.nan, 6e40])
def test_diverged_seed_counts_at_ten_times_the_initial_error(failure):
    results = make_results(once=[failure] + [0.01] * 19, slow=[1.0] * 20, always=[failure] * 20)
    rows = results.leaderboard()
    assert rows[["algorithm", "rank", "diverged"]].to_numpy().tolist() == [
        ["once", 1, 1],
        ["slow", 2, 0],
        ["always", 3, 20],
    ]
    assert rows["mean"].tolist() == pytest.approx([0.01 * 1e5 ** (1 / 20), 1, 1000])
    assert results.curves.query("point == 'last'").diverged.sum() == 21


def test_scores_of_either_sign_rank_in_metrics_direction():
    cells = [make_cell(name, INSTANCES - shift, lower_is_better=False) for name, shift in (("low", 3), ("high", 1))]
    assert get_ranks(sb.Results(cells)) == {"high": 1, "low": 2}


@given(st.lists(st.tuples(st.floats(0.5, 2), st.sampled_from([0.01, 0.2, 1])), min_size=3, max_size=6))
@pytest.mark.slow
def test_adding_method_reorders_no_others(methods):
    scores = {f"m{i}": generate_noisy_scores(*method, seed=i) for i, method in enumerate(methods)}
    whole = make_results(**scores).leaderboard().query("algorithm != 'm0'")
    del scores["m0"]
    before = make_results(**scores).leaderboard()
    columns = ["algorithm", "mean", "low", "high"]
    assert whole[columns].to_numpy().tolist() == before[columns].to_numpy().tolist()
    assert (whole["rank"].to_numpy() >= before["rank"].to_numpy()).all()


def test_target_is_reached_where_mean_stays_below_it():
    board = make_results(dips=[[0.5, 3, 1, 0.5], [0.5, 3, 1, 0.1]], leaves=[[0.5, 0.5, 0.5, 2]] * 2).leaderboard()
    costs = board.set_index("algorithm")[["rounds_to_target", "oracle_calls_to_target", "bytes_sent_to_target"]]
    assert costs.loc["dips"].tolist() == [3, 30, 3000]
    assert costs.loc["leaves"].isna().all()


def test_two_equal_differences_of_a_discrete_score_separate_nothing():
    losses = np.array([[0.38, 0.43], [0.381, 0.431]])
    assert compute_ranks(losses, [0, 0]) == [1, 1]
    assert compute_ranks(np.tile(losses, 5), [0, 0]) == [1, 2]
