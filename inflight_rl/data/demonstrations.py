"""Writes the rollouts that reach a reward as demonstrations, for `rl rollouts`, `rl eval` and the API alike."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from hashlib import blake2b
from numbers import Real
from pathlib import Path
from typing import Any

import msgspec
from loguru import logger

from contracts.config.orchestrator import EvalConfig
from contracts.records import Body, EncodedGroup, Group, Rollout
from contracts.store.folder import RunFolder
from inflight_common.errors import ConfigError, RunError
from inflight_common.text import counted
from inflight_rl.data.conversations import inferred_conversations, recorded_conversations, uses_tools
from inflight_rl.data.messages import as_text
from inflight_rl.data.output import check_writable, json_line, replacing, table_format
from inflight_rl.data.rows import stored_groups

Row = dict[str, Any]
Groups = Callable[[], Iterable[EncodedGroup]]  # they may be read twice

_FLAG = "--demonstrations"
_NESTED = ("messages", "tools", "chat_template_kwargs")  # JSON text in Parquet, since their shapes vary
_NEW_ROLLOUTS = "Make new rollouts with `rl eval --demonstrations`."
_REASONS = {  # how each is said, and the fix if no rollout is left
    "below_reward": ("below the reward", "Lower --min-reward, or use a stronger model."),
    "truncated": ("truncated", "Raise sampling.max_tokens, max_turns or model.max_seq_len."),
    "timed_out": ("timed out", "Raise rollout_timeout_s."),
    "failed": ("failed", "The causes are in the transcripts."),
    "not_chat": ("that continued a text or a prefilled reply", "Only whole replies of policy.chat can be written."),
    "unknown_tools": ("whose tools are unknown, since an earlier release did not record them", _NEW_ROLLOUTS),
    "unknown_turns": ("whose turns are unknown, since an earlier release did not record them", _NEW_ROLLOUTS),
    "duplicate": ("exactly like an earlier one", ""),
}


@dataclass(frozen=True)
class Demonstrations:
    path: Path
    written: int  # rows; a rollout gives one for each of its conversations
    rollouts: int  # all that were looked at
    left_out: dict[str, int]  # rollouts, by reason


def check_request(out: Path, min_reward: float | None) -> None:
    """Before the rollouts are made, which may take hours."""
    table_format(out)
    if min_reward is not None and (not isinstance(min_reward, Real) or math.isnan(min_reward)):
        raise ConfigError(f"the minimum reward is {min_reward!r}. Give a number.")
    check_writable(out, _FLAG)


def write_from_run(folder: RunFolder, steps: Sequence[int], out: Path, min_reward: float | None) -> Demonstrations:
    check_request(out, min_reward)
    if not steps:
        raise ConfigError(f"{folder.path} has no batch yet. Train for a step first.")
    if min_reward is None:
        evaluation = folder.saved_config().orchestrator.eval if folder.starts.current() else None
        min_reward = (evaluation or EvalConfig()).pass_reward

    def sampled() -> Iterator[EncodedGroup]:
        return (encoded for _, encoded in stored_groups(folder, steps) if not encoded.group.demonstration)

    return write_demonstrations(sampled, out, min_reward)


def write_demonstrations(
    groups: Groups, out: Path, min_reward: float, unscored: Mapping[str, int] | None = None
) -> Demonstrations:
    """`unscored` counts the rollouts that are in no group, by reason. If none is written, `out` stays as it was."""
    selection = _Selection(groups, float(min_reward), unscored or {})
    with replacing(out, _FLAG) as staged:
        write = _write_jsonl if table_format(out) == ".jsonl" else _write_parquet
        if not (written := write(selection.rows(), staged)):
            raise RunError(f"no demonstration was written. {selection.why_none()}")
    rollouts, left_out = selection.kept + selection.left_out.total(), selection.describe_left_out()
    logger.info(
        "wrote {} to {}, from {:,} of {}, with a reward of at least {:g}.{}",
        *(counted(written, "demonstration"), out, selection.kept, counted(rollouts, "rollout"), float(min_reward)),
        left_out and f" {left_out}",
    )
    if selection.inferred:
        logger.warning(
            "an earlier release stored {} of them, and did not record tools or chat_template_kwargs. They are written "
            "with none. If their environment had any, that is wrong. {}",
            *(selection.inferred, _NEW_ROLLOUTS),
        )
    return Demonstrations(out, written, rollouts, dict(selection.left_out))


class _Selection:
    """Holds one group at a time, and a digest of each row."""

    def __init__(self, groups: Groups, min_reward: float, unscored: Mapping[str, int]) -> None:
        self.left_out = +Counter(unscored)
        self.kept = self.inferred = 0
        self._groups = groups
        self._min_reward = min_reward
        self._best = -math.inf
        self._seen: set[bytes] = set()
        self._envs_with_tools = cache(partial(_envs_with_unrecorded_tools, groups))

    def rows(self) -> Iterator[Row]:
        for encoded in self._groups():
            group, body = encoded.group, encoded.decode_body()
            for index, rollout in enumerate(group.rollouts):
                found = self._fault(rollout) or self._new_conversations(group, body, index)
                if isinstance(found, str):
                    self.left_out[found] += 1
                    continue
                self.kept += 1
                self.inferred += body.conversations is None
                for each in found:
                    yield {**each, "env": group.env, "example_id": str(group.example_id), "reward": rollout.reward}

    def describe_left_out(self) -> str:
        parts = [f"{self.left_out[reason]:,} {said}" for reason, (said, _) in _REASONS.items() if self.left_out[reason]]
        return f"Left out: {'; '.join(parts)}." if parts else ""

    def why_none(self) -> str:
        if not self.left_out:
            return "There are no rollouts."
        reasons = [reason for reason, _ in self.left_out.most_common()]
        if self._best >= self._min_reward:  # then the fix is for what kept those rollouts out
            reasons = [reason for reason in reasons if reason not in ("below_reward", "timed_out", "failed")]
        best = f"The best reward is {self._best}" if self._best > -math.inf else "No rollout has a score"
        return f"{best}, and {self._min_reward} is asked for. {self.describe_left_out()} {_REASONS[reasons[0]][1]}"

    def _fault(self, rollout: Rollout) -> str | None:
        if rollout.timed_out:  # its reward is a penalty, and not a score
            return "timed_out"
        self._best = max(self._best, rollout.reward)
        if rollout.reward < self._min_reward:
            return "below_reward"
        return "truncated" if rollout.truncated else None

    def _new_conversations(self, group: Group, body: Body, rollout: int) -> list[Row] | str:
        """Or the reason that it has none."""
        if body.conversations is not None:
            if not (found := recorded_conversations(group, body, rollout)):
                return "not_chat"
        elif group.env in self._envs_with_tools():
            return "unknown_tools"
        elif not (found := inferred_conversations(body, rollout)):
            return "unknown_turns"
        new = {digest: each for each in found if (digest := _digest(each)) not in self._seen}
        self._seen.update(new)
        return list(new.values()) or "duplicate"


def _envs_with_unrecorded_tools(groups: Groups) -> set[str]:
    """A rollout that called no tool was still offered them, which only the environment's other rollouts show."""
    envs: set[str] = set()
    for encoded in groups():
        if encoded.group.env not in envs and (body := encoded.decode_body()).conversations is None and uses_tools(body):
            envs.add(encoded.group.env)
    return envs


def _digest(conversation: Row) -> bytes:
    """Without the ids of tool calls, which servers draw at random."""

    def without(key: str, value: object) -> object:
        return {name: inner for name, inner in value.items() if name != key} if isinstance(value, dict) else value

    messages = [
        without("tool_call_id", each | {"tool_calls": [without("id", call) for call in each.get("tool_calls") or []]})
        for each in conversation["messages"]
    ]
    return blake2b(msgspec.json.encode(conversation | {"messages": messages}, order="sorted"), digest_size=16).digest()


def _write_jsonl(rows: Iterable[Row], path: Path) -> int:
    with path.open("wb") as file:
        return sum(bool(file.write(json_line(row))) for row in rows)


def _write_parquet(rows: Iterable[Row], path: Path) -> int:
    import pyarrow as pa

    from inflight_rl.data.tables import write_parquet

    schema = pa.schema({**dict.fromkeys([*_NESTED, "env", "example_id"], pa.string()), "reward": pa.float64()})
    return write_parquet(
        (row | {key: as_text(row[key]) for key in _NESTED if key in row} for row in rows), path, schema
    )
