"""Parquet files."""

from typing import Any

from endlens.errors import InputError
from endlens.prompts.files.limits import check_file_size
from endlens.prompts.files.records import record_rows
from endlens.prompts.files.rows import Row
from endlens.prompts.files.tables import check_distinct


def parquet_rows(data: bytes, name: str, column: str | None) -> list[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        check_file_size(sum(group.total_byte_size for group in groups), name)
        check_distinct(file.schema_arrow.names, name)
        objects = file.read(use_threads=False).to_pylist()
    except (InputError, MemoryError):
        raise
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(
            f"{name} is not a readable Parquet file: it is truncated, damaged or of another "
            "format. Download or export it again."
        ) from error
    records = [
        (f"{name}, row {number}", {key: _without_padding(cell) for key, cell in cells.items()})
        for number, cells in enumerate(objects, start=1)
    ]
    return record_rows(records, name, column)


def _without_padding(cell: Any) -> Any:
    """Parquet gives each message every field of the others, and chat templates test for keys."""
    if not isinstance(cell, list) or not all(isinstance(m, dict) and "role" in m for m in cell):
        return cell
    return [{key: value for key, value in message.items() if value is not None} for message in cell]
