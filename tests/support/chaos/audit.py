"""What must hold of a finished run's folder, whatever happened to its processes. Each check yields violations."""

import hashlib
import json
from collections import Counter
from contextlib import suppress
from itertools import count
from pathlib import Path

import psutil

from contracts.errors import DamagedFileError
from contracts.store import files
from contracts.store.frames import FrameReader
from orchestrator.log.journal import Transaction
from orchestrator.scheduling.examples import shuffled
from tests.support.chaos.env import is_slow, pool_of
from tests.support.store.damage_search import damaged_files


class Witness:
    """What was seen while the run went on, and can't be told from its folder afterwards."""

    def __init__(self, folder, secrets):
        self._folder = folder
        self.secrets = secrets
        self.scored = {}  # by group: when its rollouts started
        self.weights = {}  # by version: their digest
        self.most_weights = 0
        self.arguments = set()

    def note_scored_groups(self):
        for path in self._folder.journal.glob("segment_*.bin"):
            with suppress(FileNotFoundError, DamagedFileError), FrameReader(path, appended_to=True) as reader:
                reader.skip()
                while not reader.ended:
                    if encoded := reader.decode(Transaction).group:
                        self.scored.setdefault(encoded.group.group_id, _starts(encoded.group))

    def note_weights(self):
        versions = self._folder.weights.versions()
        self.most_weights = max(self.most_weights, len(versions))
        for version in set(versions) - self.weights.keys():
            if (found := digest(self._folder, version)) and self._folder.weights.folder(version).exists():
                self.weights[version] = found

    def note_arguments(self, processes):
        for process in processes:
            with suppress(psutil.Error):
                self.arguments.update(process.cmdline())


class Audit:
    def __init__(self, config, folder, witness, replay):
        self.config, self.folder, self.witness, self.replay = config, folder, witness, replay
        self.steps = {}  # each one's groups
        for step in folder.batches.steps():
            with suppress(DamagedFileError):
                self.steps[step] = list(folder.batches.summaries(step))

    def violations(self):
        checks = [self._batches, self._groups, self._order, self._pools, self._shares, self._staleness]
        checks += [self._checksums, self._metrics, self._weights, self._disk, self._secrets]
        return [f"{check.__name__[1:]}: {text}" for check in checks for text in check()]

    def coverage(self):
        """What the run went through. A check means little if these are 0."""
        again = [
            int(line.split()[1])
            for env in self.config.orchestrator.env
            for line, times in Counter(_lines(env.args["witness"])).items()
            if times > 1
        ]
        return {
            "steps": len(self.steps),
            "groups trained": len(self._trained()),
            "groups run again": len(again),
            "slow groups run again": sum(map(is_slow, again)),
            "scored groups seen waiting at a fault": len(self.witness.scored),
            "epochs": min(len(self._trained(env.label)) // env.args["count"] for env in self.config.orchestrator.env),
            "versions compared with the replay": len(self.witness.weights),
        }

    def _trained(self, env=None):
        """Steps and groups, in the order in which their examples were drawn."""
        found = [(step, group) for step, groups in self.steps.items() for group in groups if env in (None, group.env)]
        return sorted(found, key=lambda pair: pair[1].group_id)

    def _batches(self):
        settings, wanted = self.config.orchestrator, list(range(1, self.config.max_steps + 1))
        if not list(self.steps) == files.numbered(self.folder.batches.path) == wanted:
            yield f"steps 1 to {wanted[-1]} should each have one, and {set(wanted) ^ set(self.steps)} differ"
        for step, groups in self.steps.items():
            sizes = [len(group.rollouts) for group in groups]
            if sizes != [settings.rollouts_per_example] * (settings.batch_size // settings.rollouts_per_example):
                yield f"step {step} has groups of {sizes}"

    def _groups(self):
        trained = {group.group_id: group for _, group in self._trained()}
        for group_id, times in Counter(group.group_id for _, group in self._trained()).items():
            if times > 1:
                yield f"{group_id} was trained {times} times"
        for group_id, starts in self.witness.scored.items():
            if group_id not in trained or _starts(trained[group_id]) != starts:
                yield f"{group_id} was scored, and then lost"

    def _order(self):
        """Every example of every epoch, in the seed's order, but for those that a pool has taken."""
        for env in self.config.orchestrator.env:
            size, seen = env.args["count"], set()
            keys = (f"{self.config.seed} {epoch} {env.label}".encode() for epoch in count())
            order = (shuffled(position, size, key) for key in keys for position in range(size))
            for step, group in self._trained(env.label):
                while (due := next(order)) != group.example_id and env.pools and pool_of(due) and due in seen:
                    pass
                if due != group.example_id:
                    yield f"{env.label} trained example {group.example_id} at step {step}, where {due} was due"
                    break
                seen.add(due)

    def _pools(self):
        """An example may have been drawn again before it was rated, and that group has the window to be trained."""
        slack = 2 * self.config.orchestrator.max_staleness + 1
        for env in self.config.orchestrator.env:
            first = {}
            for step, group in self._trained(env.label) if env.pools else []:
                if pool_of(group.example_id) and step > first.setdefault(group.example_id, step) + slack:
                    yield f"example {group.example_id} left its pool, and was trained at step {step}"

    def _shares(self):
        envs, so_far = self.config.orchestrator.env, Counter()
        for step, groups in self.steps.items():
            so_far.update(group.env for group in groups)
            for env in envs:
                if abs(so_far[env.label] - so_far.total() * env.weight / sum(each.weight for each in envs)) >= 1:
                    yield f"by step {step}, {env.label} has {so_far[env.label]} of {so_far.total()} groups"
                    return

    def _staleness(self):
        for step, group in self._trained():
            oldest = min(each.start_version for each in group.rollouts)
            newest = max(each.end_version for each in group.rollouts)
            if not step - 1 - self.config.orchestrator.max_staleness <= oldest <= newest < step:
                yield f"step {step} trained on versions {oldest} to {newest}"

    def _checksums(self):
        return damaged_files(self.folder)

    def _metrics(self):
        last = self.config.max_steps
        steps, evaluated = list(range(1, last + 1)), [*range(0, last, self.config.orchestrator.eval.interval), last]
        for writer, wanted in (("trainer", steps), ("orchestrator", steps), ("eval", evaluated)):
            found = [json.loads(line)["step"] for line in _lines(self.folder.metrics.path / f"{writer}.jsonl")]
            if found != wanted:
                surplus, missing = Counter(found) - Counter(wanted), set(wanted) - set(found)
                yield f"the {writer}'s lines repeat steps {list(surplus)} and lack {sorted(missing)}"

    def _weights(self):
        """Bit for bit those of a trainer that nothing disturbed."""
        kept = {version: digest(self.folder, version) for version in self.folder.weights.versions()}
        seen = [*self.witness.weights.items(), *kept.items()]
        if wrong := sorted({version for version, found in seen if found != digest(self.replay, version)}):
            yield f"versions {wrong[0]} to {wrong[-1]} differ from the replay's"
        if self.config.max_steps not in kept or self.config.max_steps not in files.numbered(self.folder.checkpoints):
            yield "the last step lacks its weights or its checkpoint"

    def _disk(self):
        keep, window = self.config.keep, self.config.orchestrator.max_staleness + 1
        if len(checkpoints := files.numbered(self.folder.checkpoints)) > keep.checkpoints:
            yield f"checkpoints {checkpoints} are kept"
        if len(versions := self.folder.weights.versions()) > keep.weights:
            yield f"weights {versions} are kept"
        # Beyond `keep`: a window's steps while the orchestrator is away, and what servers and evaluations need.
        if self.witness.most_weights > keep.weights + window + 4:
            yield f"{self.witness.most_weights} weights were kept at once"
        for path in self.folder.path.rglob(".staging-*"):
            yield f"{path} was left unfinished"

    def _secrets(self):
        written = [*self.folder.path.rglob("*"), *self.folder.path.parent.glob("output-*")]
        for path in filter(lambda path: path.is_file(), written):
            data = path.read_bytes()
            if any(secret.encode() in data for secret in self.witness.secrets):
                yield f"{path} holds one"
        if any(secret in word for secret in self.witness.secrets for word in self.witness.arguments):
            yield "a process had one in its arguments"


def digest(folder, version):
    """None if they are gone."""
    paths = sorted(folder.weights.folder(version).glob("*.safetensors"))
    with suppress(FileNotFoundError):
        return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest() if paths else None
    return None


def _starts(group):
    return [rollout.started_at for rollout in group.rollouts]


def _lines(path):
    return Path(path).read_text().splitlines()
