import pytest

from contracts.config import Config
from contracts.errors import ConfigError, DamagedFileError
from contracts.records import EncodedGroup, Group, Rollout
from contracts.store import files
from contracts.store.batches import Batches, Seal
from contracts.store.folder import RunFolder
from contracts.store.metrics import Metrics
from tests.support.runs import merged

ROLLOUT = Rollout(reward=1.0, start_version=0, end_version=1)
GROUP = EncodedGroup(Group(group_id=7, env="e", example_id="007", lineage="a", version=0, rollouts=[ROLLOUT]), b"body")


@pytest.fixture
def batches(tmp_path):
    batches = Batches(tmp_path / "batches")
    batches.write_chunk(1, 0, [GROUP, GROUP])
    batches.write_seal(Seal(step=1, chunks=1, groups=2))
    return batches


def test_a_step_reads_back_and_is_never_overwritten(batches):
    batches.write_chunk(1, 0, [])
    assert list(batches.read_step(1)) == [GROUP, GROUP]
    assert list(batches.summaries(1)) == [GROUP.group] * 2


def test_every_cut_and_every_altered_byte_of_a_chunk_is_noticed(batches):
    path = batches.folder(1) / "chunk_0.bin"
    whole = path.read_bytes()
    for position in range(len(whole)):
        for damaged in (whole[:position], whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises((DamagedFileError, ConfigError), match=r"chunk_0\.bin"):
                list(batches.read_step(1))


def test_a_newer_format_asks_for_an_upgrade(batches):
    (batches.folder(1) / "seal.json").write_text('{"format": 99}')
    with pytest.raises(ConfigError, match="Upgrade"):
        batches.read_seal(1)


def test_a_folder_appears_only_when_it_is_whole(tmp_path):
    def fill_and_fail():
        with files.staged_folder(tmp_path / "step_1") as staged:
            (staged / "part").write_text("half")
            assert files.numbered(tmp_path) == []
            raise OSError("full")

    with pytest.raises(OSError, match="full"):
        fill_and_fail()
    assert list(tmp_path.iterdir()) == []


def test_metrics_have_one_row_a_step_after_a_torn_line_and_a_redo(tmp_path):
    metrics = Metrics(tmp_path)
    metrics.append("trainer", 1, {"loss": 1})
    with (tmp_path / "trainer.jsonl").open("a") as file:
        file.write('{"format":1,"step":2,"lo')
    for writer, step, values in [("trainer", 2, {"loss": 2}), ("trainer", 1, {"loss": 3}), ("eval", 0, {"eval": {}})]:
        metrics.append(writer, step, values)
    assert metrics.merged() == [{"step": 0, "eval": {}}, {"step": 1, "loss": 3}, {"step": 2, "loss": 2}]


def config(path, **changes):
    base = {"output_dir": path, "model": {"name": "m"}, "orchestrator": {"env": [{"id": "a", "args": {"n": 1}}]}}
    return Config.model_validate(merged(base, changes))


@pytest.fixture
def started(tmp_path):
    folder = RunFolder.claim(config(tmp_path))
    folder.weights.folder(1).mkdir(parents=True)
    return folder


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"model": {"name": "other"}}, "model.name"),
        ({"orchestrator": {"env": [{"id": "a", "args": {"n": 2}}]}}, "env.a.args.n was changed"),
        ({"orchestrator": {"env": [{"id": "b"}]}}, "env.a was removed"),
        ({"trainer": {"lora": {"rank": 4}}}, "trainer.lora was added"),
    ],
)
def test_another_runs_folder_is_refused(started, changes, named):
    with pytest.raises(ConfigError, match=f"holds another run: .*{named}"):
        RunFolder.claim(config(started.path, **changes))


def test_harmless_changes_are_taken_and_recorded(started):
    envs = [{"id": "b"}, {"id": "a", "args": {"n": 1}}]
    changed = config(started.path, max_steps=9, trainer={"lr": 0.1}, orchestrator={"env": envs})
    folder = RunFolder.claim(changed)
    folder.record_config(changed)
    assert (folder.saved_config(), folder.lineage) == (changed, started.lineage)


def test_a_start_that_did_nothing_leaves_the_folder_free(tmp_path):
    first = RunFolder.claim(config(tmp_path))
    assert RunFolder.claim(config(tmp_path, seed=1)).lineage == first.lineage


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(ConfigError, match=r"already holds thesis\.tex"):
        RunFolder.claim(config(tmp_path))
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_a_role_is_held_by_one_process(started):
    with started.processes.hold("trainer"):
        assert [process.role for process in started.processes.alive()] == ["trainer"]
        with pytest.raises(ConfigError, match="in use by a running trainer"), started.processes.hold("trainer"):
            pass
    assert started.processes.alive() == []
