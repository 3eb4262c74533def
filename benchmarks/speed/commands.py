"""Every command and Python entry point, on a small input and on one that is ten times as large."""

import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import chdir
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import saddlebench as sb

from .timing import time_call

Timings = Iterator[tuple[str, Callable[[], object]]]


def _create_command(arguments: str) -> Callable[[], object]:
    words = [sys.executable, "-m", "saddlebench", *shlex.split(arguments)]
    # Without these variables, runs are recorded in the temporary directory and not on the user's MLflow server.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MLFLOW_")}
    return partial(subprocess.run, words, check=True, capture_output=True, env=environment)


def _generate_scaling_benchmarks(factor: int) -> Timings:
    """The store has 1,000 or 10,000 cells: 50 step sizes on 20 or 200 games."""
    games = "".join(f'"bilinear[n=7,sigma={index / 200}]",' for index in range(1, 20 * factor + 1))
    methods = "".join(f'"local-segda[lr={index / 500}]",' for index in range(1, 51))
    Path("sweep.toml").write_text(f"tasks = [{games}]\nalgorithms = [{methods}]\nseeds = 5\nrounds = 20\n")
    workers = ",".join(map(str, range(1, factor + 1)))
    pair = ("local-segda[lr=0.01]", "local-segda[lr=0.1]")
    yield "`run --dry-run` of the sweep", _create_command("run sweep.toml --dry-run")
    yield "`run --no-mlflow`", _create_command("run sweep.toml --out store --no-mlflow")
    yield "the same, finished", _create_command("run sweep.toml --out store --no-mlflow")
    yield "`report --figures none`", _create_command("report store --figures none")
    yield "`compare`", _create_command(f"compare store {pair[0]} --against {pair[1]}")
    yield "`replay` of one method", _create_command(f"replay store -a {pair[0]}")
    loaded: list[sb.Results] = []
    yield "`sb.load`", lambda: loaded.append(sb.load("store"))
    yield "`Results.curves`", lambda: loaded[0].curves
    yield "`Results.leaderboard()`", lambda: loaded[0].leaderboard()
    yield "`Results.standings()`", lambda: loaded[0].standings()
    yield (
        "`run` with MLflow: every method, at 1 or 10 worker counts",
        _create_command(f"run -t l1-game[n=7] --rounds 20 --workers {workers} --out tracked"),
    )
    yield "`rates`, one method: 20 or 200 seeds", _create_command(f"rates -a mb-adaprox --seeds {20 * factor}")
    yield "`new`", _create_command("new task mine")
    yield "`test`: 50 or 500 rows a worker", _create_command(f"test mine.py -t mine[rows={50 * factor}]")


def generate_table_rows() -> Iterator[list[str]]:
    yield ["command", "small", "ten times as large"]
    columns = []
    for factor in (1, 10):
        with TemporaryDirectory() as directory, chdir(directory):
            columns.append(
                {name: f"{time_call(action):.1f} s" for name, action in _generate_scaling_benchmarks(factor)}
            )
    yield from ([name, *(column[name] for column in columns)] for name in columns[0])
    with TemporaryDirectory() as directory, chdir(directory):
        _create_command("new algorithm mine")()
        for name, arguments in (
            ("`--help`", "--help"),
            ("`list`", "list"),
            ("`run`, which is `quick`", "run"),
            ("the same, finished", "run"),
            ("`report` of that", "report results/local"),
            ("`check --fast -a local-adaseg`", "check --fast -a local-adaseg"),
            ("`run leaderboard --plugin mine.py`", "run leaderboard --plugin mine.py --out board"),
        ):
            yield [name, f"{time_call(_create_command(arguments)):.1f} s", ""]
