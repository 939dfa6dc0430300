import signal
import subprocess
import sys

import psutil
import pytest

from inflight_common.runtime.process import python_command
from inflight_common.runtime.waiting import Wait

pytestmark = pytest.mark.timeout(60)

# The hardest descendant to find: an orphan, in a session of its own, with no environment, that ignores SIGTERM.
PART = """
import os, signal, subprocess, sys, time
daemon = "trap '' TERM; /bin/sleep 100 >/dev/null & echo $!"
orphan = subprocess.check_output(["/bin/sh", "-c", daemon], env={}, start_new_session=True)
signal.signal(signal.SIGTERM, signal.SIG_IGN if sys.argv[1] == "stubborn" else lambda *_: sys.exit(print("tidied")))
signal.signal(signal.SIGUSR1, lambda *_: sys.exit(7))
print(os.getpid(), int(orphan), flush=True)
time.sleep(100)
"""


@pytest.fixture
def keep():
    started = []

    def keep(manner):
        command = python_command("inflight_rl.supervisor.keeper", sys.executable, "-c", PART, manner)
        keeper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        part, orphan = (psutil.Process(int(pid)) for pid in keeper.stdout.readline().split())
        started.append((keeper, part, orphan))
        return started[-1]

    yield keep
    for keeper, *processes in started:
        left = [process for process in processes if process.is_running()]
        for process in [keeper, *left]:
            process.kill()
        assert not left


@pytest.mark.parametrize(("number", "code"), [(signal.SIGKILL, 137), (signal.SIGUSR1, 7)])
def test_a_part_that_ends_takes_its_orphans_along_and_its_code_is_passed_on(keep, number, code):
    keeper, part, _ = keep("polite")
    part.send_signal(number)
    assert keeper.wait() == code


def test_an_order_lets_even_a_frozen_part_tidy_up(keep):
    keeper, part, _ = keep("polite")
    part.suspend()
    keeper.stdin.write(b"1000\n")
    assert keeper.wait() == 0
    assert keeper.stdout.read() == b"tidied\n"


def test_a_later_order_shortens_the_time(keep):
    keeper, part, _ = keep("stubborn")
    keeper.stdin.write(b"1000\n")
    with pytest.raises(psutil.TimeoutExpired):
        part.wait(0.5)
    keeper.stdin.write(b"0\n")
    assert keeper.wait() == 0


def test_losing_the_supervisor_ends_a_stubborn_part(keep):
    keeper, _, _ = keep("stubborn")
    keeper.terminate()  # as Slurm does to every process of a job
    keeper.stdin.close()
    assert keeper.wait() == 0


def test_ended_orphans_are_collected_while_the_part_runs(keep):
    keeper, part, orphan = keep("polite")
    orphan.kill()
    Wait("the orphan to be collected", 30, "").block_until(lambda: not orphan.is_running())
    assert part.is_running()
    keeper.stdin.close()
    assert keeper.wait() == 0
