"""A whole run inside this process, quick enough to repeat hundreds of times.

All that writes to the run folder is real: the scheduler, the log, evaluations' files, pruning and the trainer. Only the
rollouts are made up, each from its example alone, so that two runs with the same batches end in the same weights.
"""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import anyio
import msgspec

from contracts.config import Config
from contracts.records import Body, Call, EncodedGroup, Group, Rollout, pack_floats, pack_ids
from contracts.store import files
from contracts.store.folder import RunFolder
from inflight_common.errors import CrashError
from orchestrator.protocol.fingerprints import Rows
from orchestrator.protocol.messages import Loaded
from orchestrator.scheduling.batching import write_batches
from orchestrator.scheduling.core import events
from orchestrator.scheduling.core.lane import LaneSpec
from orchestrator.scheduling.core.scheduler import Scheduler
from orchestrator.scheduling.evaluation.round import EvalRound
from orchestrator.scheduling.evaluation.schedule import EvalSchedule
from orchestrator.scheduling.log.rows import follow_edits
from orchestrator.scheduling.log.write_ahead import Chunk, StepEnd, Transaction
from orchestrator.scheduling.log.writer import LogWriter
from orchestrator.scheduling.policies import scheduling_policy
from orchestrator.scheduling.pruning import expired_weights, prune
from orchestrator.scheduling.resuming import newest_weights
from orchestrator.scheduling.servers.fleet import Fleet
from testkit.runs import merged
from testkit.tiny_model import _teach, build_tokenizer

EXAMPLES = 12
_EVALUATED = {"a": Loaded(EXAMPLES, 1, 0)}


def build_micro_model(folder, lesson=None):
    """One layer, and about 7,000 weights."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    tokenizer = build_tokenizer()
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    ids = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    config = LlamaConfig(vocab_size=len(tokenizer), tie_word_embeddings=True, **sizes, **ids)
    model = LlamaForCausalLM(config)
    if lesson:
        _teach(model, tokenizer, lesson, 400, random.Random(0))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Path(folder)


def rehearsal_config(run, model, /, **changes):
    """Two groups a step, each in a chunk of its own, and every example's step fixed."""
    values = {
        "output_dir": str(run),
        "max_steps": 5,
        "stall_timeout_s": 60,
        "model": {"name": str(model)},
        "orchestrator": {
            "batch_size": 4,
            "rollouts_per_example": 2,
            "max_inflight_rollouts": 64,
            "max_staleness": 1,
            "policy": "in_order",
            "min_chunk_groups": 1,
            "eval": {"interval": 2},
            "env": [{"id": "a"}],
        },
        "trainer": {"lr": 1e-2, "eps": 1e-3, "max_logprob_gap": 9.0, "layout": "plain"},
        "checkpoint": {"interval": 2},
    }
    return Config.model_validate(merged(values, changes))


def made_up_group(ticket, lineage):
    rng = random.Random(f"{ticket.env} {ticket.example}")
    versions = {"version": ticket.version, "end_version": ticket.version}
    calls = [
        Call(
            rollout=index,
            prompt_tail=pack_ids([ticket.example + 1]),
            completion_ids=pack_ids(rng.randrange(200) for _ in range(3)),
            logprobs=pack_floats([-5.6] * 3),
            temperature=1.0,
            **versions,
        )
        for index in range(ticket.size)
    ]
    rollouts = [
        Rollout(reward=index % 2, start_version=ticket.version, end_version=ticket.version, started_at=time.time())
        for index in range(ticket.size)
    ]
    names = {"group_id": ticket.group_id, "env": ticket.env, "example_id": ticket.example, "lineage": lineage}
    group = Group(version=ticket.version, rollouts=rollouts, tokens=8, **names)
    return EncodedGroup(group, msgspec.msgpack.encode(Body(calls=calls, transcripts=[b"[]"] * ticket.size)))


def identity(group):
    """Tells a group from a second run of its example."""
    return group.group_id, group.rollouts[0].started_at


def restored(config, folder):
    """The log's writer and the scheduler, for environments whose examples are known only by their positions."""

    def build(stored):
        lanes = [LaneSpec(env.label, EXAMPLES, env) for env in config.orchestrator.env]
        lanes = follow_edits(folder, config, stored, lanes, {lane.name: Rows(EXAMPLES) for lane in lanes}, ())
        policy = scheduling_policy(config.orchestrator)
        return Scheduler(policy, lanes, seed=config.seed, max_steps=config.max_steps, stored=stored)

    writer = LogWriter(folder, partial(write_batches, folder, config))
    return writer, writer.restore(build)


class Rehearsal:
    """`run` is the same command, each time. Like a supervisor, it starts both parts again after a `CrashError`."""

    def __init__(self, config, choose=lambda ids: ids[1:2] or ids[:1], meanwhile=lambda folder: None):
        """`choose` gets the ids of the open groups, and gives those that end now. By default the oldest is slow."""
        self.config, self.folder = config, RunFolder(config.output_dir)
        self.choose, self.meanwhile = choose, meanwhile
        self.scored = []  # the identities of the groups that the journal has taken
        self.batches = {}  # each step's groups, as they were before any pruning
        self.restarts = 0
        self.failed, self.trainer_is_ready = threading.Event(), threading.Event()

    def run(self):
        RunFolder.claim(self.config)
        with ThreadPoolExecutor(1) as thread:
            orchestrating = thread.submit(self._supervise, self.orchestrate)
            try:
                self._supervise(self.train)
            finally:
                orchestrating.result()
        return self

    def _supervise(self, part):
        try:
            while True:
                with suppress(CrashError):
                    return part(RunFolder.claim(self.config))
                self.restarts += 1
                assert self.restarts < 6, "the parts keep crashing"
        except BaseException:
            self.failed.set()
            raise

    def orchestrate(self, folder):
        _Orchestrator(self, folder).run()

    def train(self, folder):
        from trainer.loop import train
        from trainer.world import World

        with folder.processes.hold("trainer"):
            train(self.config, folder, World(), on_ready=self.trainer_is_ready.set)


class _Orchestrator:
    def __init__(self, rehearsal, folder):
        self._rehearsal, self._config, self._folder = rehearsal, rehearsal.config, folder
        self._open = {}

    def run(self):
        config, folder = self._config, self._folder
        with folder.processes.hold("orchestrator"):
            folder.record_config(config)
            self._writer, self._scheduler = restored(config, folder)
            files.clear_staging(folder.batches.path)
            self._version = anyio.run(newest_weights, config, folder, self._scheduler.served_version)
            fleet = Fleet([], self._version, lambda routes: None)
            self._evals = EvalSchedule(config.orchestrator.eval, _EVALUATED, folder, fleet, self._last_step)
            self._serve()
            while self._version < (self._last_step() or self._version + 1) and not self._rehearsal.failed.is_set():
                self._turn()

    def _turn(self):
        self._rehearsal.meanwhile(self._folder)
        if chosen := self._rehearsal.choose(sorted(self._open)):
            for group_id in chosen:
                self._score(self._open.pop(group_id))
        elif self._folder.weights.folder(self._version + 1).exists():
            self._version += 1
            self._serve()
        else:
            self._writer.flush()
            time.sleep(0.002)

    def _last_step(self):
        return max(self._scheduler.sealed_step, self._version) if self._scheduler.finished else None

    def _serve(self):
        folder, config, evals = self._folder, self._config, self._evals
        self._handle(events.VersionPublished(self._version))
        self._handle(events.VersionServed(self._version))
        while (due := evals._next()) is not None and due <= self._version:
            evaluation = EvalRound(due, config.orchestrator.eval, _EVALUATED)
            evaluation.note_scored("a", 0, made_up_group(events.Ticket(-1, "a", 0, 1, due, due), folder.lineage), [])
            evals._save(evaluation)
            evals.done = due
        prune(folder, config.keep, expired_weights(folder, config.keep, lambda version: version >= self._version), [])

    def _score(self, ticket):
        for index in range(ticket.size):
            self._handle(events.RolloutEnded(ticket.group_id, index))
        encoded = made_up_group(ticket, self._folder.lineage)
        rewards = tuple(rollout.reward for rollout in encoded.group.rollouts)
        self._handle(events.GroupScored(ticket.group_id, rewards, encoded.group.tokens), encoded)
        self._rehearsal.scored.append(identity(encoded.group))

    def _handle(self, event, scored=None):
        transaction = Transaction(group=scored)
        for decision in self._scheduler.handle(event, 0.0):
            match decision:
                case events.StartRollout(ticket):
                    self._open[ticket.group_id] = ticket
                case events.Record(entry):
                    transaction.entries.append(entry)
                case events.WriteChunk(step, index, group_ids):
                    transaction.chunks.append(Chunk(step, index, group_ids))
                case events.SealStep(step, chunks, ends_data, position):
                    ends_epochs = self._config.orchestrator.max_epochs if ends_data else None
                    transaction.closings.append(StepEnd(step, chunks, ends_epochs, {"env": {}}, position))
        if transaction.entries or transaction.chunks or transaction.closings:
            self._writer.put(transaction, self._scheduler)
            self._writer.flush()
        for closing in transaction.closings:
            self._rehearsal.batches[closing.step] = list(self._folder.batches.summaries(closing.step))


def examples_by_step(batches):
    return {step: [(group.env, group.example_id) for group in groups] for step, groups in batches.items()}


def weights_gap(first, second):
    """The largest difference between two folders of weights. A step moves them by thousandths."""
    from safetensors.numpy import load_file

    first, second = (load_file(folder / "model.safetensors") for folder in (first, second))
    return max(abs(first[name] - second[name]).max() for name in first)


def assert_ends_as(calm, rehearsal):
    """It has the calm run's batches and weights, and a row of metrics for each step."""
    folder, last = rehearsal.folder, rehearsal.config.max_steps
    expected = examples_by_step(calm.batches)
    assert all(examples == expected[step] for step, examples in examples_by_step(rehearsal.batches).items())
    assert weights_gap(folder.weights.folder(last), calm.folder.weights.folder(last)) < 1e-6
    assert [row["step"] for row in folder.metrics.merged() if "loss" in row] == list(range(1, last + 1))
