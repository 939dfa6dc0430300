import asyncio
import time

import pytest

from orchestrator.protocol.activity import BOARD_BYTES, suspects
from orchestrator.worker.activity import Activity
from orchestrator.worker.envs.interface import DeadlineError
from orchestrator.worker.tasks import Tasks

pytestmark = pytest.mark.anyio


async def test_a_rollout_that_blocks_the_loop_misses_its_own_deadline_and_no_other():
    async def rollout(blocks_s):
        await asyncio.sleep(0)
        time.sleep(blocks_s)
        for _ in range(20):
            await asyncio.sleep(0)

    activity = Activity(bytearray(BOARD_BYTES))
    activity.watch(asyncio.get_running_loop())
    tasks = Tasks(activity)
    started = [tasks.within(1.5, "key", rollout(s), (0, index)) for index, s in enumerate((1.6, 0))]
    culprit, bystander = await asyncio.gather(*started, return_exceptions=True)
    assert (type(culprit), bystander) == (DeadlineError, None)


async def test_the_board_names_whose_code_runs_in_the_tasks_that_it_starts_too():
    async def look():
        return suspects(bytes(board))

    async def rollout():
        return await asyncio.gather(look(), asyncio.create_task(look()))

    activity = Activity(board := bytearray(BOARD_BYTES))
    activity.watch(asyncio.get_running_loop())
    tasks = Tasks(activity)
    seen = await asyncio.gather(tasks.start(rollout(), (-7, 1)), tasks.start(rollout(), (8, 0)), look())
    assert seen == [[{(-7, 1)}] * 2, [{(8, 0)}] * 2, set()]
