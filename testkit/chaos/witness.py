"""What was seen while the run went on, and can't be told from its folder afterwards."""

import hashlib
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass

import psutil
from tokenizers import Tokenizer

from contracts.records import Group, unpack_ids
from contracts.store.frames import FrameReader
from inflight_common.errors import DamagedFileError
from orchestrator.scheduling.log.write_ahead import Transaction


@dataclass
class Trained:
    group: Group
    row: str  # read from the prompt's tokens, as the trainer gets them
    last_replies: list[str]


@dataclass(frozen=True)
class Ending:
    step: int
    epochs: int | None  # those that every environment must have made by then


class Witness:
    def __init__(self, folder, replay, model, secrets):
        self._folder, self._replay = folder, replay
        self._tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        self.secrets = secrets
        self.steps = {}  # each one's groups
        self.scored = {}  # by id: groups that the journal held at a fault
        self.weights = {}  # by version: their digest
        self.most_weights = 0
        self.endings = []
        self.arguments = set()
        replay.batches.path.mkdir(parents=True)

    def note_batches(self):
        """Links each into the replay's folder, before it is pruned."""
        while self._folder.batches.is_sealed(step := len(self.steps) + 1):
            staged = self._replay.path.with_name("batch")
            ignore = shutil.ignore_patterns(".staging-*")
            shutil.copytree(self._folder.batches.folder(step), staged, copy_function=os.link, ignore=ignore)
            staged.rename(self._replay.batches.folder(step))
            self.steps[step] = [self._read(encoded) for encoded in self._replay.batches.read_step(step)]

    def note_scored_groups(self):
        for path in self._folder.journal.glob("segment_*.bin"):
            with suppress(FileNotFoundError, DamagedFileError), FrameReader(path, appended_to=True) as reader:
                reader.skip()
                while not reader.ended:
                    if encoded := reader.decode(Transaction).group:
                        self.scored.setdefault(encoded.group.group_id, self._read(encoded))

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

    def _read(self, encoded):
        body = encoded.decode_body()
        prompts = (self._tokenizer.decode(unpack_ids(each), skip_special_tokens=False) for each in body.prompts())
        rows = {prompt.removeprefix("<|im_start|>user\n").partition("<|im_end|>")[0] for prompt in prompts}
        replies = [body.messages(index)[-1]["content"] for index in range(len(encoded.group.rollouts))]
        return Trained(encoded.group, " and ".join(sorted(rows)), replies)


def digest(folder, version):
    """None if they are gone."""
    paths = sorted(folder.weights.folder(version).glob("*.safetensors"))
    with suppress(FileNotFoundError):
        return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest() if paths else None
    return None
