"""`rl plan FILE|RUN`."""

import argparse
from pathlib import Path
from typing import Any

from inflight_common.errors import ConfigError
from inflight_rl.commands.arguments import command_parser
from orchestrator.scheduling.policies import policy_names

_KEYS = ("max_staleness", "max_inflight_rollouts", "policy")


def main(argv: list[str]) -> None:
    arguments = _parser().parse_args(argv)
    if arguments.seed < 0 or (arguments.steps is not None and arguments.steps < 1):
        raise ConfigError("--steps must be at least 1, and --seed at least 0.")
    keys = {key: value for key in _KEYS if (value := getattr(arguments, key)) is not None}

    from inflight_rl.data.output import print_json
    from inflight_rl.plan.output import plan_lines, plan_row
    from inflight_rl.plan.sources import scenarios

    for scenario, measured in scenarios(arguments.source, arguments.only, arguments.steps, arguments.seed, keys):
        if arguments.json:
            print_json(plan_row(scenario, measured, arguments.compare))
        else:
            for line in plan_lines(scenario, measured):
                print(line, flush=True)


def _parser() -> argparse.ArgumentParser:
    parser = command_parser("plan", "Simulate the scheduler on a file of workloads, or on the durations in a run.")
    parser.add_argument("source", metavar="FILE|RUN", type=Path, help="like configs/workloads.toml, or an output_dir")
    parser.add_argument("--json", action="store_true", help="print one JSON line for each workload")
    parser.add_argument("--compare", action="store_true", help="with --json: add each policy, and a recommendation")
    parser.add_argument("--only", metavar="NAME", help="one workload of the file")
    parser.add_argument("--steps", type=int, metavar="N", help="steps to simulate")
    parser.add_argument("--seed", type=int, default=0, metavar="N")
    for key in _KEYS:
        kind: dict[str, Any] = {"choices": policy_names()} if key == "policy" else {"type": int, "metavar": "N"}
        parser.add_argument(f"--{key}", help="instead of the source's", **kind)
        # The spellings that `rl train` takes.
        for alias in {f"--orchestrator.{key}", f"--{key.replace('_', '-')}"} - {f"--{key}"}:
            parser.add_argument(alias, dest=key, help=argparse.SUPPRESS, **kind)
    return parser
