"""A row for each rollout of a run's batches."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from loguru import logger

from contracts.records import Body, EncodedGroup, unpack_floats, unpack_ids
from contracts.store.folder import RunFolder
from inflight_common.errors import ConfigError, DamagedFileError


def choose_steps(folder: RunFolder, wanted: range | None) -> list[int]:
    held = folder.batches.steps()
    steps = [step for step in held if wanted is None or step in wanted]
    if wanted and not steps:
        which = f"step {wanted[0]}" if wanted[0] == wanted[-1] else "those steps"
        choice = f"Choose from {held[0]} to {held[-1]}" if held else "It has none yet"
        raise ConfigError(f"{folder.path} has no batch for {which}. {choice}.")
    return steps


def rollout_rows(
    folder: RunFolder, steps: Sequence[int] | None = None, *, tokens: bool = False
) -> Iterator[dict[str, Any]]:
    """The lines of `rl rollouts`, by default for every sealed step."""
    for step, encoded in stored_groups(folder, folder.batches.steps() if steps is None else steps):
        yield from _rows(step, encoded, tokens)


def stored_groups(folder: RunFolder, steps: Sequence[int]) -> Iterator[tuple[int, EncodedGroup]]:
    """Each with its step. One step is in memory at a time."""
    for step in steps:
        try:
            groups = list(folder.batches.read_step(step))
        except (DamagedFileError, FileNotFoundError):
            if folder.batches.is_sealed(step):
                raise
            logger.warning("step {} was pruned before it could be read, and is left out", step)
            continue
        for encoded in groups:
            yield step, encoded


def _rows(step: int, encoded: EncodedGroup, tokens: bool) -> Iterator[dict[str, Any]]:
    group, body = encoded.group, encoded.decode_body()
    prompts = body.prompts() if tokens else []
    for index, rollout in enumerate(group.rollouts):
        summary = msgspec.structs.asdict(rollout)
        summary["num_calls"] = summary.pop("calls")
        summary["episode"] = index if rollout.episode is None else rollout.episode
        row = {
            "step": step,
            "env": group.env,
            "example_id": group.example_id,
            "group_id": group.group_id,
            "rollout_id": f"{group.group_id}-{index}",
            **summary,
            "messages": body.messages(index),
        }
        if tokens:
            row["calls"] = _calls(body, prompts, index)
        yield row


def _calls(body: Body, prompts: list[bytes], rollout: int) -> list[dict[str, Any]]:
    return [
        {
            "prompt_ids": unpack_ids(prompt),
            "completion_ids": unpack_ids(call.completion_ids),
            "logprobs": unpack_floats(call.logprobs),
            "kept_ids": call.candidates.id_lists() if call.candidates and call.candidates.exhaustive else None,
            "version": call.version,
            "end_version": call.end_version,
            "temperature": call.temperature,
            "finish_reason": call.finish_reason,
        }
        for call, prompt in zip(body.calls, prompts, strict=True)
        if call.rollout == rollout
    ]
