"""`venv` of an `[[orchestrator.env]]`."""

from typing import Annotated

from pydantic import Field, PositiveFloat

from contracts.config.section import Section


class VenvConfig(Section):
    install: list[Annotated[str, Field(pattern=r"^[^\s-]")]] = Field(min_length=1)
    """What uv installs: requirements, wheels, git URLs, or folders, which are installed as editable."""
    index: str | None = Field(default=None, min_length=1)
    """The URL of a package index that is searched before the default one."""
    python: str | None = Field(default=None, min_length=1)
    """A version or the path of an interpreter, 3.11 or later. By default, the one that runs the orchestrator."""
    timeout_s: PositiveFloat = 1800
    """The longest that building it may take."""
