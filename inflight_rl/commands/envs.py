"""`rl envs`: the installed environments. None of their code runs, so a broken one can't spoil the list."""

import argparse
import ast
import json
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from orchestrator.protocol import env_ids
from orchestrator.scheduling.reporting.progress import say


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="rl envs", description="List the installed environments.")
    parser.add_argument("--json", action="store_true", help="print a JSON line for each: id, package, loader, summary")
    arguments = parser.parse_args(argv)
    rows = [
        {
            "id": name,
            "package": entry.dist.name if entry.dist else "inflight-rl",
            "loader": entry.value,
            "summary": _summary(entry.module),
        }
        for name, entry in sorted(env_ids.installed().items())
    ]
    id_width, package_width = (max(len(row[key]) for row in rows) for key in ("id", "package"))
    for row in rows:
        line = f"{row['id']:<{id_width}}  {row['package']:<{package_width}}  {row['summary']}".rstrip()
        say(json.dumps(row) if arguments.json else line)
    return 0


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
