"""`examples/ENV/N.bin`: each version of an environment's rows, as hashes. The scheduler's positions refer to one."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from hashlib import blake2b

import msgspec
from loguru import logger

from contracts.config import Config
from contracts.store import files
from contracts.store.folder import RunFolder
from contracts.store.frames import FrameReader, commit_frames
from contracts.store.quarantine import quarantine
from inflight_common.errors import ConfigError, DamagedFileError
from orchestrator.protocol.fingerprints import CONTENT_BYTES, ID_BYTES, Rows
from orchestrator.scheduling.core.edits import REMOVED, move_examples
from orchestrator.scheduling.core.journal import Entry
from orchestrator.scheduling.core.lane import LaneSpec


def follow_edits(
    folder: RunFolder,
    config: Config,
    stored: Entry,
    lanes: Sequence[LaneSpec],
    loaded: Mapping[str, Rows],
    evaluated: Collection[bytes],
    *,
    dry_run: bool = False,
) -> list[LaneSpec]:
    """Moves the positions in `stored` to where their examples now are. Returns the lanes, with their rows' versions.

    `evaluated` has the contents of the held-out examples. A `dry_run` writes nothing, and only raises.
    """
    return [
        replace(lane, rows=_Versions(folder, config, lane, dry_run).follow(stored, loaded[lane.name], evaluated))
        for lane in lanes
    ]


class _Versions:
    def __init__(self, folder: RunFolder, config: Config, lane: LaneSpec, dry_run: bool) -> None:
        self._folder, self._config, self._lane, self._dry_run = folder, config, lane, dry_run
        unique = blake2b(lane.name.encode(), digest_size=4).hexdigest()
        self._path = folder.examples / f"{re.sub(r'[^A-Za-z0-9_-]', '_', lane.name)[:64]}-{unique}"

    def follow(self, stored: Entry, rows: Rows, evaluated: Collection[bytes]) -> int:
        if not (state := stored.lanes.get(self._lane.name)):
            return self._add(rows)
        old = self._read(state.rows)
        if old and old.contents and rows.contents:
            same = old.count == rows.count and old.contents.startswith(rows.contents) and old.ids.startswith(rows.ids)
            return state.rows if same else self._add(self._move(stored, old, rows, evaluated))
        if state.examples != rows.count:
            self._refuse_if_trained(state.examples, rows)
            self._move_examples(stored, lambda _: REMOVED)
            return self._add(rows)
        if old is None:
            self._say("INFO", "its examples are taken to be those that it had, since the run has no record of them.")
            return self._add(rows, state.rows)
        if old.sample and rows.sample and old.sample != rows.sample:
            self._say("WARNING", "its examples have changed, but are made on demand, so it goes on by their positions.")
        elif not rows.contents:
            return state.rows
        return self._add(rows)

    def _move(self, stored: Entry, old: Rows, rows: Rows, evaluated: Collection[bytes]) -> Rows:
        """Returns `rows`, followed by the removed ones that are remembered."""
        from orchestrator.scheduling.log.matching import match  # imports NumPy

        moved, epoch = match(old, rows), stored.lanes[self._lane.name].epoch
        remembered = self._move_examples(stored, lambda at: int(moved[at]) if at < len(moved) else REMOVED)
        removed = (moved[: old.count] == REMOVED).nonzero()[0]
        kept = old.count - len(removed)
        counts = f"{kept} examples are as they were, {rows.count - kept} are new and {len(removed)} are gone."
        if kept:
            self._say("INFO", f"{counts} None is drawn twice in this epoch.")
        else:
            self._say("WARNING", f"{counts} So the epoch starts over. If they are made at random, give them a seed.")
        used = removed.tolist() if epoch and evaluated else [at for at in remembered if at < old.count]
        if seen := sum(_part(old.contents, at, CONTENT_BYTES) in evaluated for at in used):
            self._say(
                "WARNING",
                f"{seen} of the examples that are now held out have been trained on, so evaluations will flatter the "
                "model. For a clean figure, hold out rows that are new, or start a new run.",
            )
        contents = b"".join(_part(old.contents, at, CONTENT_BYTES) for at in remembered)
        ids = b"".join(_part(old.ids, at, ID_BYTES) for at in remembered)
        return Rows(rows.count, rows.sample, rows.contents + contents, rows.ids + ids)

    def _move_examples(self, stored: Entry, moved: Callable[[int], int]) -> list[int]:
        return move_examples(stored, self._config.orchestrator, self._lane, self._config.seed, moved)

    def _refuse_if_trained(self, count: int, rows: Rows) -> None:
        name = self._lane.name
        if not self._folder.has_trained_on(name):
            return
        cause = "They are made on demand, and so are known only by their positions. Restore them, or use `rl fork`."
        if rows.contents:
            cause = (
                "The run has no record of their content yet. Resume it once with the examples that it had and a "
                "max_steps that it has not reached, which makes that record. Then make your change."
            )
        before = self._folder.starts.newest("orchestrator")
        if before and bool(before.resolved["orchestrator"]["eval"]) != bool(self._config.orchestrator.eval):
            cause = f"[orchestrator.eval] was added or removed, which decides whether rows are held out. {cause}"
        raise ConfigError(f'"{name}" had {count} training examples, and now has {rows.count}. {cause}')

    def _read(self, version: int) -> Rows | None:
        if not (path := self._path / f"{version}.bin").exists():
            return None
        try:
            with FrameReader(path) as reader:
                return reader.decode(Rows)
        except DamagedFileError as error:
            if not self._dry_run:
                quarantine(self._folder.path, [path], f"{error}. An edit of the examples since then goes unnoticed.")
            return None

    def _add(self, rows: Rows, version: int | None = None) -> int:
        if version is None:
            newest = max(files.numbered(self._path, "", ".bin"), default=-1)
            if self._read(newest) == rows:  # of a start that came to nothing
                return newest
            version = newest + 1
        if not self._dry_run:
            files.clear_staging(self._path)
            commit_frames(self._path / f"{version}.bin", [msgspec.msgpack.encode(rows)])
        return version

    def _say(self, level: str, message: str) -> None:
        if not self._dry_run:
            logger.log(level, "{}: {}", self._lane.name, message)


def _part(hashes: bytes, position: int, size: int) -> bytes:
    return hashes[position * size : (position + 1) * size].ljust(size, b"\0")
