"""Expands a suite and a command's overrides into a list of cells."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import product
from pathlib import Path
from typing import Any

from saddlebench.contract.algorithm import (
    Algorithm,
    chooses_clients,
    declares_client_state,
    find_unmet_requirement,
    supports_gossip,
    supports_partial_participation,
    supports_stragglers,
)
from saddlebench.contract.options import TASK_SCALES
from saddlebench.contract.reference_solver import Reference
from saddlebench.contract.task import Task, bind_worker_count
from saddlebench.engines.simulation import SEMANTICS
from saddlebench.errors import ContractError, InputError
from saddlebench.planning.federation import resolve_aggregation, resolve_topology
from saddlebench.planning.suite_files import DEFAULT_SUITE, find_suite, read_suite
from saddlebench.planning.task_scales import compute_scaled_defaults, get_range_factor
from saddlebench.planning.task_structures import list_missing_task_groups
from saddlebench.plugins.configuration import (
    ConfiguredPlugin,
    label_with_fixed_options,
    replace_options,
    resolve_plugin,
)
from saddlebench.plugins.grids import expand_grids
from saddlebench.plugins.loader import PluginLoader
from saddlebench.plugins.method_info import get_method_info
from saddlebench.plugins.registry import ALGORITHMS, REFERENCES, TASKS
from saddlebench.schema.cell_record import RESERVED_COLUMNS, TuningRecord
from saddlebench.schema.cell_spec import (
    CONTROL_COLUMNS,
    FIRST_TUNING_SEED,
    Budget,
    ByteBudget,
    CellConfig,
    CellSpec,
    CostBudget,
    StepBudget,
    TuningBudget,
)
from saddlebench.schema.scoring import Point
from saddlebench.schema.suite_config import MAX_CELLS, MAX_SIMULATED_WORKERS, STEP_BUDGET, SuiteConfig, SuiteFile

DEFAULT_WORKERS = 4
DEFAULT_TRIALS, DEFAULT_TUNING_SEEDS = 128, 32
DEFAULT_NEURAL_TRIALS, MAX_DEFAULT_NEURAL_TUNING_SEEDS = 32, 4


@dataclass(frozen=True)
class PlannedCell:
    specification: CellSpec
    algorithm: Algorithm
    task: Task
    reference: Reference | None
    fixed_options: frozenset[str]
    """The names of the algorithm options that the user set."""
    records_curves: bool = True
    """If False, only the first and last evaluation points are evaluated."""
    tuning: TuningRecord | None = None
    published: bool = False
    """Whether a published result may be used instead of running the cell."""
    controls: bool | None = None
    """Whether its table gets the control cells. None means if it has several methods."""

    @property
    def method(self) -> ConfiguredPlugin[Algorithm]:
        return ConfiguredPlugin(self.algorithm, self.specification.algorithm, self.fixed_options)

    def replace_options(self, options: Mapping[str, Any]) -> PlannedCell:
        """Returns the cell with `options` applied. The algorithm label, used by tables and baselines, is unchanged."""
        after = replace_options(ALGORITHMS, self.method, options)
        plugin_spec = self.specification.algorithm.model_copy(update={"options": after.spec.options})
        specification = self.specification.model_copy(update={"algorithm": plugin_spec})
        return replace(self, specification=specification, algorithm=after.instance)

    def replace_specification(self, **fields: Any) -> PlannedCell:
        return replace(self, specification=self.specification.model_copy(update=fields))

    def select_point(self, point: Point | None = None) -> PlannedCell:
        """Returns the cell ranked at the user's iterate, or else at `point`, or else at the task's default."""
        setting, scoring = self.specification.setting, self.task.scoring
        return self.replace_specification(point=setting.point or point or scoring.default_ranked_point)


def plan_cells(
    suite_name: str | Path | None,
    overrides: SuiteConfig,
    files: Sequence[Path],
    plugins: PluginLoader,
    *,
    selecting: bool = False,
    adds_required_tasks: bool = False,
) -> list[PlannedCell]:
    """Loads the plugins and returns the distinct cells of the suite, with `overrides` applied.

    If `selecting` is True or `suite_name` is set, a task without options matches all suite tasks of that name.
    With `adds_required_tasks`, a method whose `required_structure` the suite lacks runs on the tasks that have it.

    Raises:
        InputError: The configuration is invalid. Errors that require running an algorithm are not detected here.
    """
    suite, directory = SuiteFile(), Path()
    if suite_name is not None or overrides.tasks is None:
        file = find_suite(suite_name or DEFAULT_SUITE)
        suite, directory = read_suite(file), file.parent
    plugins.load(directory / plugin for plugin in suite.plugins or ())
    added = plugins.load(files)

    groups, cell_count = [], 0
    for task, group in _resolve_tasks(suite, directory, overrides, added.tasks, selecting or suite_name is not None):
        if overrides.algorithms is not None:
            algorithms = expand_grids(ALGORITHMS, overrides.algorithms)
        else:
            listed = group.algorithms or [entry.name for entry in ALGORITHMS]
            algorithms = expand_grids(ALGORITHMS, [*listed, *added.algorithms], directory)
        groups.append((task, overrides.override_config(group), algorithms))
        cell_count += len(algorithms) * groups[-1][1].combinations
        if cell_count > MAX_CELLS:
            raise InputError(f"the plan has at least {cell_count:,} cells; the limit is {MAX_CELLS:,}")

    if adds_required_tasks:
        groups += list_missing_task_groups(groups)
    cells: dict[str, PlannedCell] = {}
    inapplicable: dict[str, bool] = {}
    topology_directory = directory if overrides.topology is None else Path()
    for task, settings, algorithms in groups:
        for setting, algorithm in product(
            _generate_cell_configs(settings, task.instance, topology_directory), algorithms
        ):
            if settings.algorithms is None and _get_skip_reason(algorithm, setting):
                continue  # The default algorithm list omits algorithms that do not support this configuration.
            if reason := get_inapplicability_reason(algorithm, task, setting.honest_workers):
                inapplicable[reason] = settings.algorithms is not None or algorithm.spec.name in added.algorithms
                continue
            cell = plan_cell(task, algorithm, setting)
            cell = replace(cell, published=bool(settings.published), controls=settings.controls)
            cells.setdefault(cell.specification.key, cell)
    if inapplicable and not cells:
        raise InputError(next(iter(inapplicable)))
    for reason, was_requested in inapplicable.items():
        if was_requested:
            logging.getLogger("saddlebench").warning("%s.", reason)
    if overrides.has_any_field(["trials", "tuning_seeds", "trial_share"]) and not any(
        c.specification.setting.tuning for c in cells.values()
    ):
        raise InputError("trials and tuning seeds need --tune")
    return list(cells.values())


def add_controls(cells: list[PlannedCell]) -> list[PlannedCell]:
    """Returns `cells` followed by the control cells of their tables."""
    tables = defaultdict(list)
    for cell in cells:
        tables[cell.specification.task.label, cell.specification.setting].append(cell)
    controls = []
    for (_, setting), (cell, *others) in tables.items():
        is_requested = bool(others) if cell.controls is None else cell.controls
        if is_requested and _supports_controls(setting):
            task = ConfiguredPlugin(cell.task, cell.specification.task, frozenset())
            for name in CONTROL_COLUMNS:
                control = plan_cell(task, resolve_plugin(ALGORITHMS, name), setting)
                controls.append(replace(control, reference=None, published=cell.published))
    return cells + controls


def _supports_controls(setting: CellConfig) -> bool:
    """A control sends no bytes, and its extragradient step takes two oracle calls."""
    budget = setting.budget
    has_budget = isinstance(budget, StepBudget) or (isinstance(budget, CostBudget) and budget.calls > 1)
    is_regular = setting.stragglers is None and setting.aggregation is None
    return has_budget and is_regular and setting.active_workers == setting.workers > 1


def _resolve_tasks(
    suite: SuiteFile, directory: Path, overrides: SuiteConfig, added: list[str], selecting: bool
) -> Iterator[tuple[ConfiguredPlugin[Task], SuiteConfig]]:
    """Yields each task with its group. A command-line task matches groups by its options, or else by its name."""
    groups = [group.override_config(suite) for group in suite.group] or [suite]
    listed = [(task, group) for group in groups for task in expand_grids(TASKS, group.tasks or (), directory)]
    if overrides.tasks is None:
        if not all(group.tasks for group in groups) and not added:
            raise InputError("the suite, or one of its groups, lists no tasks")
        yield from listed
        added = [name for name in added if all(task.spec.name != name for task, _ in listed)]
    for task in expand_grids(TASKS, overrides.tasks or added):
        name_matches = [(other, group) for other, group in listed if other.spec.name == task.spec.name]
        if task.fixed_options:
            exact_matches = [(other, group) for other, group in name_matches if other.spec.label == task.spec.label]
            matches = [(task, group) for _, group in exact_matches or name_matches]
        else:
            matches = [(other if selecting else task, group) for other, group in name_matches]
        yield from matches or [(task, suite)]


def _generate_cell_configs(settings: SuiteConfig, task: Task, directory: Path) -> Iterator[CellConfig]:
    for workers, budget in product(settings.workers or [DEFAULT_WORKERS], _list_budgets(settings, task)):
        if settings.client_weights == "samples" and (settings.topology or resolve_aggregation(settings, workers)):
            raise InputError("client_weights=samples needs a server that takes the mean of honest workers")
        seeds = settings.seeds or task.defaults.seeds
        if settings.tune and (settings.first_seed or 0) + seeds > FIRST_TUNING_SEED:
            raise InputError(f"a tuned method is never scored on the tuning seeds, from {FIRST_TUNING_SEED:,}")
        yield CellConfig(
            workers=workers,
            active_workers=settings.count_active_workers(workers),
            client_weights=settings.client_weights or "equal",
            budget=budget,
            seeds=seeds,
            first_seed=settings.first_seed or 0,
            tuning=_create_tuning_budget(settings, task) if settings.tune else None,
            point=settings.point,
            topology=resolve_topology(settings, workers, directory),
            aggregation=resolve_aggregation(settings, workers),
            stragglers=settings.stragglers,
        )


def _create_tuning_budget(settings: SuiteConfig, task: Task) -> TuningBudget:
    trials, seeds = DEFAULT_TRIALS, DEFAULT_TUNING_SEEDS
    if task.neural:
        trials, seeds = DEFAULT_NEURAL_TRIALS, min(task.defaults.seeds, MAX_DEFAULT_NEURAL_TUNING_SEEDS)
    return TuningBudget(
        trials=settings.trials or trials, seeds=settings.tuning_seeds or seeds, share=settings.trial_share or 1
    )


def _list_budgets(settings: SuiteConfig, task: Task) -> list[Budget]:
    defaults = task.defaults
    if defaults.local_steps and not settings.has_any_field([*STEP_BUDGET, "rounds", "calls", "bytes"]):
        return [StepBudget(steps=defaults.rounds * defaults.local_steps, local_steps=defaults.local_steps)]
    if not settings.has_any_field(STEP_BUDGET):
        return [
            ByteBudget(bytes=settings.bytes, calls=calls)
            if settings.bytes
            else CostBudget(rounds=settings.rounds or defaults.rounds, calls=calls)
            for calls in settings.calls or [defaults.calls]
        ]
    if settings.steps is None or settings.local_steps is None:
        raise InputError("steps and local steps go together: give both --steps and --local-steps")
    for k in settings.local_steps:
        if settings.steps % k:
            below = settings.steps // k * k
            nearest = " or ".join(str(steps) for steps in (below, below + k) if steps)
            raise InputError(f"steps={settings.steps} is not a multiple of local_steps={k}; try {nearest}")
    return [StepBudget(steps=settings.steps, local_steps=k) for k in settings.local_steps]


def count_simulated_workers(algorithm: Algorithm, setting: CellConfig) -> int:
    return setting.active_workers if declares_client_state(algorithm) else setting.workers


def _get_skip_reason(algorithm: ConfiguredPlugin[Algorithm], setting: CellConfig) -> str:
    method, name = algorithm.instance, algorithm.spec.name
    if setting.active_workers < setting.workers and not supports_partial_participation(method):
        return f"{name} is not defined under partial participation"
    if setting.stragglers and not supports_stragglers(method):
        return f"{name} is not defined with stragglers"
    if setting.topology and not supports_gossip(method):
        return f"{name} needs a server, and is not defined under a topology"
    if setting.client_weights == "samples" and not method.client_weights:
        return f"{name} is not defined with client_weights=samples"
    if setting.aggregation and chooses_clients(method):
        return f"{name} samples its clients, and is not defined with byzantine or aggregator"
    if count_simulated_workers(method, setting) > MAX_SIMULATED_WORKERS:
        return (
            f"{name} would simulate more than {MAX_SIMULATED_WORKERS:,} workers in a round. A larger population "
            "needs a cohort within that limit, and a method that defines get_client_state"
        )
    return ""


def get_inapplicability_reason(
    algorithm: ConfiguredPlugin[Algorithm], task: ConfiguredPlugin[Task], workers: int
) -> str:
    """Returns why the method does not support the task's structure or feasible sets, or an empty string."""
    reason = find_unmet_requirement(algorithm.instance, bind_worker_count(task.instance, workers))
    return reason and f"{algorithm.spec.name} is not applicable to {task.spec.label}: {reason}"


def plan_cell(task: ConfiguredPlugin[Task], algorithm: ConfiguredPlugin[Algorithm], setting: CellConfig) -> PlannedCell:
    if reason := _get_skip_reason(algorithm, setting) or get_inapplicability_reason(
        algorithm, task, setting.honest_workers
    ):
        raise InputError(reason)
    get_method_info(type(algorithm.instance))  # An invalid declaration is rejected before the run.
    task = replace(task, instance=bind_worker_count(task.instance, setting.honest_workers))
    for metric in task.instance.scoring.metrics:
        if metric.name in RESERVED_COLUMNS:
            raise ContractError(f"task {task.spec.name}: a metric cannot be named {metric.name}")
    # With tuning, an option fixed at its default value must produce a different label from a tuned option.
    method = label_with_fixed_options(algorithm) if setting.tuning else algorithm.spec
    search_space = _get_search_space(algorithm, task.instance) if setting.tuning else {}
    specification = CellSpec(
        task=task.spec, algorithm=method, setting=setting, semantics=SEMANTICS, search_space=search_space
    )
    reference = REFERENCES.get(task.spec.name)
    has_gap = any(metric.name == "duality_gap" for metric in task.instance.scoring.metrics)
    reference_solver = reference.cls() if reference and has_gap else None
    cell = PlannedCell(specification, algorithm.instance, task.instance, reference_solver, algorithm.fixed_options)
    try:
        defaults = compute_scaled_defaults(algorithm, task.instance, setting.honest_workers)
    except InputError as error:
        raise type(error)(f"{specification}: {error}") from error
    return cell.replace_options(defaults) if defaults else cell


def _get_search_space(algorithm: ConfiguredPlugin[Algorithm], task: Task) -> dict[str, tuple[float, float]]:
    """Returns the declared ranges, less those of fixed options and of multiples of fixed options.

    The task's `timescale_ratio` widens the range of `lr_y`.
    """
    ranges: dict[str, tuple[float, float]] = {}
    for field in fields(algorithm.instance):
        scale = field.metadata.get("scale")
        if scale not in (None, *TASK_SCALES) and not hasattr(algorithm.instance, scale):
            raise ContractError(f"{algorithm.spec.name}: {field.name} has scale={scale!r}, which is not an option")
        is_tunable = "range" in field.metadata and scale in (None, *TASK_SCALES, *ranges)
        if is_tunable and field.name not in algorithm.fixed_options:
            (low, high), factor = field.metadata["range"], get_range_factor(field, task)
            ranges[field.name] = (min(low, low * factor), max(high, high * factor))
    return ranges
