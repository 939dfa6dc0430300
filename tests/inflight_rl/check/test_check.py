import re

import pytest

from testkit import ROOT
from testkit.runs import rl, write_config

ECHO = "testkit.envs.echo"
MISTAKEN = """
from inflight_rl.env import Env

HOSTILE = '<tool_call>{"name": "f"\\x1b[2J[bold]\\nwarning: forged\\r'

async def rollout(example, policy):
    await policy.chat(example["prompt"])
    return {"messages": [*example["prompt"], {"role": "assistant", "content": HOSTILE}], "tool_errors": 1}

def load_environment(password, api_key):
    return Env(examples=[f"say {password} {api_key}"], rollout=rollout, rewards={"nothing": lambda reply: 0.0})
"""


def section(output, name):
    return re.search(rf"^== {name}:.*?(?=^==|\Z)", output, re.MULTILINE | re.DOTALL)[0]


@pytest.fixture(scope="module")
def checked(tmp_path_factory, echo_model):
    """One check of sound, mistaken and broken environments together, on a server that it starts itself."""
    folder = tmp_path_factory.mktemp("check")
    (folder / "mistaken.py").write_text(MISTAKEN)
    (folder / "q.csv").write_text("question,answer\n" + "".join(f"{letter},{letter}\n" for letter in "abcd"))
    sound = {"id": "qa", "args": {"path": "q.csv"}, "rollouts_per_example": 8, "max_inflight_rollouts": 3}
    envs = [
        sound,
        {"id": "mistaken", "sampling": {"max_tokens": 1}, "args": {"password": "swordfish", "api_key": "${SHORT}"}},
        {"id": ECHO, "name": "broken", "args": {"faults": {"all": "judge_down"}}},
        {"id": ECHO, "name": "crashing", "args": {"faults": {"all": "crash"}, "train": 1}},
    ]
    evaluation = {"env": [envs[1], {"id": ECHO, "name": "benchmark"}]}
    config = write_config(folder, echo_model, orchestrator={"batch_size": 32, "env": envs, "eval": evaluation})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT))
        patch.setenv("SHORT", "k3yk3y")
        patch.setenv("TMPDIR", str(folder))
        result = rl("check", config, "--groups", 4, "--full", check=False, cwd=folder)
    assert not (folder / "run").exists()
    return result


def test_a_password_that_is_task_data_is_shown_and_a_key_is_not(checked):
    assert "user | say swordfish ${SHORT}" in section(checked.stdout, "mistaken")
    assert "k3y" not in checked.stdout + checked.stderr


def test_it_shows_transcripts_with_their_rewards(checked):
    groups = section(checked.stdout, "qa").split("\nexample ")[1:]
    assert len(groups) == 4
    compared = []
    for group in groups:
        asked = re.search(r"user \| (.)", group)[1]
        assert re.findall(r"reference \| (.*)", group) == [asked]
        assert group.count("\n  rollout ") == 8
        letters = re.findall(r"rollout \d: reward (\d), 2 tokens\n +assistant \| ([a-d])\n", group)
        compared += [(reward == "1") == (reply == asked) for reward, reply in letters]
    assert set(compared) == {True}
    assert "warning: qa" not in checked.stdout
    assert section(checked.stdout, "benchmark").count("  rollout 0") == 4


@pytest.mark.parametrize(
    "mistake",
    [
        r"constant rewards.* 0\b",
        "[34] of 4 .*truncated",
        "4 of 4 .*unparsed",
        "4 of 4 .*tool call fail",
        "1 of .*1 .*training rows",
    ],
)
def test_it_names_likely_mistakes(checked, mistake):
    assert re.search(f"\nwarning: mistaken: {mistake}", checked.stdout)


def test_a_failure_shows_its_cause_and_fails_the_check(checked):
    assert checked.returncode == 1
    assert "broken, crashing failed" in checked.stderr
    assert re.search(r"(?s)Traceback.*echo\.py.*the judge is down", section(checked.stdout, "broken"))
    assert "exit code 3" in section(checked.stdout, "crashing")


def test_model_text_stays_text(checked):
    assert "\\x1b[2J[bold]" in checked.stdout
    assert "| warning: forged\\r" in checked.stdout
    assert "\x1b" not in checked.stdout
