"""What crosses the port. Only one release talks to itself there, so none of this is a stored format."""

from functools import cache
from hashlib import blake2b
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct

Role = Literal["server", "worker"]  # also the path that a member connects to
Shelf = int | Literal["model", "template"]  # a version of the weights, the base model, or the chat template

FILES_PATH = "/files"
KEY_VARIABLE = "INFLIGHT_API_KEY"
RELEASE_HEADER = "X-Inflight-Release"
PACKAGES = ("contracts", "inference", "inflight_common", "inflight_grading", "orchestrator")


@cache
def release() -> str:
    """A digest of our code, since a version number does not tell two checkouts apart."""
    root, digest = Path(__file__).parents[2], blake2b(digest_size=6)
    for path in sorted(path for package in PACKAGES for path in (root / package).rglob("*.py")):
        digest.update(path.read_text(encoding="utf-8").encode())
    return digest.hexdigest()


# To a member


class Welcome(Struct, tag=True):
    config: bytes  # as JSON
    lineage: str
    variables: dict[str, str]  # for workers: the secrets that the config spelled out


class Dismissed(Struct, tag=True):
    reason: str
    refused: bool = False


class Stage(Struct, tag=True):
    request: int
    version: int


# From a member


class Serving(Struct, tag=True):
    port: Annotated[int, Meta(ge=1, le=65535)]
    url: str | None  # None: that port, at the address that the link comes from


class Staged(Struct, tag=True):
    request: int
    path: str = ""
    failure: str = ""
    damaged: bool = False  # the run's own files may be at fault


class Leaving(Struct, tag=True):
    """It wants no new work."""


class Logged(Struct, tag=True):
    name: Annotated[str, Meta(pattern=r"^[\w.-]{1,160}\.(log|jsonl)\Z")]
    lines: bytes


class Warned(Struct, tag=True):
    message: str


class Fetch(Struct):
    """On `FILES_PATH`. The answer is binary messages up to an empty one, or a text that says what is missing."""

    shelf: Shelf
    name: str | None = None  # None asks for the listing
    offset: Annotated[int, Meta(ge=0, lt=2**62)] = 0
