"""Small prompt files, for the reader's tests."""

import io

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from endlens.errors import InputError
from endlens.prompts.files import read_rows


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


def parquet(options=None, **columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), buffer := io.BytesIO(), **options or {})
    return buffer.getvalue()


def refusal(source, column=None, encoding=None):
    with pytest.raises(InputError) as caught:
        read_rows(source, column, encoding)
    assert "\n" not in str(caught.value)
    return str(caught.value)
