"""Claude Code and Codex as their makers ship them on npm, with all but their calls to the model turned off."""

import fcntl
import subprocess

from testkit.frameworks.venvs import CACHE

_PACKAGES = {"claude": "@anthropic-ai/claude-code@2.1.358", "codex": "@openai/codex@0.177.4"}


def installed(command):
    folder = CACHE / "inflight-rl" / "npm" / _PACKAGES[command].partition("/")[2]
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "ready").exists():
            install = ["npm", "install", "--silent", "--no-audit", "--no-fund", "--prefix", folder, _PACKAGES[command]]
            subprocess.run(install, check=True, timeout=500)
            (folder / "ready").touch()
    return folder / "node_modules" / ".bin" / command
