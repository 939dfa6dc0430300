import pytest

from contracts.config import load_config
from contracts.records import Route
from inflight_common.host.network import free_port
from inflight_common.http import Connections
from inflight_rl.hosting.reach import Reach
from orchestrator.protocol.messages import SetRoutes
from testkit.sleeping_server import sleeping_servers


@pytest.mark.quick
@pytest.mark.anyio
async def test_a_host_uses_the_servers_that_it_reaches_and_knows_when_a_group_needs_another():
    config, reach, passed = load_config({"output_dir": "run", "model.name": "base"}), Reach(), []
    with sleeping_servers() as [server]:
        near, far = Route(server.url, "m", 5, 5), Route(f"http://127.0.0.1:{free_port()}/v1", "m", 3, 3)
        reach.set_routes(SetRoutes([near, far], []))
        reach.lead_to(passed.append)
        async with Connections() as client:
            assert await reach._check(client, config)
            assert passed[-1] == SetRoutes([near], [far.url])
            reach.needs[-1] = 3, 3
            assert not await reach._check(client, config)
