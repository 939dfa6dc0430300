"""`rl rollouts RUN [--step N] [--tokens]`."""

from collections.abc import Iterator
from typing import Any

import msgspec

from contracts.errors import ConfigError, ExitCode
from contracts.records import Body, EncodedGroup, unpack_floats, unpack_ids
from contracts.store.folder import RunFolder
from inflight_rl.commands.reading import print_json, run_parser


def main(argv: list[str]) -> int:
    parser = run_parser("rollouts", "Print a JSON line for each rollout in a batch.")
    parser.add_argument("--step", metavar="N", type=int, help="only this step; by default, every step")
    parser.add_argument("--tokens", action="store_true", help="add each call's token ids and log-probabilities")
    arguments = parser.parse_args(argv)
    batches = RunFolder.open(arguments.run).batches
    steps = batches.steps()
    if arguments.step is not None:
        if arguments.step not in steps:
            held = f"Choose from {steps[0]} to {steps[-1]}" if steps else "It has none yet"
            raise ConfigError(f"{arguments.run} has no batch for step {arguments.step}. {held}.")
        steps = [arguments.step]
    for step in steps:
        for encoded in batches.read_step(step):
            for line in _lines(step, encoded, arguments.tokens):
                print_json(line)
    return ExitCode.FINISHED


def _lines(step: int, encoded: EncodedGroup, tokens: bool) -> Iterator[dict[str, Any]]:
    group, body = encoded.group, encoded.decode_body()
    prompts = body.prompts() if tokens else []
    for index, rollout in enumerate(group.rollouts):
        summary = msgspec.structs.asdict(rollout)
        summary["num_calls"] = summary.pop("calls")
        line = {
            "step": step,
            "env": group.env,
            "example_id": group.example_id,
            "group_id": group.group_id,
            "rollout_id": f"{group.group_id}-{index}",
            **summary,
            "messages": body.messages(index),
        }
        if tokens:
            line["calls"] = _calls(body, prompts, index)
        yield line


def _calls(body: Body, prompts: list[bytes], rollout: int) -> list[dict[str, Any]]:
    return [
        {
            "prompt_ids": unpack_ids(prompt),
            "completion_ids": unpack_ids(call.completion_ids),
            "logprobs": unpack_floats(call.logprobs),
            "version": call.version,
            "end_version": call.end_version,
            "temperature": call.temperature,
            "finish_reason": call.finish_reason,
        }
        for call, prompt in zip(body.calls, prompts, strict=True)
        if call.rollout == rollout
    ]
