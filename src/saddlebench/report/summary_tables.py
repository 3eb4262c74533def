"""The tables that span tasks or configurations."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from saddlebench.analysis.aggregate_scores import MAX_FACTOR_OVER_BEST
from saddlebench.analysis.leaderboard import LeaderboardTable
from saddlebench.analysis.rate_fitting import SLOPE_TOLERANCE
from saddlebench.analysis.result_set import ResultSet
from saddlebench.analysis.setting_standings import SettingStandings
from saddlebench.analysis.statistics import CONFIDENCE_LEVEL
from saddlebench.analysis.table_selection import select_scored_tables, uses_development_seeds
from saddlebench.analysis.wall_time_model import WallTimeModel
from saddlebench.report.complexity_table import build_complexity_table
from saddlebench.report.tables import (
    MISSING_ENTRY,
    Table,
    TableEntry,
    format_bytes,
    format_count,
    format_duration,
    format_number,
    format_rank_range,
)
from saddlebench.schema.cell_record import MethodInfo
from saddlebench.schema.rate_record import Exponent, RateRecord


def build_standings_table(group: SettingStandings) -> Table:
    """Return the overall ranking. It has a provenance column if any method declares one."""
    sources = {label: str(info.provenance) for label, info in get_method_infos(group.tables).items() if info.provenance}
    rows = [
        [
            format_rank_range(row["rank"], row["worst_rank"]),
            row["algorithm_label"],
            format_number(row["score"], row["low"], row["high"], best=row["worst_rank"] == 1),
            format_bytes(row["bytes_sent"]),
            TableEntry(f"{row['tables']} of {row['of_tables']}", row["tables"]),
            format_count(row["best"]),
            format_count(row["diverged"]),
            *[sources.get(row["algorithm_label"], "-")] * bool(sources),
        ]
        for row in group.standings.to_dict("records")
    ]
    notes = [
        "The score is the geometric mean of error over the task's target, with equal weight for each task family "
        f"and a {CONFIDENCE_LEVEL:.0%} confidence interval; lower is better. On one task an error counts as at most "
        f"{MAX_FACTOR_OVER_BEST:g} times the best. A method needs every table to get a score.",
        "A range of ranks is uncertain: the order within it may change on other seeds, or without one task family.",
    ]
    header = ["#", "method", "score", "bytes", "tables", "best in", "diverged in", *["provenance"] * bool(sources)]
    return Table.from_rows(f"Across tasks, {group.title}", header, rows, [*notes, *_describe_selection(group.tables)])


def get_method_infos(tables: Sequence[LeaderboardTable]) -> dict[str, MethodInfo]:
    """Return what each method declares, by label, from its latest cell that records it."""
    records = sorted((cell.record for table in tables for cell in table.cells), key=lambda record: record.requested_at)
    return {record.specification.algorithm.label: record.method for record in records if record.method}


def describe_superseded_results(results: ResultSet) -> str:
    notice = f"Results left out because a newer version has been run: {results.superseded}."
    return notice if results.superseded else ""


def _describe_selection(tables: Sequence[LeaderboardTable]) -> Iterator[str]:
    """Names the table that was scored, for each task that has several."""
    table_counts = Counter(table.task.label for table in tables)
    selected = {table.title: table for selection in select_scored_tables(tables) for table in selection.values()}
    titles = [title for title, table in sorted(selected.items()) if table_counts[table.task.label] > 1]
    if titles:
        yield f"A task with several tables counts once, from: {'; '.join(titles)}."
    if any(uses_development_seeds(table.setting) for table in selected.values()):
        yield "These scores are on development seeds."


def build_wall_time_tables(results: ResultSet, network: WallTimeModel) -> Iterator[tuple[str, str, Table]]:
    """Return the wall time tables, each with its task and track."""
    times = network.wall_times(results.leaderboard())
    keys = ["task_label", "track", "workers", "active_workers", "stragglers", "seeds", "first_seed"]
    for (*_, byzantine, attack, aggregator, client_weights), group in times.groupby(
        [*keys, "byzantine", "attack", "aggregator", "client_weights"], sort=False
    ):
        task, track, workers, active, stragglers, seed_count, first_seed = group.iloc[0][keys]
        rows = [
            [
                row["algorithm_label"] + ("" if row["topology"] == "none" else f" on {row['topology']}"),
                format_count(row["local_steps"]),
                format_duration(row["seconds_to_target"]),
                format_duration(row["seconds"]),
                _format_mean(row["mean"], row["diverged"]),
                row["point"],
                row["budget"],
            ]
            for row in group.to_dict("records")
        ]
        participation = f" ({active} active)" if active < workers else ""
        participation += "" if stragglers == "none" else f", {stragglers} stragglers"
        participation += f", {byzantine} Byzantine ({attack})" if byzantine else ""
        participation += "" if aggregator == "mean" else f", {aggregator}"
        participation += "" if client_weights == "equal" else ", weighted by sample counts"
        title = f"Estimated wall time on {task}, M={workers}{participation}, {track}"
        header = ["method", "K", "to target", "whole run", "final score", "point", "budget"]
        notes = [f"{network}.", f"Seeds {first_seed:,} to {first_seed + seed_count - 1:,}."]
        yield task, track, Table.from_rows(title, header, rows, notes)


def _format_mean(mean: float, diverged_count: int) -> TableEntry:
    entry = format_number(mean)
    return entry._replace(text=f"{entry.text} ({diverged_count} diverged)") if diverged_count else entry


def build_rate_tables(rates: Sequence[RateRecord]) -> list[Table]:
    tables = [build_rate_table(label, group) for label, group in group_rates_by_algorithm(rates).items()]
    return [*tables, *filter(None, [build_complexity_table(rates)])]


def build_rate_table(label: str, rates: Sequence[RateRecord]) -> Table:
    rows = [
        [
            format_count(index),
            rate.regime.task,
            rate.regime.axis,
            rate.regime.conditions,
            _format_claimed_exponent(rate.exponent),
            TableEntry(str(rate.slope), rate.slope.value) if rate.slope else MISSING_ENTRY,
            rate.verdict or "no claim",
            rate.basis or "",
        ]
        for index, rate in enumerate(rates, start=1)
    ]
    notes = [f"{index}: {rate.remark}" for index, rate in enumerate(rates, start=1) if rate.remark]
    metrics = "; ".join(dict.fromkeys(rate.metric for rate in rates))
    seeds = " or ".join(dict.fromkeys(f"{r.first_seed} to {r.first_seed + len(r.errors[0]) - 1}" for r in rates))
    rule = (
        f"Slope of the mean error ({metrics}) over seeds {seeds}, "
        f"with a {CONFIDENCE_LEVEL:.0%} bootstrap interval. "
        f"A claim holds if all of it is at most {SLOPE_TOLERANCE} above the claim "
        "(half its size, for a small negative exponent), and the runs show convergence."
    )
    header = ["#", "task", "against", "conditions", "claimed", "measured", "verdict", "basis"]
    return Table.from_rows(f"Rates of {label}", header, rows, [*notes, rule])


def _format_claimed_exponent(exponent: Exponent) -> TableEntry:
    if exponent is None:
        return MISSING_ENTRY
    return TableEntry("linear", -1e300) if exponent == "linear" else TableEntry(f"{exponent:+.2f}", exponent)


def group_rates_by_algorithm(rates: Sequence[RateRecord]) -> dict[str, list[RateRecord]]:
    labels = dict.fromkeys(rate.algorithm.label for rate in rates)
    return {label: [rate for rate in rates if rate.algorithm.label == label] for label in labels}


def build_comparison_table(comparison: pd.DataFrame) -> Table:
    mine, against = comparison.iloc[0][["mine", "against"]]
    varies = comparison["setting"].nunique() > 1
    rows = [
        [
            row["task_label"],
            *[row["setting"]] * varies,
            *(_format_mean(row[f"{side}_mean"], row[f"{side}_diverged"]) for side in ("mine", "against")),
            format_number(row["ratio"], row["low"], row["high"]),
            format_number(row["bytes_ratio"]),
            row["outcome"] + ("" if row["equal_cost"] else " (unequal cost)"),
        ]
        for row in comparison.to_dict("records")
    ]
    tracks = comparison.groupby("track")
    prefixes = {track: f"In the {track} track: " if len(tracks) > 1 else "" for track, _ in tracks}
    title = " ".join(prefixes[track] + _summarize_outcomes(group) for track, group in tracks)
    notes = [
        f"The scores are the ranked statistics of {'; '.join(dict.fromkeys(comparison['metric']))}.",
        f"The ratio is that of the two scores, inverted where higher is better; below 1, {mine} is better. "
        f"All the intervals hold together with {CONFIDENCE_LEVEL:.0%} confidence.",
    ]
    if not comparison["paired"].all():
        notes.append("Results from another machine or library version are compared without pairing the seeds.")
    for track, group in tracks:
        if len(group) > 1 and (group["ratio"] > 0).all():
            mean_ratio = np.exp(np.log(group["ratio"]).mean())
            notes.append(f"{prefixes[track]}Its geometric mean over the tables is {mean_ratio:.3g}.")
    header = ["task", *["setting"] * varies, mine, against, "ratio", "bytes ratio", "outcome"]
    return Table.from_rows(title, header, rows, [f"{comparison['setting'].iloc[0]}."] * (not varies) + notes)


def _summarize_outcomes(comparison: pd.DataFrame) -> str:
    mine, against = comparison.iloc[0][["mine", "against"]]
    outcomes, task_count = Counter(comparison["outcome"]), len(comparison)
    return (
        f"{mine} beats {against} on {outcomes['win']} of {task_count} table{'s' * (task_count > 1)}, "
        f"loses on {outcomes['loss']}, and cannot be told from it on {outcomes['tie']}."
    )


def build_provenance_table(results: ResultSet) -> Table:
    sources = [
        {
            **cell.record.provenance,
            "engine": cell.record.execution.engine,
            "device": cell.record.execution.device,
        }
        for cell in results.cells
    ]
    sources += [rate.provenance for rate in results.rates]
    names = dict.fromkeys(name for source in sources for name in source)
    rows = [[name, ", ".join(sorted({str(source[name]) for source in sources if name in source}))] for name in names]
    return Table.from_rows("What made these results", ["item", "values"], rows)


def build_estimate_table(estimate: pd.DataFrame) -> Table:
    rows = [
        [*(row[name] for name in estimate.columns[:-1]), format_duration(row["seconds"])]
        for row in estimate.to_dict("records")
    ]
    actions, total = Counter(estimate["action"]), format_duration(estimate["seconds"].sum()).text
    title = f"Cells: {actions['run']} to run, {actions['stored']} reused; tunings: {actions['tune']} to run"
    header = ["task", "method", "setting", "action", "engine", "time"]
    return Table.from_rows(title, header, rows, [f"Estimated time: {total}, good to a factor of about three."])


def build_replay_table(replayed: pd.DataFrame) -> Table:
    rows = [
        [
            row["task_label"],
            row["algorithm_label"],
            row["setting"],
            row["outcome"],
            format_number(row["difference"]),
            row["remark"],
        ]
        for row in replayed.to_dict("records")
        if row["outcome"] != "same"
    ]
    counts = Counter(replayed["outcome"])
    title = f"Cells: {counts['same']} the same, {counts['differs']} different, {counts['not run']} not run"
    return Table.from_rows(title, ["task", "method", "setting", "outcome", "largest relative difference", "why"], rows)
