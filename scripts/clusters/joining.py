"""Train the game while hosts come, go and fail: `sudo .venv/bin/python scripts/clusters/joining.py`.

The hosts that join see neither the run folder nor the model. One server's link is slow.
"""

import argparse
import re
import subprocess
import tempfile
import time
import tomllib
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import httpx
import tomli_w

from contracts.config import Config, load_config
from contracts.store.folder import RunFolder
from inflight_common.errors import RunError
from inflight_common.runtime.process import python_command
from inflight_common.runtime.waiting import Wait
from scripts.clusters.hosts import HEAD, Host, make_hosts, run_isolated
from scripts.clusters.trial import require
from testkit import ROOT
from testkit.runs import merged, trained_groups

CUT_S = 30
SLOW_MBIT_PER_S = 4
WEIGHTS = {"lake": 3, "other": 1}
_LEAST_GAIN = 0.3
_RL_STEPS = 300
_DEADLINE_S = 900
_PORT = 7000


class Scene:
    def __init__(self, scratch: Path) -> None:
        self.scratch, self.members = scratch, dict[str, subprocess.Popen[bytes]]()
        self.hosts = {host.name: host for host in make_hosts(["server2", "server3", "worker2", "worker3"], scratch)}
        (config_file := scratch / "config.toml").write_text(tomli_w.dumps(_settings(scratch)))
        self.config = load_config(config_file)
        self.folder = RunFolder.claim(self.config)
        with (scratch / "head.log").open("wb") as log:
            command = python_command("inflight_rl", "train", str(config_file))
            self.training = subprocess.Popen(command, stdout=log, stderr=log)

    @property
    def log(self) -> str:
        return (self.folder.logs / "orchestrator.log").read_text()

    def join(self, host: Host) -> None:
        """With an empty file system over the scratch folder, for its home too."""
        own, words = tempfile.gettempdir(), ["inference"] if "server" in host.name else ["inflight_rl", "worker"]
        apart = ["sh", "-c", 'mount -t tmpfs tmpfs "$HOME" && cd && test ! -e "$0" && exec "$@"', str(self.folder.path)]
        command = [*apart, *python_command(*words, "--join", f"http://{HEAD}:{_PORT}")]
        variables = {"INFLIGHT_API_KEY": self.folder.key(self.config), "HOME": own, "HF_HOME": own}
        self.members[host.name] = host.start(command, self.scratch / f"{host.name}.log", variables)

    def until(self, what: str, done: Callable[[], object]) -> None:
        def reached() -> object:
            if self.training.poll() is not None and not done():
                raise RunError(f"the run ended before {what}:\n{(self.scratch / 'head.log').read_text()[-3000:]}")
            return done()

        Wait(what, _DEADLINE_S, "").block_until(reached, poll_s=0.2)
        print(f"{time.strftime('%T')}  step {self.folder.weights.newest()}: {what}", flush=True)

    def go_on(self, steps: int) -> None:
        goal = max(self.folder.weights.newest(), self.config.sft_steps) + steps
        self.until(f"{steps} more steps", lambda: self.folder.weights.newest() >= goal)

    def sampled_tokens(self, name: str) -> int:
        headers = {"Authorization": f"Bearer {self.folder.key(self.config)}"}
        metrics = httpx.get(f"http://{name}:8000/metrics", headers=headers, trust_env=False, timeout=60).text
        return int(re.findall(r"generation_tokens_total\S* (\d+)", metrics)[0])


def _settings(scratch: Path) -> dict[str, object]:
    recipe = tomllib.loads((ROOT / "configs" / "recipes" / "game.toml").read_text())
    [lake] = recipe["orchestrator"]["env"]
    envs = [lake | {"name": name, "weight": weight} for name, weight in WEIGHTS.items()]
    changes = {
        "output_dir": str(scratch / "run"),
        "max_steps": recipe["sft"]["steps"] + _RL_STEPS,
        "orchestrator": {"listen": f"0.0.0.0:{_PORT}", "env": envs, "eval": {"env": [lake], "interval": 100}},
        "inference": {"cpu_threads": 1},
        "weights": {"transfer": "patches"},
    }
    return merged(recipe, changes)


def main(scratch: Path) -> None:
    scene = Scene(scratch)
    scene.hosts["server3"].slow_down(SLOW_MBIT_PER_S)
    scene.go_on(10)
    for host in scene.hosts.values():
        scene.join(host)
    scene.until("two servers and two hosts of workers have joined", lambda: _joins(scene.log) == 4)
    scene.go_on(30)
    tokens = {name: scene.sampled_tokens(name) for name in (HEAD, "server2", "server3")}
    require(tokens["server2"], f"a server that joined takes calls. Tokens so far: {tokens}")

    scene.members["worker2"].terminate()
    scene.until("worker2 is drained", lambda: scene.members["worker2"].poll() == 130)
    scene.members["server2"].kill()
    scene.until("server2 is killed", lambda: f"{scene.hosts['server2'].address}:8000/v1 is lost" in scene.log)
    scene.go_on(5)
    before, back_at = scene.folder.weights.newest(), time.monotonic() + CUT_S
    for connected in (False, True):
        for name in ("server3", "worker3"):
            scene.hosts[name].connect(connected)
        if not connected:
            scene.until(f"server3 and worker3 were cut off for {CUT_S} s", lambda: time.monotonic() > back_at)
    require(scene.folder.weights.newest() > before + 5, "the run went on meanwhile")
    scene.until("both have joined again", lambda: _joins(scene.log) == 6)
    scene.until("the end", lambda: scene.training.poll() == 0)

    print(
        *(line for line in scene.log.splitlines() if re.search("10.77.0.[2-9]", line) and "serves" not in line),
        sep="\n",
    )
    require([scene.members[name].wait(60) for name in ("server3", "worker3")] == [0, 0], "they ended with the run")
    require(all(map(int, re.findall(r"has scored (\d+) groups", scene.log))), "each host of workers scored groups")
    _audit(scene.config, scene.folder)


def _joins(log: str) -> int:
    return len(re.findall("has joined, (?:serving|for lake)", log))


def _audit(config: Config, folder: RunFolder) -> None:
    steps = {step: groups for step, groups in trained_groups(folder).items() if step > config.sft_steps}
    groups, rows = [group for each in steps.values() for group in each], folder.metrics.merged()
    mixes = {tuple(Counter(group.env for group in each)[name] for name in WEIGHTS) for each in steps.values()}
    require(len(steps) == _RL_STEPS and mixes == {(6, 2)}, f"each of the {_RL_STEPS} steps has 6 groups and 2")
    oldest = max(step - 1 - each.start_version for step in steps for group in steps[step] for each in group.rollouts)
    require(oldest <= config.orchestrator.max_staleness, f"the bound held: the largest staleness is {oldest}")
    numbers = sorted(group.group_id for group in groups)
    require(numbers == list(range(len(groups))), f"each of the {len(groups)} groups that opened was trained once")
    require(not any(row.get("failures") or row.get("timeouts") for row in rows), "no rollout was charged with a fault")
    rewards = [row["eval"]["frozen-lake"] for row in rows if "eval" in row and row["step"]]
    gain = f"held-out reward rose by {_LEAST_GAIN} or more: {rewards[0]:.2f} to {rewards[-1]:.2f}"
    require(rewards[-1] - rewards[0] >= _LEAST_GAIN, gain)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    run_isolated(main, {"tc": "iproute2"})
