import sys
from pathlib import Path

from inflight_rl.cli import main

# `python -m` searches the working folder first, where a user's `inference.py` would hide ours.
if not sys.flags.safe_path and sys.path[0] == str(Path.cwd()):
    sys.path.append(sys.path.pop(0))
main()
