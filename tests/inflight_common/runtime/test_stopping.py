import signal
import subprocess
import sys

import pytest

pytestmark = pytest.mark.timeout(60)

PROGRAM = """
import importlib, os, sys, time
from inflight_common.runtime.process import run_main
from inflight_common.runtime.stopping import stop

class Deaf:
    def __del__(self):
        print("ready", flush=True)
        time.sleep(1000)

def main():
    stop.grace_s = {grace_s}
    {body}
    time.sleep(1000)

run_main("trainer", main)
"""
DEAF_LIBRARY = """
import time
try:
    print("ready", flush=True)
    time.sleep(1000)
except BaseException:
    pass
"""
# A signal handler can't print: it may have interrupted a print.
SLOW_TO_STOP = r"with stop.deferred(lambda: os.write(1, b'asked\n')): print('ready', flush=True); time.sleep(1000)"


@pytest.fixture
def start(tmp_path):
    started = []

    def start(body, grace_s=1000):
        (tmp_path / "deaf_library.py").write_text(DEAF_LIBRARY)
        command = [sys.executable, "-c", PROGRAM.format(body=body, grace_s=grace_s)]
        started.append(subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE))
        assert started[-1].stdout.readline() == b"ready\n"
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.mark.parametrize("body", ["import deaf_library", "Deaf()"])
def test_a_signal_is_not_swallowed_by_an_import_or_a_finaliser(start, body):
    process = start(body)
    process.terminate()
    assert process.wait() == 130


def test_the_grace_period_ends_a_stop_that_hangs(start):
    process = start(SLOW_TO_STOP, grace_s=0.2)
    process.terminate()
    assert process.wait() == 130
    assert b"cluster.stop_timeout_s, 0.2 s" in process.stderr.read()


def test_the_grace_period_lasts_while_a_save_gets_on(start):
    saving = r"stop.progress = lambda steps=iter(range(12)): next(steps, None) and os.write(1, b'.') and time.time()"
    process = start(f"{saving}\n    {SLOW_TO_STOP}", grace_s=0.5)
    process.terminate()
    assert process.wait() == 130
    assert process.stdout.read().count(b".") == 11  # at 8 a second


def test_only_a_second_ctrl_c_cuts_the_grace_period_short(start):
    process = start(SLOW_TO_STOP)
    process.send_signal(signal.SIGINT)
    assert process.stdout.readline() == b"asked\n"
    process.terminate()  # as the supervisor and Slurm may both do
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(0.3)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
