"""`batches/step_N/`: numbered chunks of groups, then a seal. The orchestrator writes them; the trainer reads."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from contracts.records import EncodedGroup, Group
from contracts.store import files
from contracts.store.frames import FrameReader, commit_frames


class Seal(msgspec.Struct, kw_only=True):
    step: int
    chunks: int  # numbered from 0; none, if the data ended with the step before
    groups: int
    ends_epochs: int | None = None  # on the last step of the data: the `max_epochs` that ran out


class Batches:
    def __init__(self, path: Path) -> None:
        self.path = path

    def folder(self, step: int) -> Path:
        return self.path / f"step_{step}"

    def steps(self) -> list[int]:
        """The sealed steps."""
        return [step for step in files.numbered(self.path) if self.is_sealed(step)]

    def is_sealed(self, step: int) -> bool:
        return files.appeared(self.folder(step) / "seal.json")

    def has_chunk(self, step: int, index: int) -> bool:
        return files.appeared(self._chunk(step, index))

    def write_chunk(self, step: int, index: int, groups: Iterable[EncodedGroup]) -> None:
        frames = (frame for each in groups for frame in (msgspec.msgpack.encode(each.group), each.body))
        commit_frames(self._chunk(step, index), frames)

    def write_seal(self, seal: Seal) -> None:
        files.commit_record(self.folder(seal.step) / "seal.json", seal)

    def read_seal(self, step: int) -> Seal:
        return files.read_record(self.folder(step) / "seal.json", Seal)

    def read_chunk(self, step: int, index: int) -> Iterator[EncodedGroup]:
        with FrameReader(self._chunk(step, index)) as reader:
            while not reader.ended:
                yield EncodedGroup(reader.decode(Group), reader.read())

    def read_step(self, step: int) -> Iterator[EncodedGroup]:
        for index in range(self.read_seal(step).chunks):
            yield from self.read_chunk(step, index)

    def summaries(self, step: int) -> Iterator[Group]:
        """The groups written for a step so far, without reading their tokens."""
        for index in files.numbered(self.folder(step), "chunk_", ".bin"):
            with FrameReader(self._chunk(step, index)) as reader:
                while not reader.ended:
                    yield reader.decode(Group)
                    reader.skip()

    def _chunk(self, step: int, index: int) -> Path:
        return self.folder(step) / f"chunk_{index}.bin"
