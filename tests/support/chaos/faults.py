"""Trains the tiny model with `rl train`, and kills, freezes and restarts its processes at random instants."""

import os
import random
import secrets
import signal
import subprocess
import time
from collections import Counter
from contextlib import suppress

import psutil

from contracts.config import load_config
from contracts.errors import ConfigError
from contracts.preflight import check_port
from contracts.runtime.process import ORPHAN_GRACE_S
from contracts.store import files
from contracts.store.folder import RunFolder
from tests.support.chaos.audit import Witness
from tests.support.chaos.launch import Launch
from tests.support.runs import Part, write_config

# For each action, its targets in a deck of 100 faults. "freeze" is for good, and "pause" is thawed after a moment.
DECK = {
    "kill": "env " * 16 + "orchestrator " * 20 + "rank trainer inference supervisor all " * 3 + "keeper",
    "term": "env orchestrator " * 6 + "rank trainer inference supervisor all",
    "freeze": "env orchestrator " * 3 + "rank rank trainer inference keeper",
    "pause": "env orchestrator rank inference supervisor all " * 3,
    "ctrl-c": "supervisor",
    "ctrl-c-twice": "supervisor",
}
GRACE_S = 30
_RECOVERY_S = 180
_ORPHANS_S = ORPHAN_GRACE_S + 15
_SIGNALS = {"kill": signal.SIGKILL, "term": signal.SIGTERM, "freeze": signal.SIGSTOP, "pause": signal.SIGSTOP}


class HangError(Exception):
    """The run can't go on, so neither can the faults."""


def deal(count, rng, slow_at_once):
    """Bursts of faults. Those that cost an import of torch come `slow_at_once` at a time, which saves waiting."""
    deck = [(action, role) for action, roles in DECK.items() for role in roles.split()]
    faults = [fault for _ in range(0, count, len(deck)) for fault in rng.sample(deck, len(deck))][:count]
    quick = [(action, role) for action, role in faults if action == "pause" or role in ("env", "orchestrator")]
    slow, bursts = [fault for fault in faults if fault not in quick], []
    while slow or quick:
        first = _take(slow, 1) or _take(quick, 1)
        others = _take(slow, slow_at_once - 1) + _take(quick, rng.randint(0, 3))
        bursts.append(first + rng.sample(others, len(others)))
    return rng.sample(bursts, len(bursts))


def _take(faults, count):
    return [faults.pop() for _ in range(min(count, len(faults)))]


class Chaos:
    def __init__(self, scratch, model, seed, ranks=2, say=lambda line: None):
        self.rng, self.tally, self.violations = random.Random(seed), Counter(), []
        self.finished = False
        self._scratch, self._say = scratch, say
        self._secrets = [secrets.token_hex(12), secrets.token_hex(12)]
        self._config_file = _write_config(scratch, model, seed, ranks, self._secrets[0])
        self._overrides = []
        self.config = load_config(self._config_file)
        self.folder = RunFolder(self.config.output_dir)
        self.replay = RunFolder(scratch / "replay")  # of an undisturbed trainer, on the same batches
        self.witness = Witness(self.folder, self._secrets)
        self._launch = None
        self._ended = []  # earlier launches, and when their processes must be gone
        self._disturbed_at = 0  # the newest step when the last fault struck
        self._frozen = []

    def run(self, bursts):
        """The first fault of each burst strikes steady training, and the others land in the recovery."""
        try:
            self._start()
            for burst in bursts:
                self._await_training()
                for index, fault in enumerate(burst):
                    self._sleep(self.rng.uniform(0, 0.5) if self.rng.random() < 0.7 else self.rng.uniform(0, 2))
                    self._strike(*fault, steady=index == 0)
            self._finish()
            self.finished = True
        except HangError as error:
            self.violations.append(f"{error}. Its last line: {self._launch.last_line}")
        finally:
            for launch in [self._launch, *(launch for launch, _ in self._ended)]:
                launch.kill()
        self.config = load_config(self._config_file, self._overrides)

    def _start(self):
        if self._launch:
            self._ended.append((self._launch, time.monotonic() + _ORPHANS_S))
        self._launch = Launch(self._config_file, *self._overrides, variables={"INFLIGHT_API_KEY": self._secrets[1]})
        self.tally["starts of the command"] += 1

    def _strike(self, action, role, steady):
        targets = self._until(lambda: self._targets(role), f"a process in the role {role}")
        self.witness.note_scored_groups()
        self.witness.note_arguments(self._launch.processes())
        step = self.folder.weights.newest()
        self._say(f"step {step:4}  {action} {role}{'' if steady else ', in a recovery'}")
        self.tally["faults"] += 1
        self.tally["faults in steady training"] += steady
        running = {each.pid for each in self.folder.processes.alive() if each.state == "running"}
        self.tally["faults that met a process at work"] += any(each.pid in running for each in targets)
        if action.startswith("ctrl-c"):
            os.killpg(self._launch.process.pid, signal.SIGINT)
        else:
            _send(targets, _SIGNALS[action])
        if action == "ctrl-c-twice":
            time.sleep(self.rng.uniform(0.05, 0.5))
            _send(targets, signal.SIGINT)
        elif action == "pause":
            time.sleep(self.rng.uniform(0.1, 1))
            _send(targets, signal.SIGCONT)
        elif action == "freeze" and role != "keeper":  # a frozen keeper does no harm until it is needed
            self._frozen += targets
        if role in ("supervisor", "all") and action != "pause":
            self._await_exit(action, step if steady and action in ("term", "ctrl-c") else None)
            self._start()
        self._disturbed_at = self.folder.weights.newest()

    def _targets(self, role):
        found = self._launch.by_role()
        if role == "all":
            return [process for processes in found.values() for process in processes]
        return [self.rng.choice(found[role])] if role in found else []

    def _await_exit(self, action, checkpoint):
        started = time.monotonic()
        try:
            code = self._launch.process.wait(GRACE_S + 5)
        except subprocess.TimeoutExpired:
            raise HangError(f"{action}: no exit within the grace period") from None
        if action == "kill":
            return
        self.tally["longest stop, in ms"] = max(self.tally["longest stop, in ms"], _ms_since(started))
        # Before Python has run a line of ours, a signal ends it in the usual way.
        if code != 130 and (code not in (-signal.SIGINT, -signal.SIGTERM) or "starting" in self._launch.output):
            self.violations.append(f"exit code {code} after {action}: {self._launch.last_line}")
        if left := self._launch.processes():
            self.violations.append(f"processes left after {action}: {left}")
        if checkpoint and max(files.numbered(self.folder.checkpoints), default=0) < checkpoint:
            self.violations.append(f"no checkpoint after {action} at step {checkpoint}")

    def _await_training(self):
        """Steps that were under way may still be published, so it takes a few to know that every part works."""
        started, beyond = time.monotonic(), self._disturbed_at + self.config.orchestrator.max_staleness + 1

        def recovered():
            if self._frozen:
                self._frozen = [process for process in self._frozen if _is_frozen(process)]
                self._disturbed_at = self.folder.weights.newest()
            return not self._frozen and self.folder.weights.newest() > max(beyond, self._disturbed_at + 1)

        self._until(recovered, "training to resume")
        self.tally["longest recovery, in ms"] = max(self.tally["longest recovery, in ms"], _ms_since(started))

    def _finish(self):
        """Sets an end beyond every example drawn so far, so that all of them have to be trained."""
        self._await_training()
        self._launch.process.terminate()
        self._await_exit("term", self.folder.weights.newest())
        last_step = self.folder.batches.steps()[-1] + self.config.orchestrator.max_staleness + 3
        self._overrides = ["--max_steps", str(last_step)]
        self._start()
        self.replay.path.mkdir()
        self.replay.batches.path.symlink_to(self.folder.batches.path)
        settings = ["--output_dir", self.replay.path, "--keep.weights", "all", "--checkpoint.interval", last_step]
        with Part("trainer", self._config_file, *self._overrides, *settings) as undisturbed:
            self._until(lambda: self._launch.process.poll() == 0, "the run to finish")
            undisturbed.finish(deadline_s=_RECOVERY_S + last_step)
        self._until(lambda: not self._ended, "earlier processes to end", running=False)
        if left := self._launch.processes():
            self.violations.append(f"processes left after the end: {left}")
        try:
            check_port(self.config.inference.host, self.config.inference.port)
        except ConfigError as error:
            self.violations.append(str(error))

    def _sleep(self, seconds):
        end = time.monotonic() + seconds
        self._until(lambda: time.monotonic() > end, "a moment")

    def _until(self, done, what, running=True):
        deadline = time.monotonic() + _RECOVERY_S
        while True:
            code = self._launch.process.poll()
            if result := done():
                return result
            if running and code is not None:
                raise HangError(f"rl train exited with {code} while we waited for {what}")
            if time.monotonic() > deadline:
                raise HangError(f"waited {_RECOVERY_S} s for {what}")
            self.witness.note_weights()
            self._check_orphans()
            time.sleep(0.05)

    def _check_orphans(self):
        for launch, deadline in list(self._ended):
            left = launch.processes()
            if left and time.monotonic() < deadline:
                continue
            if left:
                self.violations.append(f"processes left after their supervisor: {[each.cmdline() for each in left]}")
                launch.kill()
            self._ended.remove((launch, deadline))


def _write_config(scratch, model, seed, ranks, key):
    def env(name, count, slow_s, **settings):
        args = {"count": count, "slow_s": slow_s, "witness": str(scratch / f"started-{name}"), "api_key": key}
        return {"id": "tests.support.chaos.env", "name": name, "args": args, **settings}

    return write_config(
        scratch,
        model,
        max_steps=None,
        seed=seed,
        orchestrator={
            "max_staleness": 2,
            "max_inflight_rollouts": 40,
            "max_retries": 100,  # a worker's death may be charged to a rollout, and none is to be given up
            "min_chunk_groups": 2,
            "eval": {"interval": 10},
            "env": [
                env("plain", 23, 0.15, weight=2),
                env("pooled", 17, 0.4, pools={"easy_reward": 1.0, "hard_reward": 0.0}),
            ],
        },
        trainer={"ranks": ranks},
        checkpoint={"interval": 7},
        cluster={"stop_timeout_s": GRACE_S, "max_restarts": 20, "restart_backoff_s": 0.05, "heartbeat_timeout_s": 20},
    )


def _send(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _is_frozen(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() == psutil.STATUS_STOPPED
    return False


def _ms_since(started):
    return round(1000 * (time.monotonic() - started))
