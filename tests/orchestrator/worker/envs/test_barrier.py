import asyncio
from types import SimpleNamespace

import pytest

from orchestrator.worker.envs.barrier import GroupBarrier
from orchestrator.worker.envs.interface import DeadlineError
from testkit.messages import naming

pytestmark = [pytest.mark.anyio, pytest.mark.quick]


def join(barrier, index, group_id=0):
    return asyncio.create_task(barrier.join({}, SimpleNamespace(group_id=group_id, group_size=2, index=index)))


async def name_them(_, policies):
    return [(policy.group_id, policy.index) for policy in policies]


async def test_each_rollout_gets_its_own_episode_whatever_the_order():
    barrier, order = GroupBarrier(name_them), [(0, 1), (7, 0), (7, 1), (0, 0)]
    assert await asyncio.gather(*(join(barrier, index, group_id) for group_id, index in order)) == order


async def test_a_rollout_that_gave_up_waiting_leaves_no_place_taken():
    barrier = GroupBarrier(name_them)
    early = join(barrier, 0)
    await asyncio.sleep(0)
    early.cancel()
    await asyncio.wait([early])
    assert await asyncio.gather(join(barrier, 1), join(barrier, 0)) == [(0, 1), (0, 0)]


async def test_one_rollouts_deadline_stops_the_play_and_fails_the_others():
    playing = asyncio.Event()

    async def endless(*_):
        playing.set()
        await asyncio.Event().wait()

    barrier = GroupBarrier(endless)
    first, second = join(barrier, 0), join(barrier, 1)
    await playing.wait()
    first.cancel()
    with pytest.raises(DeadlineError, match=naming("another rollout", "group")):
        await second
