"""A real orchestrator with an open port, beside a trainer that only sleeps."""

import json
from contextlib import ExitStack, contextmanager, suppress
from itertools import count

import httpx

from contracts.config import load_config
from inflight_common.host.network import free_port
from testkit.joining import Member
from testkit.runs import Part, merged, write_config
from testkit.sleeping_trainer import sleeping_trainer


class OpenRun:
    def __init__(self, scratch, stack, call_s, train_s, weight_bytes, changes):
        self.scratch, self.stack, self.port, self._homes = scratch, stack, free_port(), count()
        self.url = f"http://127.0.0.1:{self.port}"
        (model := scratch / "model").mkdir()
        (model / "config.json").write_text("{}")
        (scratch / "durations.json").write_text(json.dumps([[call_s]] * 100_000))
        env = {"id": "testkit.envs.timed", "args": {"path": str(scratch / "durations.json")}}
        settings = {
            "max_steps": 100_000,
            "orchestrator": {"listen": f"127.0.0.1:{self.port}", "env": [env]},
            "inference": {"joined_only": True},
            "keep": {"weights": 50},
        }
        self.config_file = write_config(scratch, model, **merged(settings, changes))
        self.folder = stack.enter_context(sleeping_trainer(self.config_file, train_s, weight_bytes=weight_bytes))
        self.key = self.folder.key(load_config(self.config_file))
        self.start()

    def start(self, *overrides):
        self.orchestrator = self.stack.enter_context(Part("orchestrator", self.config_file, *overrides))

    def join(self, kind, *arguments, url=None, key=None, **options):
        home = self.scratch / f"{kind}-{next(self._homes)}"
        return self.stack.enter_context(Member(kind, url or self.url, key or self.key, home, *arguments, **options))

    def until_said(self, text, times=1):
        self.orchestrator.until(lambda: self.orchestrator.output.count(text) >= times)

    def go_on(self, steps):
        goal = self.folder.weights.newest() + steps
        self.orchestrator.until(lambda: self.folder.weights.newest() >= goal)


def state_of(sleeper, **changes):
    """Empty while it is not there."""
    with suppress(httpx.TransportError):
        return httpx.post(f"http://127.0.0.1:{sleeper.port}/state", json=changes, trust_env=False).json()
    return {}


@contextmanager
def open_run(scratch, call_s=0.02, train_s=0.02, weight_bytes=0, **changes):
    with ExitStack() as stack:
        yield OpenRun(scratch, stack, call_s, train_s, weight_bytes, changes)
