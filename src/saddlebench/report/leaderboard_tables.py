"""The report tables of one task and configuration."""

import math
from collections import defaultdict
from collections.abc import Iterator

from saddlebench.analysis.leaderboard import LeaderboardTable
from saddlebench.analysis.ranked_scores import BLOW_UP_FACTOR, RankedScores
from saddlebench.analysis.statistics import CONFIDENCE_LEVEL
from saddlebench.report.tables import (
    MISSING_ENTRY,
    Table,
    TableEntry,
    format_bytes,
    format_count,
    format_number,
    format_rank_range,
)
from saddlebench.schema.cell_spec import ByteBudget, CostBudget
from saddlebench.schema.scoring import POINT_TITLES, Metric

REFERENCE_ROW, REAL_ROW = "(reference)", "(real data)"


def build_ranking_table(table: LeaderboardTable) -> Table:
    rows, (primary, *others), is_tuned = table.rows, table.scoring.metrics, table.setting.tuning is not None
    if table.setting.topology:
        others.append(Metric("consensus_error", "consensus error"))
    best = {m.name: rows[m.name].min() if m.lower_is_better else rows[m.name].max() for m in others}
    best |= {metric.name: math.nan for metric in others if not metric.is_score}
    header = ["#", "method", primary.title, *(metric.title for metric in others), "K", "rounds", "calls", "bytes"]
    header += ["point", "chosen"] * is_tuned
    body = []
    for row, scores, rank_limit in zip(table.records, table.scores, table.rank_limits, strict=True):
        is_best = row["mean"] == table.records[0]["mean"]
        score = _format_score(scores, row["mean"], row["low"], row["high"], best=is_best)
        body.append(
            [
                MISSING_ENTRY if row["too_few_seeds"] else format_rank_range(row["rank"], rank_limit),
                TableEntry(row["algorithm_label"]),
                score._replace(text=f"{score.text} †") if row["outside_guarantee"] else score,
                *(format_number(row[name], best=row[name] == value) for name, value in best.items()),
                *(format_count(row[name]) for name in ("local_steps", "rounds", "oracle_calls")),
                format_bytes(row["bytes_sent"]),
            ]
        )
        if is_tuned:
            choice = row["tuned"] if isinstance(row["tuned"], str) else ""
            body[-1] += [TableEntry(row["point"]), TableEntry(choice or "nothing to tune")]
    for name, entries in _generate_unranked_rows(table):
        padding = [MISSING_ENTRY] * (len(header) - 2 - len(entries) - 2 * is_tuned) + [TableEntry("")] * 2 * is_tuned
        body.append([MISSING_ENTRY, TableEntry(name), *entries, *padding])
    return Table(table.title, header, body, [*_generate_rule_notes(table), *_generate_method_notes(table)])


def _format_score(scores: RankedScores, mean: float, low: float, high: float, *, best: bool = False) -> TableEntry:
    count = f"{scores.diverged_count} of {len(scores.final)}"
    if scores.diverged.all():
        return TableEntry(f"diverged ({count})", math.nan)
    entry = format_number(mean, low, high, best=best)
    return entry._replace(text=f"{entry.text} ({count} diverged)") if scores.diverged_count else entry


def _generate_unranked_rows(table: LeaderboardTable) -> Iterator[tuple[str, list[TableEntry]]]:
    for cell in table.controls:
        scores, final_row = RankedScores.from_cell(cell), cell.curves.iloc[-1]
        entries = [_format_score(scores, *table.scale.summarize_scores([scores])[0])]
        entries += [MISSING_ENTRY] * (len(table.scoring.metrics[1:]) + bool(table.setting.topology))
        entries += map(format_count, (cell.record.local_steps, final_row["rounds"], final_row["oracle_calls"]))
        yield cell.record.specification.algorithm.label, entries
    if table.reference is not None:
        yield REFERENCE_ROW, [_format_score(table.reference, *table.scale.summarize_scores([table.reference])[0])]
    if real := table.cells[0].record.real_scores:
        yield REAL_ROW, [format_number(real[metric.name]) for metric in table.scoring.metrics]


def _generate_rule_notes(table: LeaderboardTable) -> Iterator[str]:
    scoring, setting, points = table.scoring, table.setting, table.rows["point"].unique()
    direction = "lower" if scoring.primary.lower_is_better else "higher"
    point = POINT_TITLES[points[0]] if len(points) == 1 else "iterate that tuning chose"
    metric = scoring.primary.title if scoring.primary.time_average else f"{scoring.primary.title} at the {point}"
    yield f"Ranked by {metric}; {direction} is better; target {scoring.target:g}."
    if setting.seeds > 1:
        statistic = "Geometric mean" if table.scale.is_logarithmic else "Mean"
        yield f"{statistic} over seeds, with a {CONFIDENCE_LEVEL:.0%} confidence interval."
    if table.rows["too_few_seeds"].any():
        yield f"No ranks: too few seeds ({setting.seeds}) to separate any two methods."
    elif len(table.cells) > 1:
        yield "A rank is 1 plus the number of methods that are significantly better."
    if table.rank_limits != table.rows["rank"].tolist():
        yield "A range ends at the rank of a method with a better mean: the scores vary too much to confirm that rank."
    if len({scores.pairing_key for scores in table.scores}) > 1:
        yield "Rows from another machine or library version are compared without pairing the seeds."
    if setting.topology:
        spectral_gap = table.cells[0].record.spectral_gap
        yield f"Gossip with Metropolis weights; the spectral gap is {spectral_gap:.3g}. Bytes are summed over edges."
    if setting.aggregation and setting.aggregation.byzantine:
        yield "Only the honest workers are scored, on the game that their data defines."
    if setting.aggregation and setting.aggregation.attack in ("sign-flip", "ipm"):
        yield (
            f"{setting.aggregation.attack} reflects messages about 0, so it harms a method that sends iterates more "
            "than an equivalent one that sends updates. Compare methods under alie or gaussian."
        )
    if scoring.note:
        yield scoring.note
    if table.controls:
        yield "The controls run local-adaseg without communication: on one worker, and averaged once over all."
    if table.reference is not None:
        yield "The reference solves exactly the game averaged over all the samples that the budget allows."
    if not table.rows["equal_cost"].all():
        yield "Unequal cost: communication rounds or oracle calls differ by more than one round."
        if isinstance(setting.budget, CostBudget):
            yield "All had the same budget, which some methods' rounds cannot fill."
    if isinstance(setting.budget, ByteBudget):
        yield "Equal bytes: a method with smaller messages gets more rounds, and so more oracle calls."


def _generate_method_notes(table: LeaderboardTable) -> Iterator[str]:
    if table.not_applicable:
        kinds = " and ".join(dict.fromkeys(table.cells[0].record.task_sets))
        yield f"Not applicable to this task's structure or feasible sets ({kinds}): {', '.join(table.not_applicable)}."
    marked = defaultdict(list)
    for row in table.records:
        marked[row["outside_guarantee"]].append(row["algorithm_label"])
    if groups := [f"{', '.join(labels)} ({reason})" for reason, labels in sorted(marked.items()) if reason]:
        yield f"† The problem or setting is outside the method's guarantee: {'; '.join(groups)}."
    if labels := [label for label, cell in table.cells_by_label.items() if cell.record.uses_horizon]:
        yield f"Must know the horizon (the total number of steps): {', '.join(labels)}."
    for row in table.records:
        if table.setting.workers > 1 and row["rounds"] == 0:
            yield (
                f"{row['algorithm_label']} never communicates, so its score is of a mean that no worker holds; "
                f"its consensus error is {row['consensus_error']:.3g}."
            )
    for (label, cell), scores in zip(table.cells_by_label.items(), table.scores, strict=True):
        if scores.diverged_count:
            seed = table.setting.seed_range[scores.diverged.argmax()]
            blow_up = f"its score ended beyond {BLOW_UP_FACTOR} times the initial one"
            yield f"{label} diverged: on seed {seed}, {cell.record.divergences.get(seed, blow_up)}."
        if cell.record.tuning and cell.record.tuning.warning:
            yield f"Warning for {label}: {cell.record.tuning.warning}."


def build_target_table(table: LeaderboardTable) -> Table:
    formats = {
        "rounds_to_target": format_count,
        "oracle_calls_to_target": format_count,
        "bytes_sent_to_target": format_bytes,
    }
    reached = [row for row in table.records if not math.isnan(row["rounds_to_target"])]
    reached.sort(key=lambda row: row["rounds_to_target"])
    minimums = {name: min((row[name] for row in reached), default=math.nan) for name in formats}
    body = [
        [
            TableEntry(row["algorithm_label"]),
            *(show(row[name], best=row[name] == minimums[name]) for name, show in formats.items()),
        ]
        for row in reached
    ]
    others = [row["algorithm_label"] for row in table.records if math.isnan(row["rounds_to_target"])]
    return Table(
        f"Cost to reach {table.scoring.primary.title} {table.scoring.target:g} on {table.title}",
        ["method", "rounds", "calls", "bytes"],
        body,
        [f"Not reached: {', '.join(others)}."] if others else [],
    )
