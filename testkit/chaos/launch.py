"""One start of `rl train`, and all its processes."""

import os
import subprocess
import time
import uuid
from contextlib import suppress

import psutil

from inflight_common.runtime import reaper
from testkit.processes import ending_with_us
from testkit.runs import command

_MARK = "TEST_LAUNCH"
_ROLES = {"orchestrator.worker": "env"}


class Launch:
    """Its processes are known by a mark in their environment, whoever their parent is."""

    def __init__(self, config_file, *overrides, variables=None, **options):
        self._mark = uuid.uuid4().hex
        self._output = config_file.with_name(f"output-{time.time_ns()}.txt")
        with self._output.open("w") as file:
            self.process = subprocess.Popen(
                command("rl", "train", config_file, *overrides),
                stdout=file,
                stderr=file,
                env={**os.environ, **(variables or {}), _MARK: self._mark},
                start_new_session=True,
                **{"preexec_fn": ending_with_us(), **options},
            )

    @property
    def output(self):
        return self._output.read_text()

    @property
    def last_line(self):
        return self.output.rstrip().rpartition("\n")[2]

    def processes(self):
        everyone = psutil.process_iter(["environ"], ad_value={})
        return [each for each in everyone if (each.info["environ"] or {}).get(_MARK) == self._mark]

    def by_role(self):
        """From the process tree, so that those which are not yet listed in the run folder are found too."""
        found = {}
        with suppress(psutil.Error):
            found["supervisor"] = [supervisor := psutil.Process(self.process.pid)]
            # Forks leave the tree, and go on, if the reaper of their preloader is killed.
            family = {*supervisor.children(recursive=True), *self.processes()} - {supervisor}
            for process in sorted(family, key=lambda each: each.pid):
                with suppress(psutil.Error, ValueError, AttributeError):
                    role = _role(process)
                    role = "rank" if role == "trainer" and process.parent().cmdline() == process.cmdline() else role
                    found.setdefault(role, []).append(process)
        return found

    def kill(self):
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.kill()
        self.process.wait()


def _role(process):
    words = process.cmdline()
    if reaper.__file__ in words:
        return "reaper"
    module = words[words.index("-m") + 1]
    return _ROLES.get(module, module)
