"""Rewrites the tables that the README and docs/methods.md take from results/leaderboard."""

from pathlib import Path

import pandas as pd
from generate_method_tables import format_table, replace_generated_tables

import saddlebench as sb
from saddlebench.analysis.aggregate_scores import compute_relative_errors, compute_standings
from saddlebench.analysis.setting_standings import STANDARD_SETTING, compute_setting_standings
from saddlebench.report.tables import format_number, format_rank_range

ROOT = Path(__file__).parents[1]
TRACKS = {
    "defaults": (STANDARD_SETTING, "defaults"),
    "defaults, equal bytes": ("equal bytes", "defaults"),
    "tuned": (STANDARD_SETTING, "tuned"),
}
EXPERIMENTAL_METHOD = "optimistic-scaffold"
FAMILY_GROUPS = {
    "used in the design": ("bilinear", "quadratic"),
    "other convex-concave games": ("l1-game", "matrix-game", "coupled-regression", "robust-logistic", "client-dro"),
    "nonconvex games": (
        *("nc-strongly-concave", "nc-pl", "nc-concave", "nc-one-point-concave", "weak-minty", "gaussian-wgan"),
    ),
    "classifiers and the WGAN": ("auc", "fair-classification", "robust-training", "wgan"),
}
_LEADER_COUNT = 6


def _format_ranking(tracks: dict[str, pd.DataFrame]) -> str:
    """Lists the best methods of the first track. `tracks` has the standings by column title."""
    standings = [frame.set_index("algorithm_label") for frame in tracks.values()]
    rows = []
    for label, leader in standings[0].head(_LEADER_COUNT).iterrows():
        scores = [format_number(*frame.loc[[label], ["score", "low", "high"]].iloc[0]).text for frame in standings]
        rows.append([format_rank_range(leader["rank"], leader["worst_rank"]).text, f"`{label}`", *scores])
    return format_table(["rank", "method", *tracks], rows)


def _describe_standing(errors: pd.DataFrame) -> str:
    scores = compute_standings(errors).set_index("algorithm_label")["score"]
    own, others = scores[EXPERIMENTAL_METHOD], scores.drop(EXPERIMENTAL_METHOD)
    return f"#{1 + (others < own).sum()}, {own / others.min():.2f} of `{others.idxmin()}`"


def render_pages(results: sb.Results) -> dict[Path, str]:
    groups = {(group.setting, group.track): group for group in compute_setting_standings(results.boards)}
    held_out_rows = [
        [
            name,
            *(
                _describe_standing(compute_relative_errors([t for t in groups[key].tables if t.task.name in families]))
                for key in TRACKS.values()
            ),
        ]
        for name, families in FAMILY_GROUPS.items()
    ]
    tables = {
        "ranking": _format_ranking({title: groups[key].standings for title, key in TRACKS.items()}),
        "held_out": format_table(["task families", *TRACKS], held_out_rows),
    }
    return {page: replace_generated_tables(page, tables) for page in (ROOT / "README.md", ROOT / "docs/methods.md")}


if __name__ == "__main__":
    for path, text in render_pages(sb.load(ROOT / "results/leaderboard")).items():
        path.write_text(text, encoding="utf-8")
