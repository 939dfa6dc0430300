"""`weights/step_N/`: a folder that `from_pretrained` loads, with a manifest. Only the orchestrator deletes these."""

from pathlib import Path

import msgspec

from contracts.store import files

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
