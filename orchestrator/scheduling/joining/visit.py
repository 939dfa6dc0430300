"""One link to a member, and what every kind of member may say on it."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from loguru import logger

from contracts.joining.link import DismissalError, Link
from contracts.joining.messages import Dismissed, Logged, Role, Warned
from orchestrator.protocol import archive

_WARNING_CHARACTERS = 2000


def refusal(reason: str) -> DismissalError:
    return DismissalError(Dismissed(reason, refused=True))


class Visit:
    def __init__(self, link: Link, role: Role, logs: Path) -> None:
        self.link, self._logs = link, logs
        self.host: str = link.connection.remote_address[0]
        self.name = f"the {role} on {self.host}"
        self.is_leaving = False

    async def listen(self, kind: Any, hear: Callable[[Any], None]) -> None:
        """Until the link ends."""
        kind |= Logged | Warned
        while True:
            match message := await self.link.receive(kind):
                case Logged():
                    self._keep(message)
                case Warned():
                    logger.warning("{}: {}", self.name, message.message[:_WARNING_CHARACTERS])
                case _:
                    hear(message)

    def _keep(self, logged: Logged) -> None:
        shared = logged.name in (archive.FAILURES, archive.JUDGES)
        name = logged.name if shared else f"joined-{re.sub(r'[^0-9a-f.]', '_', self.host)}-{logged.name}"
        with suppress(OSError), (self._logs / name).open("ab", buffering=0) as file:  # a log is worth no failure
            file.write(logged.lines)
