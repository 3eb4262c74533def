"""`saddlebench.run`: plan, check, tune, run, store and track."""

import itertools
from contextlib import closing
from pathlib import Path
from typing import Any

import pandas as pd

from saddlebench.backends.batch_runner import CellFailure
from saddlebench.backends.distributed.launcher import enter_coordinator_role
from saddlebench.backends.engine_registry import uses_process_group
from saddlebench.commands.result_cache import ResultCache
from saddlebench.commands.runner import PluginFiles, Runner, enter_command_scope
from saddlebench.commands.tune import Tuner
from saddlebench.execution.saa_baseline import compute_reference_scores
from saddlebench.planning.batching import CellBatch, resolve_engine
from saddlebench.planning.plan import PlannedCell, add_controls, plan_cells
from saddlebench.planning.resource_limits import check_plan_size, check_time_limit
from saddlebench.results import Results
from saddlebench.schema.cell_record import CellResult
from saddlebench.schema.suite_config import SuiteConfig
from saddlebench.store.atomic_files import WriteError
from saddlebench.store.fallback_store import FallbackStore
from saddlebench.store.result_store import DEFAULT_OUTPUT_DIRECTORY, ResultStore
from saddlebench.tracking.mlflow_tracker import MlflowTracker

_SECONDS_TO_STORE, _SECONDS_TO_TRACK = 0.004, 0.07
"""Storage and MLflow overhead per cell. It dominates the runtime of a sweep of small cells."""


def run(
    suite: str | Path | None = None,
    *,
    plugins: PluginFiles = (),
    engine: str = "auto",
    device: str = "auto",
    backend: str = "local",
    jobs: int | None = None,
    out: str | Path = DEFAULT_OUTPUT_DIRECTORY,
    mlflow: bool = True,
    tracking_uri: str | None = None,
    progress: bool = True,
    **settings: Any,
) -> Results:
    """Run every algorithm on every task.

    An algorithm or a task is a name with options in brackets, a registered class, or an instance of one. Cells that
    are already stored in `out` are reused.

    Args:
        suite: The name of a built-in suite or the path of a suite file.
        plugins: Python files that register algorithms or tasks.
        engine: The name of an engine, or `auto`.
        device: The device of neural tasks and large games: `auto`, `cpu`, `cuda` or `cuda:N`.
        backend: `local` or `ray`.
        jobs: The number of cores to use. None uses all.
        out: The results directory.
        mlflow: Whether runs are recorded in MLflow.
        tracking_uri: The MLflow tracking URI. None uses `MLFLOW_TRACKING_URI`, or else a database in `out`.
        progress: Whether to show progress.
        **settings: Suite keys, such as `algorithms`, `tasks`, `workers` and `seeds`. They override the suite's
            values.

    Returns:
        The results of the requested cells.

    Raises:
        InputError: An argument is invalid. It is raised before any cell runs.
        CellsFailed: Some cells raised an exception or could not be stored. It is raised after the others finish.
    """
    with enter_coordinator_role(uses_process_group(engine)) as is_coordinator:
        if not is_coordinator:
            return Results([])
        store, overrides = ResultStore(out), SuiteConfig.from_fields(settings)
        runner = Runner(engine, jobs, progress=progress, device=device, backend=backend, checkpoints=store.checkpoints)
        tracker, fallback_store = MlflowTracker(store, tracking_uri, "run", enabled=mlflow), FallbackStore(store)
        with enter_command_scope(plugins) as (loader, files), closing(runner):
            planned = plan_cells(suite, overrides, files, loader)
            fallback_store.recover_results()
            return _RunSession(planned, runner, store).run_pending_cells(tracker, fallback_store)


def estimate(
    suite: str | Path | None = None,
    *,
    plugins: PluginFiles = (),
    engine: str = "auto",
    device: str = "auto",
    jobs: int | None = None,
    out: str | Path = DEFAULT_OUTPUT_DIRECTORY,
    mlflow: bool = True,
    **settings: Any,
) -> pd.DataFrame:
    """Plan a run without executing or storing it.

    Args:
        suite: The name of a built-in suite or the path of a suite file.
        plugins: Python files that register algorithms or tasks.
        engine: The name of an engine, or `auto`.
        device: The device of neural tasks and large games: `auto`, `cpu`, `cuda` or `cuda:N`.
        jobs: The number of cores to use. None uses all.
        out: The results directory.
        mlflow: Whether runs are recorded in MLflow.
        **settings: Suite keys, such as `algorithms`, `tasks`, `workers` and `seeds`. They override the suite's
            values.

    Returns:
        A table with the columns `task_label`, `algorithm_label`, `setting`, `action`, `engine` and `seconds` (the
        estimated runtime). `action` is `stored` for a reused cell, `tune` for tuning trials, `control` for a
        control, and otherwise `run`.

    Raises:
        InputError: An argument is invalid. It is raised before any cell runs.
        CellsFailed: An algorithm or a task raised an exception during planning.
    """
    runner, overrides = Runner(engine, jobs, progress=False, device=device), SuiteConfig.from_fields(settings)
    with enter_command_scope(plugins) as (loader, files):
        session = _RunSession(plan_cells(suite, overrides, files, loader), runner, ResultStore(out))
        return session.estimate(_SECONDS_TO_STORE + mlflow * _SECONDS_TO_TRACK)


class _RunSession:
    def __init__(self, planned: list[PlannedCell], runner: Runner, store: ResultStore) -> None:
        """Validate the plan and prepare its batches, without writing to `store`."""
        check_plan_size(planned)
        planned = add_controls(planned)
        self._runner, self._store = runner, store
        self._done: dict[str, CellResult] = {}
        use_published = any(cell.published for cell in planned)
        self._cache = ResultCache(store, runner.engine, runner.device, use_published=use_published)
        self._tuner = Tuner(planned, runner, store, self._cache.find_tunings())
        self._seen: set[str] = set()
        self._batches = self._prepare_batches(self._tuner.list_runnable_cells())
        self._references: dict[object, list[float] | None] = {}

    def _prepare_batches(self, cells: list[PlannedCell]) -> list[CellBatch]:
        new = {key: cell for cell in cells if (key := cell.specification.key) not in self._seen}
        self._seen.update(new)
        self._done |= self._cache.find_cells(new)
        return self._runner.prepare_batches([cell for key, cell in new.items() if key not in self._done])

    def run_pending_cells(self, tracker: MlflowTracker, store: FallbackStore) -> Results:
        runner = self._runner
        tuning_seconds = sum(batch.estimated_seconds * ratio for batch, ratio in self._tuner.list_first_batches())
        check_time_limit(runner.estimate_wall_seconds(self._batches) + tuning_seconds)
        self._store.create()
        tracker.announce_destination(runner.display.print_message)
        with tracker, runner.keep_processes():
            try:
                self._run_cells(tracker, store)
                error_message = store.error_message
            except WriteError as error:
                error_message = str(error)
            keys = dict.fromkeys(cell.specification.key for cell in self._tuner.list_runnable_cells())
            results = Results([self._done[key] for key in keys if key in self._done], mlflow_uri=tracker.working_uri)
            tracker.log_tables(results)
            runner.raise_failures(results, error_message)
        return results

    def _run_cells(self, tracker: MlflowTracker, store: FallbackStore) -> None:
        runner, done = self._runner, self._done
        for tuning in self._tuner.run_searches(store):
            runner.display.report_tuning(tuning)
        cell_batches = self._batches + self._prepare_batches(self._tuner.list_runnable_cells())
        pending = {cell.specification.key: cell for cell_batch in cell_batches for cell in cell_batch.cells}
        self._cache.mark_as_latest(done)
        control_count = sum(cell.specification.is_control for cell in pending.values())
        reused = [cell for cell in done.values() if not cell.record.specification.is_control]
        message = f"Cells: {len(pending) - control_count} to run, {len(reused)} reused"
        if published_count := sum(cell.means is not None for cell in reused):
            message += f" ({published_count} published)"
        runner.display.print_message(f"{message}; controls: {control_count} to run" if control_count else message)
        tracker.log_missing_cells([cell for cell in reused if cell.means is None])
        self._references |= {_get_table_key(cell): cell.record.reference_scores for cell in reused}
        counts = itertools.count(1)
        with closing(runner.run_batches(cell_batches)) as finishing:
            for outcomes in finishing:
                cells = {c.record.specification.key: c for c in outcomes if isinstance(c, CellResult)}
                cells = {key: self._attach_saa_baseline(cell, pending[key]) for key, cell in cells.items()}
                done |= cells
                done |= zip(cells, store.write_cells(cells.values()), strict=True)
                self._store.delete_checkpoints(cells)
                for key in cells:
                    if not store.error_message and not pending[key].specification.is_control:
                        tracker.log_cell(done[key])
                for outcome in outcomes:
                    runner.display.report_outcome(outcome, next(counts), len(pending))

    def _attach_saa_baseline(self, cell: CellResult, planned: PlannedCell) -> CellResult:
        if planned.specification.is_control:
            return cell
        table = _get_table_key(cell)
        if table not in self._references:
            self._references[table] = None
            try:
                self._references[table] = compute_reference_scores(planned)
            except Exception as error:  # The cell's own result is still stored.
                self._runner.failures.append(CellFailure.from_error(planned.specification, error))
        return cell._replace(record=cell.record.model_copy(update={"reference_scores": self._references[table]}))

    def estimate(self, storage_seconds: float) -> pd.DataFrame:
        pending = self._batches + self._runner.prepare_batches(self._tuner.list_pending_cells())
        batches = list(map(resolve_engine, pending))
        self._runner.raise_failures(Results([]))
        eager_types = {type(batch.job.algorithm) for batch in batches if batch.engine.is_fallback}
        actions = [
            ("tune", resolve_engine(batch) if type(batch.job.algorithm) in eager_types else batch, ratio, 0.0)
            for batch, ratio in self._tuner.list_first_batches()
        ]
        actions += [("run", batch, 1.0, storage_seconds) for batch in batches]
        all_batches = [batch for _, batch, _, _ in actions]
        cpu_seconds = sum(batch.estimated_seconds for batch in all_batches)
        speedup = cpu_seconds / (self._runner.estimate_wall_seconds(all_batches) or 1)
        rows = [
            (cell.record.specification, "stored", cell.record.execution.engine, 0.0)
            for cell in self._done.values()
            if not cell.record.specification.is_control
        ]
        for action, batch, ratio, overhead in actions:
            seconds = ratio * batch.estimated_seconds / len(batch.cells) / speedup + overhead
            for cell in batch.cells:
                specification = cell.specification
                rows.append(
                    (specification, "control" if specification.is_control else action, batch.engine.name, seconds)
                )
        columns = ["task_label", "algorithm_label", "setting", "action", "engine", "seconds"]
        frame = pd.DataFrame(
            [(s.task.label, s.algorithm.label, str(s.setting), *rest) for s, *rest in rows], columns=columns
        )
        return frame.groupby(columns[:-1], as_index=False, sort=False).sum()


def _get_table_key(cell: CellResult) -> object:
    specification = cell.record.specification
    return specification.task.label, specification.setting
