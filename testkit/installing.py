"""Installs this checkout as users do, in an environment of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from testkit import ROOT


def install(scratch: Path, tool: str, source: str, python: str) -> Path:
    """Returns the new environment's folder of commands."""
    commands = scratch / "venv" / "bin"
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run_uv("build", "--wheel", "--out-dir", scratch, ROOT)
        requirement = str(next(scratch.glob("*.whl")))
    run_uv("venv", "--no-project", "--python", python, *(["--seed"] if tool == "pip" else []), commands.parent)
    if tool == "pip":
        subprocess.run([commands / "pip", "install", "--quiet", requirement], cwd=scratch, check=True)
    else:
        run_uv("pip", "install", "--python", commands / "python", requirement)
    return commands


def run_uv(*arguments: str | Path) -> None:
    uv = os.environ.get("UV") or shutil.which("uv")  # `uv run` sets the variable
    if not uv:
        sys.exit("This needs uv. Run it through `./run`.")
    # Outside the project, whose own settings for uv are not meant for this environment.
    if code := subprocess.run([uv, "--quiet", *arguments], stdout=sys.stderr, cwd="/", check=False).returncode:
        sys.exit(f"uv {arguments[0]} failed with code {code}; its output is above.")
