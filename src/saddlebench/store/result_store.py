"""A results directory. Each cell is a subdirectory that is created atomically."""

import hashlib
import io
import shutil
import time
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from saddlebench.errors import InputError, expand_home
from saddlebench.schema.cell_record import CellRecord, CellResult, TuningRecord
from saddlebench.schema.cell_spec import compute_json_digest
from saddlebench.schema.rate_record import RateRecord
from saddlebench.store.artifacts import LazyArtifacts
from saddlebench.store.atomic_files import (
    CorruptFileError,
    RecordDirectory,
    WriteError,
    make_temporary_path,
    read_record,
    replace_file,
    serialize_record,
    write_and_fsync,
)
from saddlebench.store.published_archive import read_archive, serialize_archive

DEFAULT_OUTPUT_DIRECTORY = Path("results/local")
RECORD_FILE, CURVES_FILE = "cell.json", "curves.parquet"

_SECONDS_TO_WRITE = 3600


class ResultStore:
    def __init__(self, root: str | Path) -> None:
        self.root = expand_home(root)
        self._cells, self.checkpoints = self.root / "cells", self.root / "checkpoints"
        self.tunings, self.rates = (
            RecordDirectory(self.root / "tunings", TuningRecord),
            RecordDirectory(self.root / "rates", RateRecord),
        )

    def create(self) -> None:
        try:
            self._cells.mkdir(parents=True, exist_ok=True)
            with self._create_temporary_directory():
                pass
            for temporary_path in (*self._cells.glob(".draft-*"), *self.checkpoints.glob(".draft-*")):
                with suppress(OSError):  # A recent path may belong to a running command.
                    if time.time() - temporary_path.stat().st_mtime > _SECONDS_TO_WRITE:
                        shutil.rmtree(temporary_path) if temporary_path.is_dir() else temporary_path.unlink()
        except OSError as error:
            raise InputError(f"cannot write results to {self.root}: {error.strerror}") from None

    def get_cell_directory(self, record: CellRecord) -> Path:
        return self._cells / record.name

    def list_cell_names(self) -> list[str]:
        return sorted(directory.name for directory in self._cells.glob("[!.]*/"))

    def read_record(self, name: str) -> CellRecord:
        record = read_record(self._cells / name / RECORD_FILE, CellRecord)
        if record.name != name:
            raise CorruptFileError.from_path(self._cells / name / RECORD_FILE)
        return record

    def read(self, record: CellRecord) -> CellResult:
        """Raises `CorruptFileError` if a file differs from its checksum. An artifact may have been deleted."""
        directory = self.get_cell_directory(record)
        contents = {}
        for name, checksum in record.checksums.items():
            with suppress(FileNotFoundError):
                contents[name] = (directory / name).read_bytes()
                if _compute_checksum(contents[name]) != checksum:
                    raise CorruptFileError.from_path(directory / name)
        try:
            curves = _parse_parquet(contents.get(CURVES_FILE) or (directory / CURVES_FILE).read_bytes())
            if not record.checksums:
                _validate_row_order(curves, record)
        except (OSError, KeyError, ValueError, pa.ArrowException) as error:
            raise CorruptFileError.from_path(directory / CURVES_FILE) from error
        return CellResult(record, curves, LazyArtifacts(directory))

    def write(self, cell: CellResult) -> CellResult:
        """Returns the cell without its artifacts in memory."""
        try:
            return self._write_cell(cell)
        except OSError as error:
            raise WriteError(f"cannot write results to {self.root}: {error.strerror}") from None

    def _write_cell(self, cell: CellResult) -> CellResult:
        directory = self.get_cell_directory(cell.record)
        contents = {CURVES_FILE: _serialize_parquet(cell.curves), **cell.files}
        checksums = {name: _compute_checksum(content) for name, content in contents.items()}
        record = cell.record.model_copy(update={"checksums": checksums})
        with self._create_temporary_directory() as temporary_path:
            for name, content in (contents | {RECORD_FILE: _serialize_json(record)}).items():
                write_and_fsync(temporary_path / name, content)
            if directory.exists():
                try:
                    self.read(self.read_record(directory.name))
                except CorruptFileError:
                    shutil.rmtree(directory, ignore_errors=True)
            try:
                temporary_path.rename(directory)
            except OSError:
                if not (directory / RECORD_FILE).exists():  # otherwise another command finished the same cell
                    raise
        return cell._replace(record=record, files=LazyArtifacts(directory))

    def write_tuning(self, tuning: TuningRecord) -> None:
        self.tunings.write(tuning.name, tuning)

    def read_published_cells(self) -> list[CellResult]:
        """Returns the cells of all archives, deduplicated by name."""
        cells = [cell for file in sorted(self.root.glob("published/[!.]*.parquet")) for cell in read_archive(file)]
        return list({c.record.name: c for c in sorted(cells, key=lambda c: c.record.requested_at)}.values())

    def write_published_archive(self, cells: Sequence[CellResult]) -> None:
        name = compute_json_digest(sorted(cell.record.name for cell in cells))
        replace_file(self.root / "published" / f"{name}.parquet", serialize_archive(cells))

    def delete_checkpoints(self, keys: Container[str]) -> None:
        """Deletes the checkpoints of the cells in `keys`."""
        for file in self.checkpoints.glob("[!.]*"):
            if file.name.partition("-")[0] in keys:
                file.unlink(missing_ok=True)

    def mark_as_latest(self, record: CellRecord) -> CellRecord:
        """Makes this version of a cell the one that is reported."""
        record = record.model_copy(update={"requested_at": datetime.now(UTC)})
        replace_file(self.get_cell_directory(record) / RECORD_FILE, _serialize_json(record))
        return record

    @contextmanager
    def _create_temporary_directory(self) -> Iterator[Path]:
        temporary_path = make_temporary_path(self._cells)
        temporary_path.mkdir()
        try:
            yield temporary_path
        finally:
            shutil.rmtree(temporary_path, ignore_errors=True)


def _serialize_json(record: CellRecord) -> bytes:
    return serialize_record(record, indent=1)


def _compute_checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _validate_row_order(curves: pd.DataFrame, record: CellRecord) -> None:
    """Format 1 has no checksums, and rows are read by position: by seed, step and point."""
    seeds = np.array(record.specification.setting.seed_range)
    seed, step, point = (curves[name].to_numpy().reshape(len(seeds), -1, 2) for name in ("seed", "step", "point"))
    is_ordered = (seeds == seed.T).all() and (np.diff(step, axis=1) > 0).all()
    if not (is_ordered and (point == ["average", "last"]).all()):
        raise ValueError("the rows are not ordered by seed, step and point")


def _parse_parquet(content: bytes) -> pd.DataFrame:
    file = parquet.ParquetFile(pa.BufferReader(content), pre_buffer=False, page_checksum_verification=True)
    curves: pd.DataFrame = file.read(use_threads=False).to_pandas(use_threads=False)
    return curves


def _serialize_parquet(curves: pd.DataFrame) -> bytes:
    """About three times faster than `DataFrame.to_parquet` for small cells."""
    table, sink = pa.table({name: pa.array(column.values) for name, column in curves.items()}), io.BytesIO()
    parquet.write_table(
        table,
        sink,
        write_page_checksum=True,
        use_dictionary=False,
        write_statistics=False,
        store_schema=False,
    )
    return sink.getvalue()
