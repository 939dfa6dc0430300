"""A worker process: loads one environment, then obeys the orchestrator until their socket closes."""

import asyncio
import faulthandler
import gc
import mmap
import os
import signal
import socket
import sys
import traceback
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import anyio
import msgspec
import uvloop
from loguru import logger

from contracts import limits
from inflight_common.errors import ExitCode
from inflight_common.host.open_files import raise_open_file_limit
from inflight_common.runtime.event_loop import EventLoop
from inflight_common.runtime.logs import log_to_file
from inflight_common.secrets import redact, remember
from orchestrator.protocol import channel
from orchestrator.protocol.activity import BOARD_BYTES
from orchestrator.protocol.messages import (
    Command,
    Drop,
    Heartbeat,
    LendSlot,
    Load,
    Loaded,
    LoadFailed,
    Notice,
    Report,
    RunRollout,
    ScoreAll,
    SetRoutes,
    SlotsSpare,
)
from orchestrator.worker.activity import Activity
from orchestrator.worker.calls.routing import Router
from orchestrator.worker.envs import blocking, discovery
from orchestrator.worker.envs.interface import Environment, Examples, RunFacts
from orchestrator.worker.fingerprinting import fingerprint, overlap
from orchestrator.worker.groups import Groups
from orchestrator.worker.levels import read_levels
from orchestrator.worker.standby import Standby

_HEARTBEAT_S = 0.5
_CLOSE_TIMEOUT_S = 2.0
_YOUNG_OBJECTS = 50_000  # between collections. At Python's 700, rollouts in flight are scanned over and over.


@dataclass(frozen=True)
class _Ready:
    env: Environment
    examples: dict[bool, Examples]  # by whether they are for evaluation
    report: Loaded


def main() -> None:
    raise_open_file_limit()
    gc.set_threshold(_YOUNG_OBJECTS)
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGUSR2, all_threads=False)  # the orchestrator asks where a blocked loop stands
    connection, board = map(int, sys.argv[1:])
    activity = Activity(mmap.mmap(board, BOARD_BYTES))
    os.close(board)
    os.set_inheritable(connection, False)
    settings = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Load)
    limits.enforce(settings.limits)
    remember(settings.key)
    if settings.teacher:
        remember(settings.teacher.key)
    outbox: channel.Outbox[Report] = channel.Outbox()
    logger.remove()
    if settings.log:
        log_to_file(Path(settings.log), settings.json_logs, libraries=False)
    with_user = logger.add(lambda line: outbox.put(Notice(redact(line.record["message"]))), level="WARNING")
    ready = None
    try:
        ready = _load(settings)  # outside the event loop, since a loader may run one of its own
    except (Exception, SystemExit) as error:
        _refuse(error, outbox)
    with suppress(ValueError):  # the environment may have reset the logger
        logger.remove(with_user)
    gc.freeze()  # what is loaded by now lives for good, and scanning it would stall every rollout
    uvloop.run(_serve(connection, settings, ready, activity, outbox), loop_factory=EventLoop)


def _refuse(error: BaseException, outbox: channel.Outbox[Report]) -> None:
    traceback.print_exception(error)
    outbox.put(LoadFailed(discovery.explain(error)))


def _load(settings: Load) -> _Ready:
    if settings.threads:
        blocking.use_threads()
    evaluates = settings.eval_examples != 0
    env = discovery.load(settings.id, settings.args, evaluated=settings.holds_out)
    scored = settings.score or evaluates
    env.configure(RunFacts(settings.model, settings.chat_template, settings.max_seq_len, settings.max_steps, scored))
    train = env.examples(held_out=False)
    held_out = env.examples(held_out=True) if evaluates and not settings.eval_on_training else []
    evaluated = held_out if len(held_out) else train
    count = len(evaluated) if settings.eval_examples is None else min(len(evaluated), settings.eval_examples)
    report = Loaded(len(train), count, count if evaluated is train else overlap(train, held_out, count))
    report.levels = read_levels(train) if settings.read_levels else None
    if settings.lineage is not None:
        report.fingerprints = fingerprint(
            env, settings.id, train, evaluated, count, every_row=settings.fingerprint_rows
        )
    return _Ready(env, {False: train, True: evaluated}, report)


async def _serve(
    connection: int, settings: Load, ready: _Ready | None, activity: Activity, outbox: channel.Outbox[Report]
) -> None:
    loop = asyncio.get_running_loop()
    loop.set_default_executor(blocking.threads)
    blocking.threads.around_call = activity.on_thread
    activity.watch(loop)

    def show(line: object) -> None:
        loop.call_soon_threadsafe(outbox.put, Notice(redact(str(line).rstrip())))

    logger.add(show, level="WARNING", format="{message}", filter="orchestrator")
    try:
        stream = await channel.connect(socket.socket(fileno=connection))
        if ready and await _start(ready, outbox):
            router = Router(settings, outbox.put)
            standby = Standby(outbox.put)
            groups = Groups(ready.env, ready.examples, settings, router, activity, standby.report, standby.free)
            standby.run, standby.on_reported = groups.run, groups.score_alone
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(outbox.pump, stream)
                tasks.start_soon(_beat, settings, standby, outbox)
                await _obey(channel.receive(stream, Command), groups, standby, router)
                tasks.cancel_scope.cancel()
            standby.run = lambda job: None
            await groups.close(_CLOSE_TIMEOUT_S)
            await asyncio.wait_for(ready.env.close(), _CLOSE_TIMEOUT_S)
        else:
            await outbox.flush(stream)
    except BaseException:
        traceback.print_exc()
    sys.stdout.flush()
    os._exit(ExitCode.FAILED)  # a plain exit would wait for stuck threads


async def _start(ready: _Ready, outbox: channel.Outbox[Report]) -> bool:
    try:
        await ready.env.start()
    except Exception as error:
        _refuse(error, outbox)
        return False
    outbox.put(ready.report)
    return True


async def _obey(commands: AsyncIterator[Command], groups: Groups, standby: Standby, router: Router) -> None:
    async for command in commands:
        match command:
            case RunRollout():
                standby.offer(command)
            case LendSlot():
                standby.lend()
            case SlotsSpare():
                standby.note_spare(command.spare)
            case ScoreAll():
                groups.score(command.group_id)
            case Drop():
                standby.drop(command.group_id)
                groups.drop(command.group_id)
            case SetRoutes():
                router.set_routes(command)


async def _beat(settings: Load, standby: Standby, outbox: channel.Outbox[Report]) -> None:
    """Any other report is a sign of life too."""
    while True:
        sent = outbox.count
        await anyio.sleep(_HEARTBEAT_S)
        standby.flush()
        if (stuck := blocking.threads.interrupt_abandoned() > settings.patience_s) or outbox.count == sent:
            outbox.put(Heartbeat(stuck))


if __name__ == "__main__":
    main()
