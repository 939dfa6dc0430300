"""A short run of `scripts/chaos.py`, and the proof that its audit can fail."""

import copy
import shutil

import pytest

from contracts.store.folder import RunFolder
from testkit.chaos.audit import Audit
from testkit.chaos.deck import Burst
from testkit.chaos.faults import Chaos
from testkit.chaos.project import Edit
from testkit.chaos.witness import digest


def burst(*faults, **settings):
    return Burst([tuple(fault.split()) for fault in faults], **settings)


BURSTS = [
    burst("kill env"),
    burst("outage grader"),
    burst("cut joined-server", "slow joined-server", "cut joined-worker"),
    burst("kill orchestrator", "kill orchestrator"),
    burst("term joined-worker", "kill joined-server"),
    burst("freeze env", "freeze orchestrator"),
    burst("kill all", "kill reaper", edits=["shuffle", "add-rows", "remove-rows", "reward", "max_seq_len"]),
    burst("freeze rank", "freeze inference", "pause supervisor"),
    burst("kill supervisor", edits=["typo"]),
]
LAST = burst("kill env", "outage grader", "damage orchestrator", limit="max_epochs")


@pytest.fixture(scope="module")
def chaos(tmp_path_factory, tiny_model):
    chaos = Chaos(tmp_path_factory.mktemp("chaos"), tiny_model, seed=1)
    chaos.run(BURSTS, LAST)
    assert chaos.finished, chaos.violations
    return chaos


@pytest.fixture
def audit(chaos):
    return Audit(chaos.config, chaos.folder, *copy.deepcopy((chaos.project, chaos.witness)), chaos.replay)


def test_kills_with_slow_groups_in_flight_lose_and_repeat_nothing(chaos, audit):
    assert chaos.violations + audit.violations() == []
    assert min(audit.coverage().values()) > 0, audit.coverage()
    assert chaos.tally["faults in the last steps"]
    assert chaos.tally["faults that met a member at work"] >= 2


def test_a_killed_trainer_ends_with_the_bits_of_an_undisturbed_one(chaos, audit):
    assert "steps to replay" in (chaos.folder.logs / "trainer.log").read_text()
    assert digest(chaos.folder, audit.last) == digest(chaos.replay, audit.last) != digest(chaos.replay, audit.last - 5)


def groups(audit, wanted=lambda each: True):
    return [each for found in audit.witness.steps.values() for each in found if wanted(each)]


def edit_of(audit, kind):
    return next(edit for edit in audit.project.edits if edit.kind == kind)


def steady(audit, number):
    """The groups of one of the rows that every epoch holds."""
    row = sorted(audit.project.steady_rows("plain"))[number]
    return groups(audit, lambda each: each.row == row)


def forget(audit, lost):
    audit.witness.steps = {
        step: [each for each in found if each not in lost] for step, found in audit.witness.steps.items()
    }


def take_one_row_for_another(audit):
    steady(audit, 0)[-1].row = steady(audit, 1)[0].row


def merge_the_duplicates(audit):
    ((row, _),) = audit.project.steady_rows("plain").most_common(1)
    forget(audit, groups(audit, lambda each: each.row == row)[::2])


def put_a_row_off(audit):
    forget(audit, late := steady(audit, 0))
    audit.witness.steps[audit.last] += late


def never_train(kind):
    return lambda audit: forget(audit, groups(audit, lambda each: each.row == edit_of(audit, kind).rows[0]))


def train_a_removed_row(audit):
    edit = edit_of(audit, "remove-rows")
    groups(audit, lambda each: each.group.env == edit.env)[-1].row = edit.rows[0]


def train_a_pooled_row(audit):
    pooled = groups(audit, lambda each: each.group.env == "pooled")
    pooled[-1].row = next(each.row for each in pooled if "easy" in each.row)


def score_by_the_old_code(audit):
    for rollout in groups(audit, lambda each: each.group.env == "plain" and each.row.isdecimal())[-1].group.rollouts:
        rollout.reward -= edit_of(audit, "reward").bonus


def lose_a_scored_group(audit):
    for each in audit.witness.scored.values():
        each.group.rollouts[0].started_at = 0.0


def favour_an_environment(audit):
    for each in audit.witness.steps[2] + audit.witness.steps[3]:
        each.group.env = "plain"


@pytest.mark.parametrize(
    ("check", "sabotage"),
    [
        ("epochs", take_one_row_for_another),
        ("epochs", merge_the_duplicates),
        ("epochs", lambda audit: forget(audit, groups(audit, lambda each: "added" in each.group.env)[-1:])),
        ("turns", put_a_row_off),
        ("edited_rows", never_train("add-rows")),
        ("edited_rows", never_train("max_seq_len")),
        ("edited_rows", train_a_removed_row),
        ("other_rows", lambda audit: setattr(groups(audit)[0], "row", "held easy")),
        ("pools", train_a_pooled_row),
        ("batches", lambda audit: audit.witness.steps.pop(3)),
        ("batches", lambda audit: audit.witness.steps[3].pop()),
        ("batches", lambda audit: setattr(groups(audit)[-1].group, "version", 0)),
        ("groups", lambda audit: audit.witness.steps[4].append(audit.witness.steps[3][0])),
        ("groups", lose_a_scored_group),
        ("ids", lambda audit: setattr(groups(audit)[0].group, "example_id", -1)),
        ("rewards", score_by_the_old_code),
        ("marks", lambda audit: audit.marks.clear()),
        ("marks", lambda audit: audit.project.edits.remove(edit_of(audit, "reward"))),
        ("marks", lambda audit: audit.project.edits.append(Edit("reward", audit.last, "pooled"))),
        ("reruns", lambda audit: audit.notes.append(next(note for note in audit.notes if note["event"] == "ended"))),
        ("shares", favour_an_environment),
        ("staleness", lambda audit: setattr(audit.witness.steps[5][0].group.rollouts[0], "start_version", 1)),
        ("metrics", lambda audit: audit.metrics["eval"].pop()),
        ("evaluations", lambda audit: audit.metrics["eval"][1]["eval"].update(plain=1.0)),
        ("evaluations", lambda audit: audit.metrics["eval"][-1]["eval"].pop(edit_of(audit, "typo").env)),
        ("weights", lambda audit: audit.witness.weights.update({2: audit.witness.weights[max(audit.witness.weights)]})),
        ("secrets", lambda audit: audit.witness.arguments.add(f"--key={audit.witness.secrets[1]}")),
    ],
)
def test_the_audit_finds_wrong_records(audit, check, sabotage):
    sabotage(audit)
    assert audit.violations(only=check)


def test_the_audit_finds_wrong_files(chaos, audit, tmp_path):
    folder = RunFolder(shutil.copytree(chaos.folder.path, tmp_path / "run"))
    chunk, lines = folder.batches.folder(audit.last - 1) / "chunk_0.bin", folder.metrics.path / "trainer.jsonl"
    chunk.write_bytes(chunk.read_bytes()[:-1] + b"?")
    lines.write_text(lines.read_text() + lines.read_text().splitlines(keepends=True)[0])
    shutil.copytree(chaos.replay.batches.folder(1), folder.batches.folder(1))
    (folder.logs / "careless.log").write_text(chaos.witness.secrets[0])
    spoiled = Audit(chaos.config, folder, chaos.project, chaos.witness, chaos.replay)
    assert {text.partition(":")[0] for text in spoiled.violations()} == {"checksums", "metrics", "disk", "secrets"}
