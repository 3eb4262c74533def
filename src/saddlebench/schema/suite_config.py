"""The suite schema, also used for command and group overrides."""

import math
from collections.abc import Callable, Iterable, Mapping
from itertools import islice, permutations
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    ValidationError,
    WrapValidator,
    model_validator,
)

from saddlebench.errors import InputError, convert_validation_error, create_unknown_name_error
from saddlebench.schema.cell_spec import FIRST_TUNING_SEED, Aggregator, Attack, ClientWeights, Stragglers
from saddlebench.schema.scoring import Point

STEP_BUDGET = ("steps", "local_steps")
MAX_SEEDS = 100_000
MAX_CLIENTS, MAX_SIMULATED_WORKERS = 1_000_000, 10_000
MAX_CELLS = 300_000
MAX_COUNT, MAX_BYTES = 10**15, 10**18  # Both fit in int64, the type of the cost columns.

_CLASHES = [
    *((name, other) for name in STEP_BUDGET for other in ("rounds", "calls", "bytes")),
    ("rounds", "bytes"),
]


def _parse_list(value: object) -> object:
    if not isinstance(value, Iterable) or isinstance(value, str | Mapping):
        return [value]
    items = list(islice(value, MAX_CELLS + 1))
    if len(items) > MAX_CELLS:
        raise ValueError(f"should have at most {MAX_CELLS:,} items")
    return items


def _split_commas(value: object) -> object:
    return value.split(",") if isinstance(value, str) else value


def _reject_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _validate_byte_count(value: object, validate: Callable[[object], ByteSize]) -> ByteSize:
    try:
        return validate(_reject_boolean(value))
    except OverflowError:  # ByteSize converts through float.
        raise ValueError(f"should be less than or equal to {MAX_BYTES}") from None


type OneOrMore[Item] = Annotated[list[Item], Field(min_length=1), BeforeValidator(_parse_list)]
Count = Annotated[int, Field(gt=0), BeforeValidator(_reject_boolean)]
NonNegativeCount = Annotated[int, Field(ge=0), BeforeValidator(_reject_boolean)]
type NumberList[Item] = Annotated[OneOrMore[Item], BeforeValidator(_split_commas)]
WorkerCount = Annotated[Count, Field(le=MAX_CLIENTS)]
TrialCount = Annotated[Count, Field(le=10_000)]
SeedCount = Annotated[Count, Field(le=MAX_SEEDS)]
Seed = Annotated[int, Field(ge=0, le=2 * FIRST_TUNING_SEED), BeforeValidator(_reject_boolean)]
BudgetCount = Annotated[Count, Field(le=MAX_COUNT)]
Proportion = Annotated[float, Field(gt=0, le=1), BeforeValidator(_reject_boolean)]
ByteCount = Annotated[ByteSize, Field(gt=0, le=MAX_BYTES), WrapValidator(_validate_byte_count)]


class CliOption(NamedTuple):
    """How the command line presents a setting. Without `metavar` it is a boolean flag."""

    help: str
    metavar: str | None = None
    repeated_flags: tuple[str, ...] = ()


class SuiteConfig(BaseModel):
    """Benchmark settings. A field that is None falls back to the suite's value, then to the task's default."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    algorithms: Annotated[
        OneOrMore[Any] | None, CliOption("Such as 'local-sgda[lr=0.01]'.", "NAME", ("--algorithm", "-a"))
    ] = None
    tasks: Annotated[
        OneOrMore[Any] | None, CliOption("Such as 'bilinear[n=10,sigma=0.5]'.", "NAME", ("--task", "-t"))
    ] = None
    workers: Annotated[NumberList[WorkerCount] | None, CliOption("The number of workers, or a list: 1,4.", "M")] = None
    participation: Annotated[Proportion | None, CliOption("The fraction of workers active in a round.", "P")] = None
    cohort: Annotated[WorkerCount | None, CliOption("Workers active in a round, instead of a fraction.", "N")] = None
    client_weights: Annotated[
        ClientWeights | None, CliOption("Weight workers equally (default) or by their rows.", "equal|samples")
    ] = None
    stragglers: Annotated[Stragglers | None, CliOption("Workers take 1 to K steps a round.", "fixed|random")] = None
    topology: Annotated[
        str | Path | None, CliOption("Gossip on ring, torus, complete, random, or an edge list file.", "GRAPH")
    ] = None
    byzantine: Annotated[NonNegativeCount | None, CliOption("The number of workers that attack.", "COUNT")] = None
    attack: Annotated[Attack | None, CliOption("sign-flip (default), gaussian, ipm or alie.", "NAME")] = None
    aggregator: Annotated[
        Aggregator | None, CliOption("mean (default), median, trimmed-mean or geometric-median.", "NAME")
    ] = None
    bucket_size: Annotated[Count | None, CliOption("Messages averaged before a robust aggregator.", "N")] = None
    seeds: Annotated[SeedCount | None, CliOption("The number of seeds.", "N")] = None
    first_seed: Annotated[Seed | None, CliOption("The first seed. Default: 0.", "N")] = None
    steps: Annotated[BudgetCount | None, CliOption("The total number of steps, with --local-steps.", "T")] = None
    local_steps: Annotated[NumberList[BudgetCount] | None, CliOption("Local steps per round, or a list.", "K")] = None
    rounds: Annotated[BudgetCount | None, CliOption("The number of communication rounds.", "R")] = None
    calls: Annotated[
        NumberList[BudgetCount] | None, CliOption("Oracle calls per worker and communication round, or a list.", "C")
    ] = None
    bytes: Annotated[ByteCount | None, CliOption("Total bytes, such as 200kB, instead of --rounds.", "B")] = None
    tune: Annotated[bool | None, CliOption("First tune every algorithm's hyperparameters on other seeds.")] = None
    trials: Annotated[
        TrialCount | None, CliOption("Tuning trials per algorithm. Default: 128, or 32 on a network.", "N")
    ] = None
    tuning_seeds: Annotated[
        SeedCount | None, CliOption("Seeds of the best trials. Default: 32, or fewer on a network.", "N")
    ] = None
    trial_share: Annotated[Proportion | None, CliOption("The fraction of rounds that a trial runs.", "S")] = None
    point: Annotated[Point | None, CliOption("Rank every method at this iterate.", "average|last|tail")] = None
    controls: Annotated[bool | None, CliOption("Run the two controls. Default: in tables of several methods.")] = None
    published: Annotated[bool | None, CliOption("Reuse published cells, as the leaderboard suite does.")] = None

    @property
    def combinations(self) -> int:
        return math.prod(len(values or [0]) for values in (self.workers, self.local_steps, self.calls))

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise convert_validation_error(error, cls.model_fields.keys() - {"group"}) from None

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, fields: object) -> object:
        for name in fields if isinstance(fields, Mapping) else ():
            if name not in cls.model_fields:
                raise create_unknown_name_error("setting", name, cls.model_fields)
        return fields

    @model_validator(mode="after")
    def _validate_budget(self) -> Self:
        if any(self.has_any_field([one]) and self.has_any_field([other]) for one, other in _CLASHES):
            raise ValueError("give one budget: steps and local steps, or rounds and calls, or bytes and calls")
        if self.participation and self.cohort:
            raise ValueError("give either participation or cohort")
        return self

    def count_active_workers(self, workers: int) -> int:
        """Return the cohort size, or raise `InputError` if `workers` has no such cohort."""
        active = self.cohort or workers * (self.participation or 1)
        if not math.isclose(active, round(active), rel_tol=0.01):
            raise InputError(f"participation={self.participation} of {workers} is not a whole number of workers")
        if active > workers:
            raise InputError(f"cohort={self.cohort} exceeds workers={workers}")
        return round(active)

    def has_any_field(self, names: Iterable[str]) -> bool:
        return any(getattr(self, name) is not None for name in names)

    def override_config(self, base: SuiteConfig) -> SuiteConfig:
        """Return `base` overridden by the non-None fields of `self`, dropping conflicting budget fields of `base`."""
        dropped = {
            other
            for pair in (*_CLASHES, ("participation", "cohort"))
            for one, other in permutations(pair)
            if self.has_any_field([one])
        }
        inherited = {name: getattr(base, name) for name in SuiteConfig.model_fields if name not in dropped}
        overrides = {name: getattr(self, name) for name in SuiteConfig.model_fields if self.has_any_field([name])}
        return SuiteConfig.from_fields(inherited | overrides)


class SuiteFile(SuiteConfig):
    description: str = ""
    plugins: OneOrMore[Path] | None = None
    group: list[SuiteConfig] = Field(default_factory=list)
