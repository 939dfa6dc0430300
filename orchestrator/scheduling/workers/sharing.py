"""Which workers may be forked from one import of verifiers, which takes most of their start. Runs no user's code."""

import ast
import re
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

from contracts.config.env import EnvConfig
from inflight_common.errors import ConfigError
from orchestrator.protocol import env_ids

SHARED_MODULES = ("orchestrator.worker.groups", "orchestrator.worker.envs.verifiers.adapter")

_VERIFIERS = re.compile(r"verifiers(\.(?!v1\b).*)?")
# Libraries read variables such as HF_HOME as they are imported, so code that may set one has to run before that.
_PREPARES = re.compile(rb"\benviron\b(?!\.get\()|putenv|dotenv|\bsys\.(path|modules|meta_path)\b")
_MOST_FILES = 200  # reading more would cost what it saves


def shares_imports(env: EnvConfig) -> bool:
    """Its own code imports verifiers, and shows no sign of preparing for an import. In doubt, it does not."""
    if env.own_venv:
        return False
    try:
        loader = env_ids.locate(env.id, quiet=True).module.partition(".")[0]
        return loader != "orchestrator" and any(map(_VERIFIERS.fullmatch, _imports_of(loader)))
    except (ConfigError, ImportError, OSError, SyntaxError, ValueError):  # for its worker to report
        return False


def _imports_of(loader: str) -> set[str]:
    """Of the loader's package, and of the user's modules that it leads to. Empty if one of them prepares."""
    found, pending, seen = set[str](), list(_sources(loader, even_installed=True)), {loader}
    for count, path in enumerate(pending):
        if count >= _MOST_FILES or _PREPARES.search(source := path.read_bytes()):
            return set()
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                found.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                found.update(f"{node.module}.{alias.name}" for alias in node.names)
        for top in {name.partition(".")[0] for name in found} - seen - sys.stdlib_module_names:
            seen.add(top)
            pending += [] if top.startswith("inflight_") else _sources(top, even_installed=False)
    return found


def _sources(top: str, even_installed: bool) -> Iterator[Path]:
    if not (spec := find_spec(top)):
        return
    for place in map(Path, spec.submodule_search_locations or [spec.origin or ""]):
        if even_installed or not {"site-packages", "dist-packages"}.intersection(place.parts):
            yield from islice(place.rglob("*.py"), _MOST_FILES + 1) if place.is_dir() else [place]
