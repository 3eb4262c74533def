"""The schema of a cell's JSON file. docs/results.md describes the format."""

import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple, Self

import pandas as pd
from pydantic import Field, model_validator

from saddlebench.schema.cell_spec import CONTROL_COLUMNS, CellSpec, Record, compute_json_digest
from saddlebench.schema.guarantees import Guarantee
from saddlebench.schema.provenance import Provenance
from saddlebench.schema.scoring import Point, Scoring

FORMAT_VERSION = 2

COST_COLUMNS = ("step", "rounds", "oracle_calls", "bytes_sent")
RESERVED_COLUMNS = frozenset(COST_COLUMNS).union(
    ("task", "algorithm", "task_label", "algorithm_label", "cell", "budget", "seeds", "first_seed"),
    ("workers", "active_workers", "stragglers", "client_weights"),
    ("topology", "spectral_gap", "link_load", "byzantine", "attack", "aggregator", "bucket_size"),
    ("local_steps", "seed", "point", "diverged", "bytes_up", "bytes_down", "consensus_error"),
    (
        "rank",
        "track",
        "metric",
        "metric_title",
        "mean",
        "low",
        "high",
        "target",
        "tuned",
        "reference",
        "equal_cost",
        "too_few_seeds",
        "uses_horizon",
        "outside_guarantee",
        "provenance",
    ),
    CONTROL_COLUMNS.values(),
    ("seconds", "seconds_to_target"),
    (f"{name}_to_target" for name in COST_COLUMNS),
)
"""The names that curves and leaderboards use, and a metric therefore cannot."""


class TuningTrial(Record):
    options: dict[str, Any]
    mean: float | None
    """The ranked statistic over the trial's seeds. In format 1 it is their mean, or None if one diverged."""
    diverged: int
    seeds: int | None = None
    """The number of seeds at which successive halving stopped it. In format 1 a trial has all tuning seeds."""
    point: Point | None = None
    """The iterate at which it scored best."""


class KeyedRecord(Record):
    """A stored result, indexed by the key of its specification."""

    format: int = FORMAT_VERSION
    specification: CellSpec
    inputs: dict[str, str] = Field(default_factory=dict)
    """The digest of each environment variable, file and module that a plugin read while it ran."""
    stored_key: str | None = None
    """The key in its file name, if that is from an earlier format."""

    @property
    def name(self) -> str:
        key = self.stored_key or self.specification.key
        return f"{key}-{compute_json_digest(self.inputs)[:8]}" if self.inputs else key


class TuningRecord(KeyedRecord):
    ranges: dict[str, tuple[float, float]]
    trials: list[TuningTrial]
    best: int
    seconds: float = 0.0
    """The compute time of all trials, or 0 if it is unknown."""

    @model_validator(mode="after")
    def _validate_best_trial(self) -> Self:
        if not 0 <= self.best < len(self.trials) or self.chosen.keys() != self.ranges.keys():
            raise ValueError(f"best={self.best} is not the index of a trial of these options")
        return self

    @property
    def chosen(self) -> dict[str, Any]:
        return self.trials[self.best].options

    @property
    def chosen_text(self) -> str:
        return ",".join(f"{name}={value:g}" for name, value in self.chosen.items() if value is not None)

    @property
    def rows(self) -> list[dict[str, Any]]:
        return [
            {
                **trial.options,
                "mean": trial.mean,
                "diverged": trial.diverged,
                "trial_seeds": trial.seeds or self.specification.setting.seeds,
                "point": trial.point,
                "chosen": index == self.best,
            }
            for index, trial in enumerate(self.trials)
        ]

    @property
    def warning(self) -> str:
        if diverged_count := self.trials[self.best].diverged:
            return f"the best trial diverged on {diverged_count} of the tuning seeds"
        edges = [f"{name}={self.chosen[name]:g}" for name in self.ranges if self._is_outermost(name)]
        return f"the best trial lies at the edge of the search, with {' and '.join(edges)}" if edges else ""

    def _is_outermost(self, name: str) -> bool:
        """Return whether the selected value is the smallest or largest of all trials, other than a bound of 0.

        A small search may try a secondary option on one side of its default only, which does not make that an edge.
        """
        if name != next(iter(self.ranges)) and self.chosen[name] == self.trials[0].options[name]:
            return False
        values = [trial.options[name] for trial in self.trials if trial.options[name] is not None]
        return bool(self.chosen[name]) and len(values) > 2 and self.chosen[name] in (min(values), max(values))


class ExecutionInfo(Record):
    engine: str
    engine_reason: str
    device: str = "cpu"
    device_reason: str = ""
    """Why `--device auto` chose the CPU although there is a GPU."""
    seeds_per_batch: int
    seed_batch_sizes: tuple[int, ...] = ()
    """The size of each batch, if extending a run with fewer seeds made them differ from `seeds_per_batch`."""
    threads: int
    place: tuple[int, int] = (0, 1)
    """The index and count of hyperparameter sets evaluated together, which can affect a metric's rounding."""
    processes: int | None = None
    """The process count of the distributed engine."""
    seconds: float
    reused_seconds: float = 0.0
    """The part of `seconds` that a finished run with fewer seeds or rounds had already spent."""


class MethodInfo(Record):
    """What a method's class declares about itself."""

    description: str = ""
    provenance: Provenance | None = None
    guarantees: tuple[Guarantee, ...] | None = None


class CellRecord(KeyedRecord):
    local_steps: int
    method: MethodInfo | None = None
    """It is unknown in format 1."""
    outside_guarantee: tuple[str, ...] = ()
    """The properties of the run that the method's closest guarantee does not cover."""
    uses_horizon: bool | None = None
    """Whether the method reads the run's total steps or rounds. It is unknown in format 1."""
    spectral_gap: float | None = None
    """Under a topology, 1 less the second largest eigenvalue magnitude of the mixing matrix."""
    link_load: float = 1.0
    """The fraction of all bytes that pass through the busiest node's link. It is 1 for a server."""
    task_sets: tuple[str, ...] = ()
    """The kinds of the two players' feasible sets."""
    supported_sets: tuple[str, ...] | None = None
    """The kinds of feasible set that the method supports, or None for all."""
    task_structures: tuple[str, ...] = ()
    required_structure: str | None = None
    """The name that the method requires in `task_structures`, or None."""
    scoring: Scoring
    execution: ExecutionInfo
    noise_fingerprint: str
    divergences: dict[int, str]
    """The reason, for each seed that diverged."""
    certified_seeds: list[int]
    """The seeds whose final gaps a reference solver confirmed."""
    tuning: TuningRecord | None = None
    reference_scores: list[float] | None = None
    """Each seed's score for the exact solution of the game averaged over the budget's samples."""
    real_scores: dict[str, float] | None = None
    """On a generative task, the metrics of real data."""
    label_counts: list[list[int]] | None = None
    """For seed 0, each worker's number of rows of each class."""
    checksums: dict[str, str] = Field(default_factory=dict)
    """The SHA-256 digest of each of the cell's other files. Format 1 has none."""
    provenance: dict[str, Any]
    requested_at: datetime
    """When a run last chose this version of the cell over another. The latest is the one reported."""

    @property
    def ranked_point(self) -> Point:
        return self.specification.point or self.scoring.point

    @property
    def name(self) -> str:
        device = "" if self.execution.device == "cpu" else f"-{self.execution.device}"
        return f"{super().name}-{self.execution.engine}{device}"


class CellResult(NamedTuple):
    record: CellRecord
    curves: pd.DataFrame
    files: Mapping[str, bytes] = {}
    """See `artifacts`."""
    means: pd.DataFrame | None = None
    """For a published cell, whose curves have only their ends: see `analysis.published_cells`."""

    @property
    def point_count(self) -> int:
        """The number of iterates that were evaluated, which are the first of `POINTS`."""
        return 3 if "consensus_error" in self.curves else 2

    @property
    def pictures(self) -> dict[int, bytes]:
        """The images of seed 0, by step."""
        return find_images(self.files, int(self.curves["step"].iloc[-1]))


def find_images(files: Mapping[str, bytes], last_step: int) -> dict[int, bytes]:
    """Return the images in order of step."""
    matches = filter(None, (re.fullmatch(r"picture(?:-(\d+))?\.png", name) for name in files))
    return dict(sorted((int(match[1] or last_step), files[match[0]]) for match in matches))
