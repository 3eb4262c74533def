"""Runs the GPU tests, the GPU speed table and the paper-scale WGAN suite in resumable, time-limited invocations.

    python -m benchmarks.gpu run      on the GPU machine; repeat it while the exit status is 75
    python -m benchmarks.gpu merge    on any machine, with a copy of the archive

Every `run` ends by writing the archive. If the output directory is absent, `run` restores it from the archive, so the
next invocation may be on another machine. `merge` writes results/SUITE from the archive.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).parents[1]
STAGES = ("tests", "speed", "suite")
EXIT_INCOMPLETE = 75
"""EX_TEMPFAIL of sysexits.h: the timeout expired, and another invocation continues the work."""

_EXIT_NO_DEVICE = 69
_MAX_ARCHIVED_FILE_BYTES = 2**20
"""Excludes weights and optimizer states. Cells, tunings and the checkpoints of finished trials are smaller."""


class ProgressFile:
    """A JSON object that is saved atomically after every update."""

    def __init__(self, directory: Path, name: str) -> None:
        self._path = directory / f"{name}.json"
        self.entries: dict[str, Any] = json.loads(self._path.read_bytes()) if self._path.exists() else {}

    def save_entry(self, key: str, value: object) -> None:
        self.entries[key] = value
        temporary_path = self._path.with_suffix(".tmp")
        temporary_path.write_text(json.dumps(self.entries, indent=1), encoding="utf-8")
        temporary_path.replace(self._path)


class _ResumePlugin:
    """A pytest plugin that records each test's outcome, and deselects the tests that passed or were skipped."""

    def __init__(self, progress: ProgressFile) -> None:
        self._progress = progress

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        items[:] = [item for item in items if self._progress.entries.get(item.nodeid, "failed") == "failed"]

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            self._progress.save_entry(report.nodeid, report.outcome)


def _run_tests(options: argparse.Namespace) -> None:
    import pytest

    status = pytest.main(["-q", str(options.tests)], [_ResumePlugin(ProgressFile(options.out, "tests"))])
    sys.exit(0 if status == pytest.ExitCode.NO_TESTS_COLLECTED else int(status))


def _run_speed_table(options: argparse.Namespace) -> None:
    from .speed import networks

    progress = ProgressFile(options.out, "speed")
    for task in options.speed_tasks or networks.list_tasks(options.device):
        if task not in progress.entries:
            progress.save_entry(task, networks.measure_row(task, options.device))
            print(progress.entries[task], flush=True)


def _run_suite(options: argparse.Namespace) -> None:
    import saddlebench as sb

    sb.run(options.suite, tune=True, device=options.device, jobs=options.jobs, out=options.out / "suite", mlflow=False)


def _run_stage(stage: str, options: argparse.Namespace) -> None:
    import torch

    if options.device != "cpu" and not torch.cuda.is_available():
        print(f"Error: --device {options.device} needs a CUDA GPU, and torch finds none.", file=sys.stderr)
        sys.exit(_EXIT_NO_DEVICE)
    device_name = "CPU" if options.device == "cpu" else torch.cuda.get_device_name(options.device)
    ProgressFile(options.out, "machines").save_entry(stage, f"{device_name}, torch {torch.__version__}")
    {"tests": _run_tests, "speed": _run_speed_table, "suite": _run_suite}[stage](options)


def _run_stage_in_subprocess(stage: str, options: argparse.Namespace, timeout_seconds: float) -> str:
    """Returns `finished`, `failed` or `interrupted`. A separate process isolates a CUDA error from later stages."""
    process = multiprocessing.get_context("spawn").Process(target=_run_stage, args=(stage, options))
    process.start()
    try:
        process.join(timeout_seconds)
        if process.exitcode == _EXIT_NO_DEVICE:
            sys.exit(2)  # The stage has not started, so it is not recorded as failed.
        return {None: "interrupted", 0: "finished"}.get(process.exitcode, "failed")
    finally:
        if process.is_alive():
            descendants = psutil.Process(process.pid).children(recursive=True)
            process.kill()  # Safe at any time, since all progress is written atomically.
            for descendant in descendants:
                with suppress(psutil.NoSuchProcess):
                    descendant.kill()
            process.join()


def run_stages(options: argparse.Namespace) -> int:
    """Runs the unfinished stages until `options.timeout` expires, and returns the exit status.

    A failed stage runs again only if `options.stages` names it, so that it does not delay the later stages.
    """
    deadline = time.monotonic() + options.timeout
    if options.archive.exists() and not options.out.exists():
        _extract_archive(options.archive, options.out)
    options.out.mkdir(parents=True, exist_ok=True)
    statuses, stages = ProgressFile(options.out, "stages"), options.stages or STAGES
    skipped_statuses = ("finished",) if options.stages else ("finished", "failed")
    try:
        for stage in stages:
            if statuses.entries.get(stage) not in skipped_statuses and time.monotonic() < deadline:
                statuses.save_entry(stage, _run_stage_in_subprocess(stage, options, deadline - time.monotonic()))
    finally:
        _write_archive(options.out, options.archive)
    outcomes = {stage: statuses.entries.get(stage, "not started") for stage in stages}
    print(*(f"{stage}: {outcome}" for stage, outcome in outcomes.items()), f"Archive: {options.archive}", sep="\n")
    if set(outcomes.values()) - {"finished", "failed"}:
        return EXIT_INCOMPLETE
    return int("failed" in outcomes.values())


def _write_archive(directory: Path, archive_path: Path) -> None:
    archive_path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = archive_path.with_name(f".draft-{archive_path.name}")
    paths = [path for path in sorted(directory.rglob("*")) if path.is_file() and path != archive_path]
    with zipfile.ZipFile(temporary_path, "w", zipfile.ZIP_DEFLATED) as archive:
        for path in paths:
            name = path.relative_to(directory).as_posix()
            if ".draft-" not in name and path.stat().st_size <= _MAX_ARCHIVED_FILE_BYTES:
                archive.write(path, name)
    temporary_path.replace(archive_path)


def _extract_archive(archive_path: Path, directory: Path) -> None:
    try:
        with zipfile.ZipFile(archive_path) as archive:
            archive.extractall(directory)
    except (OSError, zipfile.BadZipFile) as error:
        sys.exit(f"Error: cannot extract {archive_path}: {error}")


def _render_summary(directory: Path) -> str:
    statuses, machines = (ProgressFile(directory, name).entries for name in ("stages", "machines"))
    lines = ["# GPU run", "", "| stage | status | device |", "|---|---|---|"]
    lines += [f"| {stage} | {statuses.get(stage, 'not started')} | {machines.get(stage, '')} |" for stage in STAGES]
    if outcomes := ProgressFile(directory, "tests").entries:
        counts = (f"{list(outcomes.values()).count(kind)} {kind}" for kind in ("passed", "failed", "skipped"))
        lines += ["", "## Tests", "", f"{', '.join(counts)}."]
        lines += [f"- `{name}` failed" for name, outcome in outcomes.items() if outcome == "failed"]
    if rows := list(ProgressFile(directory, "speed").entries.values()):
        lines += ["", "## Speed", "", f"| {' | '.join(rows[0])} |", "|---" * len(rows[0]) + "|"]
        lines += [f"| {' | '.join(row.values())} |" for row in rows]
    return "\n".join(lines) + "\n"


def merge_archive(archive_path: Path, target_directory: Path) -> None:
    """Writes gpu.md, and the leaderboard of the archive's finished cells, to `target_directory`."""
    import saddlebench as sb

    from .publish import PARTS, write_part

    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        _extract_archive(archive_path, directory)
        target_directory.mkdir(parents=True, exist_ok=True)
        (target_directory / "gpu.md").write_text(_render_summary(directory), encoding="utf-8")
        if any(directory.glob("suite/cells/*/cell.json")):
            runs = {"leaderboard-mnist-paper": sb.load(directory / "suite")}
            write_part(runs, [], PARTS["leaderboard-mnist"], target_directory)
    print(f"Wrote {target_directory}")


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=("run", "merge"))
    parser.add_argument("--archive", type=Path, default=ROOT / "results/local/gpu.zip")
    parser.add_argument("--suite", default="leaderboard-mnist-paper", help="a suite's name or file")
    parser.add_argument("--stages", nargs="+", choices=STAGES, help="run only these, even if they failed before")
    parser.add_argument("--timeout", type=float, default=540, help="in seconds; default: 540")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--jobs", type=int, help="the number of processes that share the GPU in the suite")
    parser.add_argument("--tests", type=Path, default=ROOT / "tests/engines/test_gpu.py")
    parser.add_argument("--speed-tasks", nargs="+", metavar="TASK", help="the rows of the speed table")
    parser.add_argument("--out", type=Path, default=ROOT / "results/local/gpu", help="the output directory of run")
    parser.add_argument("--results", type=Path, default=ROOT / "results", help="the parent directory for merge")
    options = parser.parse_args(arguments)
    if options.command == "merge":
        merge_archive(options.archive, options.results / Path(options.suite).stem)
        return 0
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX would reserve 75% of the GPU's memory.
    return run_stages(options)


if __name__ == "__main__":
    sys.exit(main())
