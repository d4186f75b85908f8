"""From a source to its rows: which format it is, and who reads that."""

import re
from pathlib import Path, PurePath

from endlens.errors import InputError, ResourceError
from endlens.prompts.files.delimited import delimited_rows, looks_like_table
from endlens.prompts.files.json_files import holds_json, json_rows, opens_as_json
from endlens.prompts.files.parquet import parquet_rows
from endlens.prompts.files.rows import Row, checked_row
from endlens.prompts.files.sources import read_source
from endlens.prompts.files.text import decode, split_lines
from endlens.prompts.files.workbook import workbook_rows
from endlens.prompts.messages import Prompt

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_OTHER_FORMATS = {
    "a Git LFS or git-annex pointer": r"version https://git-lfs|\S*/annex/objects/",
    "a web page or XML": r"<!doctype[^>]*>\s*<|<(!--|\?xml|html|head|body|meta|h1|table).*>\s*\Z",
    "a server's error": r"[45]\d\d: [a-z ]+\s*\Z",
    "a document": r"%PDF-|\{\\rtf",
    "Markdown": r"\|[^\n]*\n\|[ :]*---|```\w*\n.*\n```\s*\Z",
}


def read_prompts(
    source: str | Path, column: str | None = None, encoding: str | None = None
) -> list[Prompt]:
    """The prompts of a file, in order. See read_rows."""
    return [row.prompt for row in read_rows(source, column, encoding)]


def read_rows(
    source: str | Path, column: str | None = None, encoding: str | None = None
) -> list[Row]:
    """The rows of a path, of "-" (standard input) or of an hf://datasets/... file, in order.

    `column` names the prompt column, and `encoding` that of text which is not UTF-8.
    """
    try:
        name, data = read_source(source)
        suffix = PurePath(name).suffix.lower()
        if suffix == ".parquet" or data.startswith(b"PAR1\x15"):
            rows = parquet_rows(data, name, column)
        elif suffix == ".xlsx" or data.startswith(b"PK\x03\x04"):
            rows = workbook_rows(data, name, column)
        else:
            rows = _text_rows(decode(data, name, encoding), name, suffix, column)
    except MemoryError:
        raise ResourceError(f"{source} does not fit in memory. Split it up.") from None
    if not rows:
        raise InputError(f"{name} holds no prompts. Add at least one.")
    return rows


def _text_rows(text: str, name: str, suffix: str, column: str | None) -> list[Row]:
    if not text.strip():
        return []
    for kind, opening in _OTHER_FORMATS.items():
        if re.match(opening, text.lstrip(), re.IGNORECASE | re.DOTALL):
            raise InputError(f"{name} is {kind}. Download or save the data itself, as CSV or JSON.")
    is_table, is_txt = suffix in (".csv", ".tsv"), suffix == ".txt"
    if suffix in JSON_SUFFIXES or (not (is_table or is_txt) and opens_as_json(text)):
        return json_rows(text, name, column, expect_lines=suffix != ".json")
    lines = split_lines(text, name)
    if suffix in (".yaml", ".yml") or holds_json(lines, quotes_count=not is_table):
        raise InputError(
            f"{name} seems to hold JSON or YAML. Save it as JSON alone, in a file that ends in "
            ".json. If each line is a prompt, write each as a JSON string."
        )
    if is_table or column is not None or looks_like_table(lines, name, is_txt):
        return delimited_rows(lines, name, column)
    numbered = enumerate(lines, start=1)
    return [checked_row(line, {}, f"{name}, line {n}") for n, line in numbered if line.strip()]
