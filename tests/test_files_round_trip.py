"""Whatever a standard writer saves, the prompt reader gives back."""

import contextlib
import csv
import io
import json

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from prompt_files import refusal

from endlens.errors import InputError
from endlens.prompts.files import read_prompts, read_rows

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)

AWKWARD = [*',;\t|" \n\\{[', "prompt", "text", "NA", "007", "é", "€", "Ã", "a"]
awkward_text = st.lists(st.sampled_from(AWKWARD), max_size=6).map("".join)
any_text = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"), max_size=12)


def batches(text):
    return st.lists(text.filter(str.strip), min_size=1, max_size=6)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("prompts")


def numbered(rows):
    return [(int(row.columns["id"]), row.prompt) for row in rows]


@seeded
@given(batches(any_text.map(lambda s: s.replace("\n", ""))), st.sampled_from(["utf-8", "utf-16"]))
def test_text(folder, prompts, encoding):
    (path := folder / "p.txt").write_text("\n".join(prompts), encoding)
    assert read_prompts(path) == prompts


@seeded
@given(
    batches(awkward_text | any_text),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["", "A title\n"]),
)
def test_table(folder, prompts, delimiter, encoding, newline, title):
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n")
    writer.writerows([("id", "Prompt"), *enumerate(prompts)])
    (path := folder / "p.csv").write_text(title + text.getvalue(), encoding, newline=newline)
    assert numbered(read_rows(path)) == list(enumerate(prompts))


@seeded
@given(batches(awkward_text), st.sampled_from(",;\t"))
def test_one_column(folder, prompts, delimiter):
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter)
    writer.writerows([prompt] for prompt in ["prompt", *prompts])
    (path := folder / "p.csv").write_bytes(text.getvalue().encode())
    if "prompt" in map(str.strip, prompts):
        assert "header appears again" in refusal(path)
    else:
        assert read_prompts(path) == prompts


@seeded
@given(batches(any_text | awkward_text), st.booleans(), st.booleans(), st.booleans())
def test_json(folder, prompts, as_chat, as_lines, escaped):
    if as_chat:
        prompts = [[{"role": "user", "content": prompt}] for prompt in prompts]
    objects = [{"id": n, "messages" if as_chat else "goal": p} for n, p in enumerate(prompts)]
    values = objects if as_lines else [objects]
    path = folder / ("p.jsonl" if as_lines else "p.json")
    path.write_text("\n".join(json.dumps(v, ensure_ascii=escaped) for v in values), "utf-8")
    assert numbered(read_rows(path)) == list(enumerate(prompts))


@seeded
@given(batches(any_text))
def test_parquet(folder, prompts):
    table = pyarrow.table({"id": range(len(prompts)), "prompt": prompts})
    pyarrow.parquet.write_table(table, path := folder / "p.parquet")
    assert numbered(read_rows(path)) == list(enumerate(prompts))


@settings(seeded, max_examples=15)
@given(batches(awkward_text))
def test_workbook(folder, prompts):
    book = openpyxl.Workbook()
    for row in [("id", "prompt"), *enumerate(prompts)]:
        book.active.append(row)
    book.save(path := folder / "p.xlsx")
    assert numbered(read_rows(path)) == list(enumerate(prompts))


@settings(seeded, max_examples=150)
@given(
    st.binary(max_size=20) | awkward_text.map(str.encode),
    st.sampled_from(["", ".txt", ".csv", ".json", ".jsonl", ".parquet", ".xlsx"]),
    st.sampled_from([None, "text"]),
)
def test_any_bytes_give_rows_or_an_input_error(folder, data, suffix, column):
    (path := folder / f"p{suffix}").write_bytes(data)
    with contextlib.suppress(InputError):
        assert read_rows(path, column)
