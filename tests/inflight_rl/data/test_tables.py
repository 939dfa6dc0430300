import json
import shutil

import pandas as pd
import pytest
from datasets import load_dataset

from contracts.store import files
from inflight_common.errors import ConfigError, DamagedFileError
from inflight_rl.commands import rollouts
from inflight_rl.data import tables
from inflight_rl.data.rows import rollout_rows
from testkit.invented_runs import encoded_group, new_folder, write_step
from testkit.messages import naming

pytestmark = pytest.mark.quick

TEXT = "héllo \x1b[2J \u2028 \n=1+1"
CALLS = [{"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}]
PLAIN = [{"role": "user", "content": "2024-01-01"}, {"role": "assistant", "content": TEXT}]
WITH_TOOLS = [
    {"role": "user", "content": [{"type": "text", "text": "add"}]},
    {"role": "assistant", "content": None, "tool_calls": CALLS, "reasoning_content": "hmm"},
    {"role": "tool", "content": {"sum": 1}, "tool_call_id": "1"},
]


@pytest.fixture
def folder(tmp_path):
    """An environment with other components, ids and messages comes in only at the last step."""
    folder = new_folder(tmp_path / "run")
    for step in (1, 2):
        write_step(folder, step, [encoded_group(step, "plain", 7, [(PLAIN, 1.0, {"exact": 1.0})] * 100, step)])
    write_step(folder, 3, [encoded_group(3, "tools", "task-a", [(WITH_TOOLS, 0.5, {"used": 0.25})], 3)])
    return folder


def export(folder, out, *words):
    rollouts.main([str(folder.path), "--output", str(out), *words])
    return out


@pytest.mark.parametrize(("suffix", "kind"), [(".parquet", "parquet"), (".jsonl", "json")])
def test_pandas_and_datasets_load_environments_of_any_shape(folder, tmp_path, monkeypatch, suffix, kind):
    monkeypatch.setattr(tables, "_ROW_GROUP_BYTES", 1)
    out = export(folder, tmp_path / f"out{suffix}", "--tokens")
    options = {"chunksize": 2000} if kind == "json" else {}  # it sees the second environment after it has set types
    rows = list(load_dataset(kind, data_files=str(out), cache_dir=str(tmp_path / "cache"), split="train", **options))
    frame = pd.read_parquet(out) if kind == "parquet" else pd.read_json(out, lines=True)

    originals = list(rollout_rows(folder, tokens=True))
    assert len(rows) == len(frame) == 201
    assert set(frame.columns) == rows[0].keys() == originals[0].keys()
    for key in originals[0].keys() - {"example_id", "components", "messages", "role"}:
        assert [row[key] for row in rows] == [row[key] for row in originals]
    assert {row["role"] for row in rows} == {""}
    assert frame.groupby("env").reward.mean().to_dict() == {"plain": 1.0, "tools": 0.5}
    assert [rows[0]["example_id"], rows[-1]["example_id"]] == ["7", "task-a"]
    assert rows[0]["messages"][1]["content"] == frame.messages[0][1]["content"] == TEXT
    asked, called, answered = rows[-1]["messages"]
    assert (asked["content"], answered["content"], answered["tool_call_id"]) == ("add", '{"sum":1}', "1")
    assert (json.loads(called["tool_calls"]), json.loads(called["extra"])) == (CALLS, {"reasoning_content": "hmm"})
    assert rows[-1]["components"] == ({"exact": None, "used": 0.25} if kind == "parquet" else '{"used":0.25}')


def test_a_range_of_steps_and_a_run_without_components(folder, tmp_path):
    write_step(folder, 4, [encoded_group(4, "bare", 0, [(PLAIN, 0.0, {})], 4)])
    assert set(pd.read_parquet(export(folder, tmp_path / "a.parquet", "--step", "2:3")).step) == {2, 3}
    assert list(pd.read_parquet(export(folder, tmp_path / "a.parquet", "--step", "4:")).env) == ["bare"]


def test_a_failed_export_leaves_the_old_file(folder, tmp_path):
    out = export(folder, tmp_path / "out" / "a.jsonl")
    before = out.read_bytes()
    (folder.batches.folder(2) / "chunk_0.bin").write_bytes(b"torn")
    with pytest.raises(DamagedFileError, match=r"step_2/chunk_0\.bin is damaged.*--step FIRST:LAST"):
        export(folder, out)
    assert [path.read_bytes() for path in out.parent.iterdir()] == [before]
    with pytest.raises(ConfigError, match=naming(".parquet", ".jsonl")):
        export(folder, tmp_path / "a.csv")
    shutil.rmtree(folder.batches.path)
    with pytest.raises(ConfigError, match="no batch yet"):
        export(folder, out)


def test_a_step_that_is_pruned_meanwhile_is_left_out(folder):
    rows = rollout_rows(folder)
    assert next(rows)["step"] == 1
    files.remove_folder(folder.batches.folder(2))
    assert {row["step"] for row in rows} == {1, 3}
