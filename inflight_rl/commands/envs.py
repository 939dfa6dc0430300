"""`rl envs`."""

import json

from inflight_rl.commands.arguments import command_parser
from inflight_rl.environments.installed import installed_environments
from orchestrator.scheduling.reporting.progress import say


def main(argv: list[str]) -> None:
    parser = command_parser("envs", "List the installed environments.")
    parser.add_argument("--json", action="store_true", help="print a JSON line for each: id, package, loader, summary")
    arguments = parser.parse_args(argv)
    rows = installed_environments()
    id_width, package_width = (max(len(row[key]) for row in rows) for key in ("id", "package"))
    for row in rows:
        line = f"{row['id']:<{id_width}}  {row['package']:<{package_width}}  {row['summary']}".rstrip()
        say(json.dumps(row) if arguments.json else line)
