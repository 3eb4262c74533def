import math

import numpy as np
import pytest
from synthetic_results import make_cell

import saddlebench as sb
from saddlebench.analysis.aggregate_scores import compute_relative_errors
from saddlebench.report.leaderboard_figures import draw_profile_figure
from saddlebench.report.line_styles import get_line_styles

# The worked example of docs/scoring.md.
EXAMPLE = [
    *(make_cell(method, [gap], "game", target=0.1) for method, gap in {"A": 0.05, "B": 0.2, "C": 0.1}.items()),
    *(make_cell(method, [fid], "gan", target=20) for method, fid in {"A": 160, "B": 10, "C": math.nan}.items()),
]


def test_score_on_worked_example():
    standings = sb.Results(EXAMPLE).standings()
    assert standings.algorithm_label.tolist() == ["B", "A", "C"]
    assert standings.score.tolist() == pytest.approx([1, 2, math.sqrt(15)])
    assert standings[["best", "diverged"]].to_numpy().tolist() == [[1, 0], [1, 0], [0, 1]]


def test_method_that_misses_table_has_no_score_and_changes_no_others():
    standings = sb.Results(
        [*EXAMPLE, make_cell("D", [0.02], "game", target=0.1), make_cell("D", [1], "own")]
    ).standings()
    assert standings.score.tolist() == pytest.approx([1, 2, math.sqrt(15), math.nan], nan_ok=True)


def test_profiles_on_worked_example():
    (axes,) = draw_profile_figure(
        "defaults", compute_relative_errors(sb.Results(EXAMPLE).boards), get_line_styles("ABC")
    ).axes
    assert axes.lines[0].get_xdata() == pytest.approx([1, 2, 4, 16, 24])
    assert [line.get_ydata().tolist() for line in axes.lines] == [
        [0.5, 0.5, 0.5, 1, 1],
        [0.5, 0.5, 1, 1, 1],
        [0, 0.5, 0.5, 0.5, 0.5],
    ]


def test_compare_gives_paired_ratio_and_outcome():
    base, wobble = np.geomspace(1, 100, 8), np.tile([1.1, 1 / 1.1], 4)
    mine = {
        "a": base * wobble / 2,
        "b": base * wobble,
        "c": base * wobble * 3,
        "d": [math.nan, *base[1:] / 9],
    }
    cells = [make_cell("mine[lr=1]", scores, task) for task, scores in mine.items()]
    actual = sb.Results([*cells, *(make_cell("theirs", base, task) for task in "abcde")]).compare("mine", "theirs")
    assert actual.outcome.tolist() == ["win", "tie", "loss", "tie"]
    assert actual.ratio.tolist() == pytest.approx([0.5, 1, 3, (1000 / 9**7) ** (1 / 8)])
    # Student's t with 7 degrees of freedom at 1 - 0.025 / 4 is 3.335.
    assert actual.high[1] == pytest.approx(1.1 ** (3.335 / math.sqrt(7)), rel=1e-4)


def make_suite(errors, seed=0):
    """`errors` maps each task to each method's typical error. Every seed has its own noise of 5%."""
    rng = np.random.default_rng(seed)
    return [
        make_cell(method, error * rng.lognormal(0, 0.05, 20), task)
        for task, by_method in errors.items()
        for method, error in by_method.items()
    ]


def test_task_families_have_equal_weight():
    errors = {"game[n=1]": {"A": 4, "B": 1}, "game[n=2]": {"A": 16, "B": 1}, "gan": {"A": 0.5, "B": 1}}
    standings = sb.Results(make_suite(errors)).standings().set_index("algorithm_label")
    assert standings.score["A"] == pytest.approx(math.sqrt(8 * 0.5), rel=0.03)
    assert standings.bytes_sent.tolist() == [3000, 3000]


def test_order_that_one_family_decides_is_uncertain():
    errors = {task: {"A": 1, "B": 1.5, "C": 9} for task in ("first", "second")}
    errors["third"] = {"A": 1, "B": 1e-9, "C": 9}
    standings = sb.Results(make_suite(errors)).standings().set_index("algorithm_label")
    assert standings[["rank", "worst_rank"]].T.to_dict("list") == {"A": [1, 2], "B": [1, 2], "C": [3, 3]}
    assert standings.score["A"] / standings.score["B"] == pytest.approx((30 / 1.5**2) ** (1 / 3), rel=0.03)


@pytest.mark.slow
def test_score_intervals_cover_the_true_score():
    errors = {"game[n=1]": {"A": 4, "B": 9}, "game[n=2]": {"A": 1, "B": 9}, "gan": {"A": 2, "B": 9}}
    rows = [sb.Results(make_suite(errors, seed)).standings().iloc[0] for seed in range(100)]
    assert 90 <= sum(row.low <= 2 <= row.high for row in rows) <= 99


def test_compare_takes_name_that_run_was_given(run):
    results = run(algorithms=["local-sgda[schedule=constant]", "local-sgda[lr=0.1]"])
    (row,) = results.compare("local-sgda[schedule=constant]", "local-sgda[lr=1e-1]").itertuples()
    assert (row.mine, row.against) == ("local-sgda", "local-sgda[lr=0.1]")


def test_profiles_distinguish_small_errors():
    errors = compute_relative_errors(sb.Results([make_cell("a", [1e-9]), make_cell("b", [1e-6])]).boards)
    assert errors.over_best.tolist() == pytest.approx([1, 1000])


@pytest.mark.parametrize(
    ("mine", "against", "cause"),
    [
        ("sgd", "adam", "several options; name one of sgd.lr=1., sgd.lr=2."),
        ("adamm", "sgd[lr=1]", "Did you mean adam"),
        ("adam", "adam", "both names mean adam"),
        ("adam", "sgd[lr=2]", "have not run on the same task"),
    ],
)
def test_compare_rejects_ambiguous_names(mine, against, cause):
    results = sb.Results([make_cell("adam", [1]), make_cell("sgd[lr=1]", [1]), make_cell("sgd[lr=2]", [1], "other")])
    with pytest.raises(sb.InputError, match=cause):
        results.compare(mine, against)


@pytest.mark.parametrize("local_steps", [1, 6])
def test_stragglers_save_no_time(local_steps, run):
    for stragglers in (None, "fixed"):
        run(algorithms="local-sgda", local_steps=local_steps, stragglers=stragglers)
    times = sb.load("out").wall_times(latency_ms=0, bandwidth_mbit=1e12, call_ms=1000)
    assert times.seconds.tolist() == pytest.approx([12, 12])


def test_wall_time_matches_hand_computation():
    short = make_cell("sgd", [[2, 2, 2, 1]], workers=4000, calls=1)
    results = sb.Results([short, make_cell("sgd", [[1, 1]], workers=4000, calls=50)])
    far = results.wall_times(latency_ms=100, bandwidth_mbit=0.8, call_ms=1)
    assert far.local_steps.tolist() == [50, 1]
    assert far.seconds_to_target.tolist() == pytest.approx([0.1 + 0.01 + 0.05, 4 * (0.1 + 0.01 + 0.001)])
    assert far.seconds[0] == pytest.approx(2 * 0.16)
    assert results.wall_times(latency_ms=0.1, bandwidth_mbit=1000, call_ms=1).local_steps.tolist() == [1, 50]


def test_capped_error_keeps_its_own_variance():
    standings = sb.Results([make_cell("a", [1e-4, 1e-3, 1e-2]), make_cell("b", [100, 1e-3, 10])]).standings()
    assert standings["rank"].tolist() == [1, 1]


def test_compare_gives_the_inverted_ratio_of_accuracies():
    scores = {"a": [0.49, 0.5, 0.51], "b": [0.011, 0.01, 0.009]}
    cells = [make_cell(name, values, lower_is_better=False, bounds=(0, 1)) for name, values in scores.items()]
    (row,) = sb.Results(cells).compare("a", "b").itertuples()
    assert (row.ratio, row.outcome) == (pytest.approx(0.02), "win")


def test_byte_budget_has_its_own_standings(run):
    request = {"algorithms": ["local-sgda", "mb-ump"], "tasks": "bilinear[n=[2,3]]", "steps": None, "local_steps": None}
    run(**request, rounds=4, calls=2)
    run(**request, bytes=2000, calls=2)
    assert set(sb.load("out").standings().setting) == {"server, full participation", "equal bytes"}
