"""Train against real vLLM on the CPU, and check what it served: `uv run scripts/train_on_vllm.py [--key value ...]`.

It runs the quickstart, with any overrides given, and fails unless held-out reward rises by 0.2, the recorded
log-probabilities are those of the published weights, and some update landed between two tokens of one call.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby, islice
from pathlib import Path
from statistics import fmean
from typing import Any

from contracts.config import load_config
from contracts.store.folder import RunFolder
from inflight_common.errors import RunError
from inflight_common.runtime.process import run_main
from testkit.reference import Reference
from testkit.runs import command, rl_lines
from testkit.servers import ROOT, cpu_vllm, free_port

TOLERANCE = 1e-3
_RISE = 0.2
_STEPS = 20  # every step's weights are kept for the check, at 0.5 GB each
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


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        quickstart = ROOT / "configs" / "quickstart.toml"
        ours = [f"--output_dir={scratch}", f"--max_steps={_STEPS}", f"--inference.port={free_port()}"]
        ours += ["--orchestrator.eval.interval=null", f"--checkpoint.interval={_STEPS}"]
        overrides = [*ours, *vllm_overrides(), *sys.argv[1:]]
        config = load_config(quickstart, overrides)
        started = time.monotonic()
        if code := subprocess.run(command("rl", "train", quickstart, *overrides), check=False).returncode:
            raise RunError(f"rl train exited with code {code}.")
        print(f"trained in {time.monotonic() - started:.0f} s", flush=True)
        rewards = [fmean(row["eval"].values()) for row in rl_lines("metrics", config.output_dir) if "eval" in row]
        found = check_calls(config.output_dir, config.model.name)

    print(f"held-out reward: {rewards[0]:.3f} before, {rewards[-1]:.3f} after")
    print(f"{found.spanning} of {found.calls} calls spanned an update; {found.switched} were seen to switch weights")
    print(f"largest gap in {len(found.gaps)} calls to their own version's weights: {max(found.gaps):.1e}")
    print(f"largest gap to the weights of the version before: {max(found.stale_gaps, default=0):.1e}")
    if rewards[-1] - rewards[0] < _RISE:
        raise RunError(f"held-out reward rose by less than {_RISE}.")
    if not max(found.gaps) < TOLERANCE < max(found.stale_gaps, default=0):
        raise RunError(f"only the published weights should give the served log-probabilities, within {TOLERANCE}.")
    if not found.switched:
        raise RunError("no update was seen to land in the middle of a call.")


if __name__ == "__main__":
    run_main("train_on_vllm", main)
