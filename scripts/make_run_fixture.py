"""Makes a small run folder for later releases to open and resume.

    uv run python -m scripts.make_run_fixture tests/fixtures/NAME

Add one when a stored format changes, and leave the earlier ones as they are. The run is real: it trains, is rewound,
trains on and is killed, so that it has steps to replay and scored groups that wait in the journal.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import socket
import sys
import tempfile
from pathlib import Path

from contracts.store.folder import RunFolder
from inflight_common.errors import DamagedFileError
from inflight_common.host.network import free_port
from testkit.runs import Part, rl, rl_lines
from testkit.store.fixtures import waiting_groups
from testkit.store.rehearsal import build_micro_model
from testkit.tiny_model import LETTERS, half_sure_echo

CONFIG = """\
output_dir = "run"
max_steps = 7
model = { name = "model", max_seq_len = 64 }
inference = { cpu_threads = 1 }
trainer = { lr = 1e-3, cpu_threads = 1 }
checkpoint = { interval = 2 }

[orchestrator]
batch_size = 8
rollouts_per_example = 4
max_inflight_rollouts = 16
max_staleness = 1
sampling = { max_tokens = 3 }
eval = { interval = 2, num_examples = 2 }

[[orchestrator.env]]
id = "qa"
name = "quick"
args = { path = "questions.csv", held_out_path = "held_out.csv" }

[[orchestrator.env]]
id = "qa"
name = "slow"
args = { path = "questions.csv", held_out_path = "held_out.csv" }
"""
# These belong to one machine, and no resume needs them.
LEFT_OUT = shutil.ignore_patterns("logs", "processes", "launch", "aside", "key", ".*", "*.out")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("out", type=Path, help="the folder to make")
    out = parser.parse_args().out.absolute()
    if out.exists():
        parser.error(f"{out} exists. Name a new folder: the old fixtures must stay.")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        _write_inputs()
        folder = _train()
        expected = {
            "metrics": rl_lines("metrics", "run"),
            "rollouts": rl_lines("rollouts", "run", "--tokens"),
            "waiting": waiting_groups(folder),
        }
        Path("expected.json").write_text(json.dumps(expected) + "\n")
        shutil.copytree(scratch, out, ignore=LEFT_OUT)
        _check_for_traces(out, [scratch, sys.prefix, f'"{socket.gethostname()}"'])


def _write_inputs() -> None:
    build_micro_model("model", half_sure_echo)
    Path("config.toml").write_text(CONFIG)
    for name, counts in (("questions.csv", (1, 2, 3, 4)), ("held_out.csv", (5,))):
        rows = [f"{letter * count},{letter}\n" for count in counts for letter in LETTERS]
        Path(name).write_text("".join(["question,answer\n", *rows]))


def _train() -> RunFolder:
    folder, port = RunFolder(Path("run")), ("--inference.port", free_port())
    rl("train", "config.toml", *port, "--max_steps", 4)
    rl("rewind", "run", "--step", 2)

    def has_work_pending() -> bool:
        with contextlib.suppress(DamagedFileError):  # the journal moves on as it is read
            return folder.weights.newest() == 5 and bool(waiting_groups(folder))
        return False

    with Part("rl", Path("config.toml"), *port, "--orchestrator.env.1.max_rollouts_per_s", 1) as run:
        run.until(has_work_pending)
        for process in folder.processes.alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGKILL)
    return folder


def _check_for_traces(out: Path, traces: list[str]) -> None:
    contents = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    for path, content in contents.items():
        if found := [trace for trace in traces if trace.encode() in content]:
            sys.exit(f"{path} mentions {found[0]}, which belongs to this machine.")
    print(f"{out} has {len(contents)} files, of {sum(map(len, contents.values())) // 1000} kB.")


if __name__ == "__main__":
    main()
