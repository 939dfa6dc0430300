"""`rl examples CONFIG`: each training example, as its environment reads it."""

import argparse
import os
import sys

import msgspec

from contracts.config import parse_config_arguments
from contracts.errors import ConfigError
from orchestrator.envs import discovery
from orchestrator.preflight import check_environments


def main(argv: list[str]) -> int:
    about = "Print a JSON line for each training example: env, example_id, prompt and answer."
    config, _ = parse_config_arguments(argparse.ArgumentParser(prog="rl examples", description=about), argv)
    check_environments(config)
    # Whatever an environment prints goes to stderr, so that stdout stays JSON.
    with os.fdopen(os.dup(sys.stdout.fileno()), "wb") as output:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        for env in config.orchestrator.env:
            try:
                examples = discovery.load(env.id, env.args).examples(held_out=False)
            except Exception as error:
                raise ConfigError(f'the environment "{env.label}" did not load: {discovery.explain(error)}') from None
            for position in range(len(examples)):
                example = examples[position]
                row = {"env": env.label, "example_id": example.get("example_id", position)}
                row |= {"prompt": example.get("prompt"), "answer": example.get("answer")}
                output.write(msgspec.json.encode(row, enc_hook=repr) + b"\n")
    return 0
