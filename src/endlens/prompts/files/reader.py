"""From a source to its rows: which format it is, and who reads that."""

import logging
from pathlib import Path, PurePath

from endlens.errors import InputError, ResourceError
from endlens.prompts.files.delimited import delimited_rows, looks_like_table, may_be_table
from endlens.prompts.files.json_files import json_rows, looks_like_json, may_be_json
from endlens.prompts.files.parquet import parquet_rows
from endlens.prompts.files.rows import Row, checked_row
from endlens.prompts.files.sources import read_bytes, source_name
from endlens.prompts.files.text import decode, split_lines
from endlens.prompts.files.workbook import workbook_rows
from endlens.prompts.messages import Prompt

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv")

logger = logging.getLogger(__name__)


def read_prompts(source: str | Path, column: str | None = None) -> list[Prompt]:
    """The prompts of a file, in order. See read_rows."""
    return [row.prompt for row in read_rows(source, column)]


def read_rows(source: str | Path, column: str | None = None) -> list[Row]:
    """The rows of a path, of "-" (standard input) or of an hf://datasets/... file, in order.

    `column` names the prompt column. Without it, the usual names are tried.
    """
    name = source_name(source)
    try:
        rows = _rows(read_bytes(source), name, column)
    except MemoryError:
        raise ResourceError(f"{name} does not fit in memory. Split it up.") from None
    if not rows:
        raise InputError(f"{name} holds no prompts. Add at least one.")
    return rows


def _rows(data: bytes, name: str, column: str | None) -> list[Row]:
    if not data:
        raise InputError(f"{name} is empty. Add at least one prompt.")
    suffix = PurePath(name).suffix.lower()
    if suffix == ".parquet" or data.startswith(b"PAR1\x15"):
        return parquet_rows(data, name, column)
    if suffix == ".xlsx" or data.startswith(b"PK\x03\x04"):
        return workbook_rows(data, name, column)
    return _text_rows(decode(data, name), name, suffix, column)


def _text_rows(text: str, name: str, suffix: str, column: str | None) -> list[Row]:
    if not text.strip():
        return []
    is_declared = suffix in (".txt", *TABLE_SUFFIXES)
    if suffix in JSON_SUFFIXES or (not is_declared and looks_like_json(text)):
        return json_rows(text, name, column, expect_lines=suffix != ".json")
    lines = split_lines(text, name)
    # Excel saves "Unicode Text", which is a tab-separated table, as .txt.
    if (
        suffix in TABLE_SUFFIXES
        or column is not None
        or looks_like_table(lines, name, tabs_only=suffix == ".txt")
    ):
        return delimited_rows(lines, name, column)
    if not is_declared and (may_be_json(lines) or may_be_table(lines, name)):
        logger.warning(
            "%s is read as one prompt a line, but may be a table or JSON. "
            "If it is, give --column, or a file that ends in .csv or .json.",
            name,
        )
    numbered = enumerate(lines, start=1)
    return [checked_row(line, {}, f"{name}, line {n}") for n, line in numbered if line.strip()]
