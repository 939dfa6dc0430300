"""Where a call goes, what it is seeded with, and how often it is tried."""

import asyncio
import json
import re
from collections import Counter, defaultdict
from contextlib import asynccontextmanager

import pytest

from contracts.records import Route
from orchestrator.protocol.messages import RunRollout, SetRoutes
from orchestrator.scheduling.workers.pool import worker_settings
from orchestrator.worker.calls import routing
from orchestrator.worker.calls.routing import CallError, Failover, Router
from testkit.workers import make_config

pytestmark = [pytest.mark.anyio, pytest.mark.quick]


@asynccontextmanager
async def serving(folder, answer, copies=1, seed=0):
    """`answer(request, rank)` gives a finish reason, a status, or None to drop the connection."""

    async def handle(reader, writer):
        head = (await reader.readuntil(b"\r\n\r\n")).decode()
        body = await reader.readexactly(int(re.search(r"Content-Length: (\d+)", head)[1]))
        rank = re.search(r"X-data-parallel-rank: (\d+)", head)
        if outcome := await answer(json.loads(body), rank and int(rank[1])) if body else 404:
            status = outcome if isinstance(outcome, int) else 200
            reply = json.dumps({"choices": [{"finish_reason": outcome}]})
            writer.write(f"HTTP/1.1 {status} X\r\nConnection: close\r\n\r\n{reply}".encode())
        writer.close()

    config = make_config(folder, [{"id": "any"}])
    servers = Router(worker_settings(config, config.orchestrator.env[0], 0, True, "", None, folder, seed), bool)
    async with await asyncio.start_server(handle, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
        servers.set_routes(SetRoutes([Route(url, "model", 0, 0, copies)], []))
        yield lambda failover, **request: servers.call("/chat/completions", request, failover)


def rollout(group_id=0, index=0, example=0, evaluation=False):
    place = {"group_id": group_id, "group_size": 4, "index": index, "example": example, "evaluation": evaluation}
    return Failover(RunRollout(**place, server=None, min_version=0, max_version=None), None)


@pytest.fixture(autouse=True)
def _no_backoff(monkeypatch):
    monkeypatch.setattr(routing, "_FIRST_BACKOFF_S", 0)


@pytest.mark.parametrize(
    ("outcome", "cause"), [(None, "no reply"), ("error", "error"), ("abort", "abort"), (500, "500")]
)
async def test_a_call_that_always_fails_is_given_up(tmp_path, outcome, cause):
    attempts = []

    async def answer(request, rank):
        attempts.append(request)
        return outcome

    async with serving(tmp_path, answer) as call:
        with pytest.raises(CallError, match=cause):
            await call(rollout())
    assert len(attempts) == 5


async def test_overload_is_not_held_against_a_call(tmp_path):
    outcomes = [None, "error", *[429, 503] * 5, 500, "abort", "stop"]

    async def answer(request, rank):
        return outcomes.pop(0)

    async with serving(tmp_path, answer) as call:
        assert (await call(rollout())).completion.choices[0].finish_reason == "stop"


async def test_a_group_keeps_to_one_copy_and_groups_spread_over_all(tmp_path):
    ranks, everyone = defaultdict(set), asyncio.Barrier(6 * 4)

    async def answer(request, rank):
        ranks[request["group"]].add(rank)
        await everyone.wait()
        return "stop"

    async def two_turns(failover):
        for _ in range(2):
            await call(failover, group=failover.job.group_id)

    async with serving(tmp_path, answer, copies=3) as call:
        # As when three environments take turns: by their numbers alone, these groups would all get one copy.
        await asyncio.gather(*(two_turns(rollout(group, index)) for group in range(0, 18, 3) for index in range(4)))
    assert Counter(map(frozenset, ranks.values())) == {frozenset([rank]): 2 for rank in range(3)}


async def test_an_evaluations_seeds_depend_on_the_seed_and_the_call_and_not_on_arrival(tmp_path):
    async def seeds(seed, places, evaluation=True):
        found = {}

        async def answer(request, rank):
            found[tuple(request["place"])] = request.get("seed")
            return "stop"

        async with serving(tmp_path, answer, seed=seed) as call:
            for group_id, (example, index) in enumerate(places):
                failover = rollout(group_id, index, example, evaluation)
                for turn in range(2):
                    await call(failover, place=(example, index, turn))
        return found

    places = [(example, index) for example in range(2) for index in range(2)]
    first = await seeds(0, places)
    assert first == await seeds(0, places[::-1])
    assert len({*first.values(), *(await seeds(1, places)).values()}) == 16
    assert set((await seeds(0, places, evaluation=False)).values()) == {None}
