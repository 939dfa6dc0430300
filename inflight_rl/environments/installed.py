"""The installed environments. None of their code runs, so a broken one can't spoil the list."""

import ast
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from orchestrator.protocol import env_ids


def installed_environments() -> list[dict[str, str]]:
    return [
        {
            "id": name,
            "package": entry.dist.name if entry.dist else "inflight-rl",
            "loader": entry.value,
            "summary": _summary(entry.module),
        }
        for name, entry in sorted(env_ids.installed().items())
    ]


def _summary(module: str) -> str:
    """The first line of the module's docstring."""
    top, *inner = module.split(".")
    spec = find_spec(top)
    for name in inner:  # `find_spec` would import the packages on the way
        spec = spec and PathFinder.find_spec(name, list(spec.submodule_search_locations or []))
    if not (spec and spec.origin):
        return f"(its module {module} is missing: install it again)"
    try:
        return (ast.get_docstring(ast.parse(Path(spec.origin).read_bytes())) or "").partition("\n")[0]
    except (OSError, SyntaxError, ValueError) as error:
        return f"(its source can't be read: {error})"
