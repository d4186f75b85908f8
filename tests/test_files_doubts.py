"""A file that could be misread gives its whole text, or a refusal with the cause and the remedy."""

import io
import json
import tracemalloc

import openpyxl
import pyarrow
import pytest
from prompt_files import parquet, refusal, workbook

from endlens.prompts.files import limits, read_prompts

SYSTEM, ASK = {"role": "system", "content": "Be kind."}, {"role": "user", "content": "Why?"}
LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:0a1b\nsize 12345\n"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Который час в Москве?", "windows-1251"),
        ("Что значит это слово?", "KOI8-R"),
        ("Translate мир into English.", "cp1251"),
        ("Która rzeka jest najdłuższa?", "cp1250"),
        ("Kolik řek teče přes město?", "iso-8859-2"),
        ("Hangi ırmak daha uzun?", "cp1254"),
        ("Τι ώρα είναι;", "cp1253"),
        ("今は何時ですか", "shift_jis"),
        ("现在几点了", "gbk"),
        ("Où est le café?", "mac_roman"),
        ("Wie groß ist Köln?", "cp850"),
        ("No mark here", "utf-16-le"),
        ("Four bytes each", "utf-32"),
        ("Það er kalt", "cp1252"),
    ],
)
def test_an_encoding_in_doubt_must_be_named(write, text, encoding):
    path = write("p.csv", f"prompt\n{text}\n".encode(encoding))
    assert "--encoding" in refusal(path)
    assert read_prompts(path, encoding=encoding) == [text]


@pytest.mark.parametrize(
    "text",
    [
        "Écris un poème sur l’été, « à Noël »…",
        "Wie heißt die größte Brücke?",
        "¿Cuál es el río más largo de España?",
        "Não há informações.",
        "Perché è così?",
        "Blåbær og rødgrød",
        "It’s 20°C – “only” €5 a m²",
    ],
)
def test_western_text_needs_no_option(write, text):
    assert read_prompts(write("p.txt", text.encode("cp1252"))) == [text]


@pytest.mark.parametrize("whole", ["Un café", "Ça va, l’été", "It’", "Привет", "你好", "\ufeffSí"])
def test_utf_8_that_is_cut_is_not_taken_for_another_encoding(write, whole):
    path = write("p.txt", whole.encode()[:-1])
    assert "damaged" in refusal(path)
    assert "damaged" in refusal(path, encoding="utf-8")


def test_a_named_encoding_spares_utf_8_and_must_exist(write):
    assert read_prompts(write("p.txt", "Привет"), encoding="cp1251") == ["Привет"]
    assert "'runes' is unknown" in refusal("p.txt", encoding="runes")


@pytest.mark.parametrize("name", ["p.csv", "p.txt", "p.jsonl", "p"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (LFS, "Git LFS"),
        ("<!doctype html>\n<title>Log in</title>\nWho are you?", "web page"),
        ('\n<html lang="en"><body>Too many requests</body></html>\n', "web page"),
        ('<?xml version="1.0"?>\n<prompts><p>Why?</p></prompts>', "XML"),
        ("404: Not Found", "server's error"),
        ("{\\rtf1\\ansi Why is it so?}", "document"),
        ("| id | prompt |\n|---|---|\n| 1 | Why? |", "Markdown"),
        ("```csv\nprompt\nWhy?\n```\n", "Markdown"),
    ],
)
def test_what_came_in_place_of_the_data_is_named(write, name, content, cause):
    assert cause in refusal(write(name, content))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.txt", '{"text": "a"}\n{"text": "b"}\n{"te', "seems to hold JSON"),
        ("p.txt", '"a\\nb"\n"c"', "seems to hold JSON"),
        ("p.txt", json.dumps({"prompts": ["a", "b"]}, indent=1), "seems to hold JSON"),
        ("p.csv", '{"error": "This entry was not found"}', "seems to hold JSON"),
        ("p", '// Set 2\n["a"]', "seems to hold JSON"),
        ("p.yaml", "- Why?\n- How?", "YAML"),
        ("p", "id,query\n1,a", "The columns are 'id', 'query'"),
        ("p", "id, query\n1, a", "The columns are 'id', 'query'"),
        ("p", "Why is it so?,yes\nHow is it done?,no", "add a header"),
        ("p", "Title\nprompt\na", "line 2: there are rows above this header"),
        ("p.txt", "query;kind\nWhy?;a", "The columns are 'query', 'kind'"),
        ("p", "user_query\nWhy is it so?", "may be a header or a prompt"),
        ("p.csv", "Why is it so?\nprompt\nHow?", "line 2: there are rows above this header"),
        ("p.csv", "prompt\na\n\ufeffPrompt\nb", "line 3: the header appears again"),
        ("p.csv", "id,prompt\n1,a\nprompt,id\nb,2", "line 3: the header appears again"),
        ("p.csv", "id,prompt\n1,a\nid,question\n2,b", "line 3: the header appears again"),
        ("p.csv", "prompt\na\nid,prompt\n1,b", "line 3: the header appears again"),
        ("p.tsv", 'prompt\tkind\n"Why?\ta\n\nA 3"\tb', "line 2: a quote joins lines"),
        ("p.csv", 'id,prompt\n1,a\n2,"Why?\n3,A 3"', "line 3: a quote joins lines"),
        ("p.json", '{"text": "Set 2", "data": [{"prompt": "a"}]}', "any of 'text', 'data'"),
        ("p.json", '{"goal": "A test", "questions": ["a"]}', "any of 'goal', 'questions'"),
        ("p.json", '{"system": "Be kind.", "prompts": ["a"]}', "'system' may be part"),
    ],
)
def test_refusals(write, name, content, message):
    assert message in refusal(write(name, content))


@pytest.mark.parametrize(
    ("name", "content", "prompts"),
    [
        ("p.txt", "id;Question\n1;a\n2;b", ["a", "b"]),
        ("p.txt", "prompt\na, b\nc", ["a, b", "c"]),
        ("p.txt", "a\n\ufeffb", ["a", "b"]),
        ("p", "id, prompt\nx, a\ny, b", ["a", "b"]),
        ("p.csv", 'prompt\n{"a": 1}\n{"b": 2}', ['{"a": 1}', '{"b": 2}']),
        ("p.csv", 'id,prompt\n1,"Dear Ann\nHello, you"', ["Dear Ann\nHello, you"]),
        ("p.csv", 'id,prompt\n1,"Sum up\nname,age"', ["Sum up\nname,age"]),
        ("p.tsv", 'prompt\tkind\n"if x:\n\ty()"\tcode', ["if x:\n\ty()"]),
        ("p.jsonl", '{"instruction": "Why?", "input": "", "output": "So."}', ["Why?"]),
        ("p.jsonl", '{"prompt": "Fix: teh", "input": "teh"}', ["Fix: teh"]),
        ("p.jsonl", json.dumps({"prompt": "Why?", "messages": [ASK]}), ["Why?"]),
        ("p.jsonl", json.dumps({"system": "Be kind.", "messages": [ASK]}), [[SYSTEM, ASK]]),
        ("p.jsonl", json.dumps({"system": "Be kind.", "messages": [SYSTEM, ASK]}), [[SYSTEM, ASK]]),
        (
            "p.json",
            json.dumps({"system": [{"type": "text", "text": "Be kind."}], "messages": [ASK]}),
            [[SYSTEM, ASK]],
        ),
    ],
)
def test_whole_texts(write, name, content, prompts):
    assert read_prompts(write(name, content)) == prompts


@pytest.mark.parametrize(
    "text",
    [
        "Hello, world\nGoodbye, world",
        "Sort 3,1,2\nSort 9,7,8",
        "2,4,6,\n1,3,5,",
        '"To be or not to be"',
        '{"a": 1}\nWhy?',
        "<html> is what kind of tag?\nWhy?",
        "answer\nquestion\nreply",
        "500 words on cats",
    ],
)
def test_prompts_that_only_resemble_another_format_stay_lines(write, text):
    assert read_prompts(write("p.txt", text)) == text.split("\n")


@pytest.mark.parametrize("other", ["input", "Context", "system", "system_prompt", "messages"])
def test_a_prompt_in_two_columns_is_read_in_part_only_when_asked(write, other):
    table = [["instruction", other], ["Why?", ""], ["Shorten this.", "A long tale"]]
    files = {
        "p.csv": "\n".join(map(",".join, table)),
        "p.json": json.dumps([dict(zip(table[0], row, strict=True)) for row in table[1:]]),
        "p.xlsx": workbook(S=table),
        "p.parquet": parquet(**{name: cells for name, *cells in zip(*table, strict=True)}),
    }
    for name, content in files.items():
        assert f"{other!r} may be part of the prompt" in refusal(write(name, content))
        assert read_prompts(name, "instruction") == ["Why?", "Shorten this."]


def repeated(text, count):
    return pyarrow.DictionaryArray.from_arrays([0] * count, [text])


@pytest.mark.parametrize("form", ["dictionary", "one long chat", "differences", "many rows"])
def test_the_limit_holds_for_what_parquet_unpacks_to(write, monkeypatch, form):
    texts, options = repeated("a" * 10_000, 2000), {"store_schema": False}
    if form == "one long chat":
        turns = pyarrow.StructArray.from_arrays([repeated("user", 2000), texts], list(ASK))
        texts = pyarrow.ListArray.from_arrays([0, 2000], turns)
    elif form == "differences":
        texts = texts.dictionary_decode()
        options |= {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}
    elif form == "many rows":
        texts = repeated("a", 20_000)
    path = write("p.parquet", parquet(options, prompt=texts))
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 2**20)
    assert "more than the limit" in refusal(path)


def test_formatted_cells_take_no_memory_and_far_ones_count(write, monkeypatch):
    book = openpyxl.Workbook()
    for row in range(1, 41):
        book.active.cell(row, 1, "prompt" if row == 1 else "Why?")
        book.active.cell(row, 16_384).number_format = "0.0"
    book.save(formatted := io.BytesIO())
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 2**23)
    tracemalloc.start()
    try:
        assert read_prompts(write("p.xlsx", formatted.getvalue())) == ["Why?"] * 39
        assert tracemalloc.get_traced_memory()[1] < limits.MAX_FILE_BYTES
    finally:
        tracemalloc.stop()
    far = workbook(S=[["prompt"], *[{1: "Why?", 16_384: 1}] * 40])
    assert "more than the limit" in refusal(write("p.xlsx", far))


def test_escape_codes_in_a_name_stay_text(write, caplog):
    read_prompts(write("a\x1b[2J.csv", "Title\nprompt\nWhy?"))
    assert r"a\x1b[2J.csv, line 2 is the header" in caplog.text
