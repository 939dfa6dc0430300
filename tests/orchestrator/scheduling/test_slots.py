"""The slot belongs to the rollout. The slow parts here wait for a file, so nothing depends on timing."""

import pytest

from testkit.runs import Part, trained_groups
from testkit.sleeping_server import sleeping_servers
from testkit.sleeping_trainer import sleeping_trainer

ENV = """
import asyncio, pathlib
from testkit.envs.echo import Echo

class load_environment(Echo):
    started = running = most = 0

    async def held(self):
        while not pathlib.Path("go").exists():
            await asyncio.sleep(0.01)

    async def rollout(self, example, policy):
        self.started += 1
        self.running += 1
        self.most = max(self.most, self.running)
        if self.started == 1 and {slow} == "rollout":
            await self.held()
        episode = await super().rollout(example, policy)
        self.running -= 1
        with open("ended", "a") as file:
            print(self.most, file=file)
        return episode

    def needs_group(self, example):
        return True

    async def score(self, example, episodes):
        if {slow} == "scoring":
            await self.held()
        return await super().score(example, episodes)
"""


@pytest.mark.parametrize(("slow", "others"), [("rollout", 15), ("scoring", 16)])
def test_all_other_rollouts_pass_through_two_slots_meanwhile(config_for, tmp_path, monkeypatch, slow, others):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gated.py").write_text(ENV.format(slow=repr(slow)))
    (ended := tmp_path / "ended").touch()
    with sleeping_servers(sleep_s=0.01) as servers:
        config = config_for(servers, max_steps=1, orchestrator={"max_inflight_rollouts": 2, "env": [{"id": "gated"}]})
        with sleeping_trainer(config) as folder, Part("orchestrator", config) as orchestrator:
            orchestrator.until(lambda: len(ended.read_text().split()) == others)
            assert not folder.batches.is_sealed(1)  # the step waits for the slow one, and drops nothing
            (tmp_path / "go").touch()
            orchestrator.finish()
    assert ended.read_text().split()[-1] == "2"
    assert [len(group.rollouts) for group in trained_groups(folder)[1]] == [4] * 4
