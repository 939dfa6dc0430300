"""Against a real verifiers 0.3 environment server."""

import json
import sys
from itertools import count

import pytest

from contracts.records import unpack_ids
from inflight_common.host.network import free_port
from orchestrator.protocol.messages import Failed
from testkit.frameworks.bench import NO_ROOM, bench, in_turn
from testkit.frameworks.servers import listening
from testkit.frameworks.venvs import HERE

SERVE = "from verifiers.legacy.serve import ZMQEnvServer; ZMQEnvServer.run_server('longest_reply', address={!r})"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    address = f"tcp://127.0.0.1:{(port := free_port())}"
    env = {"id": "verifiers-server", "args": {"address": address, "env": "longest_reply"}}
    server = listening([sys.executable, "-c", SERVE.format(address)], port, PYTHONPATH=str(HERE))
    with server, bench(tmp_path_factory.mktemp("logs"), **env) as running:
        yield running


def test_the_rubric_sees_the_whole_group_and_each_reward_reaches_its_own_calls(served):
    lengths = count(1)

    def script(request):  # a reply of a new length, and then the same again
        said = [message["content"] for message in request["messages"] if message["role"] == "assistant"]
        return said[0] if said else "y" * next(lengths)

    rollouts = served.rollouts(0, script, size=6)
    replies = [
        [json.loads(bytes(unpack_ids(call.completion_ids))) for call in served.body.calls if call.rollout == index]
        for index in range(6)
    ]
    assert sorted(replies) == [["y" * length] * 2 for length in range(1, 7)]
    assert [rollout.reward for rollout in rollouts] == [float(each[0] == "y" * 6) for each in replies]
    assert rollouts[0].components["longest"] == rollouts[0].reward


def test_one_rollouts_failure_fails_its_whole_group(served):
    replies = iter("xyyyyyyy")
    assert "the sandbox is gone" in served.failure(1, lambda _: next(replies), size=3)
    assert [type(ending) for ending in served.endings] == [Failed] * 3


def test_what_the_policy_caused_is_scored(served):
    assert [rollout.truncated for rollout in served.rollouts(0, in_turn("y", NO_ROOM), size=2)] == [True] * 2
    assert [rollout.calls for rollout in served.rollouts(0, in_turn(""), size=2)] == [1] * 2
