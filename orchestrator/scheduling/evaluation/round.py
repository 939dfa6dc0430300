"""One evaluation: a group on each held-out example of each environment."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from contracts.config.orchestrator import EvalConfig
from contracts.records import EncodedGroup
from contracts.roles import episodes
from contracts.store import checked_json
from inflight_common.runtime.doing import doing
from inflight_common.runtime.wakeup import Wakeup
from orchestrator.protocol.messages import Loaded
from orchestrator.scheduling.evaluation.statistics import summarise


@dataclass
class _Results:
    groups: dict[int, EncodedGroup] = field(default_factory=dict)  # by the example's position
    failures: dict[int, str] = field(default_factory=dict)
    left_out: dict[int, list[str]] = field(default_factory=dict)  # the causes, for rollouts of scored groups
    timeouts: int = 0
    reruns: int = 0


class EvalRound:
    def __init__(self, version: int, config: EvalConfig, envs: dict[str, Loaded]) -> None:
        self.version = version
        self.config = config
        self.envs = envs
        self.started = time.monotonic()
        self._results = {name: _Results() for name in envs}
        self._total = self._open = sum(loaded.eval_examples for loaded in envs.values())
        self._wakeup = Wakeup()
        self._show_progress()

    def note_scored(self, env: str, example: int, encoded: EncodedGroup, left_out: list[str]) -> None:
        results = self._results[env]
        results.groups[example], results.left_out[example] = encoded, left_out
        results.timeouts += len(left_out) + sum(rollout.timed_out for rollout in episodes(encoded.group.rollouts))
        self._close_one()

    def note_failed(self, env: str, example: int, cause: str, timeouts: int) -> None:
        self._results[env].failures[example] = cause
        self._results[env].timeouts += timeouts
        self._close_one()

    def note_reruns(self, env: str, rollouts: int) -> None:
        self._results[env].reruns += rollouts

    async def wait(self) -> None:
        """Needs no deadline of its own: every rollout and every scoring has one, and retries are counted."""
        await self._wakeup.until(lambda: not self._open)

    def figures(self) -> dict[str, dict[str, Any]]:
        return {
            name: {
                **summarise([g.group for g in results.groups.values()], len(results.failures), self.config),
                "timeouts": results.timeouts,
                "reruns": results.reruns,
                "training_rows": self.envs[name].eval_on_training_rows,
            }
            for name, results in self._results.items()
        }

    def groups(self) -> list[EncodedGroup]:
        return [encoded for results in self._results.values() for _, encoded in sorted(results.groups.items())]

    def unscored(self) -> tuple[int, int]:
        """Of the rollouts that are in none of `groups`: how many timed out, and how many failed."""
        scored = [rollout for encoded in self.groups() for rollout in episodes(encoded.group.rollouts)]
        timeouts = sum(each.timeouts for each in self._results.values()) - sum(each.timed_out for each in scored)
        return timeouts, self._total * self.config.rollouts_per_example - len(scored) - timeouts

    def transcript_lines(self) -> Iterator[bytes]:
        """JSON lines: one for each rollout, scored or timed out, and one for each example that failed."""
        for name, results in self._results.items():
            head = {"step": self.version, "env": name}
            for position, encoded in sorted(results.groups.items()):
                example = {"example_id": encoded.group.example_id, "answer": encoded.group.answer}
                for rollout, messages in zip(encoded.group.rollouts, encoded.decode_body().transcripts, strict=True):
                    kept = ("reward", "components", "start_version", "end_version", "completion_tokens", "truncated")
                    row = {**head, **example, **{key: getattr(rollout, key) for key in kept}}
                    row |= {"role": rollout.role, "episode": rollout.episode} if rollout.role else {}
                    yield checked_json.line({**row, "messages": msgspec.Raw(messages)})
                for cause in results.left_out[position]:
                    yield checked_json.line({**head, **example, "failure": cause})
            for _, failure in sorted(results.failures.items()):
                yield checked_json.line({**head, "failure": failure})

    def _close_one(self) -> None:
        self._open -= 1
        self._show_progress()
        self._wakeup.notify()

    def _show_progress(self) -> None:
        doing(f"evaluating step {self.version}" if self._open else "", self._total - self._open, self._total)
