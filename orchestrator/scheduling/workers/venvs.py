"""Virtual environments of environments' own. uv builds each once, and every run and worker after that shares it."""

import fcntl
import hashlib
import os
import re
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import anyio
from loguru import logger

from contracts.config.venv import VenvConfig
from inflight_common.errors import ConfigError, RunError
from inflight_common.runtime.managed import ManagedProcess
from inflight_common.secrets import redact, resolve

# All that a worker and its adapters import. The bounds are loose, so that the environment's own pins decide.
WORKER_LIBRARIES = (
    "anyio>=4.10",
    "charset-normalizer>=3",
    "httptools>=0.6",
    "httpx>=0.27",
    "loguru>=0.7",
    "msgspec>=0.19",
    "pillow>=10.1",
    "starlette>=0.40",
    "uvicorn>=0.30",
    "uvloop>=0.21",
    "websockets>=15",
)
# Linked in one by one: putting their folder on the path would bring along all our dependencies, in our versions.
_OUR_PACKAGES = [
    Path(__file__).resolve().parents[3] / name
    for name in ("contracts", "orchestrator", "inflight_rl", "inflight_common", "inflight_grading")
]
# An environment's package may depend on us. It gets the links, rather than a second copy and torch.
_WITHOUT_US = "inflight-rl ; sys_platform == 'never'\n"
_BUILD_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
_QUOTED_LINES = 12


@dataclass(frozen=True)
class Interpreter:
    path: Path
    variables: dict[str, str] = field(default_factory=dict)


async def interpreter(venv: VenvConfig | None, label: str) -> Interpreter:
    """The Python that runs an environment's code: ours, or that of its virtual environment, built if need be."""
    if venv is None:
        return Interpreter(Path(sys.executable))
    try:
        build = _Build(venv, label)
        with anyio.move_on_after(venv.timeout_s) as deadline:
            await build.ensure()
    except ConfigError as error:
        raise ConfigError(f'the virtual environment of "{label}" could not be built: {error}') from None
    if deadline.cancelled_caught:
        raise RunError(
            f'the virtual environment of "{label}" was not ready within venv.timeout_s = {venv.timeout_s:g}. '
            f"See {build.log}, and raise the limit if the network is slow."
        )
    scripts = build.folder / "bin"
    search_path = f"{scripts}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
    # uv compiles nothing. Where an image forbids caching bytecode, each start would compile every import again.
    variables = {"VIRTUAL_ENV": str(build.folder), "PATH": search_path, "PYTHONDONTWRITEBYTECODE": ""}
    return Interpreter(scripts / "python", variables)


class _Build:
    def __init__(self, venv: VenvConfig, label: str) -> None:
        self._label = label
        self._python = _absolute(venv.python) if venv.python and os.sep in venv.python else venv.python
        self._python = self._python or str(Path(sys.executable).resolve())
        described = [_describe(entry) for entry in venv.install]
        self._wanted = [*(word for words, _ in described for word in words), *WORKER_LIBRARIES]
        self._variables = {"UV_INDEX": resolve(venv.index, "venv.index")} if venv.index else {}  # it may hold a token
        identity = repr([self._python, self._wanted, venv.index, [digest for _, digest in described], _OUR_PACKAGES])
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "inflight-rl" / "venvs"
        self.folder = cache / hashlib.sha256(identity.encode()).hexdigest()[:16]
        self.log = self.folder.with_suffix(".log")

    async def ensure(self) -> None:
        if self._is_ready():
            return
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("ab") as log:
            while not _try_lock(log):
                await anyio.sleep(0.2)
            if not self._is_ready():
                logger.info("{}: building its virtual environment in {}", self._label, self.folder)
                log.truncate(0)
                await self._build(log)

    def _is_ready(self) -> bool:
        return (self.folder / "ready").exists() and (self.folder / "bin" / "python").exists()

    async def _build(self, log: IO[bytes]) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)  # what an interrupted build left
        await self._uv(log, "venv", "--no-project", f"--python={self._python}", self.folder.name)
        packages = next(self.folder.glob("lib/*/site-packages"))
        if (version := re.search(r"3\.(\d+)", packages.parent.name)) and int(version[1]) < 11:
            raise ConfigError(f"venv.python is {version[0]}, and a worker needs 3.11 or later.")
        (self.folder / "overrides.txt").write_text(_WITHOUT_US)
        overrides = f"--overrides={self.folder.name}/overrides.txt"
        await self._uv(log, "pip", "install", f"--python={self.folder}", overrides, *self._wanted)
        for ours in _OUR_PACKAGES:
            if (packages / ours.name).exists() or (packages / f"{ours.name}.py").exists():
                raise ConfigError(f"it installs a module named {ours.name}, which workers need for their own code.")
            (packages / ours.name).symlink_to(ours)
        (self.folder / "ready").touch()

    async def _uv(self, log: IO[bytes], *arguments: str) -> None:
        """uv inherits the log and so the lock: if we are killed, nobody builds here until uv has ended too."""
        uv = shutil.which("uv") or shutil.which("uv", path=Path(sys.executable).parent)
        if uv is None:
            raise ConfigError("uv is not installed. Run `pip install uv`.")
        start = self.log.stat().st_size
        async with ManagedProcess(
            [uv, "--color=never", *arguments],
            {"GIT_TERMINAL_PROMPT": "0", **self._variables},
            grace_s=0,
            stdout=log,
            stderr=log,
            cwd=self.folder.parent,  # away from the user's project, whose [tool.uv] settings are not meant for this
        ) as process:
            exit = await process.ended()
        if exit.code:
            said = self.log.read_bytes()[start:].decode(errors="replace").splitlines()[-_QUOTED_LINES:]
            quoted = redact(" ".join(" ".join(said).split()))
            raise ConfigError(f"correct venv.install, venv.index or venv.python. uv says: {quoted} (see {self.log})")


def _describe(entry: str) -> tuple[list[str], str]:
    """uv's words for an entry of `install`, and a digest of the local files whose change calls for a new build."""
    resolved = resolve(entry, "venv.install")
    entry = entry if "://" in entry else resolved  # uv fills in a URL's variables, so no token stands in its arguments
    name, bracket, extras = entry.partition("[")
    is_path = name.startswith((".", "~")) or name.endswith((".whl", ".tar.gz", ".zip")) or os.sep in name
    if "://" in entry or not is_path:
        return [entry], ""
    path = Path(_absolute(name))
    if not path.exists():
        raise ConfigError(f"venv.install names {name}, and there is no {path}.")
    files = [path / file for file in _BUILD_FILES if (path / file).exists()] if path.is_dir() else [path]
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
    return [*(["--editable"] if path.is_dir() else []), f"{path}{bracket}{extras}"], digest


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())


def _try_lock(file: IO[bytes]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
