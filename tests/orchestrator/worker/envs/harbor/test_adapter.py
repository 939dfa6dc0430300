"""Harbor's tasks, in Podman's containers."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from inflight_common.errors import ConfigError
from orchestrator.worker.envs import discovery
from testkit.frameworks import coding_agents, containers
from testkit.frameworks.bench import bench, in_turn
from testkit.frameworks.venvs import harbor
from testkit.servers import wait_until_gone
from testkit.workers import tool_call

pytestmark = pytest.mark.xdist_group("containers")
DONE, SILENT = 0, 1
SHELL = "shell_agent:ShellAgent"
TEST = "sleep 0.3; [ -e done -a ! -e /tests/planted ] && r=1 || r=0; echo $r > /logs/verifier/reward.txt; sleep 0.3"


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("harbor")
    containers.write_task(folder / "tasks" / "done", "Make a file named done.", TEST)
    containers.write_task(folder / "tasks" / "silent", "Do nothing.", "echo the tests broke")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in containers.prepare(folder).items():
            patch.setenv(name, value)
        yield folder / "tasks"


def sandboxed(logs, tasks, agent, sandbox="podman"):
    return bench(logs, id="harbor", args={"path": str(tasks), "agent": agent, "sandbox": sandbox}, venv=harbor())


@pytest.fixture(scope="module")
def shell(tasks, tmp_path_factory):
    with sandboxed(tmp_path_factory.mktemp("logs"), tasks, SHELL) as running:
        yield running


def test_the_tests_give_the_reward_even_if_the_agent_ends_in_an_error(shell):
    (rollout,) = shell.rollouts(DONE, in_turn("[ ! -e /tests ] && mkdir /tests && touch done /tests/planted; exit 3"))
    assert (rollout.reward, rollout.components, rollout.calls) == (1, {"reward": 1}, 1)
    assert shell.requests[0]["messages"] == [{"role": "user", "content": "Make a file named done."}]
    assert containers.running(shell.pid) == []


def test_an_agent_cannot_leave_a_process_to_write_its_reward(shell):
    forger = (
        "setsid bash -c 'while :; do echo 1 > /logs/verifier/reward.txt; sleep 0.05; done' &>/dev/null </dev/null &"
    )
    assert shell.rollouts(DONE, in_turn(forger))[0].reward == 0


def test_a_missing_reward_is_a_failure_even_if_the_agent_wrote_one(shell):
    failure = shell.play(SILENT, in_turn("echo 1 > /logs/verifier/reward.txt"))
    assert "RewardFileNotFoundError" in failure.summary
    assert "the tests broke" in failure.traceback


def test_a_worker_that_is_killed_in_mid_episode_leaves_no_process_and_no_sandbox(shell):
    with ThreadPoolExecutor() as thread:
        playing = thread.submit(shell.play, DONE, in_turn("sleep 987"))
        command = {"cmdline": ["sleep", "987"]}
        while not (sleeping := [each for each in psutil.process_iter(list(command)) if each.info == command]):
            assert not playing.done(), playing.result()
            time.sleep(0.1)
        worker = psutil.Process(shell.pid)
        assert containers.running(worker.pid)
        family = [*sleeping, *worker.parent().children(recursive=True)]
        worker.kill()
        shell.await_restart(after=playing)
    wait_until_gone(family)
    assert containers.running(worker.pid) == []


def test_claude_code_solves_a_task_inside_its_container(tasks, tmp_path):
    claude = {"type": "bind", "source": str(coding_agents.installed("claude").resolve()), "target": "/bin/claude"}
    with sandboxed(tmp_path, tasks, "claude-code", {"type": "podman", "mounts": [claude]}) as running:
        rollouts = running.rollouts(DONE, in_turn(tool_call("Bash", {"command": "touch done"}), "Done."), size=2)
    assert [(each.reward, each.calls) for each in rollouts] == [(1, 2)] * 2
    assert len({json.dumps([each["messages"][0], each["tools"]]) for each in running.requests}) == 1


def test_an_agent_that_types_from_the_worker_cannot_leave_a_loop_in_its_terminal(tasks, tmp_path):
    typed = "touch done; while :; do echo 7 > /logs/verifier/reward.txt; sleep 0.05; done\n"
    commands = [{"keystrokes": typed, "duration": 0.5}]
    reply = json.dumps({"analysis": "", "plan": "", "commands": commands, "task_complete": True})
    agent = {"name": "terminus-2", "kwargs": {"record_terminal_session": False}}
    with sandboxed(tmp_path, tasks, agent) as running:
        assert running.rollouts(DONE, lambda request: reply)[0].reward == 1


def test_without_a_runtime_the_error_says_what_to_install(tasks, tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no-engine")
    with pytest.raises(ConfigError, match="Install Docker with"), sandboxed(tmp_path, tasks, SHELL, "docker"):
        pass


@pytest.mark.quick
def test_without_harbor_the_error_says_what_to_install():
    with pytest.raises(ConfigError, match=r"needs harbor.* venv = "):
        discovery.load("harbor", {"path": "tasks", "agent": "claude-code"})
