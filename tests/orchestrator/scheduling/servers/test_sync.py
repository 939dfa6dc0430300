"""A server is kept in sync through any back end, and any way of moving weights."""

import anyio
import pytest

from contracts.config import Config
from contracts.store.weights import Manifest
from orchestrator.scheduling.servers.backend import ADAPTER, ServedModel
from orchestrator.scheduling.servers.fleet import Fleet
from orchestrator.scheduling.servers.sync import ServerSync
from orchestrator.scheduling.servers.transfer import StagedWeights

pytestmark = pytest.mark.quick


class Engine:
    def __init__(self, is_fresh):
        self.loads, self._is_fresh = [], is_fresh

    async def check_health(self):
        pass

    async def model(self):
        return ServedModel("base")

    async def copies(self):
        return 1

    async def controls_are_open(self):
        return False

    async def has_base_weights(self):
        return self._is_fresh

    async def label(self):
        return self.loads[-1][0]

    async def load(self, label, weights, adapter, check):
        self.loads.append((label, weights, adapter))
        await check()

    async def checksums(self, adapter):
        return {"tensor": self.loads[-1][0]}


class Copying:
    def __init__(self, adapter):
        self._adapter = adapter

    async def stage(self, version):
        manifest = Manifest(version=version, lineage="a", dtype="float32", adapter=self._adapter) if version else None
        return StagedWeights(f"copy-{version}", manifest, {"file": str(version)} if version else {})


@pytest.mark.anyio
@pytest.mark.parametrize(("is_fresh", "adapter"), [(True, False), (False, True)])
async def test_a_server_loads_what_was_staged_for_it_and_is_then_routed_to(is_fresh, adapter):
    config = Config.model_validate({"output_dir": "run", "model": {"name": "base"}})
    fleet, engine = Fleet(["url"], 0, lambda routes: None), Engine(is_fresh)
    with anyio.fail_after(30):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(ServerSync(fleet.servers["url"], engine, Copying(adapter), fleet, config, "a").run)
            await fleet.changed.until(lambda: fleet.served() == 0)
            fleet.publish(1)
            await fleet.changed.until(lambda: fleet.served() == 1)
            tasks.cancel_scope.cancel()
    assert engine.loads[0] == ("a-0", None if is_fresh else "copy-0", None)
    assert engine.loads[1:] == [("a-1", None, "copy-1") if adapter else ("a-1", "copy-1", None)]
    assert [route.model for route in fleet.routes] == [ADAPTER if adapter else "base"]
