"""`weights/step_N/`: a folder that `from_pretrained` loads or patches to an earlier one, with a manifest.

Only the orchestrator deletes these.
"""

import shlex
import shutil
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from contracts.store import checksums, files
from contracts.store.quarantine import quarantine
from inflight_common.errors import CrashError, DamagedFileError

MANIFEST = "inflight.json"
PATCH_SUFFIX = ".patch"


class Probe(msgspec.Struct):
    """What the published weights make of a fixed text, so that a server's claim to serve them can be checked."""

    ids: list[int]  # the same at every step of a run
    logprobs: list[float]  # of `ids[1:]`, at temperature 1


class Patch(msgspec.Struct):
    parent: int  # the version that the folder's patches apply to
    files: dict[str, checksums.Checksum]  # of the files of tensors that they give


class Manifest(msgspec.Struct, kw_only=True):
    version: int
    lineage: str
    dtype: str  # of the published tensors
    compute_dtype: str = "float32"  # of the pass that made the probe
    adapter: bool = False  # a LoRA adapter, not a whole model
    probe: Probe | None = None
    patch: Patch | None = None
    whole: bool = True  # the folder holds the model, and not patches alone


class Published(ABC):
    """A run's weights, on this disk or another host's. What is missing raises `DamagedFileError`."""

    @abstractmethod
    def manifest(self, version: int) -> Manifest: ...

    @abstractmethod
    def listing(self, version: int) -> dict[str, checksums.Checksum]: ...

    @abstractmethod
    def copy(self, version: int, name: str, path: Path) -> None:
        """`path` may hold the start of the file already."""

    def copy_checked(self, version: Any, name: str, checksum: checksums.Checksum, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.copy(version, name, path)
        if checksums.of_file(path) != checksum:
            path.unlink()
            raise DamagedFileError(f"the copy of {name} ({version}) fails its checksum")

    def chain(self, version: int) -> list[int]:
        """The whole version that this one rests on, and then the patches that lead to it."""
        chain = [version]
        while not (manifest := self.manifest(chain[0])).whole and manifest.patch:
            chain.insert(0, manifest.patch.parent)
        return chain

    def tensor_files(self, manifest: Manifest) -> dict[str, checksums.Checksum]:
        """As they are, or would be, in a whole folder."""
        if manifest.patch:
            return manifest.patch.files
        return {name: each for name, each in self.listing(manifest.version).items() if name.endswith(".safetensors")}


class Weights(Published):
    def __init__(self, path: Path) -> None:
        self.path = path

    def folder(self, version: int) -> Path:
        return self.path / f"step_{version}"

    def versions(self) -> list[int]:
        return files.numbered(self.path)

    def newest(self) -> int:
        """The newest published version; 0, the base model, before any."""
        return max(self.versions(), default=0)

    def manifest(self, version: int) -> Manifest:
        return files.read_record(self.folder(version) / MANIFEST, Manifest)

    def listing(self, version: int) -> dict[str, checksums.Checksum]:
        return checksums.recorded(self.folder(version))

    def copy(self, version: int, name: str, path: Path) -> None:
        with files.expected(source := self.folder(version) / name):
            shutil.copyfile(source, path)

    def parent(self, version: int) -> int | None:
        """The version that this one is of no use without, as far as its manifest can be read."""
        with suppress(DamagedFileError):
            if not (manifest := self.manifest(version)).whole and manifest.patch:
                return manifest.patch.parent
        return None

    def whereabouts(self, version: int) -> str:
        """For a message, after "The model is"."""
        if self.parent(version) is None:
            return f"in {self.folder(version)}"
        return f"kept as patches. To get it: rl export {shlex.quote(str(self.path.parent))} OUT --step {version}"

    def check(self, version: int) -> None:
        """For a part that needs these weights. If they are damaged it has to start again, without them."""
        chain = [self.folder(version)]
        try:
            checksums.verify(chain[-1])
            while parent := self.parent(version):
                chain.append(self.folder(version := parent))
                checksums.verify(chain[-1])
        except DamagedFileError as error:
            if withdrawn := list(filter(Path.exists, chain)):
                quarantine(self.path.parent, withdrawn, f"{error}. These weights are withdrawn.")
            raise CrashError(f"{error}. Started again, the run goes on without these files.") from None

    def newest_intact(self) -> int:
        """As `newest`, once damaged ones are quarantined. The trainer then publishes them again."""
        while version := self.newest():
            with suppress(CrashError):
                self.check(version)
                break
        return version
