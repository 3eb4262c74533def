"""A Parquet archive of cells: each seed's first and final rows, and the mean curves."""

import io
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import parquet

from saddlebench.schema.cell_record import CellRecord, CellResult
from saddlebench.schema.scoring import POINTS
from saddlebench.store.atomic_files import CorruptFileError, parse_record

_Floats = NDArray[np.float64]

_INTEGER_COLUMNS = ("seed", "step", "rounds", "oracle_calls", "bytes_sent", "bytes_up", "bytes_down")


def serialize_archive(cells: Sequence[CellResult], compression_level: int = 3) -> bytes:
    """Every cell must have its `means`."""
    rows = [_serialize_cell(cell) for cell in sorted(cells, key=lambda cell: cell.record.specification.task.label)]
    parquet.write_table(
        pa.Table.from_pylist(rows),
        sink := io.BytesIO(),
        compression="zstd",
        compression_level=compression_level,
        use_byte_stream_split=["ends.list.element", "means.list.element"],
        use_dictionary=False,
        write_page_checksum=True,
        write_statistics=False,
    )
    return sink.getvalue()


def _serialize_cell(cell: CellResult) -> dict[str, object]:
    assert cell.means is not None
    steps, numbers = cell.curves["step"], cell.curves.columns.drop("point")
    ends = cell.curves.loc[(steps == 0) | (steps == steps.iloc[-1]), numbers]
    return {
        "record": cell.record.model_dump_json(exclude={"checksums"}),
        "end_columns": list(ends),
        "ends": ends.to_numpy(float).T.ravel(),
        "mean_columns": list(cell.means),
        "means": cell.means.to_numpy(float).T.ravel(),
    }


def read_archive(file: Path) -> list[CellResult]:
    try:
        table = parquet.read_table(file, page_checksum_verification=True)
        records = [parse_record(text.as_py(), file, CellRecord) for text in table["record"]]
        curves, means = _read_frames(table, "end", _build_end_frame), _read_frames(table, "mean", _build_mean_frame)
    except (OSError, KeyError, pa.ArrowException) as error:
        raise CorruptFileError.from_path(file) from error
    return [CellResult(record, curves[index], means=means[index]) for index, record in enumerate(records)]


def _read_frames(
    table: pa.Table, kind: str, build_frame: Callable[[tuple[str, ...], list[_Floats]], pd.DataFrame]
) -> dict[int, pd.DataFrame]:
    """Return each cell's frame by index. Cells with the same columns slice one frame, which is faster to construct."""
    groups: dict[tuple[str, ...], dict[int, _Floats]] = defaultdict(dict)
    for index, (names, values) in enumerate(zip(table[f"{kind}_columns"].to_pylist(), table[f"{kind}s"], strict=True)):
        groups[tuple(names)][index] = values.values.to_numpy().reshape(len(names), -1)
    frames = {}
    for names, arrays in groups.items():
        combined, start = build_frame(names, list(arrays.values())), 0
        for index, array in arrays.items():
            row_count = array.shape[1]
            frames[index] = combined.iloc[start : start + row_count]
            frames[index].index = pd.RangeIndex(row_count)
            start += row_count
    return frames


def _build_mean_frame(names: tuple[str, ...], arrays: list[_Floats]) -> pd.DataFrame:
    return pd.DataFrame(np.hstack(arrays).T, columns=list(names), copy=False)


def _build_end_frame(names: tuple[str, ...], arrays: list[_Floats]) -> pd.DataFrame:
    ends = dict(zip(names, np.hstack(arrays), strict=True))
    integers = {name: ends.pop(name).astype(np.int64) for name in _INTEGER_COLUMNS}
    diverged = ends.pop("diverged") > 0
    steps = (array[names.index("step")] for array in arrays)
    point_indices = [np.arange(len(step)) % np.count_nonzero(step[: len(POINTS)] == 0) for step in steps]
    points = pd.array(POINTS, dtype="str").take(np.concatenate(point_indices))
    return pd.DataFrame({**integers, "point": points, **ends, "diverged": diverged})
