"""Trains the tiny model with `rl train`, kills and freezes its processes at random instants, and edits its files."""

import os
import random
import re
import secrets
import signal
import time
from collections import Counter
from contextlib import ExitStack, suppress

import psutil

from contracts.config import load_config
from contracts.store import files
from contracts.store.folder import RunFolder
from inflight_common.errors import ConfigError
from inflight_common.host.network import check_port
from orchestrator.scheduling.core.journal import Counters
from orchestrator.scheduling.log.recovery import last_state
from testkit.chaos.audit import Audit
from testkit.chaos.deck import ends_command
from testkit.chaos.launch import Launch
from testkit.chaos.ledger import Ledger
from testkit.chaos.members import KINDS, Members
from testkit.chaos.project import GRACE_S, Project
from testkit.chaos.witness import Ending, Witness, digest
from testkit.runs import Part

_RECOVERY_S = 180
_ORPHANS_S = 20  # a managed process has 5 s of grace once its parent is dead, and then its descendants are ended
_SIGNALS = {"kill": signal.SIGKILL, "term": signal.SIGTERM, "freeze": signal.SIGSTOP, "pause": signal.SIGSTOP}


class HangError(Exception):
    """The run can't go on, so neither can the faults."""


class Chaos:
    def __init__(self, scratch, model, seed, ranks=2, say=lambda line: None):
        self.rng, self.tally, self.violations = random.Random(seed), Counter(), []
        self.finished = False
        self._say = say
        self._secrets = [secrets.token_hex(12), secrets.token_hex(12)]
        self.project = Project(scratch, model, seed, ranks, self._secrets[0], random.Random(seed))
        self.config = load_config(self.project.config_file)
        self.folder = RunFolder(self.config.output_dir)
        self.replay = RunFolder(scratch / "replay")  # of an undisturbed trainer, on the same batches
        self.witness = Witness(self.folder, self.replay, model, self._secrets)
        self._window = self.config.orchestrator.max_staleness + 1
        self._launch = None  # the latest
        self._running = False  # it should be
        self._may_end = False
        self._ended = []  # earlier launches, and when their processes must be gone
        self._edits = []  # yet to be made
        self._disturbed_at = 0  # the newest step when the last fault struck
        self._frozen = []
        self._members = Members(scratch, self.project.joining_port, self._secrets[1])
        self._down_until = 0.0

    def run(self, bursts, last):
        """`last` has to end the run by `max_epochs`, so that every example that was drawn is trained."""
        try:
            with ExitStack() as self._replaying:
                for burst in bursts:
                    (self._end if burst.limit else self._disturb)(burst)
                self._end(last, is_last=True)
                self._finish()
            self.finished = True
        except HangError as error:
            self.violations.append(f"{error}. Its last line: {self._launch.last_line}")
        finally:
            self._members.close()
            for launch in [self._launch, *(launch for launch, _ in self._ended)]:
                launch.kill()
        self.config = load_config(self.project.config_file)

    def audit(self):
        return Audit(self.config, self.folder, self.project, self.witness, self.replay)

    def _disturb(self, burst):
        self._await_training()
        self._edits += burst.edits
        for index, fault in enumerate(burst.faults):
            self._keep_running()
            self._sleep(self.rng.uniform(0, 0.5) if self.rng.random() < 0.7 else self.rng.uniform(0, 2))
            self._strike(*fault, "a recovery" if index else "steady training")

    def _end(self, burst, is_last=False):
        """Sets a limit, and strikes just before the last seal, after it, and after the last weights."""
        if self._running or not self._launch:
            self._await_training()
            self._launch.process.terminate()
            self._await_exit("term", self.folder.weights.newest())
        self._edits += burst.edits
        self._make_edits()
        sealed, epochs = len(self.witness.steps), max(map(self._ledger().epochs_begun, self.project.rows)) + 1
        limits = {
            "max_steps": {"max_steps": sealed + 2 * self._window},
            "fewer_epochs": {"max_epochs": 1},
        }.get(burst.limit, {"max_epochs": epochs})
        epochs = None if burst.limit in ("max_steps", "fewer_epochs") else epochs
        self._say(f"step {sealed:4}  set {limits}")
        self.project.set_limits(sealed, **limits)
        self._may_end = True
        self._keep_running()
        if is_last:
            settings = ["--output_dir", self.replay.path, "--keep.weights", "all", "--checkpoint.interval", 10**6]
            self._replayer = self._replaying.enter_context(Part("trainer", self.project.config_file, *settings))

        def last_step():
            newest = len(self.witness.steps)
            ends_data = newest > sealed and self.replay.batches.read_seal(newest).ends_epochs
            return newest if ends_data or newest == self.project.max_steps else None

        def is_near():
            owes = epochs and self._ledger().groups_owed(epochs) > 4 * self._window
            return len(self.witness.steps) > sealed and not owes

        moments = [is_near, last_step, lambda: self.folder.weights.newest() == last_step()]
        for index, (action, role) in enumerate(burst.faults):
            if action == "damage":
                self._damage_last_weights(self._until(last_step, "the last seal"), role)
            else:
                self._until(moments[index * len(moments) // len(burst.faults)], "the last steps")
                self._strike(action, role, "the last steps")
            self._keep_running()
        self._await_end(epochs)
        if burst.limit == "more_rows":
            self._edits.append("add-rows")
            self._keep_running()
            self._await_end(epochs)
            if self.witness.endings[-1].step == self.witness.endings[-2].step:
                self.violations.append(f"rows that were added after the end, at step {self._disturbed_at}, did not run")
        self._may_end = False
        if not is_last:
            self.project.set_limits(self._disturbed_at)

    def _damage_last_weights(self, version, reader):
        """Once the trainer has left. A grader that is down holds up the last evaluation, and `reader` starts again."""

        def trainer_has_left():
            return self.folder.checkpoint(version).exists() and "trainer" not in self._launch.by_role()

        if version and reader == "inference":  # it would load the weights of an earlier evaluation that is held up
            earlier = version - 1 - (version - 1) % self.config.orchestrator.eval.interval
            self._until(lambda: self._evaluated() >= earlier, "the evaluation before the last")
        self.project.take_down("grader", _RECOVERY_S)
        if version and self._until(trainer_has_left, "the trainer to leave") and self._evaluated() < version:
            self.witness.note_weights()
            path = self.rng.choice(sorted(self.folder.weights.folder(version).glob("*.safetensors")))
            # The orchestrator compares checksums as it starts. A server reads none, and notices what it can't load.
            path.write_bytes(path.read_bytes()[:-4] + (b"????" if reader == "orchestrator" else b""))
            damaged = digest(self.folder, version)
            self.tally["last weights damaged"] += 1
            self._strike("kill", reader, "the last steps")
            self._until(lambda: digest(self.folder, version) != damaged, "the damage to be found")
        self.project.take_down("grader", 0)

    def _evaluated(self):
        return (self.folder.metrics.last("eval") or {}).get("step", -1)

    def _await_end(self, epochs):
        self._until(lambda: self._launch.process.poll() == 0, "the run to finish")
        self._note_exit("the end")
        self._disturbed_at = self.folder.weights.newest()
        self.witness.endings.append(Ending(self._disturbed_at, epochs))

    def _finish(self):
        self._replayer.finish(deadline_s=_RECOVERY_S + len(self.witness.steps))
        self._until(lambda: not self._ended, "earlier processes to end")
        try:
            check_port(self.config.inference.host, self.config.inference.port)
        except ConfigError as error:
            self.violations.append(str(error))

    def _ledger(self):
        return Ledger(self.project, self.witness, self._window)

    def _keep_running(self):
        if not self._running:
            if self._edits:
                self._make_edits()
            self._start()
            self._running = True

    def _start(self):
        self._launch = Launch(self.project.config_file, variables={"INFLIGHT_API_KEY": self._secrets[1]})
        self.tally["starts of the command"] += 1

    def _make_edits(self):
        self._until(lambda: not self._ended, "earlier processes to end")
        # A kill may leave steps sealed in the log alone. The next start writes their batches, as they were made.
        sealed = (last_state(self.folder).counters or Counters()).sealed
        while self._edits:
            self._say(f"step {sealed:4}  edit: {(kind := self._edits.pop())}")
            self.project.edit(kind, sealed)
            if kind == "typo":
                self._start()
                self._until(lambda: self._launch.process.poll() is not None, "the typo to be refused")
                if self._launch.process.returncode != 2 or "slow_z" not in self._launch.last_line:
                    self.violations.append(
                        f"code {self._launch.process.returncode} for a typo: {self._launch.last_line}"
                    )
                self._note_exit("a typo")
                self.project.correct()

    def _strike_member(self, action, role, when):
        def is_at_work():
            self.violations += self._members.keep_running()
            return when != "steady training" or self._has_joined(role)

        self._until(is_at_work, f"the {role} to join")
        self._say(f"step {self.folder.weights.newest():4}  {action} {role}, in {when}")
        self.tally.update(["faults", f"faults in {when}"])
        self.tally["faults that met a member at work"] += self._has_joined(role)
        self._members.strike(action, role)
        self._disturbed_at = self.folder.weights.newest()

    def _has_joined(self, role):
        """By the last that the orchestrator has said of it."""
        log = (self.folder.logs / "orchestrator.log").read_text()
        subject = "/v1" if role == "joined-server" else "worker on 127.0.0.1"
        return re.findall(f"can join at|{subject} (?:has joined|has left|is lost)", log)[-1].endswith("joined")

    def _strike(self, action, role, when):
        if role in KINDS:
            self._strike_member(action, role, when)
            return
        if action == "outage":
            self._down_until = max(self._down_until, self.project.take_down(role, self.rng.uniform(0.5, 4)))
            targets = []
        else:
            targets = self._until(lambda: self._targets(role), f"a process in the role {role}")
        if self._launch.process.poll() is not None or not (targets or action == "outage"):
            return  # the run has finished
        self.witness.note_scored_groups()
        self.witness.note_arguments(self._launch.processes())
        step = self.folder.weights.newest()
        self._say(f"step {step:4}  {action} {role}, in {when}")
        self.tally.update(["faults", f"faults in {when}", *["outages"] * (action == "outage")])
        running = {each.pid for each in self.folder.processes.alive() if each.state == "running"}
        self.tally["signals that met a process at work"] += any(each.pid in running for each in targets)
        if action.startswith("ctrl-c"):
            os.killpg(self._launch.process.pid, signal.SIGINT)
        elif targets:
            _send(targets, _SIGNALS[action])
        if action == "ctrl-c-twice":
            time.sleep(self.rng.uniform(0.05, 0.5))
            _send(targets, signal.SIGINT)
        elif action == "pause":  # of all, it is a machine's sleep, and outlasts the patience with a stopped process
            self._sleep(3 if role == "all" else self.rng.uniform(0.1, 1))
            _send(targets, signal.SIGCONT)
        elif action == "freeze" and role != "reaper":  # a frozen reaper does no harm until it is needed
            self._frozen += targets
        if ends_command(action, role):
            self._await_exit(action, step if when == "steady training" and action in ("term", "ctrl-c") else None)
        self._disturbed_at = self.folder.weights.newest()

    def _targets(self, role):
        found = self._launch.by_role()
        if role == "all":
            return [process for processes in found.values() for process in processes]
        return [self.rng.choice(found[role])] if role in found else []

    def _await_exit(self, action, checkpoint):
        started, self._running = time.monotonic(), False
        self._until(lambda: self._launch.process.poll() is not None, f"an exit after {action}", GRACE_S + 5)
        if action == "kill":
            self._ended.append((self._launch, time.monotonic() + _ORPHANS_S))
            return
        self.tally["longest stop, in ms"] = max(self.tally["longest stop, in ms"], _ms_since(started))
        code, usual = self._launch.process.returncode, (130, 0) if self._may_end else (130,)
        # Before Python has run a line of ours, a signal ends it in the usual way.
        if code not in usual and (code not in (-signal.SIGINT, -signal.SIGTERM) or "starting" in self._launch.output):
            self.violations.append(f"exit code {code} after {action}: {self._launch.last_line}")
        self._note_exit(action)
        if checkpoint and max(files.numbered(self.folder.checkpoints), default=0) < checkpoint:
            self.violations.append(f"no checkpoint after {action} at step {checkpoint}")

    def _note_exit(self, cause):
        self._running = False
        if left := self._launch.processes():
            self.violations.append(f"processes left after {cause}: {left}")
            self._launch.kill()

    def _await_training(self):
        """Steps that were under way may still be published, so it takes a few to know that every part works."""
        self._keep_running()
        started, beyond = time.monotonic(), self._disturbed_at + self._window

        def recovered():
            self.violations += self._members.keep_running()
            self._frozen = [process for process in self._frozen if _is_frozen(process)]
            if self._frozen or time.time() < self._down_until:
                self._disturbed_at = self.folder.weights.newest()
            return self.folder.weights.newest() > max(beyond, self._disturbed_at + 1)

        self._until(recovered, "training to resume")
        self.tally["longest recovery, in ms"] = max(self.tally["longest recovery, in ms"], _ms_since(started))

    def _sleep(self, seconds):
        end = time.monotonic() + seconds
        self._until(lambda: time.monotonic() > end, "a moment")

    def _until(self, done, what, patience_s=_RECOVERY_S):
        """Gives up, with None, on a run that has finished as it should."""
        deadline = time.monotonic() + patience_s
        while True:
            code = self._launch.process.poll()
            self.witness.note_batches()
            self.witness.note_weights()
            if result := done():
                return result
            if self._running and code == 0 and self._may_end:
                return None
            if self._running and code is not None:
                raise HangError(f"rl train exited with {code} while we waited for {what}")
            if time.monotonic() > deadline:
                raise HangError(f"waited {patience_s} s for {what}")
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
