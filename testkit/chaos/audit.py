"""What must hold of a finished run, whatever happened to its processes and files. Each check yields violations."""

import json
import math
from collections import Counter
from contextlib import suppress
from itertools import pairwise

from contracts.store import files
from contracts.store.edits import edits
from inflight_common.errors import DamagedFileError
from testkit.chaos.env import HELD_OUT_REWARD, is_slow, reward_of
from testkit.chaos.ledger import Ledger
from testkit.chaos.witness import digest
from testkit.store.damage_search import damaged_files

_WRITERS = ("trainer", "orchestrator", "eval")


class Audit:
    def __init__(self, config, folder, project, witness, replay):
        self.config, self.folder, self.project, self.witness, self.replay = config, folder, project, witness, replay
        self.last = witness.endings[-1].step
        self.notes = _json_lines(project.folder / "notes.jsonl")  # the environments' own
        self.metrics = {name: _json_lines(folder.metrics.path / f"{name}.jsonl") for name in _WRITERS}
        self.marks = list(edits(folder))
        self._window = config.orchestrator.max_staleness + 1

    def violations(self, only=None):
        ledger = Ledger(self.project, self.witness, self._window)
        checks = [ledger.epochs, ledger.turns, ledger.edited_rows, ledger.other_rows, ledger.pools]
        checks += [self._batches, self._groups, self._ids, self._rewards, self._marks, self._reruns]
        checks += [self._shares, self._staleness, self._checksums, self._metrics, self._evaluations]
        checks += [self._weights, self._disk, self._secrets]
        named = {check.__name__.strip("_"): check for check in checks}
        return [f"{name}: {text}" for name in ([only] if only else named) for text in named[name]()]

    def coverage(self):
        """What the run went through. A check means little if these are 0."""
        starts = Counter((note["group"], note["prompt"]) for note in self._noted("started"))
        again = [row for (_, row), times in starts.items() if times > 1]
        return {
            "steps": self.last,
            "batches pruned": len(self.witness.steps) - len(self.folder.batches.steps()),
            "groups trained": len(self._trained()),
            "groups run again": len(again),
            "slow groups run again": sum(map(is_slow, again)),
            "scored groups seen waiting at a fault": len(self.witness.scored),
            "calls refused in outages": len(self._noted("refused")),
            "endings": len(self.witness.endings),
            **Ledger(self.project, self.witness, self._window).coverage(),
            "versions compared with the replay": len(self.witness.weights),
        }

    def _trained(self):
        return [(step, each) for step, groups in self.witness.steps.items() for each in groups]

    def _noted(self, event):
        return [note for note in self.notes if note["event"] == event]

    def _reward_edits(self, env):
        return [edit for edit in self.project.edits if (edit.kind, edit.env) == ("reward", env)]

    def _batches(self):
        settings = self.config.orchestrator
        if list(self.witness.steps) != list(range(1, self.last + 1)):
            yield f"the run ended at step {self.last}, with batches for {list(self.witness.steps)}"
        may_be_short = {ending.step - back for ending in self.witness.endings for back in range(self._window)}
        for step in range(1, self.last + 1):
            sizes = [len(each.group.rollouts) for each in self.witness.steps.get(step, [])]
            whole = [settings.rollouts_per_example] * (settings.batch_size // settings.rollouts_per_example)
            if sizes != (whole[: len(sizes)] if step in may_be_short else whole):
                yield f"step {step} has groups of {sizes}"
        for step in self.folder.batches.steps():
            as_sealed = [each.group for each in self.witness.steps.get(step, [])]
            with suppress(DamagedFileError):
                if list(self.folder.batches.summaries(step)) != as_sealed:
                    yield f"step {step} was changed after it was sealed"

    def _groups(self):
        """None is trained twice. One that was scored is trained as it is, unless its row or its reward was edited."""
        trained = {each.group.group_id: (step, each) for step, each in self._trained()}
        for group_id, times in Counter(each.group.group_id for _, each in self._trained()).items():
            if times > 1:
                yield f"{group_id} was trained {times} times"
        removed = {row for edit in self.project.edits if edit.kind == "remove-rows" for row in edit.rows}
        for group_id, scored in self.witness.scored.items():
            step, found = trained.get(group_id, (0, None))
            changes = self._reward_edits(scored.group.env)
            regraded = any(max(_starts(scored)) < edit.at and edit.step < step for edit in changes)
            if scored.row not in removed and not regraded and not (found and _starts(found) == _starts(scored)):
                yield f"{group_id} was scored, and then lost"

    def _ids(self):
        """`example_id` is what the environment called the row when it ran."""
        named = {(note["group"], note["env"], note["prompt"], note["example_id"]) for note in self._noted("started")}
        for step, each in self._trained():
            if (each.group.group_id, each.group.env, each.row, each.group.example_id) not in named:
                yield f"step {step} calls {each.row!r} example {each.group.example_id} of {each.group.env}"

    def _rewards(self):
        """By the code of their time. The first step after an edit may have had a chunk before it."""
        for step, each in self._trained():
            changes = self._reward_edits(each.group.env)
            bonuses = {[0.0, *(edit.bonus for edit in changes if edit.step < by)][-1] for by in (step - 1, step)}
            bonuses |= {edit.bonus for edit in changes if edit.step == step - 1}
            found = [rollout.reward for rollout in each.group.rollouts]
            right = [[reward_of(each.row, *pair, bonus) for pair in enumerate(each.last_replies)] for bonus in bonuses]
            if found not in right:
                yield f"step {step} gives {each.row!r} {found}, and not {right[0]}"

    def _marks(self):
        """The run noticed each edit of a reward, and invented none."""
        made = {(edit.env, edit.step) for edit in self.project.edits if edit.kind == "reward"}
        noticed = {(mark.env, mark.step) for mark in self.marks if mark.kind == "code"}
        for env, step in made:
            if not noticed & {(env, step + 1), (env, step + 2)}:
                yield f"the reward of {env} was edited after step {step}, and the marks are {noticed}"
        for env, step in noticed:
            if not made & {(env, step - 1), (env, step - 2)}:
                yield f"{env} is marked at step {step}, where nobody edited it"

    def _reruns(self):
        """A worker that lives keeps its finished rollouts, through any outage."""
        for key, times in Counter((note["pid"], note["group"], note["index"]) for note in self._noted("ended")).items():
            if times > 1:
                yield "worker {} ran group {}'s rollout {} to its end {} times".format(*key, times)

    def _shares(self):
        """Between two edits, once the steps that were frozen are over, and while no environment's data can end."""
        cuts = [edit.step for edit in self.project.edits if edit.kind in ("typo", "limits")]
        endings = {ending.step for ending in self.witness.endings}
        for start, end in pairwise([-self._window, *cuts]):
            if any(start < step <= end for step in endings):
                continue
            unborn = {edit.env for edit in self.project.edits if edit.kind == "typo" and edit.step > start}
            weights = {env.label: env.weight for env in self.config.orchestrator.env if env.label not in unborn}
            so_far, carried = Counter(), start >= 0  # a fraction of a group, from before
            for step in range(start + self._window + 1, end + 1):
                so_far.update(each.group.env for each in self.witness.steps.get(step, []))
                for env, weight in weights.items():
                    if abs(so_far[env] - so_far.total() * weight / sum(weights.values())) >= 1 + carried:
                        yield f"by step {step}, {env} has {so_far[env]} of {so_far.total()} groups"
                        return

    def _staleness(self):
        for step, each in self._trained():
            oldest = min(rollout.start_version for rollout in each.group.rollouts)
            newest = max(rollout.end_version for rollout in each.group.rollouts)
            if not step - self._window <= oldest <= newest < step:
                yield f"step {step} trained on versions {oldest} to {newest}"

    def _checksums(self):
        return damaged_files(self.folder)

    def _metrics(self):
        steps, ends = list(range(1, self.last + 1)), (ending.step for ending in self.witness.endings)
        evaluated = sorted({*range(0, self.last, self.config.orchestrator.eval.interval), *ends})
        for writer, wanted in zip(_WRITERS, (steps, steps, evaluated), strict=True):
            if (found := [line["step"] for line in self.metrics[writer]]) != wanted:
                surplus, missing = Counter(found) - Counter(wanted), set(wanted) - set(found)
                yield f"the {writer}'s lines repeat steps {list(surplus)} and lack {sorted(missing)}"

    def _evaluations(self):
        """Any rollout that is left out, or scored in an outage, moves a mean."""
        for line in self.metrics["eval"]:
            added = {edit.env for edit in self.project.edits if edit.kind == "typo" and edit.step < line["step"]}
            wrong = [env for env, reward in line["eval"].items() if not math.isclose(reward, HELD_OUT_REWARD)]
            if wrong or {"plain", "pooled", *added} - line["eval"].keys():
                yield f"that of step {line['step']} gave {line['eval']}"

    def _weights(self):
        """Bit for bit those of a trainer that nothing disturbed."""
        kept = {version: digest(self.folder, version) for version in self.folder.weights.versions()}
        seen = [*self.witness.weights.items(), *kept.items()]
        if wrong := sorted({version for version, found in seen if found != digest(self.replay, version)}):
            yield f"versions {wrong[0]} to {wrong[-1]} differ from the replay's"
        if self.last not in kept or self.last not in files.numbered(self.folder.checkpoints):
            yield "the last step lacks its weights or its checkpoint"

    def _disk(self):
        keep = self.config.keep
        if len(checkpoints := files.numbered(self.folder.checkpoints)) > keep.checkpoints:
            yield f"checkpoints {checkpoints} are kept"
        # Beyond `keep`: what a replay from the older checkpoint needs.
        needed = range(min(self.last - keep.batches + 1, *checkpoints), self.last + 1)
        if (batches := files.numbered(self.folder.batches.path)) != [*needed]:
            yield f"batches {batches} are kept beside checkpoints {checkpoints}"
        if len(versions := self.folder.weights.versions()) > keep.weights:
            yield f"weights {versions} are kept"
        # Beyond `keep`: a window's steps while the orchestrator is away, and what servers and evaluations need.
        if self.witness.most_weights > keep.weights + self._window + 4:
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


def _starts(trained):
    return [rollout.started_at for rollout in trained.group.rollouts]


def _json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
