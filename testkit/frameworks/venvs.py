"""The virtual environments that the frameworks are tested in."""

import os
import shutil
import subprocess
from pathlib import Path

import anyio

from contracts.config.venv import VenvConfig
from orchestrator.scheduling.workers.venvs import interpreter

HERE = Path(__file__).parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
OPENENV = {"install": ["openenv==0.10.0"]}
VERIFIERS_V1 = {"install": ["verifiers==0.4.0", str(HERE / "letters_v1")]}
_GYM_PYTHON = ">=3.13.14,<3.14"


def nemo_gym(*more):
    return {"install": ["nemo-gym==0.7.0", *more], "python": _new_python()}


def harbor():
    return {"install": ["harbor==0.26.0", "podman-compose==1.5.0"], "python": _new_python()}


def _new_python():
    """Newer than most machines have. conda-forge's serves where uv can't download one."""
    python = _GYM_PYTHON
    if shutil.which("micromamba") and subprocess.run(["uv", "python", "find", python], capture_output=True).returncode:
        prefix = CACHE / "inflight-rl" / "python3.13"
        if not (prefix / "bin" / "python").exists():
            create = ["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", f"python{python}"]
            subprocess.run(create, check=True, timeout=600)
        python = str(prefix / "bin" / "python")
    return python


def python_of(venv):
    return str(anyio.run(interpreter, VenvConfig(**venv), "a test").path)
