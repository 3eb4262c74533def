"""Runs cell batches in the current process or in a local process pool."""

import os
import threading
import time
from collections import deque
from collections.abc import Generator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import suppress
from functools import partial
from typing import Any

import loky
import psutil

from saddlebench.backends.batch_runner import (
    BatchOutcomes,
    create_failures,
    run_batch,
    run_serialized_batch,
    sort_longest_first,
)
from saddlebench.backends.serialization import SerializedJob
from saddlebench.engines.devices import CPU
from saddlebench.execution.thread_limits import THREAD_LIMITS
from saddlebench.garbage_collection import raise_gc_threshold
from saddlebench.planning.batching import CellBatch

_MIN_SECONDS_FOR_POOL = 15
_SERIAL_SECONDS_PER_BATCH = 0.1
"""Verification, evaluation and other Python code, which threads cannot share."""
_MEMORY_LEAK_ENVIRONMENT = {"LOKY_MAX_MEMORY_LEAK_SIZE": "8e9"}
"""By default loky restarts, with a warning, a process that grows by 300 MB after its first batch."""


def get_core_count(jobs: int | None) -> int:
    cores: int = loky.cpu_count()
    return min(jobs or cores, cores)


def create_process_pool(process_count: int) -> Any:
    initializer = partial(_initialize_process, os.getpid())
    return loky.ProcessPoolExecutor(
        process_count, env=THREAD_LIMITS | _MEMORY_LEAK_ENVIRONMENT, initializer=initializer
    )


def _initialize_process(parent_pid: int) -> None:
    raise_gc_threshold()
    threading.Thread(target=_exit_with_parent, args=(parent_pid,), daemon=True).start()


def _exit_with_parent(parent_pid: int) -> None:
    """Terminates this process when process `parent_pid` exits, including after SIGKILL."""
    with suppress(psutil.NoSuchProcess):  # On Windows, os.getppid() is unchanged after the parent exits.
        parent = psutil.Process(parent_pid)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    os._exit(1)


def _should_use_pool(cell_batches: list[CellBatch], jobs: int | None, core_count: int) -> bool:
    if min(core_count, len(cell_batches)) < 2:
        return False
    if any(batch.job.device != CPU for batch in cell_batches):
        return jobs is not None  # Each pool process allocates separate GPU memory.
    if len(cell_batches) < core_count and all(batch.engine.parallelism == "either" for batch in cell_batches):
        return False  # Threads use all cores, and one process per batch would not.
    return jobs is not None or sum(batch.estimated_seconds for batch in cell_batches) > _MIN_SECONDS_FOR_POOL


def _should_pool_threaded_batches(cell_batches: list[CellBatch], core_count: int) -> bool:
    """Whether batches that could use threads are so many, and so evenly sized, that processes are faster."""
    seconds = [batch.estimated_seconds + _SERIAL_SECONDS_PER_BATCH for batch in cell_batches]
    return core_count > 1 and sum(seconds) > max([_MIN_SECONDS_FOR_POOL, *(4 * core_count * each for each in seconds)])


class LocalBackend:
    """Its processes, with their imports and compiled kernels, serve all calls until `close`."""

    def __init__(self, jobs: int | None) -> None:
        self._jobs, self._core_count = jobs, get_core_count(jobs)
        self._pool: Any = None
        self._process_count = 0

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(kill_workers=True)
        self._pool, self._process_count = None, 0

    def run_batches(self, cell_batches: list[CellBatch], provenance: dict[str, Any]) -> Generator[BatchOutcomes]:
        """Yields the outcomes of each batch as it completes."""
        threaded = [batch for batch in cell_batches if batch.engine.parallelism == "threads"]
        others = [batch for batch in cell_batches if batch.engine.parallelism != "threads"]
        pools_threaded = _should_pool_threaded_batches(threaded, self._core_count)
        pools_others = _should_use_pool(others, self._jobs, self._core_count)
        pools_others |= pools_threaded and all(batch.job.device == CPU for batch in others)
        for batch in cell_batches:
            if not (pools_threaded if batch.engine.parallelism == "threads" else pools_others):
                yield run_batch(batch, provenance, self._core_count)
        # Threaded batches stay in order, because neighbors often share a kernel.
        pooled = (sort_longest_first(others) if pools_others else []) + (threaded if pools_threaded else [])
        interrupted = yield from self._run_in_pool(pooled, provenance)
        # One crashed process breaks the whole pool, so each affected batch is retried alone.
        for batch, _ in interrupted:
            crashes = yield from self._run_in_pool([batch], provenance)
            for _, error in crashes:
                yield create_failures(batch, error)

    def _run_in_pool(
        self, cell_batches: list[CellBatch], provenance: dict[str, Any]
    ) -> Generator[BatchOutcomes, None, list[tuple[CellBatch, BaseException]]]:
        """Yields the outcomes of each batch, and returns the (batch, error) pairs interrupted by a process crash."""
        pending, interrupted = deque(cell_batches), list[tuple[CellBatch, BaseException]]()
        while pending:
            if self._process_count < (process_count := min(self._core_count, len(cell_batches))):
                self.close()
                self._pool, self._process_count = create_process_pool(process_count), process_count
            running, is_broken = dict[Future[Any], CellBatch](), False
            try:
                while running or (pending and not is_broken):
                    if pending and not is_broken and len(running) <= process_count:
                        cell_batch = pending.popleft()
                        try:
                            serialized_job = SerializedJob.from_job(cell_batch, cell_batch.job, is_remote=False)
                            running[self._pool.submit(run_serialized_batch, serialized_job, provenance)] = cell_batch
                        except BrokenExecutor:
                            pending.appendleft(cell_batch)
                            is_broken = True
                        except Exception:  # Serialization failed, for example on a plugin's lock or open file.
                            yield run_batch(cell_batch, provenance, cores=1)
                        continue
                    for future in wait(running, return_when=FIRST_COMPLETED).done:
                        cell_batch, error = running.pop(future), future.exception()
                        if isinstance(error, BrokenExecutor):
                            interrupted.append((cell_batch, error))
                            is_broken = True
                        else:
                            yield future.result() if error is None else create_failures(cell_batch, error)
            finally:
                if running or is_broken:
                    self.close()
        return interrupted
