"""`launch/` in the run folder: files that stay as they were when the run was started."""

import hashlib
from pathlib import Path

from contracts.store import files
from contracts.store.folder import RunFolder


def save_launch_file(folder: RunFolder, text: str, suffix: str) -> Path:
    """It is named after its content."""
    path = folder.path / "launch" / f"{hashlib.sha256(text.encode()).hexdigest()[:12]}{suffix}"
    files.commit_file(path, [text.encode()], mode=0o600)
    return path
