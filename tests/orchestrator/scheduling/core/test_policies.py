import sys

import pytest

from inflight_common.errors import ConfigError
from inflight_rl.commands.plan import main as plan
from orchestrator.scheduling import policies
from orchestrator.scheduling.core.events import DiscardGroup, VersionServed
from testkit.messages import naming
from testkit.scheduling.bench import Bench

pytestmark = pytest.mark.quick

# With the imports that the first release documented.
FRESHEST = """
from orchestrator.scheduling.journal import Place
from orchestrator.scheduling.lane import Lane
from orchestrator.scheduling.policies import Policy

class Freshest(Policy):
    def rank(self, place):
        return -place.version

    def may_pick(self, lane: Lane, place: Place):
        return True
"""


@pytest.fixture
def new_file(tmp_path, monkeypatch):
    monkeypatch.setattr(policies, "__path__", [*policies.__path__, str(tmp_path)])
    yield tmp_path / "freshest.py"
    sys.modules.pop(f"{policies.__name__}.freshest", None)


def test_one_new_file_is_a_policy_under_which_the_bound_still_holds(new_file):
    new_file.write_text(FRESHEST)
    bench = Bench(batch_size=2, max_staleness=1, policy="freshest")
    bench.finish(1)
    bench.send(VersionServed(1))
    bench.finish(2)  # "reserve" would now wait for group 0
    assert [[ticket.group_id for ticket in step] for step in bench.steps.values()] == [[1], [2]]
    assert [(each.ticket.group_id, each.reason) for each in bench.made(DiscardGroup)] == [(0, "evicted")]


def test_the_planner_compares_a_new_policy(new_file, tmp_path, capsys):
    new_file.write_text(FRESHEST)
    (workloads := tmp_path / "w.toml").write_text("[w]\nsteps = 4\ntrain_step_s = 1\nenv = [{ median_s = 1 }]")
    plan([str(workloads), "--policy", "freshest"])
    assert "> freshest" in capsys.readouterr().out


def test_a_file_without_a_policy_is_named(new_file):
    new_file.write_text("")
    with pytest.raises(ConfigError, match=r"freshest\.py"):
        Bench(policy="freshest")


def test_a_wrong_name_gets_the_right_one():
    with pytest.raises(ConfigError, match=naming('"in_order"?', "reserve", "oversample")):
        Bench(policy="in-order")
