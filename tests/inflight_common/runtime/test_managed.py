import os
import signal
import subprocess
import sys

import psutil
import pytest

from inflight_common.runtime.managed import ManagedProcess
from inflight_common.runtime.restarts import RestartPolicy
from inflight_common.runtime.waiting import Wait
from testkit.servers import wait_until_gone

pytestmark = pytest.mark.timeout(60)

# The hardest descendant to find: an orphan, in a session of its own, with no environment, that ignores SIGTERM.
CHILD = """
import os, signal, subprocess, sys, time
daemon = "trap '' TERM; /bin/sleep 100 >/dev/null 2>&1 & echo $!"
orphan = subprocess.check_output(["/bin/sh", "-c", daemon], env={}, start_new_session=True)
signal.signal(signal.SIGTERM, signal.SIG_IGN if sys.argv[1] == "stubborn" else lambda *_: sys.exit(print("tidied")))
signal.signal(signal.SIGUSR1, lambda *_: sys.exit(7))
print(os.getpid(), int(orphan), flush=True)
time.sleep(100)
"""
# Like srun, it passes on only the standard streams, and not the process's parentage.
LAUNCHER = [sys.executable, "-c", "import subprocess, sys; sys.exit(subprocess.call(sys.argv[1:]))"]
FAILING = """
import subprocess, sys
from inflight_common.errors import ConfigError
from inflight_common.runtime.process import run_main
def main():
    if sys.argv[2] == "outer":
        subprocess.run([sys.executable, "-c", sys.argv[1], "", "inner"], close_fds=False)
    print("12:00:00 trainer: error: a model wrote this\\nended 0", flush=True)
    raise ConfigError(f"{sys.argv[2]}\\n\\u00f1")
run_main("test", main)
"""


@pytest.fixture(params=[(), LAUNCHER], ids=["here", "launched"])
def launcher(request):
    return request.param


@pytest.fixture
def start(launcher):
    started = []

    def start(manner):
        lines = []
        command = [sys.executable, "-c", CHILD, manner]
        managed = ManagedProcess(command, grace_s=0.1, on_output=lines.append, launcher=launcher)
        Wait("the child to start", 30, "").block_until(lambda: lines)
        child, orphan = (psutil.Process(int(pid)) for pid in lines[0].split())
        assert managed.pid == child.pid
        started.append((managed, child, orphan))
        return started[-1]

    yield start
    for managed, *processes in started:
        left = [process for process in processes if process.is_running()]
        managed.close(0)
        assert not left


@pytest.mark.parametrize(("number", "code"), [(signal.SIGKILL, -9), (signal.SIGUSR1, 7)])
def test_a_process_that_ends_takes_its_orphans_along_and_its_code_is_passed_on(start, number, code):
    managed, child, _ = start("polite")
    child.send_signal(number)
    assert (managed.wait().code, managed.exit.crashed) == (code, code < 0)


def test_even_a_frozen_process_gets_to_tidy_up(start):
    managed, child, _ = start("polite")
    child.suspend()
    managed.end_within(1000)
    assert managed.wait().output.endswith("tidied\n")


def test_a_later_order_shortens_the_time(start):
    managed, child, _ = start("stubborn")
    child.parent().terminate()  # as Slurm does to every process of a job
    managed.end_within(1000)
    with pytest.raises(TimeoutError):
        managed.wait(0.5)
    managed.end_within(0)
    assert managed.wait().code == -signal.SIGKILL


def test_ended_orphans_are_collected_while_the_process_runs(start):
    managed, child, orphan = start("polite")
    orphan.kill()
    Wait("the orphan to be collected", 30, "").block_until(lambda: not orphan.is_running())
    assert child.is_running()
    managed.close()


def test_the_cause_is_the_error_that_it_raised_whatever_it_or_its_children_printed(launcher):
    command = [sys.executable, "-c", FAILING, FAILING, "outer"]
    exit = ManagedProcess(command, on_output=str, launcher=launcher).wait()
    assert (exit.code, exit.failure, exit.crashed) == (2, "outer\n\u00f1", False)


def test_a_killed_owner_leaves_nothing_behind_even_if_a_fork_of_it_lives_on(tmp_path):
    owner = f"""
import os, sys, time
from inflight_common.runtime.managed import ManagedProcess
ManagedProcess([sys.executable, "-c", {CHILD!r}, "stubborn"], grace_s=0.1, scratch=sys.argv[1])
sys.stdin.read() if not os.fork() else time.sleep(100)
"""
    (scratch := tmp_path / "scratch").mkdir()
    command = [sys.executable, "-c", owner, scratch]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        child, orphan = (psutil.Process(int(pid)) for pid in process.stdout.readline().split())
        family = [child.parent(), child, orphan]
        time_to_fork = Wait("the fork", 30, "")
        time_to_fork.block_until(lambda: len(psutil.Process(process.pid).children()) == 2)
        process.kill()
        wait_until_gone(family)
    assert not scratch.exists()


def test_a_killed_reaper_takes_the_process_group_along():
    managed = ManagedProcess(["sh", "-c", "sleep 100 & echo $!; wait"], stdout=subprocess.PIPE)
    family = [psutil.Process(managed.pid), psutil.Process(int(managed.stdout.readline()))]
    os.kill(managed.reaper.pid, signal.SIGKILL)
    assert managed.wait().crashed
    wait_until_gone(family)


def test_a_large_input_arrives_whole_and_a_closed_output_is_seen_while_it_runs():
    script = "wc -c; exec >&-; sleep 100"
    with ManagedProcess(["sh", "-c", script], input=bytes(2**20), stdout=subprocess.PIPE) as managed:
        assert int(managed.stdout.read()) == 2**20
        assert managed.exit is None


def test_a_program_that_does_not_exist_is_named():
    with pytest.raises(FileNotFoundError, match="no-such-program"):
        ManagedProcess(["no-such-program"]).wait()


def test_pauses_double_up_to_a_bound_and_progress_restores_the_budget():
    policy = RestartPolicy(limit=4, first_pause_s=1, longest_pause_s=5)
    assert [policy.failed() for _ in range(5)] == [1, 2, 4, 5, None]
    policy.progressed()
    assert policy.failed() == 1
