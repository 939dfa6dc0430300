"""What `rl fit` predicts, beside the peak of a real trainer on replies of the greatest length."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from contracts.store.batches import Seal
from contracts.store.folder import RunFolder
from scripts.benchmarks.gpu_model import random_model
from scripts.benchmarks.trainer import Workload, encode
from testkit.runs import command, rl_lines, write_config

STEPS = 3  # the first compiles, and the later ones run beside a publication
TOLERANCE = 0.1
CASES = {"all weights": {}, "lora": {"lora": {}}}


def measure(scratch: Path, model: str, device: str, name: str) -> float:
    """Measured over predicted."""
    length = 4096 if device == "cuda" else 64
    # The batches are random, so their log-probabilities are nobody's.
    trainer = {"lr": 1e-6, "micro_batch_tokens": 2 * length, "max_logprob_gap": 1e9, "cpu_threads": None}
    config = write_config(
        scratch,
        model,
        max_steps=STEPS,
        model={"max_seq_len": length},
        orchestrator={"sampling": {"max_tokens": length - 16}},
        trainer=trainer | CASES[name],
    )
    (predicted,) = rl_lines("fit", config, "--json")
    if not predicted["traced"]:
        sys.exit("rl fit could not trace the step. Run it on one of the configs to see why.")
    folder = RunFolder(scratch / "run")
    groups = list(map(encode, Workload(name, 0, groups=8, rollouts=1, prompt=16, sampled=length - 16).draw()))
    for step in range(1, STEPS + 1):
        folder.batches.write_chunk(step, 0, groups)
        folder.batches.write_seal(Seal(step=step, chunks=1, groups=len(groups)))
    if code := subprocess.call(command("trainer", config)):
        sys.exit(f"the trainer exited with code {code}.")
    last = folder.metrics.merged()[-1]
    measured = last["peak_memory_bytes"] / 2**30
    figures = {"predicted_gib": predicted["trainer_peak_gib"], "measured_gib": round(measured, 2)}
    print(json.dumps({"name": f"fit: {name}", **figures, "mfu": last["mfu"], "publish_s": last["publish_s"]}))
    return measured / predicted["trainer_peak_gib"]


def check(device: str, names: list[str]) -> None:
    ratios = []
    with random_model(device) as model:
        for name in names:
            with tempfile.TemporaryDirectory() as scratch:
                ratios.append(measure(Path(scratch), model, device, name))
    if device == "cpu":
        print("On the CPU the measured figure is the whole process's, so the two are not compared.")
    elif any(abs(ratio - 1) > TOLERANCE for ratio in ratios):
        sys.exit(f"rl fit is off by more than {TOLERANCE:.0%}.")


if __name__ == "__main__":
    check(sys.argv[1], sys.argv[2:] or list(CASES))
