"""Batching and execution of cells, with progress output. Callers store the results."""

import os
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any

from saddlebench.backends.batch_runner import BatchOutcomes, CellFailure, CellOutcome
from saddlebench.backends.distributed.launcher import run_on_process_group
from saddlebench.backends.distributed.process_group import is_under_torchrun
from saddlebench.backends.engine_registry import get_engine_candidates, uses_process_group
from saddlebench.backends.local import LocalBackend, get_core_count
from saddlebench.backends.ray_cluster import RayCluster
from saddlebench.commands.progress import ProgressDisplay
from saddlebench.engines.devices import CPU
from saddlebench.errors import InputError, create_unknown_name_error, expand_home, format_value
from saddlebench.execution.provenance import collect_provenance
from saddlebench.execution.thread_limits import limit_threads
from saddlebench.planning.batch_planner import BatchPlanner
from saddlebench.planning.batching import CellBatch, group_by_trace
from saddlebench.planning.plan import PlannedCell
from saddlebench.plugins.loader import PluginLoader
from saddlebench.plugins.object_digest import preserve_versions
from saddlebench.plugins.runtime_inputs import record_inputs
from saddlebench.results import Results
from saddlebench.schema.cell_record import CellResult

BACKENDS = ("local", "ray")
MAX_JOBS = 10**6

PluginFiles = str | Path | Sequence[str | Path]


class CellsFailed(RuntimeError):
    """Some cells raised an exception or could not be stored.

    Args:
        failures: The failed cells. The message lists each distinct error once.
        results: The cells that finished.
        error_message: The storage error, if any.

    Attributes:
        results: The cells that finished.
    """

    def __init__(self, failures: list[CellFailure], results: Results, error_message: str = "") -> None:
        # The cells of a sweep often fail with the same error, so duplicates are only counted.
        first = {failed.report: failed for failed in reversed(failures)}
        shown = [failed for failed in failures if first[failed.report] is failed]
        lines = [f"{failed.specification} failed: {failed.report}" for failed in shown]
        others = len(failures) - len(shown)
        super().__init__(
            "\n".join(
                lines
                + [f"Cells that failed in the same way: {others}"] * (others > 0)
                + [f"Error: {error_message}."] * bool(error_message)
            )
        )
        self.results = results


class Runner:
    def __init__(
        self,
        engine: str,
        jobs: int | None,
        *,
        progress: bool,
        device: str = CPU,
        backend: str = "local",
        checkpoints: Path | None = None,
    ) -> None:
        self._uses_process_group = uses_process_group(engine)
        if backend not in BACKENDS:
            raise create_unknown_name_error("backend", backend, BACKENDS)
        if jobs is not None and not (isinstance(jobs, Integral) and 0 < jobs <= MAX_JOBS):
            raise InputError(f"jobs={format_value(jobs)}: should be an integer from 1 to {MAX_JOBS:,}")
        if self._uses_process_group and backend == "ray":
            raise InputError(f"the {engine} engine starts its own processes, and does not run on Ray")
        if self._uses_process_group and ":" in device:
            raise InputError("each process takes its own GPU: give --device cuda, and choose with CUDA_VISIBLE_DEVICES")
        self._cluster = RayCluster(jobs) if backend == "ray" else None
        resolve_remote_device = self._cluster.resolve_device if self._cluster else None
        self._planner = BatchPlanner(get_engine_candidates(engine), device, checkpoints, resolve_remote_device)
        self.engine, self.device, self.display = engine, device, ProgressDisplay(quiet=not progress)
        self._jobs, self._local_backend, self._keeps_processes = jobs, LocalBackend(jobs), False
        self.failures: list[CellFailure] = []

    def close(self) -> None:
        if self._cluster is not None:
            self._cluster.close()

    @contextmanager
    def keep_processes(self) -> Iterator[None]:
        """Local processes are reused until the outermost of these contexts ends."""
        was_keeping, self._keeps_processes = self._keeps_processes, True
        try:
            yield
        finally:
            self._keeps_processes = was_keeping
            if not was_keeping:
                self._local_backend.close()

    @cached_property
    def provenance(self) -> dict[str, Any]:
        return collect_provenance()

    def prepare_batches(self, cells: Sequence[PlannedCell]) -> list[CellBatch]:
        """Group `cells` into batches. `InputError` propagates; other exceptions are appended to `failures`."""
        cell_batches = []
        with _preserve_plugin_versions(cells):
            for trace_group in group_by_trace(list({cell.specification.key: cell for cell in cells}.values())):
                while trace_group:
                    try:
                        cell_batches.append(self._prepare_batch(trace_group))
                        trace_group = trace_group[len(cell_batches[-1].cells) :]
                    except InputError:
                        raise
                    except (Exception, SystemExit) as error:
                        self.failures.append(CellFailure.from_error(trace_group.pop(0).specification, error))
        return cell_batches

    def _prepare_batch(self, trace_group: list[PlannedCell]) -> CellBatch:
        cell_batch = self._planner.plan_batch(trace_group)
        if not self._uses_process_group:
            return cell_batch
        processes = int(os.environ["WORLD_SIZE"]) if is_under_torchrun() else self._jobs or max(2, get_core_count(None))
        return replace(cell_batch, process_count=min(cell_batch.job.workers, processes))

    def estimate_wall_seconds(self, cell_batches: Sequence[CellBatch]) -> float:
        seconds = [cell_batch.estimated_seconds for cell_batch in cell_batches]
        serial = [
            s for s, cell_batch in zip(seconds, cell_batches, strict=True) if cell_batch.engine.parallelism != "threads"
        ]
        return max([sum(seconds) / get_core_count(self._jobs), *serial])

    def run(self, cell_batches: list[CellBatch]) -> Generator[CellOutcome]:
        with closing(self.run_batches(cell_batches)) as outcome_batches:
            for outcomes in outcome_batches:
                yield from outcomes

    def run_batches(self, cell_batches: list[CellBatch]) -> Generator[BatchOutcomes]:
        """Yield the outcomes of each batch on completion. Failed cells are also appended to `failures`."""
        cells = [cell for cell_batch in cell_batches for cell in cell_batch.cells]
        with (
            _preserve_plugin_versions(cells),
            self.keep_processes(),
            self.display.show_progress_bar(len(cells)) as advance,
            closing(self._dispatch_batches(cell_batches)) as outcome_batches,
        ):
            for outcomes in outcome_batches:
                self.failures += [outcome for outcome in outcomes if isinstance(outcome, CellFailure)]
                advance(len(outcomes))
                yield outcomes

    def _dispatch_batches(self, cell_batches: list[CellBatch]) -> Generator[BatchOutcomes]:
        if self._cluster is not None:
            return self._cluster.run_batches(cell_batches, self.provenance)
        if self._uses_process_group:
            return run_on_process_group(cell_batches, self.provenance)
        return self._local_backend.run_batches(cell_batches, self.provenance)

    def run_groups(
        self, groups: Sequence[Sequence[PlannedCell]], cell_batches: list[CellBatch]
    ) -> Iterator[tuple[int, list[CellResult]]]:
        """Yield each group's index and results once all its cells finish. Groups may share cells."""
        keys = [[cell.specification.key for cell in group] for group in groups]
        groups_of, done = defaultdict(set), {}
        for index, group in enumerate(keys):
            for key in group:
                groups_of[key].add(index)
        for outcome in self.run(cell_batches):
            if isinstance(outcome, CellResult):
                done[key := outcome.record.specification.key] = outcome
                for index in sorted(groups_of[key]):
                    if all(member in done for member in keys[index]):
                        yield index, [done[member] for member in keys[index]]

    def raise_failures(self, results: Results, error_message: str = "") -> None:
        if self.failures or error_message:
            raise CellsFailed(self.failures, results, error_message)


@contextmanager
def enter_command_scope(plugins: PluginFiles) -> Iterator[tuple[PluginLoader, list[Path]]]:
    """Limit threads and record inputs for one command. Yield the plugin loader and the paths of `plugins`."""
    files = [plugins] if isinstance(plugins, str | Path) else plugins
    with PluginLoader() as loader, limit_threads(), record_inputs():
        yield loader, [expand_home(file) for file in files]


def _preserve_plugin_versions(cells: Sequence[PlannedCell]) -> Any:
    return preserve_versions({type(part) for cell in cells for part in (cell.algorithm, cell.task)})
