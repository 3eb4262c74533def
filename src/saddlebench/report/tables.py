"""Format-independent tables for the terminal, Markdown, LaTeX and HTML."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rich.filesize import decimal


class TableEntry(NamedTuple):
    text: str
    order: float | None = None
    """The numeric sort key, or None for text. NaN sorts last."""
    best: bool = False


MISSING_ENTRY = TableEntry("-", math.nan)


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: list[list[TableEntry]]
    notes: Sequence[str] = ()

    @classmethod
    def from_rows(
        cls,
        title: str,
        header: Sequence[str],
        rows: Iterable[Sequence[TableEntry | str]],
        notes: Sequence[str] = (),
    ) -> Table:
        entries = [[TableEntry(entry) if isinstance(entry, str) else entry for entry in row] for row in rows]
        return cls(title, header, entries, notes)

    @property
    def numeric(self) -> list[bool]:
        """Whether each column is numeric, and therefore right-aligned."""
        return [any(row[i].order is not None for row in self.rows) for i in range(len(self.header))]


def format_digits(value: float) -> str:
    return f"{value:,.0f}" if 99.95 <= abs(value) < 1e6 else f"{value:#.3g}"


def format_number(value: float, low: float = math.nan, high: float = math.nan, *, best: bool = False) -> TableEntry:
    interval = "" if math.isnan(low) else f" [{format_digits(low)}, {format_digits(high)}]"
    return MISSING_ENTRY if math.isnan(value) else TableEntry(format_digits(value) + interval, value, best)


def format_count(value: float, *, best: bool = False) -> TableEntry:
    return MISSING_ENTRY if math.isnan(value) else TableEntry(f"{value:,.0f}", value, best)


def format_bytes(value: float, *, best: bool = False) -> TableEntry:
    return MISSING_ENTRY if math.isnan(value) else TableEntry(decimal(round(value)), value, best)


def format_duration(seconds: float) -> TableEntry:
    unit, length = ("h", 3600) if seconds >= 7200 else ("min", 60) if seconds >= 120 else ("s", 1)
    return MISSING_ENTRY if math.isnan(seconds) else TableEntry(f"{format_digits(seconds / length)} {unit}", seconds)


def format_rank_range(best: float, worst: float) -> TableEntry:
    entry = format_count(best)
    return entry._replace(text=f"{best:.0f} to {worst:.0f}") if best < worst else entry
