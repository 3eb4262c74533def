"""Standings across tasks within each federation setting and track, so that no score mixes two settings."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from saddlebench.analysis.aggregate_scores import compute_relative_errors, compute_standings
from saddlebench.analysis.leaderboard import LeaderboardTable
from saddlebench.schema.cell_spec import ByteBudget, CellConfig

STANDARD_SETTING = "server, full participation"


@dataclass(frozen=True)
class SettingStandings:
    """The tables of one setting and track, with their `compute_relative_errors` and `compute_standings`."""

    setting: str
    track: str
    tables: list[LeaderboardTable]
    errors: pd.DataFrame
    standings: pd.DataFrame

    @property
    def title(self) -> str:
        return self.track if self.setting == STANDARD_SETTING else f"{self.track}, {self.setting}"

    @property
    def spans_tasks(self) -> bool:
        """Whether two or more tasks are scored."""
        return self.errors["table"].nunique() > 1


def describe_setting(config: CellConfig) -> str:
    """Name the participation, topology and aggregation of `config`, and whether its budget is in bytes."""
    parts = []
    if config.active_workers < config.workers:
        parts.append(f"{config.active_workers:,} of {config.workers:,} clients per round")
    if config.stragglers:
        parts.append(f"{config.stragglers} stragglers")
    if config.topology:
        parts.append(f"{config.topology.name} topology")
    if config.topology and config.topology.gossip_weight != 1:
        parts.append(f"gossip weight {config.topology.gossip_weight:g}")
    if config.aggregation:
        parts.append(str(config.aggregation))
    if config.client_weights == "samples":
        parts.append("weighted by sample counts")
    if isinstance(config.budget, ByteBudget):
        parts.append("equal bytes")
    return ", ".join(parts) or STANDARD_SETTING


def compute_setting_standings(tables: Sequence[LeaderboardTable]) -> list[SettingStandings]:
    """Return the standings of each setting and track in `tables`, the standard setting first."""
    groups = defaultdict(list)
    for table in tables:
        groups[describe_setting(table.setting), table.setting.track].append(table)
    all_standings = []
    for key in sorted(groups, key=lambda key: (key[0] != STANDARD_SETTING, key)):
        errors = compute_relative_errors(groups[key])
        all_standings.append(SettingStandings(*key, groups[key], errors, compute_standings(errors)))
    return all_standings
