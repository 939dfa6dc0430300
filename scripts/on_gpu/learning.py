"""The recipe `game`, on the embedded server: a warm-up from random weights, and then RL."""

import json
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from contracts.store.folder import RunFolder
from inflight_common.host.network import free_port
from testkit import ROOT
from testkit.runs import command, rl_lines

RECIPE = ROOT / "configs" / "recipes" / "game.toml"
LEAST_GAP_CLOSED = 0.5  # between the warm-up's held-out reward and 1


def check(scratch: Path, device: str) -> None:
    folder = RunFolder(scratch / "run")
    keys = [f"--output_dir={folder.path}", f"--inference.port={free_port()}", "--inference.backend=embedded"]
    keys.append("--weights.transfer=patches")  # as the GPU configs have it
    if not find_spec("verifiers"):
        keys.append("--orchestrator.env.0.id=testkit.envs.lake")
    if device != "cuda":  # a rehearsal rounds as a GPU does, which is slow on a CPU
        keys += ["--trainer.dtype=bfloat16", "--inference.dtype=bfloat16", "--sft.steps=5", "--max_steps=7"]
    output = _shown_output(command("rl", "train", RECIPE, *keys))
    rows = rl_lines("metrics", folder.path)
    last_warm_up = [row for row in rows if row["phase"] == "sft"][-1]
    (before,), (after,) = last_warm_up["eval"].values(), rows[-1]["eval"].values()
    result = {
        "name": "train",
        "before": before,
        "after": after,
        "logprob_gap_max": max(row.get("logprob_gap_max") or 0 for row in rows),
        "published_dtype": folder.weights.manifest(rows[-1]["step"]).dtype,
    }
    print(json.dumps(result))
    if device == "cuda" and (result["published_dtype"] != "bfloat16" or output.count(" on GPU ") < 2):
        sys.exit("the trainer or the server was not on a GPU.")
    if device == "cuda" and after - before < LEAST_GAP_CLOSED * (1 - before):
        sys.exit(f"RL closed less than {LEAST_GAP_CLOSED:.0%} of the gap from the warm-up to the optimum.")


def _shown_output(words: list[str]) -> str:
    """Each line is printed as it comes, so a run that hangs shows where."""
    output = ""
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        for line in process.stdout:
            print(line, end="")
            output += line
    if process.returncode:
        sys.exit(f"rl train exited with code {process.returncode}.")
    return output


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        check(Path(name), sys.argv[1])
