"""`--help` and `--version` answer at once, because they import nothing slow."""

import json
import os
import re
import subprocess
import sys

from inflight_rl.cli import COMMANDS

SLOW = "torch transformers verifiers datasets huggingface_hub openai plotly pyarrow numpy httpx rich wandb tensorboard"
# Each command runs in a fork, so that the test pays only once for what they share.
ASK_EACH = """
import json, os, runpy, sys
import contracts.config, inflight_common.runtime.process
for sys.argv in json.loads(sys.argv[1]):
    if not os.fork():
        runpy.run_module(sys.argv[0], run_name="__main__")
    assert os.wait()[1] == 0, sys.argv
    os.write(1, bytes(1)), os.write(2, bytes(1))
"""


def test_every_command_answers_without_a_slow_import():
    starts = [
        ["inflight_rl"],
        *(["inflight_rl", name] for name in COMMANDS),
        ["orchestrator"],
        ["trainer"],
        ["inference"],
    ]
    lines = [[*start, flag] for start in starts for flag in ("--help", "--version")]
    done = subprocess.run(
        [sys.executable, "-P", "-c", ASK_EACH, json.dumps(lines)],
        capture_output=True,
        text=True,
        env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"},
    )
    assert done.returncode == 0, done.stderr[-2000:]
    assert "| contracts.config\n" in done.stderr
    slow = {}
    for line, said, imports in zip(lines, done.stdout.split("\0")[:-1], done.stderr.split("\0")[:-1], strict=True):
        name = " ".join(line[:-1]).replace("inflight_rl", "rl")
        assert said.startswith(f"usage: {name} " if line[-1] == "--help" else "inflight-rl "), line
        if found := set(re.findall(r"(?m)\| +(\w+)$", imports)) & set(SLOW.split()):
            slow[name] = found
    assert slow == {}
