"""A stopped process stands in for a machine that sleeps: the system's clocks run on, and no thread does."""

import signal
import subprocess
import sys
import time

import pytest

pytestmark = pytest.mark.timeout(60)

DEADLINE_S = 2
WAITS = f"""
import asyncio
import anyio
from inflight_common.runtime.waiting import Wait
from orchestrator.scheduling.loop import run_interruptibly
from orchestrator.protocol.activity import BOARD_BYTES
from orchestrator.worker.activity import Activity
from orchestrator.worker.tasks import Tasks

async def by_anyio(done):
    with anyio.fail_after({DEADLINE_S}):
        await done.wait()

WAYS = [
    by_anyio,
    lambda done: asyncio.wait_for(done.wait(), {DEADLINE_S}),
    lambda done: Wait("it", {DEADLINE_S}, "").until(done.is_set),
    lambda done: Tasks(Activity(bytearray(BOARD_BYTES))).within({DEADLINE_S}, "key", done.wait()),
]

async def main():
    soon, never = asyncio.Event(), asyncio.Event()
    waits = [asyncio.gather(*(way(done) for way in WAYS), return_exceptions=True) for done in (soon, never)]
    await asyncio.sleep(0.01)
    await asyncio.to_thread(input, "waiting\\n")
    await asyncio.sleep(0.1)
    soon.set()
    for outcomes in waits:
        print(*(isinstance(each, Exception) for each in await outcomes))

run_interruptibly(main)
"""
GRACE = f"""
import time
from inflight_common.runtime import clock
from inflight_common.runtime.stopping import stop
stop.grace_s = {DEADLINE_S}
clock.now()
stop.exit_within_grace(7)
input("waiting\\n")
time.sleep(0.1)
print("saved", flush=True)
time.sleep(1000)
"""
PULSE = f"""
from inflight_common.runtime.watchdog import Watchdog
watchdog = Watchdog({DEADLINE_S} * 9, is_stopped=lambda: True)
watchdog.look("a beat")
input("waiting\\n")
watchdog.look("a beat")
print(watchdog.frozen)
"""
COMPUTING = """
import time
from inflight_common.runtime import clock
started, cpu_s, count = clock.now(), time.process_time(), 10**7
while (before := time.process_time(), sum(range(count)), time.process_time() - before)[2] < 1.1:  # holds the lock
    count *= 2
print((clock.now() - started) / (time.process_time() - cpu_s))
"""


def after_a_sleep(program):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as process:
        assert process.stdout.readline() == "waiting\n"
        process.send_signal(signal.SIGSTOP)
        time.sleep(DEADLINE_S + 0.5)
        process.send_signal(signal.SIGCONT)
        return process.communicate("\n")[0].splitlines(), process.returncode


def test_a_sleep_ends_no_wait_and_each_still_has_its_deadline():
    assert after_a_sleep(WAITS) == (["False False False False", "True True True True"], 0)


def test_a_sleep_takes_nothing_from_the_grace_period():
    assert after_a_sleep(GRACE) == (["saved"], 7)


def test_a_part_that_wakes_after_its_observer_is_not_taken_for_frozen():
    assert after_a_sleep(PULSE) == (["False"], 0)


def test_native_code_that_holds_up_every_thread_is_no_sleep():
    assert float(subprocess.check_output([sys.executable, "-c", COMPUTING])) > 0.95
