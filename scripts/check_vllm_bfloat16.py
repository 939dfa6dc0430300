"""A run as on GPUs, on vLLM's CPU build: `uv run scripts/check_vllm_bfloat16.py GSM8K.jsonl [--dead-sync]`.

SmolLM2-135M trains in bfloat16 at a rate of 1e-6, on GSM8K and a verifiers environment with a tool. It fails unless the
server's log-probabilities are the trainer's within rounding. With --dead-sync, vLLM's reloads do nothing, and it fails
unless the run stops within 3 steps and says why.
"""

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from inflight_common.errors import RunError
from inflight_common.runtime.process import run_main
from testkit.runs import command, rl_lines, write_config
from testkit.servers import cpu_vllm

_STEPS = 10
_STEPS_TO_NOTICE = 3
_ROUNDING = 0.1  # mean nats a token, which the trainer allows between two of its own passes in bfloat16
_IDLE_WORKER = """
from vllm.v1.worker.cpu_worker import CPUWorker
class Worker(CPUWorker):
    def reload_weights(self, *args, **kwargs):
        pass
"""


def train(folder: Path, model: str, gsm8k: Path, dead_sync: bool) -> subprocess.CompletedProcess[str]:
    (folder / "idle.py").write_text(_IDLE_WORKER)
    vllm = {"python": cpu_vllm(), "args": ["--worker-cls=idle.Worker"] if dead_sync else []}
    envs = [
        {"id": "qa", "name": "gsm8k", "args": {"path": str(gsm8k.absolute()), "grader": "number"}},
        {"id": "testkit.envs.calculator", "name": "calculator", "sampling": {"max_tokens": 60}},
    ]
    sizes = {"batch_size": 2, "rollouts_per_example": 2, "max_staleness": 0}  # the environments take turns
    config = write_config(
        folder,
        model,
        max_steps=_STEPS,
        model={"max_seq_len": 1024, "chat_template": "smollm2-tools"},
        orchestrator={**sizes, "sampling": {"max_tokens": 200}, "env": envs},
        inference={"backend": "vllm", "dtype": "bfloat16", "kv_cache_gib": 0.25, "vllm": vllm},
        # So small a model solves almost nothing, and a group of equal rewards would not reach the trainer's model.
        trainer={"dtype": "bfloat16", "lr": 1e-6, "cpu_threads": 2, "algorithm": {"length_penalty": 1e-3}},
        checkpoint={"interval": _STEPS // 2},
    )
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return subprocess.run(
        command("rl", "train", config), env={**os.environ, "PYTHONPATH": path}, stderr=subprocess.PIPE, text=True
    )


def describe(rows: list[dict[str, Any]], rollouts: list[dict[str, Any]]) -> None:
    for row in rows:
        print({key: row.get(key) for key in ("step", "logprob_gap", "logprob_gap_max", "probe_gap", "grad_norm")})
    for env in sorted({rollout["env"] for rollout in rollouts}):
        own = [rollout for rollout in rollouts if rollout["env"] == env]
        lengths = [len(call["completion_ids"]) for rollout in own for call in rollout["calls"]]
        trained = sum(bool(rollout["advantage"]) for rollout in own)
        tool_calls = sum(len(message.get("tool_calls") or []) for rollout in own for message in rollout["messages"])
        print(
            f"{env}: {len(own)} rollouts, {trained} with an advantage, {tool_calls} tool calls, "
            f"{sum(lengths)} sampled tokens, at most {max(lengths)} in a reply"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dead-sync", action="store_true")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="an existing folder to leave the run in")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, started = (arguments.keep or Path(scratch)).absolute(), time.monotonic()
        result = train(folder, arguments.model, arguments.gsm8k, arguments.dead_sync)
        print(f"{result.stderr}\nexit code {result.returncode} after {time.monotonic() - started:.0f} s")
        rows = [row for row in rl_lines("metrics", folder / "run") if "loss" in row]
        describe(rows, rl_lines("rollouts", folder / "run", "--tokens"))
    gaps = [row["logprob_gap"] for row in rows if row["logprob_gap"] is not None]
    if arguments.dead_sync:
        if not result.returncode or len(rows) > _STEPS_TO_NOTICE or "weight sync is dead" not in result.stderr:
            raise RunError(f"the dead sync should have stopped the run within {_STEPS_TO_NOTICE} steps.")
    elif result.returncode or len(rows) < _STEPS or not gaps or max(gaps) > _ROUNDING:
        raise RunError(f"the run should have made {_STEPS} steps, each with a mean gap below {_ROUNDING}.")


if __name__ == "__main__":
    run_main("check_vllm_bfloat16", main)
