"""The methods-by-tasks summary for a paper, and its Markdown and CSV forms. docs/reports.md states the rules."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from saddlebench.analysis.leaderboard import LeaderboardTable
from saddlebench.analysis.selection import Selection
from saddlebench.analysis.setting_standings import STANDARD_SETTING, describe_setting
from saddlebench.analysis.statistics import CONFIDENCE_LEVEL
from saddlebench.report.csv_export import render_frame
from saddlebench.report.markdown import join_paragraphs, render_markdown_table
from saddlebench.report.tables import MISSING_ENTRY, Table, TableEntry, format_digits, format_number
from saddlebench.schema.cell_spec import CellConfig
from saddlebench.schema.scoring import POINT_TITLES

_CSV_FIELDS = ("metric", "mean", "low", "high", "rank", "best", "diverged", "outside_guarantee")


@dataclass(frozen=True)
class SummaryColumn:
    """One leaderboard table, so the entries of a column always share a task, a budget and seeds."""

    table: LeaderboardTable
    task: str
    rows: dict[str, dict[str, Any]]
    """The complete table's rows by method label, best first, with `name` and `best` added."""

    @property
    def conditions(self) -> list[str]:
        setting = self.table.setting
        seeds = f"{setting.seeds} seed{'s' * (setting.seeds > 1)}"
        seeds += f" from {setting.first_seed:,}" * (setting.first_seed > 0)
        budget = str(setting.budget).replace("communication ", "").replace("at most ", "")
        return [f"M={setting.workers:,}", *budget.split(", "), seeds]

    @property
    def score_details(self) -> list[str]:
        """The ranked metric and iterate, and the caveats of the ranking."""
        rows, metric = self.table.rows, self.table.scoring.primary
        details = [f"{metric.title} {'↓' if metric.lower_is_better else '↑'}"]
        point, *other_points = rows["point"].unique()
        if not metric.time_average:
            details.append("tuned iterate" if other_points else POINT_TITLES[point])
        if not rows["equal_cost"].all():
            details.append("unequal cost")
        if rows["too_few_seeds"].any():
            details.append("too few seeds to rank")
        return details

    def format_entry(self, label: str) -> TableEntry:
        if (row := self.rows.get(label)) is None:
            return TableEntry("n/a", math.nan) if label in self.table.not_applicable else MISSING_ENTRY
        dagger = "†" * bool(row.get("outside_guarantee"))
        if row["diverged"] == row["seeds"]:
            return TableEntry(f"diverged{dagger}", math.nan)
        entry = format_number(row["mean"], row["low"], row["high"], best=row["best"])
        text = re.sub(r"e\+?(-?)0?(?=\d)", r"e\1", entry.text)
        return entry._replace(text=text + dagger + "‡" * (row["diverged"] > 0))


@dataclass(frozen=True)
class Summary:
    """The tables of one track and federation setting."""

    track: str
    setting: str
    methods: dict[str, str]
    """The display name of each label, in row order."""
    columns: list[SummaryColumn]

    def select_columns(self, start: int, stop: int) -> Summary:
        return replace(self, columns=self.columns[start:stop])

    def build_table(self) -> Table:
        """A header has several lines. Details that all columns share are in the title instead."""
        all_details = [[*column.score_details, *column.conditions] for column in self.columns]
        shared = [text for text in all_details[0] if all(text in details for details in all_details)]
        header = ["method"]
        for column in self.columns:
            conditions = ", ".join(text for text in column.conditions if text not in shared)
            details = (text for text in column.score_details if text not in shared)
            header.append("\n".join(filter(None, [column.task, conditions, *details])))
        rows = [
            [TableEntry(name), *(column.format_entry(label) for column in self.columns)]
            for label, name in self.methods.items()
        ]
        title = f"Final scores with {self.setting}{': ' * bool(shared)}{', '.join(shared)}."
        return Table(title, header, rows, list(self._generate_notes("".join(e.text for r in rows for e in r[1:]))))

    def _generate_notes(self, entry_text: str) -> Iterator[str]:
        tables = [column.table for column in self.columns]
        geometric = dict.fromkeys(table.scoring.primary.title for table in tables if table.scale.is_logarithmic)
        statistic = "Geometric mean" if all(table.scale.is_logarithmic for table in tables) else "Mean"
        exceptions = f" (geometric for {', '.join(geometric)})" if geometric and statistic == "Mean" else ""
        interval = f", with a {CONFIDENCE_LEVEL:.0%} confidence interval" * any(t.setting.seeds > 1 for t in tables)
        yield f"{statistic} over seeds{exceptions}{interval}."
        yield "Bold: no method is significantly better than it, or than one with a better mean."
        for column in self.columns:
            label, row = next(iter(column.rows.items()))
            if label not in self.methods:
                task = column.task
                if sum(other.task == task for other in self.columns) > 1:
                    task += f" ({', '.join(column.conditions)})"
                yield f"Best of all {len(column.rows)} on {task}: {row['name']}, {format_digits(row['mean'])}."
        if "†" in entry_text:
            yield "† No declared theorem of the method covers this task and setting."
        if "‡" in entry_text:
            yield "‡ Some seeds diverged, and count at the divergence threshold."
        if "n/a" in entry_text:
            yield "n/a: the method does not support the task's feasible sets."


def build_summaries(selection: Selection) -> list[Summary]:
    """Return one summary for each track and federation setting, the standard setting first."""
    groups = defaultdict(list)
    for table in sorted(selection.tables, key=lambda table: _get_group_order(table.setting)):
        groups[table.setting.track, _describe_group(table.setting)].append(_build_column(table, selection))
    return [Summary(*key, _order_methods(columns, selection), columns) for key, columns in groups.items()]


def _get_group_order(setting: CellConfig) -> tuple[bool, str]:
    return describe_setting(setting) != STANDARD_SETTING, _describe_group(setting)


def _describe_group(setting: CellConfig) -> str:
    parts = [f"hyperparameters tuned by {setting.tuning}" if setting.tuning else "default hyperparameters"]
    if (federation := describe_setting(setting)) != STANDARD_SETTING:
        parts.append(federation)
    return ", ".join(parts)


def _build_column(table: LeaderboardTable, selection: Selection) -> SummaryColumn:
    rows = {
        label: row
        | {
            "name": selection.names.format_label(cell.record.specification.algorithm),
            "best": rank_limit == 1 and row["diverged"] < row["seeds"],
        }
        for row, rank_limit, (label, cell) in zip(
            table.records, table.rank_limits, table.cells_by_label.items(), strict=True
        )
    }
    return SummaryColumn(table, selection.names.format_label(table.task), rows)


def _order_methods(columns: Sequence[SummaryColumn], selection: Selection) -> dict[str, str]:
    """Without a selection, methods are ordered by their mean position in the columns; a missing one is last."""
    names = {label: row["name"] for column in columns for label, row in column.rows.items()}
    positions = [{label: index for index, label in enumerate(column.rows)} for column in columns]
    labels = selection.algorithms or sorted(names, key=lambda label: sum(p.get(label, len(p)) for p in positions))
    return {label: names[label] for label in labels if label in names}


def render_summary_markdown(summaries: Sequence[Summary]) -> str:
    tables = [summary.build_table() for summary in summaries]
    tables = [replace(table, header=[text.replace("\n", "; ") for text in table.header]) for table in tables]
    return join_paragraphs(*map(render_markdown_table, tables))


def render_summary_csv(summaries: Sequence[Summary]) -> str:
    """Render one row for each summary and method, with the fields of each task at full precision."""
    variants = defaultdict(set)
    for column in (column for summary in summaries for column in summary.columns):
        variants[column.task].add(tuple(column.conditions))
    records: list[dict[str, Any]] = []
    for summary in summaries:
        rows: dict[str, dict[str, Any]] = {
            label: {"method": name, "track": summary.track, "setting": summary.setting}
            for label, name in summary.methods.items()
        }
        title_counts: Counter[str] = Counter()
        for column in summary.columns:
            title = column.task + f" ({', '.join(column.conditions)})" * (len(variants[column.task]) > 1)
            title_counts[title] += 1
            title += f" ({title_counts[title]})" * (title_counts[title] > 1)
            for label, row in rows.items():
                row |= {f"{title} {name}": column.rows.get(label, {}).get(name) for name in _CSV_FIELDS}
        records += rows.values()
    return render_frame(pd.DataFrame(records, dtype=object))
