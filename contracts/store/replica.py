"""A whole model folder outside the run folder, which follows the published weights by their patches."""

import fcntl
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from contracts.store import checksums, files, patches
from contracts.store.weights import MANIFEST, PATCH_SUFFIX, Published
from inflight_common.errors import DamagedFileError


def rebuild(source: Published, version: int, place: Path) -> Path:
    """A folder in `place` with the very bytes that the trainer had. What an earlier call left there is used up.

    Raises `DamagedFileError` if the source's files don't give them.
    """
    place.mkdir(exist_ok=True)
    lock = os.open(place, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)  # a caller that has given up may still be at work
        held = files.numbered(place)
        with suppress(DamagedFileError):  # what is held may be of another lineage, or its patches pruned
            if chain := _chain_from(held, source, version):
                return _follow(source, chain, place)
        held = files.numbered(place)
        # vLLM may read the adapter that it serves from disk again.
        for old in held[:-1] if source.manifest(version).adapter and version not in held else held:
            shutil.rmtree(place / f"step_{old}")
        chain = source.chain(version)
        _copy_whole(source, chain[0], place)
        return _follow(source, chain, place)
    finally:
        os.close(lock)


def _chain_from(held: Sequence[int], source: Published, version: int) -> list[int] | None:
    chain = [version]
    while chain[0] not in held:
        if not held or chain[0] < held[0] or not (patch := source.manifest(chain[0]).patch):
            return None
        chain.insert(0, patch.parent)
    return chain


def _copy_whole(source: Published, version: int, place: Path) -> None:
    incoming = place / f"incoming_{version}"  # a copy that was cut short goes on
    for other in set(place.glob("incoming_*")) - {incoming}:
        shutil.rmtree(other)
    incoming.mkdir(exist_ok=True)
    for name, checksum in source.listing(version).items():
        if name != MANIFEST and not name.endswith(PATCH_SUFFIX):
            source.copy_checked(version, name, checksum, incoming / name)
    incoming.rename(place / f"step_{version}")


def _follow(source: Published, chain: Sequence[int], place: Path) -> Path:
    folder, patch = place / f"step_{chain[0]}", place / "patch"
    for version in chain[1:]:
        for name, checksum in source.listing(version).items():
            if name.endswith(PATCH_SUFFIX):
                patch.unlink(missing_ok=True)
                source.copy_checked(version, name, checksum, patch)
                with files.expected(target := folder / name.removesuffix(PATCH_SUFFIX)):
                    patches.apply(patch, target)
        folder = folder.rename(place / f"step_{version}")
    for name, checksum in source.tensor_files(source.manifest(chain[-1])).items():
        checksums.verify_file(folder / name, checksum)
    return folder
