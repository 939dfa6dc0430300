"""One evaluation: a group on each held-out example of each environment."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from contracts.config.orchestrator import EvalConfig
from contracts.records import EncodedGroup
from contracts.runtime.doing import doing
from contracts.store import checked_json
from orchestrator.evaluation.statistics import summarise
from orchestrator.wakeup import Wakeup
from orchestrator.workers.messages import Loaded


@dataclass
class _Results:
    groups: dict[int, EncodedGroup] = field(default_factory=dict)  # by the example's position
    failures: dict[int, str] = field(default_factory=dict)


class Evaluation:
    def __init__(self, version: int, config: EvalConfig, envs: dict[str, Loaded]) -> None:
        self.version = version
        self.config = config
        self.envs = envs
        self.started = time.monotonic()
        self._results = {name: _Results() for name in envs}
        self._total = self._open = sum(loaded.eval_examples for loaded in envs.values())
        self._wakeup = Wakeup()
        self._show_progress()

    def note(self, env: str, example: int, outcome: EncodedGroup | str) -> None:
        """An example's scored group, or why it has none."""
        if isinstance(outcome, str):
            self._results[env].failures[example] = outcome
        else:
            self._results[env].groups[example] = outcome
        self._open -= 1
        self._show_progress()
        self._wakeup.notify()

    async def wait(self) -> None:
        """Needs no deadline of its own: every rollout and every scoring has one, and retries are counted."""
        await self._wakeup.until(lambda: not self._open)

    def figures(self) -> dict[str, dict[str, Any]]:
        return {
            name: {
                **summarise([g.group for g in results.groups.values()], len(results.failures), self.config.pass_reward),
                "training_rows": self.envs[name].eval_on_training_rows,
            }
            for name, results in self._results.items()
        }

    def transcript_lines(self) -> Iterator[bytes]:
        """JSON lines: one for each rollout, and one for each example that failed."""
        for name, results in self._results.items():
            head = {"step": self.version, "env": name}
            for _, encoded in sorted(results.groups.items()):
                for rollout, messages in zip(encoded.group.rollouts, encoded.decode_body().transcripts, strict=True):
                    kept = ("reward", "components", "start_version", "end_version", "completion_tokens", "truncated")
                    example = {"example_id": encoded.group.example_id, "answer": encoded.group.answer}
                    row = {**head, **example, **{key: getattr(rollout, key) for key in kept}}
                    yield checked_json.line({**row, "messages": msgspec.Raw(messages)})
            for _, failure in sorted(results.failures.items()):
                yield checked_json.line({**head, "failure": failure})

    def _show_progress(self) -> None:
        doing(f"evaluating step {self.version}" if self._open else "", self._total - self._open, self._total)
