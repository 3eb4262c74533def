"""`saddlebench.replay`: recompute stored cells with their recorded configuration and compare the results."""

import ast
import dataclasses
import glob
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, get_args, get_type_hints

import numpy as np
import pandas as pd

from saddlebench.analysis.published_cells import round_unranked_values
from saddlebench.commands.runner import PluginFiles, Runner, enter_command_scope
from saddlebench.contract.options import Configurable
from saddlebench.errors import InputError, expand_home
from saddlebench.planning.batching import get_trace_key
from saddlebench.planning.plan import PlannedCell, plan_cell
from saddlebench.plugins.configuration import ConfiguredPlugin, configure_plugin, serialize_option
from saddlebench.plugins.registry import ALGORITHMS, TASKS, Registry
from saddlebench.results import load
from saddlebench.schema.cell_record import CellResult
from saddlebench.schema.cell_spec import PluginSpec
from saddlebench.schema.labels import matches_plugin_spec

_ROW = ["seed", "step", "point"]


class _PendingReplay(NamedTuple):
    stored: CellResult
    planned: PlannedCell
    changes: list[str]


def replay(
    folder: str | Path,
    *,
    algorithms: Sequence[str] | None = None,
    tasks: Sequence[str] | None = None,
    plugins: PluginFiles = (),
    data: str | Path = ".",
    jobs: int | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Recompute stored cells and compare the results, without writing anything.

    Args:
        folder: The results directory.
        algorithms: Names or labels of the algorithms to replay. None selects all.
        tasks: Names or labels of the tasks to replay. None selects all.
        plugins: Python files that register algorithms or tasks.
        data: The directory in which data files are searched by name.
        jobs: The number of cores to use. None uses all.
        progress: Whether to show progress.

    Returns:
        One row for each selected cell, whose `outcome` is `same`, `differs` or `not run`. `difference` is the largest
        relative difference, and `remark` states what changed or why the cell did not run.

    Raises:
        InputError: `folder` contains no results, or no stored cell matches the selection.
    """
    stored = [cell for cell in load(folder).cells if _is_selected(cell, algorithms or (), tasks or ())]
    if not stored:
        raise InputError(f"{folder} has no such cells")
    outcomes: dict[str, tuple[str, float, str]] = {}
    with enter_command_scope(plugins) as (loader, files):
        loader.load(files)
        groups = defaultdict(list)
        for cell in stored:
            execution = cell.record.execution
            groups[execution.engine, execution.device, execution.processes].append(cell)
        for (engine, device, processes), cells in groups.items():
            try:
                runner = Runner(engine, processes or jobs, progress=progress, device=device)
            except InputError as error:
                outcomes |= {cell.record.name: ("not run", np.nan, str(error)) for cell in cells}
            else:
                outcomes |= _replay_cells(cells, runner, expand_home(data))
    rows = [
        (s.task.label, s.algorithm.label, str(s.setting), cell.record.name, *outcomes[cell.record.name])
        for cell in stored
        for s in [cell.record.specification]
    ]
    return pd.DataFrame(
        rows, columns=["task_label", "algorithm_label", "setting", "cell", "outcome", "difference", "remark"]
    )


def _is_selected(cell: CellResult, algorithms: Sequence[str], tasks: Sequence[str]) -> bool:
    specification = cell.record.specification
    pairs = ((algorithms, specification.algorithm), (tasks, specification.task))
    for selectors, part in pairs:
        texts = [selectors] if isinstance(selectors, str) else selectors
        if texts and not any(matches_plugin_spec(text, part) for text in texts):
            return False
    return True


def _replay_cells(cells: list[CellResult], runner: Runner, data: Path) -> dict[str, tuple[str, float, str]]:
    outcomes, pending = {}, {}
    for cell in cells:
        try:
            planned, changes = _plan_stored_cell(cell, data)
            pending[planned.specification.key] = _PendingReplay(cell, planned, changes)
        except InputError as error:
            outcomes[cell.record.name] = ("not run", np.nan, str(error))
    cell_batches = []
    for replay_batch in _group_replay_batches(list(pending.values())):
        try:
            prepared = runner.prepare_batches(_pad_batch(replay_batch))
        except InputError as error:
            outcomes |= {member.stored.record.name: ("not run", np.nan, str(error)) for member in replay_batch}
        else:
            execution = replay_batch[0].stored.record.execution
            cell_batches += [
                replace(
                    batch,
                    fixed_seeds_per_batch=execution.seeds_per_batch,
                    fixed_seed_batch_sizes=execution.seed_batch_sizes,
                )
                for batch in prepared
            ]
    for repeated in runner.run(cell_batches):
        if isinstance(repeated, CellResult) and (member := pending.get(repeated.record.specification.key)):
            outcomes[member.stored.record.name] = _compare_cells(member.stored, repeated, member.changes)
    for failure in runner.failures:
        if member := pending.get(failure.specification.key):
            outcomes[member.stored.record.name] = ("not run", np.nan, failure.report)
    return outcomes


def _group_replay_batches(members: list[_PendingReplay]) -> list[list[_PendingReplay]]:
    """Group `members` into batches in which each cell keeps its recorded batch index."""
    replay_batches, seen = defaultdict(list), Counter[object]()
    for member in members:
        execution = member.stored.record.execution
        kind = (
            get_trace_key(member.planned),
            execution.place[1],
            execution.seeds_per_batch,
            execution.seed_batch_sizes,
        )
        replay_batches[kind, seen[kind, execution.place]].append(member)
        seen[kind, execution.place] += 1
    return list(replay_batches.values())


def _pad_batch(replay_batch: list[_PendingReplay]) -> list[PlannedCell]:
    """Pad the batch to its recorded size with copies of the first cell, each under an unused key."""
    first, placed = (
        replay_batch[0].planned,
        {member.stored.record.execution.place[0]: member.planned for member in replay_batch},
    )
    return [
        placed.get(index)
        or replace(first, specification=first.specification.model_copy(update={"semantics": -1 - index}))
        for index in range(replay_batch[0].stored.record.execution.place[1])
    ]


def _plan_stored_cell(cell: CellResult, data: Path) -> tuple[PlannedCell, list[str]]:
    """Return the planned cell with its stored specification, and the components whose version has changed."""
    stored = cell.record.specification
    task, algorithm = rebuild_plugin(TASKS, stored.task, data), rebuild_plugin(ALGORITHMS, stored.algorithm, data)
    planned = plan_cell(task, algorithm, stored.setting)
    current = planned.specification
    changes = {
        "the method's code": current.algorithm.version != stored.algorithm.version,
        "the task's code": current.task.version != stored.task.version,
        "the library's semantics": current.semantics != stored.semantics,
    }
    return replace(planned, specification=stored), [name for name, changed in changes.items() if changed]


def rebuild_plugin[Kind: Configurable](
    registry: Registry[Kind], plugin_spec: PluginSpec, data: Path
) -> ConfiguredPlugin[Kind]:
    if (entry := registry.get(plugin_spec.name)) is None:
        raise InputError(f"the {registry.kind} {plugin_spec.name} is not registered; give its file with --plugin")
    hints, defaults = get_type_hints(entry.cls), {f.name: f.default for f in dataclasses.fields(entry.cls)}
    options: dict[str, Any] = {}
    for name, value in plugin_spec.options.items():
        kinds = (hints.get(name), *get_args(hints.get(name)))
        if not isinstance(value, str) or str in kinds:
            options[name] = value
        elif Path in kinds:
            options[name] = _find_data_file(name, value, data)
        elif name not in defaults or serialize_option(name, defaults[name], entry.cls) != value:
            options[name] = value
            with suppress(ValueError, SyntaxError):
                options[name] = (
                    literal if isinstance(literal := ast.literal_eval(value), tuple | list | dict) else value
                )
    plugin = configure_plugin(registry, plugin_spec.name, options)
    for name, value in plugin_spec.options.items():
        if plugin.spec.options[name] != value:
            raise InputError(f"{plugin_spec.name}'s option {name}={value} cannot be made again")
    return plugin


def _find_data_file(option: str, recorded: str, directory: Path) -> Path:
    name = recorded.rpartition("@")[0]
    for file in directory.rglob(glob.escape(name)):
        if file.is_file() and serialize_option(option, file, Path) == recorded:
            return file
    raise InputError(f"no file under {directory} is {name} as it was then; give its directory with --data")


def _compare_cells(stored: CellResult, repeated: CellResult, changes: list[str]) -> tuple[str, float, str]:
    """Return the outcome, difference and remark. Compare only the rows of `stored`: a published cell has fewer."""
    before = stored.curves.set_index(_ROW).astype(float)
    curves = repeated.curves if stored.means is None else round_unranked_values(repeated)
    after = curves.set_index(_ROW).reindex(index=before.index, columns=before.columns).astype(float)
    if before.equals(after):
        return "same", 0.0, ""
    relative = (before - after).abs() / np.maximum(before.abs(), after.abs())
    difference = np.inf if (before.isna() != after.isna()).any(axis=None) else float(np.nanmax(relative))
    inputs = stored.record.inputs
    changes += [f"the input {name}" for name in inputs if repeated.record.inputs.get(name) != inputs[name]]
    changes += _describe_changes(stored.record.provenance, repeated.record.provenance)
    return (
        "differs",
        difference,
        f"changed: {'; '.join(changes)}" if changes else "nothing recorded has changed",
    )


def _describe_changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    names = [name for name in before if name in after and before[name] != after[name]]
    return [f"{name} from {before[name]} to {after[name]}" for name in names]
