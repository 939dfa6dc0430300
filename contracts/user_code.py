"""Finding users' modules."""

import sys
from pathlib import Path


def search_working_folder() -> None:
    """Let imports find modules in the working folder: last, so that a user's `trainer.py` hides nothing installed."""
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
