"""Every release must open and resume the run folders in `tests/fixtures`. `scripts/make_run_fixture.py` adds one."""

import contextlib
import json
import re
import shutil
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from contracts.store import checked_json
from contracts.store.folder import RunFolder
from inflight_common.host.network import free_port
from testkit.runs import Part, rl, rl_lines, trained_groups
from testkit.store.damage_search import damaged_files
from testkit.store.rehearsal import identity
from tests.trainer.support import plain_logprobs
from trainer.export import export

FIXTURES = sorted(path.parent for path in (Path(__file__).parents[2] / "fixtures").glob("*/run"))


@pytest.fixture(scope="module", params=FIXTURES, ids=lambda path: path.name)
def fixture(request):
    return request.param


@pytest.fixture(scope="module")
def expected(fixture):
    return json.loads((fixture / "expected.json").read_text())


@pytest.fixture(scope="module")
def resumed(fixture, tmp_path_factory):
    """A copy that has trained to its end, and the function that trains it again. Its server stays up."""
    home, port = shutil.copytree(fixture, tmp_path_factory.mktemp("resumed") / "home"), free_port()

    def train(*overrides):
        return rl("train", "config.toml", "--inference.urls", f'["http://127.0.0.1:{port}/v1"]', *overrides, cwd=home)

    with contextlib.chdir(home):
        server = Part("inference", home / "config.toml", "--inference.port", port, "--cluster.server_linger_s", "null")
    with server:
        # At this rate, each later version is far from version 5.
        result = train("--trainer.lr", 0.1, "--keep.checkpoints", 9)
        yield RunFolder(home / "run"), result.stdout + result.stderr, train


def holds(found, wanted):
    """Later releases may add keys."""
    if isinstance(wanted, dict):
        return all(key in found and holds(found[key], value) for key, value in wanted.items())
    if isinstance(wanted, list):
        return len(found) == len(wanted) and all(map(holds, found, wanted))
    return found == wanted


def test_there_is_one():
    assert FIXTURES


def test_every_reader_opens_it(fixture, expected, tmp_path):
    run = shutil.copytree(fixture / "run", tmp_path / "run")
    folder = RunFolder.open(run)
    assert damaged_files(folder) == []
    assert holds(rl_lines("metrics", run), expected["metrics"])
    assert holds(rl_lines("rollouts", run, "--tokens"), expected["rollouts"])
    assert rl_lines("status", run, "--json")[0]["step"] == 5
    lines = (folder.evals / "step_2.jsonl").read_bytes().splitlines()
    assert [checked_json.decode(line, dict, "a line")["step"] for line in lines] == [2] * 4
    assert [lineage.step for lineage in folder.lineages.all()] == [0, 2]
    assert folder.saved_config().max_steps == 7
    rl("report", run)
    assert "quick" in (run / "report.html").read_text()
    assert rl_lines("plan", run, "--json")[0]["seconds_per_step"] > 0
    export(run, tmp_path / "model")
    assert (tmp_path / "model/model.safetensors").exists()
    rl("fork", run, tmp_path / "fork")
    assert RunFolder(tmp_path / "fork").origin == 4


def test_it_resumes_with_the_groups_that_were_waiting(resumed, expected):
    folder, output, _ = resumed
    groups = [group for step in trained_groups(folder).values() for group in step]
    assert re.search(r"trainer\.lr\D+0\.001\D+0\.1\b", output)
    assert [row["step"] for row in folder.metrics.merged()] == list(range(8))
    assert len({(group.env, group.example_id) for group in groups}) == len(groups) == 14
    assert set() < set(map(tuple, expected["waiting"])) <= set(map(identity, groups))
    assert not folder.quarantine.exists()


def test_after_a_rewind_a_server_that_stayed_up_serves_no_abandoned_version(resumed):
    folder, _, train = resumed
    abandoned, probe = folder.lineages.newest().name, folder.weights.manifest(7).probe
    rl("rewind", folder.path, "--step", 5)
    train("--max_steps", 6)
    *_, last = folder.metrics.merged()
    assert (last["step"], folder.weights.newest()) == (6, 6)
    assert folder.weights.manifest(5).probe.logprobs != pytest.approx(probe.logprobs, abs=0.1)
    assert abandoned not in {group.lineage for group in folder.batches.summaries(6)}
    model = AutoModelForCausalLM.from_pretrained(folder.weights.folder(5))
    calls = [call for line in rl_lines("rollouts", folder.path, "--step", 6, "--tokens") for call in line["calls"]]
    assert len(calls) == 8
    for call in calls:
        expected = plain_logprobs(model, call["prompt_ids"], call["completion_ids"])[0].tolist()
        assert call["logprobs"] == pytest.approx(expected, abs=1e-3)
