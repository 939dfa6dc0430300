"""A short run of `scripts/chaos.py`, and the proof that its audit can fail."""

import copy
import shutil

import pytest
from msgspec.structs import replace

from contracts.store.folder import RunFolder
from tests.support.chaos.audit import Audit, digest
from tests.support.chaos.faults import Chaos

BURSTS = [
    ["kill env"],
    ["kill orchestrator", "kill orchestrator"],
    ["freeze env"],
    ["freeze orchestrator"],
    ["freeze rank", "freeze inference", "pause supervisor"],
    ["kill all", "kill keeper"],
    ["kill supervisor"],
]


@pytest.fixture(scope="module")
def chaos(tmp_path_factory, tiny_model):
    chaos = Chaos(tmp_path_factory.mktemp("chaos"), tiny_model, seed=1)
    chaos.run([[fault.split() for fault in burst] for burst in BURSTS])
    assert chaos.finished, chaos.violations
    return chaos


@pytest.fixture
def audit(chaos):
    return Audit(chaos.config, chaos.folder, copy.deepcopy(chaos.witness), chaos.replay)


def test_kills_with_slow_groups_in_flight_lose_and_repeat_nothing(chaos, audit):
    assert chaos.violations + audit.violations() == []
    assert min(audit.coverage().values()) > 0, audit.coverage()


def test_a_killed_trainer_ends_with_the_bits_of_an_undisturbed_one(chaos):
    assert "steps to replay" in (chaos.folder.logs / "trainer.log").read_text()
    last = chaos.config.max_steps
    assert digest(chaos.folder, last) == digest(chaos.replay, last) != digest(chaos.replay, last - 5)


def change_group(audit, step, wanted, **changes):
    index = next(index for index, group in enumerate(audit.steps[step]) if wanted(group))
    audit.steps[step][index] = replace(audit.steps[step][index], **changes)


def skip_a_slow_example(audit):
    step = min(step for step, groups in audit.steps.items() if any(is_third(group) for group in groups))
    audit.steps[step] = [group for group in audit.steps[step] if not is_third(group)]


def is_third(group):
    return (group.env, group.example_id) == ("plain", 3)


def make_stale(audit):
    audit.steps[5][0].rollouts[0].start_version = 1


def in_pooled(group):
    return group.env == "pooled"


@pytest.mark.parametrize(
    ("check", "sabotage"),
    [
        ("batches", lambda audit: audit.steps.pop(3)),
        ("groups", lambda audit: audit.steps[4].append(audit.steps[3][0])),
        ("groups", lambda audit: next(iter(audit.witness.scored.values())).append(0.0)),
        ("order", skip_a_slow_example),
        ("pools", lambda audit: change_group(audit, audit.config.max_steps, in_pooled, example_id=0)),
        ("shares", lambda audit: [change_group(audit, step, in_pooled, env="plain") for step in (2, 3)]),
        ("staleness", make_stale),
        ("weights", lambda audit: audit.witness.weights.update({2: audit.witness.weights[max(audit.witness.weights)]})),
        ("secrets", lambda audit: audit.witness.arguments.add(f"--key={audit.witness.secrets[1]}")),
    ],
)
def test_the_audit_finds_wrong_records(audit, check, sabotage):
    sabotage(audit)
    assert any(text.startswith(f"{check}: ") for text in audit.violations())


def test_the_audit_finds_wrong_files(chaos, tmp_path):
    folder = RunFolder(shutil.copytree(chaos.folder.path, tmp_path / "run"))
    chunk, lines = folder.batches.folder(2) / "chunk_0.bin", folder.metrics.path / "trainer.jsonl"
    chunk.write_bytes(chunk.read_bytes()[:-1] + b"?")
    lines.write_text(lines.read_text() + lines.read_text().splitlines(keepends=True)[0])
    (folder.checkpoints / "step_1").mkdir()
    (folder.logs / "careless.log").write_text(chaos.witness.secrets[0])
    found = {text.partition(":")[0] for text in Audit(chaos.config, folder, chaos.witness, chaos.replay).violations()}
    assert found >= {"checksums", "metrics", "disk", "secrets"}
