"""`weights/step_N/`: a folder that `from_pretrained` loads, with a manifest. Only the orchestrator deletes these."""

from contextlib import suppress
from pathlib import Path

import msgspec

from contracts.store import checksums, files
from contracts.store.quarantine import quarantine
from inflight_common.errors import CrashError, DamagedFileError

MANIFEST = "inflight.json"


class Probe(msgspec.Struct):
    """What the published weights make of a fixed text, so that a server's claim to serve them can be checked."""

    ids: list[int]  # the same at every step of a run
    logprobs: list[float]  # of `ids[1:]`, at temperature 1


class Manifest(msgspec.Struct, kw_only=True):
    version: int
    lineage: str
    dtype: str  # of the published tensors
    compute_dtype: str = "float32"  # of the pass that made the probe
    adapter: bool = False  # a LoRA adapter, not a whole model
    probe: Probe | None = None


class Weights:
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

    def tensor_checksums(self, version: int) -> dict[str, str]:
        """Of each file of tensors, as recorded when it was published."""
        recorded = checksums.recorded(self.folder(version))
        return {name: checksum.xxh3 for name, checksum in recorded.items() if name.endswith(".safetensors")}

    def check(self, version: int) -> None:
        """For a part that needs these weights. If they are damaged it has to start again, without them."""
        try:
            checksums.verify(self.folder(version))
        except DamagedFileError as error:
            if self.folder(version).exists():
                quarantine(self.path.parent, [self.folder(version)], f"{error}. These weights are withdrawn.")
            raise CrashError(f"{error}. Started again, the run goes on without these files.") from None

    def newest_whole(self) -> int:
        """As `newest`, once damaged ones are quarantined. The trainer then publishes them again."""
        while version := self.newest():
            with suppress(CrashError):
                self.check(version)
                break
        return version
