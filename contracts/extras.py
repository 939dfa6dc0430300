"""Optional dependencies, and the command that installs one."""

import json
import shlex
from importlib.metadata import PackageNotFoundError, distribution
from importlib.util import find_spec
from urllib.parse import urlsplit
from urllib.request import url2pathname

from contracts.errors import ConfigError

_DISTRIBUTION = "inflight-rl"


def require(module: str, extra: str) -> None:
    """Refuse to go on without `module`, which is not imported."""
    if find_spec(module) is None:
        raise ConfigError(f'this needs the extra "{extra}", which is not installed. Run: {install_command(extra)}')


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
