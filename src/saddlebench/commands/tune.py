"""Runs the hyperparameter searches of a plan, and applies their results to its cells."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import batched

from saddlebench.commands.runner import Runner
from saddlebench.planning.batching import CellBatch
from saddlebench.planning.hyperparameter_search import RUNGS, HyperparameterSearch
from saddlebench.planning.plan import PlannedCell
from saddlebench.schema.cell_record import TuningRecord
from saddlebench.store.fallback_store import FallbackStore
from saddlebench.store.result_store import ResultStore

_SEARCHES_PER_GROUP = 32
"""The searches of a group advance together, to keep all cores busy, and are stored before the next group starts."""


class Tuner:
    """Reuses the tuning records in `finished`, and runs a search for each remaining cell of the tuned track."""

    def __init__(
        self, cells: list[PlannedCell], runner: Runner, store: ResultStore, finished: dict[str, TuningRecord]
    ) -> None:
        self._runner, self._store = runner, store
        self._cells: list[tuple[PlannedCell, str | None]] = []
        searches = {}
        for cell in cells:
            key = None
            if budget := cell.specification.setting.tuning:
                search = HyperparameterSearch(cell, budget)
                key = search.specification.key
                searches[key] = search
            self._cells.append((cell, key))
        self._records = {key: finished[key] for key in searches if key in finished}
        self._searches = [search for key, search in searches.items() if key not in self._records]
        self._first_trials = {search: search.plan_rung(0) for search in self._searches}
        self._first_batches = {search: runner.prepare_batches(trials) for search, trials in self._first_trials.items()}

    def list_first_batches(self) -> list[tuple[CellBatch, float]]:
        """Returns the batches of the first rung, each with the ratio of its whole search's runs to that rung's."""
        batches = []
        for search, trials in self._first_trials.items():
            ratio = search.total_seed_runs / (len(trials) * trials[0].specification.setting.seeds)
            batches += [(batch, ratio) for batch in self._first_batches[search]]
        return batches

    def run_searches(self, store: FallbackStore) -> Iterator[TuningRecord]:
        """Runs the searches and stores their records. An interrupted command resumes from the trials' checkpoints."""
        if self._searches:
            self._runner.display.print_message(f"Tunings: {len(self._searches)} to run, {len(self._records)} reused")
        remaining_count = len(self._searches)
        for group in batched(self._searches, _SEARCHES_PER_GROUP, strict=False):
            searches, trial_keys = list(group), set[str]()
            for index in range(len(RUNGS)):
                searches = self._run_rung(searches, index, trial_keys)
            records = [search.build_record() for search in searches]
            for record in records:
                store.write(partial(ResultStore.write_tuning, tuning=record))
                self._records[record.specification.key] = record
            if len(searches) == len(group):
                self._store.delete_checkpoints(trial_keys)
            remaining_count -= len(group)
            if remaining_count:
                self._runner.display.print_message(f"Tunings: {remaining_count} remaining")
            yield from records

    def _run_rung(
        self, searches: list[HyperparameterSearch], index: int, trial_keys: set[str]
    ) -> list[HyperparameterSearch]:
        """Returns the searches in which no trial raised an exception, and adds the trials' keys to `trial_keys`."""
        if index == 0:
            trials = [self._first_trials[search] for search in searches]
            batches = [batch for search in searches for batch in self._first_batches[search]]
        else:
            trials = [search.plan_rung(index) for search in searches]
            batches = self._runner.prepare_batches([trial for group in trials for trial in group])
        finished = {position for position, group in enumerate(trials) if not group}
        for position, cells in self._runner.run_groups(trials, batches):
            searches[position].record_rung(cells)
            trial_keys.update(cell.record.specification.key for cell in cells)
            finished.add(position)
        return [searches[position] for position in sorted(finished)]

    def list_runnable_cells(self) -> list[PlannedCell]:
        """Returns the untuned cells, and the tuned ones with their selected hyperparameters and iterate."""
        cells = []
        for cell, key in self._cells:
            if key is None:
                cells.append(cell.select_point())
            elif record := self._records.get(key):
                tuned = cell.replace_options(record.chosen).select_point(record.trials[record.best].point)
                cells.append(replace(tuned, tuning=record))
        return cells

    def list_pending_cells(self) -> list[PlannedCell]:
        """Returns the cells whose search has not finished."""
        return [cell for cell, key in self._cells if key is not None and key not in self._records]
