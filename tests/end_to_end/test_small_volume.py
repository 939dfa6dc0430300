"""`rl train`, saving every step onto a volume that is far too small to hold them all, and that then fills up."""

import os
import re
import resource
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from contracts.store import files
from contracts.store.folder import RunFolder
from inflight_common.errors import ExitCode
from inflight_common.runtime.waiting import Wait
from testkit.processes import ending_with_us
from testkit.runs import command, write_config

VOLUME_BYTES = 10 * 2**20  # a step writes about 2 MiB


class Tmpfs:
    """A real volume, in a mount namespace that `holder` keeps alive."""

    def __init__(self, path, holder):
        self.seen = Path(f"/proc/{holder}/root{path}")
        self.prefix = [
            "nsenter",
            f"--target={holder}",
            "--user",
            "--mount",
            "--preserve-credentials",
            f"--wd={Path.cwd()}",
        ]

    def fill(self, process=None):
        with suppress(OSError), (self.seen / "ballast").open("ab", buffering=0) as file:
            while file.write(bytes(2**20)):
                pass

    def free(self):
        (self.seen / "ballast").unlink()


class FileSizeLimit:
    """Where nothing may be mounted: the system refuses to let a file grow to the size of the weights."""

    def __init__(self, path):
        self.seen, self.prefix = path, []

    def fill(self, process=None):
        self.prefix = ["prlimit", f"--fsize={2**18}"]
        with suppress(psutil.NoSuchProcess):
            for each in psutil.Process(process.pid).children(recursive=True) if process else []:
                each.rlimit(resource.RLIMIT_FSIZE, (2**18, 2**18))

    def free(self):
        self.prefix = []


@pytest.fixture
def volume(tmp_path):
    (path := tmp_path / "volume").mkdir()
    script = f'mount -t tmpfs -o size={VOLUME_BYTES} tmpfs "$0" && command -v nsenter && read _'
    holding = ["env", "unshare", "--map-root-user", "--mount", "sh", "-c", script, path]
    with subprocess.Popen(holding, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        yield Tmpfs(path, holder.pid) if holder.stdout.readline() else FileSizeLimit(path)


@contextmanager
def training(volume, config, *overrides):
    with config.with_name("output").open("wb") as output:
        words = [*volume.prefix, *command("rl", "train", config, *overrides)]
        process = subprocess.Popen(
            words, stdout=output, stderr=output, preexec_fn=ending_with_us(), start_new_session=True
        )
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def test_use_is_bounded_a_full_disk_is_named_and_the_run_resumes_once_there_is_room(volume, echo_model, tmp_path):
    settings = {"max_steps": 10**6, "checkpoint": {"interval": 1}, "keep": {"batches": 1}}
    config = write_config(tmp_path, echo_model, output_dir=str(tmp_path / "volume" / "run"), **settings)
    folder, output = RunFolder(volume.seen / "run"), config.with_name("output")

    def assert_stops_for_the_disk(process):
        Wait("the run to stop", 240, "").block_until(lambda: volume.fill(process) or process.poll() is not None)
        said = output.read_text()
        assert process.returncode == ExitCode.DISK_FULL, said
        assert re.search(r"disk .*(is full|is too small).*\[keep\]", said.splitlines()[-1]), said
        assert not re.search("Traceback|restart", said, re.IGNORECASE), said

    with training(volume, config) as process:
        Wait("step 15", 240, "").block_until(lambda: folder.weights.newest() >= 15 or process.poll() is not None)
        assert process.poll() is None, output.read_text()
        assert len(os.listdir(folder.weights.path)) + len(os.listdir(folder.checkpoints)) <= 9  # noqa: PTH208
        assert_stops_for_the_disk(process)
    checkpoints, last = files.numbered(folder.checkpoints), folder.weights.newest() + 3
    assert len(checkpoints) >= 2

    volume.fill()
    with training(volume, config) as process:
        assert_stops_for_the_disk(process)
    assert files.numbered(folder.checkpoints)[-2:] == checkpoints[-2:]

    volume.free()
    with training(volume, config, "--max_steps", last) as process:
        assert process.wait(240) == ExitCode.FINISHED, output.read_text()
    assert f"resuming after step {checkpoints[-1]}," in output.read_text()
    assert [row["step"] for row in folder.metrics.merged()] == list(range(1, last + 1))
    assert files.numbered(folder.checkpoints) == folder.weights.versions() == [last - 1, last]
