"""Train against real vLLM on the CPU, and check what it served: `uv run scripts/train_on_vllm.py [--key value ...]`.

It runs the quickstart, with any overrides given, and fails unless held-out reward rises by 0.2, the recorded
log-probabilities are those of the published weights, and some update landed between two tokens of one call.
"""

import subprocess
import sys
import tempfile
import time
from statistics import fmean

from contracts.config import load_config
from inflight_common.errors import RunError
from inflight_common.host.network import free_port
from inflight_common.runtime.process import run_main
from testkit import ROOT
from testkit.runs import command, rl_lines
from testkit.served import TOLERANCE, check_calls, vllm_overrides

_RISE = 0.2
_STEPS = 20  # every step's weights are kept for the check, at 0.5 GB each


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
