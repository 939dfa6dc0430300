"""Each format on its own: it reads back, and no cut and no altered byte goes unnoticed."""

import errno
import json
import os
import zlib

import pytest

from contracts.store import checked_json, checksums, files, frames
from contracts.store.batches import Batches, Seal
from contracts.store.metrics import Metrics
from inflight_common.errors import ConfigError, DamagedFileError
from orchestrator.scheduling.core.events import Ticket
from testkit.messages import names
from testkit.store.rehearsal import made_up_group

pytestmark = pytest.mark.quick

GROUPS = [made_up_group(Ticket(group_id, "e", 0, 1, 0), "a") for group_id in (7, 8)]


@pytest.fixture
def batches(tmp_path):
    batches = Batches(tmp_path / "batches")
    batches.write_chunk(1, 0, GROUPS)
    batches.write_seal(Seal(step=1, chunks=1, groups=2))
    return batches


def every_damage(whole):
    for position in range(len(whole.rstrip(b"\n"))):
        yield whole[:position]
        yield whole[:position] + bytes([whole[position] ^ 2]) + whole[position + 1 :]


def test_a_step_reads_back_and_is_never_overwritten(batches):
    batches.write_chunk(1, 0, [])
    assert list(batches.read_step(1)) == GROUPS
    assert list(batches.read_step(1, only={8})) == GROUPS[1:]
    assert list(batches.summaries(1)) == [each.group for each in GROUPS]


@pytest.mark.parametrize("name", ["chunk_0.bin", "seal.json"])
def test_every_cut_and_every_altered_byte_of_a_batch_is_noticed(batches, name):
    path = batches.folder(1) / name
    for damaged in every_damage(path.read_bytes()):
        path.write_bytes(damaged)
        with pytest.raises(DamagedFileError, match=name):
            list(batches.read_step(1))


@pytest.mark.parametrize("name", ["inner/tensors", checksums.NAME])
def test_every_cut_and_every_altered_byte_of_a_folder_is_noticed(tmp_path, name):
    files.commit_file(tmp_path / "inner/tensors", [b"some weights"])
    checksums.record(tmp_path)
    checksums.verify(tmp_path)
    for damaged in every_damage((tmp_path / name).read_bytes()):
        (tmp_path / name).write_bytes(damaged)
        with pytest.raises(DamagedFileError, match=name):
            checksums.verify(tmp_path)


def test_a_line_is_plain_json_with_the_documented_checksum():
    line = checked_json.line({"step": 1, "text": "é\n"})
    covered = line[: line.rindex(b',"crc32"')]
    assert json.loads(line) == {"format": 1, "step": 1, "text": "é\n", "crc32": f"{zlib.crc32(covered):08x}"}


def test_a_record_outlasts_a_change_of_line_ends(batches):
    path = batches.folder(1) / "seal.json"
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert batches.read_seal(1).groups == 2


def test_a_newer_format_asks_for_an_upgrade(batches, monkeypatch):
    (batches.folder(1) / "seal.json").write_text('{"format": 99}')
    with pytest.raises(ConfigError, match="Upgrade"):
        batches.read_seal(1)
    monkeypatch.setattr(frames, "FORMAT", 2)
    batches.write_chunk(2, 0, GROUPS)
    with pytest.raises(ConfigError, match="Upgrade"):
        list(batches.read_chunk(2, 0))


def test_a_folder_appears_only_when_it_is_whole(tmp_path):
    def fill_and_fail():
        with files.staged_folder(tmp_path / "step_1") as staged:
            (staged / "part").write_text("half")
            assert files.numbered(tmp_path) == []
            raise OSError("full")

    with pytest.raises(OSError, match="full"):
        fill_and_fail()
    assert list(tmp_path.iterdir()) == []


def test_an_append_that_fails_leaves_no_torn_end(tmp_path):
    def parts():
        yield bytes(100_000)
        raise OSError(errno.ENOSPC, "full")

    files.append(tmp_path / "log", [b"whole"])
    with pytest.raises(OSError, match="full"):
        files.append(tmp_path / "log", parts())
    assert (tmp_path / "log").read_bytes() == b"whole"


def test_a_link_across_file_systems_is_a_copy(tmp_path, monkeypatch):
    def link(source, path, real=os.link):
        if source.parent != path.parent:
            raise OSError(errno.EXDEV, "another device")
        real(source, path)

    (tmp_path / "old").write_text("weights")
    monkeypatch.setattr(os, "link", link)
    files.link(tmp_path / "old", tmp_path / "elsewhere/new")
    assert (tmp_path / "elsewhere/new").read_text() == "weights"


def test_a_torn_line_of_metrics_is_named_and_makes_way_for_the_next(tmp_path, logged):
    metrics = Metrics(tmp_path / "metrics")
    metrics.append("trainer", 1, {"loss": 1})
    with metrics.file("trainer").open("a") as file:
        file.write('{"format":1,"step":2,"lo')
    _, offset = metrics.read("trainer")
    metrics.append("trainer", 2, {"loss": 2})
    metrics.append("eval", 0, {"eval": {}})
    rows = [{"step": 0, "eval": {}}, {"step": 1, "loss": 1}, {"step": 2, "loss": 2}]
    assert metrics.merged() == [{**row, "phase": "rl"} for row in rows]
    assert metrics.read("trainer", offset) == ({2: {"step": 2, "loss": 2}}, metrics.end("trainer"))
    assert [names(line, metrics.file("trainer"), "torn") for line in logged] == [True]
    assert (tmp_path / "aside/1-damaged/metrics/trainer.jsonl").read_text().endswith('"lo')


def test_an_altered_line_of_metrics_is_named_and_never_believed(tmp_path, logged):
    metrics = Metrics(tmp_path)
    for step in (1, 2):
        metrics.append("trainer", step, {"loss": 0.25 * step})
    metrics.file("trainer").write_text(metrics.file("trainer").read_text().replace("0.5", "0.6"))
    assert metrics.last("trainer") == {"step": 1, "loss": 0.25}
    assert metrics.merged() == [{"step": 1, "loss": 0.25, "phase": "rl"}]
    assert len(logged) == 1
    assert names(logged[0], "trainer.jsonl", "checksum")


@pytest.mark.parametrize("size", [1, 5_000, 100_000])
def test_the_last_row_is_found_however_long_the_lines_are(tmp_path, size):
    metrics = Metrics(tmp_path)
    assert (metrics.last("eval"), metrics.end("eval")) == (None, 0)
    for step in range(1, 7):
        metrics.append("eval", step, {"text": "x" * size})
        assert (metrics.last_step("eval"), metrics.end("eval")) == (step, metrics.file("eval").stat().st_size)
