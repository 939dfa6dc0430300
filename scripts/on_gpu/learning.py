"""A whole `rl train` on the embedded server, in which a tiny model has to learn to repeat a letter."""

import json
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from contracts.store.folder import RunFolder
from testkit.runs import command, rl_lines, write_config
from testkit.tiny_model import build_tiny_model, half_sure_echo

STEPS = 40
LEAST_GAIN = 0.2


def check(scratch: Path, device: str) -> None:
    envs = [{"id": "testkit.envs.echo", "name": "plain", "args": {"train": 400}}]
    if find_spec("verifiers"):
        envs.append({"id": "testkit.envs.letters", "name": "verifiers", "args": {"log": str(scratch / "scored")}})
    evaluation = {"interval": STEPS, "num_examples": 16, "rollouts_per_example": 8}
    # A rehearsal rounds as a GPU does.
    settings = {"cpu_threads": None} if device == "cuda" else {"dtype": "bfloat16"}
    config = write_config(
        scratch,
        build_tiny_model(scratch / "model", lesson=half_sure_echo, lesson_steps=100),
        max_steps=STEPS,
        orchestrator={"batch_size": 64, "rollouts_per_example": 8, "max_staleness": 2, "env": envs, "eval": evaluation},
        inference={"backend": "embedded", **settings},
        trainer=settings,
    )
    output = _shown_output(command("rl", "train", config))
    folder = RunFolder(scratch / "run")
    first, *_, last = rows = rl_lines("metrics", folder.path)
    result = {
        "name": "train",
        "before": first["eval"],
        "after": last["eval"],
        "logprob_gap_max": max(row.get("logprob_gap_max") or 0 for row in rows),
        "published_dtype": folder.weights.manifest(STEPS).dtype,
    }
    print(json.dumps(result))
    if device == "cuda" and (result["published_dtype"] != "bfloat16" or output.count(" on GPU ") < 2):
        sys.exit("the trainer or the server was not on a GPU.")
    if any(reward < first["eval"][env] + LEAST_GAIN for env, reward in last["eval"].items()):
        sys.exit(f"the held-out reward rose by less than {LEAST_GAIN}.")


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
