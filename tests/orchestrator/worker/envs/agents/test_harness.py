import asyncio
import sys
from contextlib import suppress

import psutil
import pytest

from inflight_rl.env import Env
from testkit.servers import wait_until_gone

pytestmark = pytest.mark.anyio

AGENT = """
import json, os, sys, urllib.request
body = json.dumps({"model": os.environ["OPENAI_MODEL"], "messages": [{"role": "user", "content": sys.stdin.read()}]})
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body.encode(), headers)
print(json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"], os.environ["EXTRA"], end="")
sys.exit(3)
"""
WITH_A_CHILD = ["sh", "-c", "sleep 600 & echo $$ $! > pids; wait"]


def assert_gone(pids):
    assert len(pids) == 2
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            wait_until_gone([psutil.Process(int(pid))])


async def test_a_command_finds_the_endpoint_in_its_environment(table):
    async def rollout(example, policy):
        return await policy.run([sys.executable, "-c", AGENT], input="$(hello)", env={"EXTRA": "b"})

    played = table(Env(["hi"], rollout=rollout, rewards=lambda result: result.returncode * (result.stdout == "a b")))
    assert (await played.rollout()).reward == 3
    assert played.body.messages(0)[0]["content"] == "$(hello)"


async def test_a_command_and_its_children_are_killed_with_the_rollout(table, tmp_path):
    env = Env(["hi"], rollout=lambda example, policy: policy.run(WITH_A_CHILD, cwd=tmp_path), rewards=lambda: 1)
    assert (await table(env, rollout_timeout_s=2).failure()).kind == "timeout"
    await asyncio.to_thread(assert_gone, (tmp_path / "pids").read_text().split())


async def test_a_command_that_is_not_installed_fails_the_rollout(table):
    env = Env(["hi"], rollout=lambda example, policy: policy.run(["no-such-agent"]), rewards=lambda: 1)
    summary = (await table(env).failure()).summary
    assert "FileNotFoundError" in summary
    assert "no-such-agent" in summary
