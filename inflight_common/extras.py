"""Optional dependencies, and the command that installs one."""

import json
import shlex
import sys
from importlib.metadata import PackageNotFoundError, distribution
from importlib.util import find_spec
from urllib.parse import urlsplit
from urllib.request import url2pathname

from inflight_common.errors import ConfigError

_DISTRIBUTION = "inflight-rl"
_VLLM = "vllm>=0.35,<0.36"


def require(module: str, extra: str) -> None:
    """Refuse to go on without `module`, which is not imported."""
    if find_spec(module) is None:
        raise ConfigError(f'this needs the extra "{extra}", which is not installed. Run: {install_command(extra)}')


def vllm_advice() -> str:
    """vLLM and verifiers disagree about dependencies. Only `uv sync` reads the clone's settings that settle it."""
    command = install_command("vllm")
    if command.startswith("uv sync"):
        return f"Install it with `{command}`, or name the environment that has it in inference.vllm.python."
    if command.startswith("uv "):
        steps = [["uv", "venv", "--python", sys.executable, "vllm-env"], ["uv", "pip", "install", "-p", "vllm-env"]]
    else:
        steps = [[sys.executable, "-m", "venv", "vllm-env"], ["vllm-env/bin/pip", "install"]]
    return (
        f"Give it an environment of its own with `{shlex.join(steps[0])} && {shlex.join([*steps[1], _VLLM])}`, "
        'and set inference.vllm.python = "vllm-env".'
    )


def install_command(extra: str) -> str:
    """With the tool and from the source that this install came from, since no package index has the project."""
    try:
        installed = distribution(_DISTRIBUTION)
    except PackageNotFoundError:
        return f'pip install ".[{extra}]"'
    source = json.loads(installed.read_text("direct_url.json") or "{}")
    by_uv = (installed.read_text("INSTALLER") or "").strip() == "uv"
    install = "uv pip install" if by_uv else "pip install"
    url = source.get("url")
    if source.get("dir_info", {}).get("editable"):
        checkout = url2pathname(urlsplit(url).path)
        if by_uv:
            return shlex.join(["uv", "sync", "--inexact", "--extra", extra, "--project", checkout])
        return f"{install} --editable {shlex.quote(f'{checkout}[{extra}]')}"
    if vcs := source.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    return f"{install} {shlex.quote(f'{_DISTRIBUTION}[{extra}]' + (f' @ {url}' if url else ''))}"
