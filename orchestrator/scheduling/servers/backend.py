"""What the fleet needs of one inference server. Another engine is another class with these methods."""

from collections.abc import Awaitable, Callable
from typing import Protocol

import msgspec

ADAPTER = "policy"  # the model name under which a server offers the LoRA adapter


class ServerError(Exception):
    """The server is not fit to serve now. It may be later. Any method may raise it, and each has a deadline."""


class StagingError(ServerError):
    """New weights did not reach it. Those that it serves are untouched."""


class ServedModel(msgspec.Struct):
    id: str
    max_model_len: int | None = None
    parent: str | None = None  # set on adapters


class BackendClient(Protocol):
    async def check_health(self) -> None: ...

    async def model(self) -> ServedModel: ...

    async def copies(self) -> int:
        """Of the model, under data parallelism."""

    async def controls_are_open(self) -> bool:
        """Whether it would load weights for someone without the key."""

    async def has_base_weights(self) -> bool:
        """Whether it has loaded nothing since it started."""

    async def label(self) -> str:
        """As `load` last set it. The engine itself answers, so this also tells that it is alive."""

    async def load(
        self, label: str, weights: str | None, adapter: str | None, check: Callable[[], Awaitable[None]] | None
    ) -> None:
        """Swap weights under the running requests, which wait and then go on. `check` runs before they do."""

    async def checksums(self, adapter: bool) -> dict[str, str] | None:
        """Of its live tensors, if it can tell."""

    async def score(self, model: str, ids: list[int]) -> list[float]:
        """The log-probabilities of `ids[1:]`."""
