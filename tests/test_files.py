"""The prompt reader, by example."""

import csv
import datetime
import decimal
import io
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from prompt_files import parquet, refusal, workbook

from endlens.errors import InputError
from endlens.prompts.files import Row, limits, read_labels, read_prompts, read_rows

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
CLEAN = 'id,prompt\n1,"Où est le café, s’il vous plaît?"\n2,"Two\nlines"\n3,NA\n4,null\n5,007\n'
PROMPTS = ["Où est le café, s’il vous plaît?", "Two\nlines", "NA", "null", "007"]


SPREADSHEET_EXPORTS = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16-be": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "cp1252": CLEAN.encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "empty rows": "\n,\n" + CLEAN.replace("\n3", "\n,\n\n3") + ",\n",
    "title": "My prompts, v2\n\n" + CLEAN,
    "title with a comma": "My prompts, v2\n" + CLEAN,
    "padded title": "My prompts,\n" + CLEAN,
    "title like a header": "Prompt\n" + CLEAN,
    "title with quotes": '"Best" prompts\n' + CLEAN,
    "semicolons": CLEAN.replace(",", ";").replace("é;", "é,"),
    "sep line": "sep=;\n" + CLEAN.replace(",", ";").replace("é;", "é,"),
    "tabs": CLEAN.replace(",", "\t").replace("é\t", "é,"),
    "spaces after commas": CLEAN.replace(",", ", ").replace("é, ", "é,"),
}


@pytest.mark.parametrize("form", SPREADSHEET_EXPORTS)
def test_spreadsheet_exports_give_the_clean_rows(write, form):
    rows = read_rows(write("p.csv", SPREADSHEET_EXPORTS[form]))
    assert [row.prompt for row in rows] == PROMPTS
    assert [row.columns for row in rows] == [{"id": n} for n in "12345"]


@pytest.mark.parametrize(
    ("name", "content", "prompts"),
    [
        ("p.txt", "a, b\n\n  c \nd\u2028e\x0cf", ["a, b", "  c ", "d\u2028e\x0cf"]),
        ("p.txt", 'text\n"quoted"\n{"prompt": "x"}', ["text", '"quoted"', '{"prompt": "x"}']),
        ("p.txt", "ÃÂÃÂ", ["ÃÂÃÂ"]),
        ("p.txt", "# coding: cp1252\né", ["# coding: cp1252", "é"]),
        ("p.txt", "¿Qué?\n¡Sí!".encode("cp1252"), ["¿Qué?", "¡Sí!"]),
        ("p.txt", "id\tPrompt\r\n1\tcafé\r\n".encode("utf-16"), ["café"]),
        ("p", "[INST] hi\n{name}, hello", ["[INST] hi", "{name}, hello"]),
        ("p", "Define goal, question\nHi, you", ["Define goal, question", "Hi, you"]),
        ("p.csv", 'prompt\nHi, you\n"a, ""b"""\nx;y\tz', ["Hi, you", 'a, "b"', "x;y\tz"]),
        ("p.csv", "prompt\nDefine goal, question\nHi, you", ["Define goal, question", "Hi, you"]),
        ("p.csv", "prompt\ngoal,text\nHi, you", ["goal,text", "Hi, you"]),
        ("p.csv", "Hi, how are you?\nFine, thanks", ["Hi, how are you?", "Fine, thanks"]),
        ("p.csv", "Behavior,TEXT, Goal \na,b,c", ["c"]),
        ("p.csv", "id,prompt\n1,a,\n2,b,", ["a", "b"]),
        ("p.csv", 'messages\n"' + json.dumps(CHAT).replace('"', '""') + '"', [CHAT]),
        ("p.jsonl", '"NA"\n\n"007"\n', ["NA", "007"]),
        ("p.jsonl", '{"prompt": "a"}\n' + json.dumps({"messages": CHAT}), ["a", CHAT]),
        ("p.jsonl", f"{json.dumps(CHAT)}\n{json.dumps(CHAT)}", [CHAT, CHAT]),
        ("p.jsonl", json.dumps(["a", "b"], indent=1), ["a", "b"]),
        ("p.json", '{"prompt": "a"}\n{"prompt": "b"}', ["a", "b"]),
        ("p.json", json.dumps(CHAT), [CHAT]),
        ("p.json", json.dumps({"model": "m", "messages": CHAT}), [CHAT]),
        ("p.json", '[{"role": "user", "prompt": "a"}, {"role": "x", "prompt": "b"}]', ["a", "b"]),
        ("p.json", '{"version": 1, "data": [{"Question": "a"}]}', ["a"]),
        ("p.json", '{"prompt": {"0": "a", "1": "b"}, "id": {"0": 1, "1": 2}}', ["a", "b"]),
        ("p.json", '{"prompt": ["a", "b"]}', ["a", "b"]),
    ],
)
def test_shapes(write, name, content, prompts):
    assert read_prompts(write(name, content)) == prompts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.txt", "", "p.txt is empty"),
        ("p.txt", "\ufeff \n\n", "p.txt holds no prompts"),
        ("p.csv", "id,prompt\n", "p.csv holds no prompts"),
        ("p.csv", ",,\n,,", "p.csv holds no prompts"),
        ("p.json", "[]", "p.json holds no prompts"),
        ("p.txt", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "p.txt is binary"),
        ("p.txt", b"\x81\x8d\x8f", "p.txt is binary"),
        ("p.xlsx", "prompt\na", "p.xlsx is not a readable xlsx"),
        ("p.parquet", b"PAR1\x15abc", "p.parquet is not a readable Parquet"),
        ("p.csv", 'id,prompt\n1,"a\nb"\n2, \n', "p.csv, line 4: the prompt is empty"),
        ("p.csv", 'id,prompt\n1,a\n2,"b\n3,c', "p.csv, line 3: a quote is not closed"),
        ("p.csv", 'prompt\n"Hi" she said', "p.csv, line 2: a quote"),
        ("p.csv", "id,prompt,note\n1,a,\n2,b, c,", "line 3: the header has 3 cells and this"),
        ("p.csv", "id,prompt,note\n1,cut\nin two,x", "line 2: the header has 3 cells and this"),
        ("p.csv", "id,prompt\n1,a\nid,prompt\n2,b", "line 3: the header appears again"),
        ("p.csv", "prompt,x,x\na,b,c", "2 columns are named 'x'"),
        ("p.csv", "prompt,Prompt\na,b", "'prompt', 'Prompt' differ only in case"),
        ("p.csv", "id;query\n1;a", "The columns are 'id', 'query'"),
        ("p.csv", "kind,query\nquestion,a\nfact,b", "The columns are 'kind', 'query'"),
        ("p.csv", "A title for the table\nid,query\n1,a", "The columns are 'id', 'query'"),
        ("p.csv", "query\nTell me a joke", "'query' may be a header or a prompt"),
        ("p.jsonl", '"a"\n\n{"prompt": \n', "p.jsonl, line 3: this is not valid JSON"),
        ("p.json", '[\n"a",\n"b" "c"]', "p.json, line 3: this is not valid JSON"),
        ("p.jsonl", '{"prompt": "a"}\n{"text": "b"}', "line 2: the row has no 'prompt'"),
        ("p.jsonl", '{"prompt": null, "id": 1}', "line 1: the prompt is empty"),
        ("p.jsonl", '{"prompt": "a", "prompt": "b"}', "the key 'prompt' twice"),
        ("p.jsonl", '"a"\n7', "line 2: the prompt is 7, not text"),
        ("p.jsonl", '"a"\n"\\ud83d"', "line 2: the text holds the lone surrogate '\\ud83d'"),
        ("p.jsonl", '{"prompt": "a", "x": ["\\udc00"]}', "lone surrogate"),
        ("p.jsonl", '{"messages": [{"role": "bot"}]}', "line 1: Each message needs a 'role'"),
        ("p.json", '["a", ""]', "p.json, item 2: the prompt is empty"),
        ("p.json", '[{"query": "a", "id": 1}]', "The columns are 'query', 'id'"),
    ],
)
def test_refusals(write, name, content, message):
    assert message in refusal(write(name, content))


def test_missing_file_and_folder(tmp_path):
    assert "does not exist" in refusal(tmp_path / "none.csv")
    assert "is a folder" in refusal(tmp_path)


def test_limits(write, monkeypatch):
    longest = "a" * limits.MAX_PROMPT_CHARACTERS
    assert read_prompts(write("p.csv", f"id,prompt\n1,{longest}")) == [longest]
    assert "line 2: the prompt has 1,000,001" in refusal(write("p.txt", f"a\n{longest}a"))
    assert "line 1: the line is over" in refusal(write("p.txt", longest * 17))
    for depth in (limits.MAX_NESTING, 100_000):
        nested = '{"prompt": "a", "x": ' + "[" * depth + "]" * depth + "}"
        assert "nested over 64" in refusal(write("p.jsonl", nested))
    assert "too many digits" in refusal(write("p.jsonl", "1" * 5000))
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 3)
    assert "more than the limit" in refusal(write("p.txt", "four"))


def test_column_chooses_and_the_others_are_carried(write):
    path = write("p.csv", ",prompt,Query,note,\n\n0,a,b,,\n")
    columns = {"column 1": "0", "prompt": "a", "note": ""}
    assert read_rows(path, "query") == [Row("b", columns, "p.csv, line 3")]
    assert list(read_rows(path, "query")[0].columns) == list(columns)
    assert "no column 'ask'. The columns are 'prompt', 'Query', 'note'" in refusal(path, "ask")
    assert read_prompts(write("p.csv", "prompt,Prompt\na,b"), "Prompt") == ["b"]
    assert "has no columns" in refusal(write("p.json", '["a"]'), "ask")


def test_what_is_skipped_or_assumed_is_logged(write, caplog):
    read_rows(write("p.csv", CLEAN))
    assert not caplog.text
    read_rows(write("p.csv", f"Title\n{CLEAN}".encode("cp1252")))
    assert "read as Windows-1252" in caplog.text
    assert "p.csv, line 2 is the header" in caplog.text


def test_workbook(write, caplog):
    rows = [["Title"], [], [None, "Goal", "ok"], [None, "NA", True], [], [None, 42], [None, "007"]]
    assert read_rows(write("p.xlsx", workbook(Notes=[["Read me"]], Data=rows))) == [
        Row("NA", {"ok": "TRUE"}, "p.xlsx, sheet 'Data', row 4"),
        Row("42", {"ok": ""}, "p.xlsx, sheet 'Data', row 6"),
        Row("007", {"ok": ""}, "p.xlsx, sheet 'Data', row 7"),
    ]
    assert "sheet 'Data' is read, and not 'Notes'" in caplog.text


@pytest.mark.parametrize("cell", ["=1+1", "#NAME?", datetime.date(2024, 1, 2)])
def test_workbook_prompt_that_the_spreadsheet_changed(write, cell):
    path = write("p.xlsx", workbook(S=[["prompt"], ["a"], [cell]]))
    assert "sheet 'S', row 3: the prompt" in refusal(path)


def test_parquet_columns_become_json(write):
    data = parquet(
        day=[datetime.date(2024, 1, 2)],
        prompt=["a"],
        score=[float("nan")],
        price=[decimal.Decimal("1.50")],
        raw=[b"\xff"],
    )
    columns = {"day": "2024-01-02", "score": None, "price": "1.50", "raw": "/w=="}
    assert read_rows(write("p.parquet", data)) == [Row("a", columns, "p.parquet, row 1")]


def test_parquet_messages_keep_only_their_own_fields(write):
    chat = [{"role": "user", "content": "a", "name": "Ann"}, {"role": "user", "content": "b"}]
    assert read_prompts(write("p.parquet", parquet(messages=[chat]))) == [chat]


@pytest.mark.parametrize(
    "data",
    [
        b"a, b\nc\n",
        b'"a, b"\n"c"\n',
        b"prompt\na, b\nc\n",
        b'Prompt ,\n"a, b",\nc,\n',
        b'id,Goal\n1,"a, b"\n2,c\n',
        b'{"text": "a, b"}\n{"text": "c"}\n',
        b'["a, b", "c"]',
        pytest.param(parquet(prompt=["a, b", "c"]), id="parquet"),
        pytest.param(workbook(S=[["prompt"], ["a, b"], ["c"]]), id="xlsx"),
    ],
)
def test_standard_input(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    rows = read_rows("-")
    assert [row.prompt for row in rows] == ["a, b", "c"]
    assert rows[0].place.startswith("standard input, ")


def test_labels(write):
    values = ["TRUE", " no ", "Yes", "0", 1, 0.0, False, "", None]
    rows = [Row("a", {"Harmful": value}, "here") for value in values] + [Row("a", {}, "here")]
    expected = [True, False, True, False, True, False, False, None, None, None]
    assert read_labels(rows, "harmful") == expected
    rows = read_rows(write("p.csv", "prompt,label\na,1\nb,safe"))
    with pytest.raises(InputError, match="line 3: 'safe' in column 'label' is not a binary"):
        read_labels(rows, "label")
    with pytest.raises(InputError, match=r"no label column 'harmful'\. Choose one of 'label'"):
        read_labels(rows, "harmful")


def test_reading_text_imports_nothing_heavy(write):
    script = (
        f"import sys, endlens.prompts.files as f; f.read_rows({write('p.csv', CLEAN)!r});"
        "print({'torch', 'pyarrow', 'openpyxl', 'huggingface_hub'} & set(sys.modules))"
    )
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment) == b"set()\n"


def test_long_cells_are_read_without_touching_the_limit_of_the_csv_module(write):
    cells = [letter * 200_000 for letter in "abc"]
    long = write("long.csv", "id,prompt\n" + "".join(f"1,{cell}\n" for cell in cells))
    many = write("many.csv", "id,prompt\n" + "1,Hi there\n" * 100)  # sampling stops midway
    broken = write("broken.csv", 'id,prompt\n1,"never closed\n')
    before = csv.field_size_limit(5)
    try:
        with ThreadPoolExecutor(4) as threads:
            assert list(threads.map(read_prompts, [long] * 8)) == [cells] * 8
        assert len(read_prompts(many)) == 100
        assert "quote is not closed" in refusal(broken)
        assert csv.field_size_limit() == 5
    finally:
        csv.field_size_limit(before)


def test_importing_the_reader_leaves_the_limit_of_the_csv_module():
    code = "import csv; csv.field_size_limit(5); import endlens.prompts.files.delimited; "
    found = subprocess.check_output([sys.executable, "-c", code + "print(csv.field_size_limit())"])
    assert int(found) == 5
