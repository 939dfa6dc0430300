"""An update, and the wait for a server, when either goes wrong."""

from unittest.mock import Mock

import anyio
import pytest

from contracts.config import Config
from contracts.config.inference import InferenceConfig
from contracts.store.weights import Manifest
from inflight_common.errors import RunError
from inflight_common.http import Connections
from orchestrator.scheduling.servers.backend import ServerError
from orchestrator.scheduling.servers.fleet import Fleet
from orchestrator.scheduling.servers.sync import ServerSync, watch_for_outage
from orchestrator.scheduling.servers.transfer import SharedFolder
from orchestrator.scheduling.servers.vllm import VllmClient
from testkit.sleeping_server import sleeping_servers

pytestmark = pytest.mark.quick


@pytest.fixture(scope="module")
def server():
    with sleeping_servers() as [server]:
        yield server


@pytest.fixture
async def control(server):
    server.state(faults={}, label="default", paused=False, routes=[])
    async with Connections() as client:
        yield VllmClient(client, server.url, "", InferenceConfig())


@pytest.mark.anyio
async def test_files_are_read_before_the_pause_by_a_server_that_can(server, control):
    await control.load("1", weights="folder")
    assert server.state()["routes"][:3] == ["/prefetch_weights", "/pause", "/collective_rpc"]
    server.state(faults={"/prefetch_weights": 404, "/weight_checker": 404})
    await control.load("2", weights="folder")
    assert (await control.label(), await control.checksums(adapter=False)) == ("2", None)


@pytest.mark.anyio
@pytest.mark.parametrize("route", ["/collective_rpc", "/v1/load_lora_adapter", "/update_weight_version"])
async def test_a_failed_update_leaves_the_server_running(server, control, route):
    server.state(faults={route: 500})
    with pytest.raises(ServerError, match=route):
        await control.load("1", weights="folder", adapter="folder")
    assert not server.state()["paused"]
    assert await control.label() != "1"


@pytest.mark.anyio
async def test_an_interrupted_update_leaves_the_server_running_under_a_label_that_nobody_trusts(server, control):
    server.state(faults={"/collective_rpc": "hang"})
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(control.load, "1", "folder")
        while "/collective_rpc" not in (state := server.state())["routes"]:
            await anyio.sleep(0.01)
        tasks.cancel_scope.cancel()
    assert (state["paused"], server.state()["paused"]) == (True, False)
    assert await control.label() not in ("default", "1")


@pytest.mark.anyio
async def test_after_a_failed_update_no_call_is_routed_while_the_files_are_checked(server, control):
    fleet, routes = Fleet([server.url], 1, lambda routes: None), []
    [known] = fleet.servers.values()
    known.version = 1
    weights = Mock()
    weights.tensor_files.return_value = {}
    weights.manifest.return_value = Manifest(version=2, lineage="a", dtype="float32")
    weights.check = lambda version: routes.append(known.route)
    config = Config.model_validate({"output_dir": "run", "model": {"name": "any"}})
    server.state(faults={"/collective_rpc": 500})
    with pytest.RaisesGroup(ServerError):
        await ServerSync(known, control, SharedFolder(weights, "any", control.rebuild), fleet, config, "a")._load(2)
    assert routes == [None]


@pytest.mark.anyio
async def test_copies_are_counted_from_the_metrics(server, control):
    assert await control.copies() == 1
    lines = [f'vllm:num_requests_running{{engine="{rank}",model_name="m"}} 0.0' for rank in (4, 5, 6)]
    server.state(metrics="\n".join(["# TYPE vllm:num_requests_running gauge", *lines]))
    assert await control.copies() == 3


@pytest.mark.anyio
@pytest.mark.parametrize("succeeds", [True, False])
async def test_the_wait_for_a_server_outlasts_its_deadline_until_a_load_has_ended(succeeds):
    fleet, errors = Fleet(["url"], 1, lambda routes: None), []
    [server] = fleet.servers.values()
    server.loading = 1

    async def watch():
        try:
            await watch_for_outage(fleet, InferenceConfig(start_timeout_s=0.01))
        except RunError as error:
            errors.append(error)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(watch)
        await anyio.sleep(0.3)
        assert not errors
        server.version, server.loading = 1 if succeeds else None, None
        fleet.announce()
        await anyio.sleep(0.3)
        tasks.cancel_scope.cancel()
    assert len(errors) == (not succeeds)
