import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest
from loguru import logger

from inflight_common.errors import ConfigError
from orchestrator.worker.envs.qa import load_environment
from testkit.messages import naming

pytestmark = pytest.mark.quick

PAIRS = [("Bond, James?", "007"), ('"Café" means?', "1.50"), ("Two\nlines", "NA")]
CSV = 'question,answer\n"Bond, James?",007\n"""Café"" means?",1.50\n"Two\nlines",NA\n'
SEMICOLONS = 'question;answer\nBond, James?;007\n"""Café"" means?";1.50\n"Two\nlines";NA\n'
TSV = 'question\tanswer\nBond, James?\t007\n"Café" means?\t1.50\n"Two\nlines"\tNA'
ROWS = [json.dumps({"question": q, "answer": a}).replace('"1.50"', "1.50") for q, a in PAIRS]
COLUMNS = {"question": [q for q, _ in PAIRS], "answer": [a for _, a in PAIRS]}


def read(**args):
    return [(each["prompt"][-1]["content"], each["answer"]) for each in load_environment(**args).examples(False)]


def saved(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(folder / name)


SAVED_AS = {
    "plain.csv": CSV,
    "marked.csv": CSV.encode("utf-8-sig"),
    "unicode.txt": TSV.replace("\n", "\r\n").encode("utf-16"),
    "unmarked.csv": CSV.encode("utf-16-be"),
    "wide.csv": CSV.encode("utf-32"),
    "excel.csv": SEMICOLONS.replace("\n", "\r\n").encode("cp1252"),
    "mac.csv": CSV.replace("\n", "\r"),
    "hint.csv": f"sep=;\n{SEMICOLONS}",
    "raw.tsv": TSV,
    "titled.csv": f'Quiz, "week 1\n,\nQuestion\n\n{CSV}',
    "headed.csv": CSV.replace("question,answer", ' Question ,"ANSWER",,'),
    "gaps.csv": CSV.replace("007\n", "007\n\n,\n  \nquestion,answer\n") + ",,,\n\x1a",
    "padded.csv": CSV.replace(",007", ' , "007" ').replace(",1.50", ',="1.50"'),
    "indexed.csv": ',Answer,Question,note\n0,007,"Bond, James?",x\n1,1.50,"""Café"" means?"\n2,NA,"Two\nlines",\n',
    "pasted.csv": f"```csv\n{CSV}```\n",
    "pasted.json": f"```json\n// the quiz\n[{', '.join(ROWS)}]\n```",
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "lines.jsonl": "\n\n".join(ROWS),
    "lines.json": "\r\n".join(ROWS).replace('"answer"', '"Answer "').encode("utf-16"),
    "array.json": f"[\n{', '.join(ROWS)},\n]\n",
    "array": f"[{', '.join(ROWS)}]",
    "wrapped.json": f'{{"version": 2, "authors": [{{"a": 1}}], "data": [{", ".join(ROWS)}]}}',
    "columns.json": json.dumps(COLUMNS),
    "pandas.json": json.dumps({name: dict(enumerate(column)) for name, column in COLUMNS.items()}),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name):
    assert read(path=saved(tmp_path, name, SAVED_AS[name])) == PAIRS


@pytest.mark.parametrize(
    ("word", "encoding"),
    [
        ("Niño", "cp1252"),
        ("Niño", "utf-16-le"),
        *((word, "utf-8") for word in ("Niño", "√2 ≈ 1.41", "€5", "中文", "ÀÉÎÕÜ", "€±\x1b[0m")),
    ],
)
def test_a_word_stays_as_it_is_and_a_guessed_encoding_is_named(tmp_path, word, encoding):
    path, warnings = saved(tmp_path, "q.csv", f"question,answer\n{word},{word}\n".encode(encoding)), []
    sink = logger.add(warnings.append, level="WARNING")
    assert read(path=path) == [(word, word)]
    logger.remove(sink)
    assert [encoding.replace("-", "_") in warning for warning in warnings] == [True] * (encoding != "utf-8")


def test_a_column_may_change_its_type(tmp_path):
    answers = ["7", '"007"', "1e3", "true", '["a", 2]', "12345678901234567890123"]
    path = saved(tmp_path, "q.jsonl", "\n".join(f'{{"question": 1, "answer": {answer}}}' for answer in answers))
    assert [answer for _, answer in read(path=path)] == ["7", "007", "1e3", "true", ["a", "2"], answers[-1]]


def test_parquet_and_data_sets(tmp_path):
    table = pyarrow.table({**COLUMNS, "Value": pyarrow.array([42, 0.1, -3], pyarrow.float32())})
    pyarrow.parquet.write_table(table, tmp_path / "train.parquet")
    pyarrow.parquet.write_table(table[2:], tmp_path / "test.parquet")
    path = str(tmp_path / "train.parquet")
    assert read(path=path) == read(dataset=str(tmp_path)) == PAIRS
    assert [answer for _, answer in read(path=path, answer_column="value")] == ["42", "0.1", "-3"]
    assert read(dataset=str(tmp_path), held_out_split="test") == PAIRS[:2]
    with pytest.raises(ConfigError, match=naming("can't load", "validation")):
        read(dataset=str(tmp_path), split="validation")


def test_named_columns_an_encoding_and_a_conversation(tmp_path):
    path = saved(tmp_path, "q.csv", "Итог;Мой вопрос\n нет;Почему?".encode("cp1251"))
    assert read(path=path, encoding="cp1251", question_column="мой_вопрос", answer_column="итог") == [
        ("Почему?", "нет")
    ]
    turns = [{"role": role, "content": role} for role in ("user", "assistant", "user")]
    path = saved(tmp_path, "q.jsonl", json.dumps({"question": turns, "answer": "x"}))
    (example,) = load_environment(path=path, system_prompt="Be brief.").examples(False)
    assert example["prompt"] == [{"role": "system", "content": "Be brief."}, *turns]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("q.csv", f"Title\n{CSV}Why, though?,no\n", naming("q.csv:7", "3 cells")),
        ("q.csv", "question,answer,\nWhy, though?,no\n", naming("q.csv:2", "3 cells")),
        ("q.csv", f"{CSV}\nTotal\n", naming("q.csv:7", "answer", "empty")),
        ("q.csv", f"{CSV} ,4\n", naming("q.csv:6", "question", "empty")),
        ("q.csv", 'question,answer\n"Open,1\nNext,2\n"Last, one",3\n', naming("q.csv:2", "quote", "opens")),
        ("q.csv", "Title\nprompt;answer\na;b\n", naming("q.csv:2", "'question'", "['prompt', 'answer']")),
        ("q.csv", "question,answer,Answer\na,b,c\n", naming("q.csv:2", "2 columns", "'answer'")),
        ("q.csv", CSV.encode() + b"\x81\xd8\xd8\xd8,x\n", "q.csv is not text"),
        ("q.csv", "question,answer\n", "q.csv has no questions"),
        ("q.csv", "", "q.csv has no questions"),
        ("q.xlsx", b"PK\x03\x04", "is a workbook"),
        ("q.parquet", b"PAR1 and no more", naming("q.parquet", "Parquet")),
        ("q.jsonl", f"{ROWS[0]}\n\n{ROWS[1][:-1]}\n{ROWS[2]}", naming("q.jsonl:3", "JSON")),
        ("q.jsonl", f'{ROWS[0]}\n{{"question": "a"}}', naming("q.jsonl:2", "no column", "'answer'")),
        ("q.jsonl", '{"question": "a", "answer": NaN}', naming("q.jsonl:1", "answer", "empty")),
        ("q.jsonl", '{"question": "a", "answer": {"b": 1}}', naming("q.jsonl:1", "answer", "{'b'")),
        ("q.jsonl", '{"question": "\\ud83d", "answer": 1}', naming("q.jsonl:1", "question", "half")),
        ("q.json", f"[\n{ROWS[0]},\n3\n]", naming("q.json:3", "object")),
        ("q.json", f"[\n{ROWS[0]},\n", naming("q.json:2", "array", "end")),
        ("q.json", '{"question": ["a", "b"], "answer": ["c"]}', naming("q.json:1", "question", "list")),
    ],
)
def test_a_bad_row_is_reported_with_its_line(tmp_path, name, content, message):
    with pytest.raises(ConfigError, match=message):
        read(path=saved(tmp_path, name, content))
