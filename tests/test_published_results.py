"""The published leaderboard is current, and none of its tables is degenerate."""

import runpy

import pytest
from engine_helpers import REPOSITORY

import saddlebench as sb
from saddlebench.schema.suite_config import MAX_CELLS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def results():
    return sb.load(REPOSITORY / "results/leaderboard")


def test_every_table_separates_methods_and_has_intervals_in_range(results):
    for table in results.boards:
        rows, (lowest, highest) = table.rows, table.scale.bounds
        assert rows["rank"].max() > 1, table.title
        assert rows.low.between(lowest, rows["mean"]).all(), table.title
        assert rows.high.between(rows["mean"], highest).all(), table.title


def test_blown_up_gap_counts_as_diverged(results):
    leaderboard = results.leaderboard()
    assert (leaderboard.diverged[leaderboard.duality_gap > 1e6] > 0).all()


def test_no_default_beats_its_tuned_entry_twofold(results):
    tables = {(table.task.label, table.setting): table for table in results.boards}
    tuned_tables = [table for table in results.boards if table.setting.tuning]
    assert len(tuned_tables) >= 38
    for table in tuned_tables:
        untuned = tables[table.task.label, table.setting.model_copy(update={"tuning": None})]
        tuned, default = (each.rows.set_index("algorithm_label")["mean"] for each in (table, untuned))
        if not table.scoring.primary.lower_is_better:
            tuned, default = 1 - tuned, 1 - default
        assert list(tuned.index[tuned > 2 * default[tuned.index]]) == [], table.title


def test_manual_shows_the_published_figures(results, monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY / "docs")
    for page, expected in runpy.run_path(REPOSITORY / "docs/generate_result_tables.py")["render_pages"](
        results
    ).items():
        assert page.read_text(encoding="utf-8") == expected, "run python docs/generate_result_tables.py"


@pytest.mark.parametrize(("suite", "tune"), [("leaderboard", True), ("leaderboard-bytes", False)])
def test_every_built_in_method_is_reused(suite, tune):
    plan = sb.estimate(suite, tasks=["quadratic", "nc-concave"], tune=tune)
    assert set(plan.action) == {"stored"}, "run python -m benchmarks.publish leaderboard"


def test_tuned_suite_is_within_the_plan_limit(results):
    """Planning the whole suite would download its datasets, so its published cells stand in for the plan."""
    trial_counts = [tuning.trials for cell in results.cells if (tuning := cell.record.specification.setting.tuning)]
    assert len(trial_counts) + sum(trial_counts) <= 0.9 * MAX_CELLS, "leave room for controls and users' methods"
