"""Real coding agents, started as the manual shows, against a model that follows a script."""

import json
import os

import pytest

from testkit import ROOT
from testkit.frameworks import coding_agents
from testkit.manual import blocks
from testkit.workers import tool_call

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("agent", "call"),
    [
        ("claude", tool_call("Bash", {"command": "touch done"})),
        ("codex", tool_call("exec_command", {"cmd": "touch done"})),
    ],
)
async def test_it_does_its_task_and_every_rollout_has_the_same_preamble(table, monkeypatch, tmp_path, agent, call):
    monkeypatch.setenv("PATH", str(coding_agents.installed(agent).parent), prepend=os.pathsep)
    monkeypatch.setenv("IS_SANDBOX", "1")  # or Claude Code refuses to run commands as root
    monkeypatch.setenv("HOME", str(tmp_path))
    exec(next(code for code in blocks(ROOT / "docs" / "agents.md", "python") if "def codex" in code), module := {})
    played = table(module["load_environment"](agent), [call, "Done."])
    assert [(each.reward, each.calls) for each in await played.rollouts(size=2)] == [(1, 2)] * 2
    assert len({json.dumps([each["messages"][0], each["tools"]]) for each in played.servers.requests}) == 1
