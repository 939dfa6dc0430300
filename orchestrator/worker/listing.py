"""Prints an environment's training examples as JSON lines. A process of its own, like any that runs users' code."""

import os
import sys
from typing import Any

import msgspec

from inflight_common.errors import ConfigError
from inflight_common.runtime.process import run_main
from orchestrator.worker.envs import discovery


def main() -> None:
    label, env_id, args, evaluated = msgspec.msgpack.decode(
        sys.stdin.buffer.read(), type=tuple[str, str, dict[str, Any], bool]
    )
    # Whatever an environment prints goes to stderr, so that stdout stays JSON.
    with os.fdopen(os.dup(sys.stdout.fileno()), "wb") as output:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        try:
            examples = discovery.load(env_id, args, evaluated).examples(held_out=False)
        except Exception as error:
            raise ConfigError(f'the environment "{label}" did not load: {discovery.explain(error)}') from None
        for position in range(len(examples)):
            example = examples[position]
            row = {"env": label, "example_id": example.get("example_id", position)}
            row |= {"prompt": example.get("prompt"), "answer": example.get("answer")}
            output.write(msgspec.json.encode(row, enc_hook=_plain) + b"\n")


def _plain(value: Any) -> Any:
    """A data frame holds NumPy's arrays and numbers."""
    return value.tolist() if hasattr(value, "tolist") else repr(value)


if __name__ == "__main__":
    run_main("rl", main)
