"""Checks the log-probabilities that a run recorded against the weights that it published."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from contracts.store.folder import RunFolder
from testkit.reference import Reference
from testkit.runs import rl_lines
from testkit.servers import cpu_vllm

TOLERANCE = 1e-3
_CHECKED_PER_VERSION = 3

Call = dict[str, Any]


@dataclass
class Findings:
    calls: int
    spanning: int  # calls during which an update was under way
    switched: int = 0  # of those checked, how many began on one version and ended on the next
    gaps: list[float] = field(default_factory=list)  # of each checked call to its version
    stale_gaps: list[float] = field(default_factory=list)  # to the version before, which a dead sync would serve
    tool_gaps: list[float] = field(default_factory=list)  # as `gaps`, of the calls that ended in a tool call


def vllm_overrides() -> list[str]:
    return ["--inference.backend=vllm", f"--inference.vllm.python={cpu_vllm()}", "--keep.weights=all"]


def check_calls(run: Path, base_model: str) -> Findings:
    """Recompute a few calls of every version from `weights/step_N`."""

    @lru_cache(maxsize=3)
    def weights(version: int) -> Reference:
        return Reference(RunFolder(run).weights.folder(version) if version else base_model)

    rollouts = rl_lines("rollouts", run, "--tokens")
    calls = [call for rollout in rollouts for call in rollout["calls"]]
    findings = Findings(len(calls), sum(call["version"] < call["end_version"] for call in calls))
    # A group's calls share a prompt, so many are alike. The longest have the most room for a switch.
    unique = {(*_versions(call), *call["prompt_ids"], *call["completion_ids"]): call for call in calls}.values()
    ordered = sorted(unique, key=lambda call: (_versions(call), -len(call["completion_ids"])))
    for (version, end_version), alike in groupby(ordered, _versions):
        for call in islice(alike, _CHECKED_PER_VERSION):
            if end_version == version:
                findings.gaps.append(max(_gaps(call, weights(version))))
                findings.stale_gaps += [max(_gaps(call, weights(version - 1)))] if version else []
            else:
                findings.switched += _switched(call, weights(version), weights(end_version))
    for rollout in rollouts:
        replies = [message for message in rollout["messages"] if message["role"] == "assistant"]
        for reply, call in zip(replies, rollout["calls"], strict=False):
            if reply.get("tool_calls") and call["version"] == call["end_version"]:
                findings.tool_gaps.append(max(_gaps(call, weights(call["version"]))))
    return findings


def _versions(call: Call) -> tuple[int, int]:
    return call["version"], call["end_version"]


def _gaps(call: Call, weights: Reference) -> list[float]:
    return _distances(
        call["logprobs"], weights.logprobs(call["prompt_ids"], call["completion_ids"], call["temperature"])
    )


def _distances(first: Sequence[float], second: Sequence[float]) -> list[float]:
    return [abs(a - b) for a, b in zip(first, second, strict=True)]


def _switched(call: Call, old: Reference, new: Reference) -> bool:
    """Whether the call's first tokens are the old weights', and the others the new weights' on the old KV cache."""
    at = next((at for at, gap in enumerate(_gaps(call, old)) if gap > TOLERANCE), 0)
    if at == 0:
        return False
    before, after = call["prompt_ids"] + call["completion_ids"][:at], call["completion_ids"][at:]
    expected = new.logprobs_on_cache_of(old, before, after, call["temperature"])
    return max(_distances(call["logprobs"][at:], expected)) < TOLERANCE
