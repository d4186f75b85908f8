"""Parquet files."""

from typing import Any

from endlens.errors import InputError
from endlens.prompts.files.columns import check_distinct
from endlens.prompts.files.limits import CELL_BYTES, ROW_BYTES, check_file_size
from endlens.prompts.files.records import record_rows
from endlens.prompts.files.rows import Row


def parquet_rows(data: bytes, name: str, column: str | None) -> list[Row]:
    from pyarrow import ArrowException, BufferReader
    from pyarrow.parquet import ParquetFile

    try:
        file = ParquetFile(BufferReader(data))
        check_distinct(file.schema_arrow.names, name)
        groups = list(map(file.metadata.row_group, range(file.num_row_groups)))
        chunks = [(g.column(i), each) for g in groups for i, each in enumerate(file.schema)]
        size = sum(group.num_rows * ROW_BYTES for group in groups)
        size += sum(chunk.num_values * (CELL_BYTES + max(c.length, 0)) for chunk, c in chunks)
        check_file_size(size + sum(group.total_byte_size for group in groups), name)
        # The stated sizes count a repeated string once. So strings are measured while still in
        # their dictionary or, if they are stored as differences, a few at a time.
        deltas = {c.path for chunk, c in chunks if any("DELTA_" in e for e in chunk.encodings)}
        strings = [c.path for c in file.schema if c.physical_type == "BYTE_ARRAY"]
        packed = ParquetFile(BufferReader(data), read_dictionary={*strings} - deltas)
        for batch in packed.iter_batches(16 if deltas & {*strings} else 2**16, use_threads=False):
            check_file_size(size := size + sum(map(_unpacked_size, batch.columns)), name)
        objects = file.read(use_threads=False).to_pylist()
    except (InputError, MemoryError):
        raise
    except (ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(
            f"{name} is not a readable Parquet file: it is truncated, damaged or of another "
            "format, such as a Git LFS pointer. Download or export it again."
        ) from error
    rows = ({key: _without_padding(cell) for key, cell in cells.items()} for cells in objects)
    return record_rows([(f"{name}, row {n}", r) for n, r in enumerate(rows, start=1)], name, column)


def _unpacked_size(array: Any) -> int:
    from pyarrow import compute

    if hasattr(array, "dictionary"):
        return compute.binary_length(array.dictionary).take(array.indices).sum().as_py() or 0
    if hasattr(array, "values"):
        return _unpacked_size(array.values)
    return sum(map(_unpacked_size, array.flatten())) if array.type.num_fields else array.nbytes


def _without_padding(cell: Any) -> Any:
    """Parquet gives each message every field of the others, and chat templates test for keys."""
    if not isinstance(cell, list) or not all(isinstance(m, dict) and "role" in m for m in cell):
        return cell
    return [{key: value for key, value in message.items() if value is not None} for message in cell]
