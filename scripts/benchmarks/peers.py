"""A virtual environment for each peer, so that it runs with its own dependencies and none of ours."""

import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

PEERS = Path(__file__).absolute().parents[2] / ".venv-peers"


def peer_python(name: str, *requirements: str) -> Path:
    """The Python of `.venv-peers/NAME`, which is built anew whenever `requirements` change."""
    PEERS.mkdir(exist_ok=True)
    venv, recipe = PEERS / name, "\n".join(requirements)
    python, stamp = venv / "bin" / "python", venv / "recipe"
    with (PEERS / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (python.exists() and stamp.exists() and stamp.read_text() == recipe):
            print(f"Installing {', '.join(requirements)} into {venv}", file=sys.stderr)
            shutil.rmtree(venv, ignore_errors=True)
            run_uv("venv", "--no-project", "--python", sys.executable, venv)
            run_uv("pip", "install", "--python", python, "--compile-bytecode", *requirements)
            stamp.write_text(recipe)
    return python


def run_uv(*arguments: str | Path) -> None:
    uv = os.environ.get("UV") or shutil.which("uv")  # `uv run` sets the variable
    if not uv:
        sys.exit("This needs uv. Run it through `./run`.")
    # Outside the project, whose own settings for uv are not meant for this environment.
    if code := subprocess.run([uv, "--quiet", *arguments], stdout=sys.stderr, cwd="/", check=False).returncode:
        sys.exit(f"uv {arguments[0]} failed with code {code}; its output is above.")
