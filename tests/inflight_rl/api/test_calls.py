import asyncio
import re
import subprocess
import sys
import threading

import psutil
import pytest

import inflight_rl
from inflight_rl import ConfigError, Env, Run, RunError, evaluate, train, train_async
from inflight_rl.api.arguments import build_config
from testkit import ROOT
from testkit.messages import naming
from testkit.runs import write_config

BASE = {"output_dir": "run", "model": {"name": "some/model"}}
ENV = Env(["a"], rewards=lambda reply: 1.0)

SCRIPT = """
import verifiers as vf
from datasets import Dataset
from inflight_rl import Env, train
from my_rewards import shouted

BONUS = 0.25

async def twice(example, policy):
    return {"replies": [(await policy.chat(example["prompt"])).text for _ in range(2)]}

def counted(replies):
    return len(replies) + BONUS

def seven(completion):
    return 7.0

theirs = vf.SingleTurnEnv(dataset=Dataset.from_list([{"question": "a", "answer": "a"}]), rubric=vf.Rubric([seven]))
envs = {
    "plain": {"id": Env(["a", "b"], rollout=twice, rewards=counted), "weight": 2},
    "built": lambda: Env(["c"], rewards=shouted),
    "theirs": theirs,
}
run = train("config.toml", envs, max_steps=1)
print(sorted((row["env"], row["reward"]) for row in run.rollouts()))
"""


def test_a_script_trains_on_its_own_functions_and_those_of_its_modules(tmp_path, tiny_model):
    write_config(tmp_path, tiny_model, orchestrator={"env": None})
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "my_rewards.py").write_text("def shouted(reply):\n    return 3.0\n")
    (tmp_path / "code" / "trainer.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "code/trainer.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1] == str([("built", 3.0)] * 4 + [("plain", 2.25)] * 8 + [("theirs", 7.0)] * 4)
    assert not [path for path in (tmp_path / "run").rglob("*") if "pickle" in path.name]


def test_cancelling_leaves_a_checkpoint_and_no_process(tmp_path, tiny_model):
    config = write_config(tmp_path, tiny_model, max_steps=10_000, checkpoint={"interval": 10_000})

    async def cancel_midway():
        training = asyncio.create_task(train_async(config))
        while not (training.done() or list(tmp_path.glob("run/weights/step_*"))):
            await asyncio.sleep(0.05)
        started = set(psutil.Process().children(recursive=True)) - before
        training.cancel()
        with pytest.raises(asyncio.CancelledError):
            await training
        return started

    before = set(psutil.Process().children(recursive=True))
    started = asyncio.run(cancel_midway())
    assert len(started) > 4
    assert [process for process in started if process.is_running() and process.status() != "zombie"] == []
    assert (tmp_path / "run" / "checkpoints" / f"step_{Run(tmp_path / 'run').step}").is_dir()


def test_the_commands_refusal_is_raised_with_its_cause(tmp_path, tiny_model):
    with pytest.raises(ConfigError, match=naming('"larger-numbr"', "mean larger-number")):
        train(envs="larger-numbr", model=tiny_model, output_dir=tmp_path)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: train(ENV), "Pass environments as envs="),
        (lambda: train(BASE, ENV, max_step=3), "max_steps"),
        (lambda: train(BASE, {"id": ENV, "args": {"level": 1}}), "args has no effect"),
        (lambda: train(BASE, Env(["a"], rewards=lambda reply, lock=threading.Lock(): 1)), "inside the functions"),  # noqa: B008
        (lambda: train(BASE, ENV, cluster={"slurm": {"time": "1:00:00"}}), "rl train"),
        (lambda: evaluate(BASE, ENV, step=1, url="http://127.0.0.1:1/v1"), "Give one of them"),
        (lambda: Run("nowhere"), "not a run folder"),
    ],
)
def test_mistakes_name_their_fix(call, message):
    with pytest.raises(ConfigError, match=message):
        call()


@pytest.mark.quick
@pytest.mark.parametrize(
    ("envs", "labels"),
    [
        (None, ["qa"]),
        (ENV, ["qa", "env"]),
        ([ENV, "word-recall", {"id": ENV, "weight": 2}], ["qa", "env", "word-recall", "env_2"]),
        ({"mine": ENV, "theirs": "word-recall"}, ["qa", "mine", "theirs"]),
        ({"id": ENV, "name": "mine"}, ["qa", "mine"]),
    ],
)
def test_environments_are_named_and_added_to_the_configs(tmp_path, envs, labels):
    config = build_config([BASE, {"orchestrator": {"env": [{"id": "qa"}]}}], envs, {}, tmp_path, trains=True)
    assert [env.label for env in config.orchestrator.env] == labels


def test_a_file_that_hides_one_of_our_packages_is_named(tmp_path):
    (tmp_path / "contracts.py").touch()
    done = subprocess.run([sys.executable, "-c", "from inflight_rl import train"], cwd=tmp_path, capture_output=True)
    assert b"contracts.py hides inflight-rl's package contracts. Rename it." in done.stderr


@pytest.mark.quick
def test_the_public_names_are_those_of_the_manual():
    table = (ROOT / "docs" / "python.md").read_text().partition("| name | what it is |")[2].partition("\n\n")[0]
    listed = [name for row in table.splitlines()[2:] for name in re.findall(r"`(\w+)", row.split("|")[1])]
    assert sorted(listed) == inflight_rl.__all__
    assert all(callable(getattr(inflight_rl, name)) for name in listed)
    assert issubclass(ConfigError, RunError)
