"""Published cells stand for the built-in methods in the leaderboard."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from engine_helpers import EXAMPLE_PLUGIN, REPOSITORY

import saddlebench as sb
from saddlebench.analysis.curves import compute_mean_curve
from saddlebench.analysis.published_cells import compact_cell
from saddlebench.commands import result_cache
from saddlebench.store.result_store import ResultStore


@pytest.mark.slow
def test_archive_keeps_ranked_statistic_exactly_and_other_scores_to_four_digits(run):
    whole = run(
        algorithms=["local-adaseg", "proxskip-vip", "local-sgda[lr=1e200]"],
        tasks="quadratic[n=2]",
        steps=900,
        seeds=12,
    )
    ResultStore("pack").write_published_archive(list(map(compact_cell, whole.cells + whole.controls)))
    packed = sb.load("pack")
    rounded = ["kkt_residual", "consensus_error"]
    actual, expected = packed.leaderboard(), whole.leaderboard()
    assert actual.drop(columns=rounded).equals(expected.drop(columns=rounded))
    np.testing.assert_allclose(actual[rounded], expected[rounded], rtol=2e-4)
    assert packed.leaderboard().rounds_to_target.notna().any()
    for ours, theirs in zip(packed.boards[0].cells, whole.boards[0].cells, strict=True):
        np.testing.assert_allclose(
            compute_mean_curve(ours, "duality_gap"), compute_mean_curve(theirs, "duality_gap"), rtol=2e-4
        )
    assert "-exchanges.png" in sb.write_report(packed, "report", "markdown", figures="main")[0].read_text()


def test_replay_of_published_cell_finds_no_difference(run):
    (cell,) = run(algorithms="local-adaseg", tasks="quadratic[n=2]").cells
    ResultStore("pack").write_published_archive([compact_cell(cell)])
    assert list(sb.replay("pack", progress=False).outcome) == ["same"]


def test_archive_of_format_1_has_the_scores_of_its_report():
    directory = REPOSITORY / "tests/support/format_1_published"
    actual, expected = sb.load(directory).leaderboard(), pd.read_csv(directory / "leaderboard.csv")
    metrics = ["worst_class_accuracy", "robust_accuracy"]
    np.testing.assert_allclose(*(frame.sort_values("cell")[metrics] for frame in (actual, expected)), rtol=1e-12)


def test_only_new_method_runs_beside_published_cells(run, monkeypatch, tmp_path):
    built_in = run(algorithms=["local-segda[lr=0.05]", "mb-ump"], out="source")
    ResultStore("archive").write_published_archive(list(map(compact_cell, built_in.cells + built_in.controls)))
    monkeypatch.setattr(result_cache, "resources", SimpleNamespace(files=lambda _: tmp_path / "archive/published"))
    algorithms = ["local-segda[lr=0.05]", "mb-ump", "my-extragradient"]
    results = run(algorithms=algorithms, plugins=EXAMPLE_PLUGIN, published=True)
    assert len(list(Path("out/cells").iterdir())) == 1
    assert len(results.cells) == len(sb.load("out").cells) == 3
    assert results.leaderboard().one_shot.notna().all()
    assert results.compare("my-extragradient", "local-segda").ratio[0] == pytest.approx(1)


def test_published_results_fit_in_fifteen_megabytes():
    files = [
        file
        for file in (REPOSITORY / "results").rglob("*.*")
        if not {"local", "__pycache__"} & set(file.relative_to(REPOSITORY).parts)
    ]
    assert sum(file.stat().st_size for file in files) < 15 * 10**6
