"""Configs for the tiny model, and `rl` as a user runs it."""

import json
import subprocess
import sys
from pathlib import Path

import tomli_w

from inflight_common.host.network import free_port
from inflight_common.runtime.waiting import Wait
from testkit.processes import ending_with_us

SCRIPTS = Path(sys.executable).parent


def merged(base, changes):
    result = dict(base)
    for key, value in changes.items():
        both_tables = isinstance(value, dict) and isinstance(result.get(key), dict)
        result[key] = merged(result[key], value) if both_tables else value
    return {key: value for key, value in result.items() if value is not None}


def write_config(folder, model, /, **changes):
    """`folder/config.toml`, for a run in `folder/run`. Tables in `changes` are merged in, and None removes a key."""
    config = {
        "output_dir": str(Path(folder) / "run"),
        "max_steps": 3,
        "model": {"name": str(model), "max_seq_len": 256},
        "orchestrator": {
            "batch_size": 16,
            "rollouts_per_example": 4,
            "max_staleness": 1,
            "sampling": {"max_tokens": 3},
            "env": [{"id": "testkit.envs.echo"}],
        },
        "inference": {"port": free_port(), "cpu_threads": 1},
        "trainer": {"lr": 1e-3, "cpu_threads": 1},
    }
    path = Path(folder) / "config.toml"
    path.write_text(tomli_w.dumps(merged(config, changes)))
    return path


def command(name, *arguments):
    return [str(SCRIPTS / name), *map(str, arguments)]


def rl(*arguments, check=True, timeout=240, **options):
    result = subprocess.run(command("rl", *arguments), capture_output=True, text=True, timeout=timeout, **options)
    assert not check or result.returncode == 0, f"exit code {result.returncode}\n{result.stdout}\n{result.stderr}"
    return result


def rl_lines(*arguments):
    return [json.loads(line) for line in rl(*arguments).stdout.splitlines()]


class Part:
    """One of the three commands as a process, or with the name "rl", `rl train`."""

    def __init__(self, name, config_path, *overrides):
        self._output = config_path.with_name(f"{name}.out")
        with self._output.open("ab") as output:
            self.process = subprocess.Popen(
                command(name, *([] if name != "rl" else ["train"]), config_path, *overrides),
                stdout=output,
                stderr=subprocess.STDOUT,
                preexec_fn=ending_with_us(),
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    @property
    def output(self):
        return self._output.read_text()

    def until(self, done, deadline_s=180):
        def check():
            ended = self.process.poll() is not None
            reached = done()
            assert reached or not ended, f"it exited with {self.process.returncode}:\n{self.output}"
            return reached

        Wait("the run to get that far", deadline_s, f"See {self._output}.").block_until(check, poll_s=0.005)

    def finish(self, code=0, deadline_s=240):
        assert self.process.wait(deadline_s) == code, self.output
        return self.output


def trained_groups(folder):
    """Each step's groups, by step."""
    return {step: list(folder.batches.summaries(step)) for step in folder.batches.steps()}
