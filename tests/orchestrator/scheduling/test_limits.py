import pytest

from contracts.config import Config
from contracts.limits import Limits
from orchestrator.scheduling.workers.pool import worker_settings
from testkit.malformed import nested
from testkit.messages import names
from testkit.runs import Part, trained_groups
from testkit.sleeping_server import sleeping_servers
from testkit.sleeping_trainer import sleeping_trainer
from testkit.workers import json_lines


def test_a_row_at_a_limit_passes_and_one_beyond_it_does_not():
    limits = Limits(row_mib=1 / 1024, nesting=20)
    assert limits.row_excess({"prompt": "a" * (1024 - 8)}) is limits.row_excess({"info": nested(19)}) is None
    assert "limits.row_mib" in limits.row_excess({"prompt": "a" * (1024 - 7)})
    assert "limits.row_mib" in limits.row_excess({"ids": [0] * 128})
    assert "limits.nesting = 20" in limits.row_excess({"info": nested(20)})


def test_a_row_that_holds_itself_is_refused():
    row = []
    row += [row] * 1000
    assert "limits.row_mib" in Limits().row_excess(row)


@pytest.mark.parametrize(("own", "expected"), [(None, 5), (9, 9)])
def test_an_environments_own_turn_limit_comes_first(own, expected, tmp_path):
    keys = {"orchestrator": {"env": [{"id": "a", "max_turns": own}]}, "limits": {"turns": 5}}
    config = Config.model_validate({"output_dir": "run", "model": {"name": "m"}, **keys})
    assert worker_settings(config, config.orchestrator.env[0], 0, False, "", None, tmp_path).max_turns == expected


ENDLESS = """
from inflight_rl.env import Env

async def rollout(example, policy):
    while True:
        await policy.chat([{"role": "user", "content": "a"}])

def load_environment():
    deep = []
    for _ in range(30):
        deep = [deep]
    rows = [{"prompt": "a", "info": info} for info in ("a" * 2**21, deep, 1, 2)]
    return Env(rows, rollout=rollout, rewards=lambda: 1)
"""


def test_a_run_skips_rows_beyond_the_limits_and_ends_an_endless_rollout(config_for, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "endless.py").write_text(ENDLESS)
    limits = {"row_mib": 1, "nesting": 20, "turns": 3}
    with sleeping_servers() as servers:
        config = config_for(servers, max_steps=1, orchestrator={"env": [{"id": "endless"}]}, limits=limits)
        with sleeping_trainer(config) as folder, Part("orchestrator", config) as orchestrator:
            output = orchestrator.finish()
    assert names(output, "example 0", "limits.row_mib = 1")
    assert names(output, "example 1", "limits.nesting = 20")
    assert {failure["kind"] for failure in json_lines(folder.logs / "failures.jsonl")} == {"too_long"}
    [groups] = trained_groups(folder).values()
    assert {group.example_id for group in groups} == {2, 3}
    assert {(rollout.calls, rollout.truncated) for group in groups for rollout in group.rollouts} == {(3, True)}
