"""Command-line agents, which never outlive their rollout."""

import os
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

from inflight_common.runtime.managed import ManagedProcess
from orchestrator.worker.envs.interface import Policy
from orchestrator.worker.envs.notices import warn_once

_KEPT_OUTPUT_BYTES = 4 * 2**20


async def run_harness(
    policy: Policy,
    argv: Sequence[str | Path],
    *,
    cwd: str | Path | None = None,
    env: Mapping[str, str] | None = None,
    input: str = "",
) -> subprocess.CompletedProcess[str]:
    """Run a command, with no shell, with the rollout's endpoint in its environment. `env` adds more variables."""
    if isinstance(argv, str):
        raise TypeError(f'give the command as a list of words, such as ["my-agent", "--task", task], not {argv!r}')
    words = [str(word) for word in argv]
    if os.environ.get("ANTHROPIC_API_KEY") and "ANTHROPIC_API_KEY" not in (env or {}):
        warn_once(
            "a command's calls to Anthropic's API go to the policy, and are trained on. If they are a judge's, give "
            "policy.run your own ANTHROPIC_API_KEY, ANTHROPIC_BASE_URL and ANTHROPIC_MODEL in env."
        )
    direct = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1"]))
    variables = {"no_proxy": direct, "NO_PROXY": direct, **(await policy.endpoint()).variables, **(env or {})}
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        async with ManagedProcess(
            words, variables, grace_s=0, input=input.encode(), cwd=cwd, stdout=stdout, stderr=stderr
        ) as process:
            exit = await process.ended()
        return subprocess.CompletedProcess(words, exit.code, _tail(stdout), _tail(stderr))


def _tail(file: IO[bytes]) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - _KEPT_OUTPUT_BYTES))
    return file.read().decode(errors="replace")
