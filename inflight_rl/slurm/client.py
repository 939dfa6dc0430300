"""Slurm's own commands."""

import os
import subprocess

from inflight_common.errors import ConfigError, RunError

_TIMEOUT_S = 120


def ask_slurm(*command: str, outside_job: bool = False) -> str:
    """Run one and return its output. `outside_job` hides the job we may be in, whose settings a new one would take."""
    variables = dict(os.environ)
    if outside_job and "SLURM_JOB_ID" in variables:
        variables = {k: v for k, v in variables.items() if not k.startswith("SLURM_") or k.startswith("SLURM_CONF")}
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_TIMEOUT_S, env=variables
        )
    except FileNotFoundError:
        raise ConfigError(
            f"the config has [cluster.slurm], but this host has no {command[0]}. "
            "Start it on the cluster's login node, or add `--cluster.slurm null` to train here."
        ) from None
    except subprocess.TimeoutExpired:
        raise RunError(f"{command[0]} gave no answer within {_TIMEOUT_S} s. Check Slurm with `sinfo`.") from None
    if done.returncode:
        raise RunError(f"{command[0]} failed: {'; '.join(done.stderr.strip().splitlines())}")
    return done.stdout
