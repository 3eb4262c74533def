"""The `Results` object that commands return, and `load`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from saddlebench.analysis.result_set import ResultSet
from saddlebench.analysis.selection import Selection
from saddlebench.errors import InputError
from saddlebench.schema.cell_record import CellRecord, CellResult
from saddlebench.schema.rate_record import RateRecord
from saddlebench.store.latest_versions import select_latest_versions
from saddlebench.store.result_store import ResultStore

if TYPE_CHECKING:  # matplotlib is slow to import; quotes keep `inspect.signature` working without it
    from matplotlib.figure import Figure


class Results(ResultSet):
    """The cells and convergence rates that `run`, `rates` and `load` return. A notebook displays them as tables."""

    def plot_curves(
        self,
        task: str | None = None,
        *,
        x: str = "rounds",
        metric: str | None = None,
        algorithms: str | Sequence[str] | None = None,
        rename: Mapping[str, str] | None = None,
        **columns: Any,
    ) -> "Figure":  # noqa: UP037
        """Plot a metric against a cost, with one line for each method.

        Args:
            task: The name or label of the task.
            x: `rounds`, `oracle_calls`, `bytes_sent` or `step`.
            metric: The name of one of the task's metrics. None selects the ranked one.
            algorithms: The methods to show, or to highlight if there are more than eight.
            rename: The display name for each name or label of a method or task.
            **columns: Values of settings or task options that select the results, such as `workers=4`.

        Returns:
            A matplotlib figure with the width of a paper's column.

        Raises:
            InputError: A name is unknown, or the arguments do not select exactly one leaderboard table.
        """
        from saddlebench.report import figure_queries

        selection = Selection.from_names(self, algorithms, task, rename)
        return figure_queries.plot_curves(selection, task, x, metric, columns)

    def plot_sweep(
        self,
        x: str,
        task: str | None = None,
        *,
        algorithms: str | Sequence[str] | None = None,
        rename: Mapping[str, str] | None = None,
        **columns: Any,
    ) -> "Figure":  # noqa: UP037
        """Plot the final score against an option or a setting, as `saddlebench report --x` does.

        Args:
            x: An option of the task or of a method, or a setting such as `workers` or `local_steps`.
            task: The name or label of the task.
            algorithms: The methods to show, or to highlight if there are more than eight.
            rename: The display name for each name or label of a method or task.
            **columns: Values of settings or task options that select the results, such as `workers=4`.

        Returns:
            A matplotlib figure with the width of a paper's column.

        Raises:
            InputError: A name is unknown, `x` does not vary, or the selected results also differ in another setting.
        """
        from saddlebench.report import figure_queries

        return figure_queries.plot_sweep(Selection.from_names(self, algorithms, task, rename), task, x, columns)

    def plot_tuning(
        self,
        task: str | None = None,
        *,
        algorithms: str | Sequence[str] | None = None,
        rename: Mapping[str, str] | None = None,
        **columns: Any,
    ) -> "Figure":  # noqa: UP037
        """Plot each tuning trial's score against the method's first tuned hyperparameter.

        Args:
            task: The name or label of the task.
            algorithms: The methods to show, or to highlight if there are more than eight.
            rename: The display name for each name or label of a method or task.
            **columns: Values of settings or task options that select the results, such as `workers=4`.

        Returns:
            A matplotlib figure with the width of a paper's column.

        Raises:
            InputError: A name is unknown, or the arguments do not select exactly one tuned leaderboard table.
        """
        from saddlebench.report import figure_queries

        return figure_queries.plot_tuning(Selection.from_names(self, algorithms, task, rename), task, columns)

    def plot_profiles(
        self,
        tasks: str | Sequence[str] | None = None,
        *,
        algorithms: str | Sequence[str] | None = None,
        rename: Mapping[str, str] | None = None,
        **columns: Any,
    ) -> "Figure":  # noqa: UP037
        """Plot performance profiles: the fraction of tasks on which each method is within a factor of the best.

        Args:
            tasks: The names or labels of the tasks. None selects all.
            algorithms: The methods to show, or to highlight if there are more than eight.
            rename: The display name for each name or label of a method or task.
            **columns: Values of settings or task options that select the results, such as `workers=4`.

        Returns:
            A matplotlib figure with the width of a paper's column.

        Raises:
            InputError: A name is unknown, or the arguments do not select two or more tasks of one track and setting.
        """
        from saddlebench.report import figure_queries

        return figure_queries.plot_profiles(Selection.from_names(self, algorithms, tasks, rename), columns)

    def plot_rates(self, algorithm: str | None = None, *, rename: Mapping[str, str] | None = None) -> "Figure":  # noqa: UP037
        """Plot one method's measured convergence rates with the claimed slopes.

        Args:
            algorithm: The name or label of the method.
            rename: The display name for the method's name or label.

        Returns:
            A matplotlib figure with one panel for each rate.

        Raises:
            InputError: `algorithm` does not select exactly one method with measured rates.
        """
        from saddlebench.report import figure_queries

        return figure_queries.plot_rates(Selection.from_names(self, algorithm, rename=rename), algorithm)

    def _repr_html_(self) -> str:
        from saddlebench.report.notebook import render_notebook_html

        return render_notebook_html(self)


def load(folder: str | Path, *others: str | Path) -> Results:
    """Load the latest version of each stored cell and convergence rate.

    Args:
        folder: A results directory.
        *others: More results directories to merge.

    Returns:
        The merged results.

    Raises:
        InputError: A directory is missing or holds no results.
    """
    readers: dict[str, Callable[[], CellResult]] = {}
    records: dict[str, CellRecord] = {}
    rates: dict[str, RateRecord] = {}
    for store in map(ResultStore, (folder, *others)):
        stored = [(cell.record, partial(CellResult, *cell)) for cell in store.read_published_cells()]
        stored += [(record, partial(store.read, record)) for record in map(store.read_record, store.list_cell_names())]
        stored_rates = store.rates.read_all()
        if not stored and not stored_rates:
            raise InputError(
                f"no results in {store.root}" if store.root.is_dir() else f"no such directory: {store.root}"
            )
        for record, reader in stored:
            if (name := record.name) not in records or records[name].requested_at <= record.requested_at:
                records[name], readers[name] = record, reader
        rates |= {r.name: r for r in stored_rates if r.name not in rates or rates[r.name].requested_at < r.requested_at}
    shown, shown_rates = select_latest_versions(list(records.values()), list(rates.values()))
    superseded_cells = records.keys() - {record.name for record in shown}
    superseded = sum(not records[name].specification.is_control for name in superseded_cells)
    superseded += len(rates) - len(shown_rates)
    return Results([readers[record.name]() for record in shown], shown_rates, superseded=superseded)
