"""`aside/`: the quarantine for what was damaged or abandoned, a numbered folder each time. Nothing reads it again."""

from contextlib import suppress
from pathlib import Path

from loguru import logger

from contracts.store import files


def next_quarantine(run: Path, label: str) -> Path:
    names = [entry.name.partition("-")[0] for entry in (run / "aside").glob("*")]
    return run / "aside" / f"{max((int(name) for name in names if name.isdecimal()), default=0) + 1}-{label}"


def quarantine(run: Path, paths: list[Path], warning: str, *, leave: bool = False) -> None:
    """Move damaged things out of the way. With `leave` they are files that also stay, to be replaced."""
    place = next_quarantine(run, "damaged")
    logger.warning("{} What was there is kept in {}.", warning, place)
    for path in paths:
        with suppress(FileNotFoundError):  # another part came upon the same damage
            (files.link if leave else files.move)(path, place / path.relative_to(run))
