"""A worker process: loads one environment, then obeys the orchestrator until their socket closes."""

import asyncio
import gc
import os
import resource
import signal
import sys
import time
import traceback
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import anyio
import msgspec
import uvloop
from anyio.abc import UNIXSocketStream
from loguru import logger

from contracts.process import end_with_parent
from orchestrator.envs import blocking, discovery
from orchestrator.envs.interface import Environment, Examples
from orchestrator.workers import channel
from orchestrator.workers.groups import Groups
from orchestrator.workers.messages import (
    Command,
    Drop,
    Heartbeat,
    Load,
    Loaded,
    LoadFailed,
    Notice,
    Report,
    Run,
    ScoreAll,
    SetRoutes,
)
from orchestrator.workers.servers import Servers

_HEARTBEAT_S = 0.5
_CLOSE_TIMEOUT_S = 2.0


def main() -> None:
    end_with_parent()
    with suppress(ValueError, OSError):  # each call in flight is an open socket
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (65536 if most < 0 else most, most))
    connection, settings = int(sys.argv[1]), msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Load)
    os.set_inheritable(connection, False)
    reports: list[Report] = []
    logger.remove()
    logger.add(sys.stderr, diagnose=False)
    with_user = logger.add(lambda line: reports.append(Notice(line.record["message"])), level="WARNING")
    loaded = _load(settings, reports)  # outside the event loop, since a loader may run one of its own
    logger.remove(with_user)
    gc.freeze()  # what is loaded by now lives for good, and scanning it would stall every rollout
    uvloop.run(_serve(connection, settings, loaded, reports))


def _load(settings: Load, reports: list[Report]) -> tuple[Environment, dict[bool, Examples]] | None:
    try:
        if settings.threads:
            blocking.use_threads()
        env = discovery.load(settings.id, settings.args)
        train = env.examples(held_out=False)
        held_out = [] if settings.eval_examples == 0 else env.examples(held_out=True)
        evaluated = held_out if len(held_out) else train
        count = len(evaluated) if settings.eval_examples is None else min(len(evaluated), settings.eval_examples)
        reports.append(Loaded(len(train), count, count if evaluated is train else _overlap(train, held_out, count)))
    except Exception as error:
        traceback.print_exc()
        reports.append(LoadFailed(discovery.explain(error)))
        return None
    return env, {False: train, True: evaluated}


def _overlap(train: Examples, held_out: Examples, count: int) -> int:
    """How many of the first `count` held-out examples are also among the training ones."""

    def content(examples: Examples, position: int) -> str:
        return repr([item for item in examples[position].items() if item[0] != "example_id"])

    unseen = [content(held_out, position) for position in range(count)]
    wanted = set(unseen)
    shared = {text for position in range(len(train)) if (text := content(train, position)) in wanted}
    return sum(text in shared for text in unseen)


async def _serve(
    connection: int, settings: Load, loaded: tuple[Environment, dict[bool, Examples]] | None, reports: list[Report]
) -> None:
    # `asyncio.to_thread` in users' code would otherwise queue behind a handful of threads.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(blocking.MAX_THREADS))
    stream = await UNIXSocketStream.from_socket(connection)
    outbox: channel.Outbox[Report] = channel.Outbox()
    for report in reports:
        outbox.put(report)
    try:
        await outbox.flush(stream)
        if loaded:
            env, examples = loaded
            servers = Servers(settings.key, settings.lineage, outbox.put)
            groups = Groups(env, examples, settings, servers, outbox.put)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(outbox.pump, stream)
                tasks.start_soon(_beat, groups, outbox)
                await _obey(channel.receive(stream, Command), groups, servers)
                tasks.cancel_scope.cancel()
            await groups.close(_CLOSE_TIMEOUT_S)
            await asyncio.wait_for(env.close(), _CLOSE_TIMEOUT_S)
    except BaseException:
        traceback.print_exc()
    # A plain exit would wait for stuck threads, and leave behind the processes that the environment started.
    sys.stdout.flush()
    os.killpg(0, signal.SIGKILL)


async def _obey(commands: AsyncIterator[Command], groups: Groups, servers: Servers) -> None:
    async for command in commands:
        match command:
            case Run():
                groups.run(command)
            case ScoreAll():
                groups.score(command.group_id)
            case Drop():
                groups.drop(command.group_id)
            case SetRoutes():
                servers.set_routes(command)


async def _beat(groups: Groups, outbox: channel.Outbox[Report]) -> None:
    while True:
        await anyio.sleep(_HEARTBEAT_S)
        missed = groups.last_deadline_at is not None and time.monotonic() - groups.last_deadline_at > _HEARTBEAT_S
        if missed:
            groups.last_deadline_at = None
        outbox.put(Heartbeat(stuck=missed and blocking.has_stuck_thread()))


if __name__ == "__main__":
    main()
