import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from inflight_common.runtime import preloading
from inflight_common.runtime.managed import ManagedProcess
from inflight_common.runtime.preloading import CAN_FORK, Preloader
from inflight_common.runtime.process import python_command
from inflight_common.runtime.waiting import Wait
from testkit.servers import wait_until_gone

pytestmark = [pytest.mark.timeout(60), pytest.mark.skipif(not CAN_FORK, reason="nothing is forked here")]

LIBRARY = """
import os
IMPORTER = os.getpid()
os.environ["SET_BY"] = "the library"
"""
CHILD = """
import json, os, random, signal, subprocess, sys, time
import library
from inflight_common.errors import ConfigError

def fail():
    raise ConfigError("its own words")

def say(**facts):
    print(json.dumps({"forked": library.IMPORTER != os.getpid(), **facts}), flush=True)

match sys.argv[1:]:
    case ["tell", descriptor]:
        os.write(int(descriptor), b"through its own descriptor")
        handlers = [str(signal.getsignal(each)) for each in (signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD)]
        say(
            name=__name__, input=sys.stdin.read(), variables=[os.environ.get(each) for each in ("OWN", "SET_BY")],
            path=sys.path, handlers=handlers, files=len(os.listdir("/dev/fd")), leads=os.getsid(0) == os.getpid(),
        )
    case ["draw"]:
        import numpy
        say(numbers=[random.random(), numpy.random.random()])
    case ["fail"]:
        from inflight_common.runtime.process import run_main
        say()
        run_main("test", fail)
    case ["linger"]:
        daemon = "trap '' TERM; /bin/sleep 100 >/dev/null 2>&1 & echo $!"
        orphan = subprocess.check_output(["/bin/sh", "-c", daemon], env={}, start_new_session=True)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        say(pids=[os.getpid(), int(orphan)])
        time.sleep(100)
    case _:
        say()
"""


@pytest.fixture(autouse=True)
def modules(tmp_path, monkeypatch):
    (tmp_path / "library.py").write_text(LIBRARY)
    (tmp_path / "child.py").write_text(CHILD)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("SET_BY", "the user")
    return tmp_path


def settled(preloader):
    Wait("the import", 30, "").block_until(preloader.settled)
    return preloader


@pytest.fixture
def preloader():
    with Preloader(["library"]) as preloader:
        yield settled(preloader)
        preloader.close(0)


def start(popen, *arguments, **options):
    """The child, and the first thing that it says."""
    command = python_command("child", *arguments)
    child = ManagedProcess(command, {"OWN": "mine"}, grace_s=0.1, popen=popen, stdout=subprocess.PIPE, **options)
    with child.stdout:
        return child, json.loads(child.stdout.readline())


def test_a_fork_finds_what_a_new_process_finds(preloader):
    def facts(popen):
        reading, writing = os.pipe()
        child, said = start(popen, "tell", str(writing), input=b"its input", pass_fds=[writing])
        os.close(writing)
        with os.fdopen(reading) as pipe:  # to its end, which comes only if no other process holds it
            return {**said, "written": pipe.read(), "code": child.wait().code}

    forked = facts(preloader.popen)
    assert forked == {**facts(subprocess.Popen), "forked": True}
    assert (forked["variables"], forked["input"]) == (["mine", "the library"], "its input")


def test_each_fork_draws_its_own_random_numbers():
    with settled(Preloader(["library", "numpy.random"])) as preloader:
        first, second = (start(preloader.popen, "draw")[1] for _ in range(2))
    assert first["forked"]
    assert len({*first["numbers"], *second["numbers"]}) == 4


def test_its_error_and_its_code_are_passed_on(preloader):
    child, said = start(preloader.popen, "fail", on_output=str)
    assert (said["forked"], child.wait().code, child.exit.failure) == (True, 2, "its own words")


def test_a_killed_fork_takes_its_orphans_along_and_leaves_its_sibling(preloader):
    (child, said), (sibling, _) = (start(preloader.popen, "linger") for _ in range(2))
    preloader.release()
    process, orphan = map(psutil.Process, said["pids"])
    assert (said["forked"], child.pid) == (True, process.pid)
    assert list(filter(None, process.cmdline())) == python_command("child", "linger")
    psutil.Process(preloader.pid).terminate()  # as Slurm does to every process of a job
    process.kill()
    assert (child.wait().code, orphan.is_running(), sibling.exit) == (-signal.SIGKILL, False, None)
    sibling.close(0)
    assert preloader.wait(30).code == 0


@pytest.mark.parametrize("victim", ["reaper", "preloader"])
def test_a_fork_ends_as_crashed_with_a_process_above_it(preloader, victim):
    child, said = start(preloader.popen, "linger")
    family = list(map(psutil.Process, said["pids"]))
    preloader.release()
    os.kill(child.reaper.pid if victim == "reaper" else preloader.pid, signal.SIGKILL)
    assert child.wait(30).crashed
    preloader.close(0)
    wait_until_gone(family)


@pytest.mark.parametrize("when", ["importing", "forked"])
def test_a_killed_owner_leaves_nothing_behind(modules, when):
    (modules / "slow.py").write_text("import time; print('importing', flush=True); time.sleep(100)")
    owner = f"""
import time
from inflight_common.runtime.managed import ManagedProcess
from inflight_common.runtime.preloading import Preloader
preloader = Preloader([{"slow" if when == "importing" else "library"!r}])
while not preloader.settled():
    time.sleep(0.01)
ManagedProcess({python_command("child", "linger")!r}, grace_s=0.1, popen=preloader.popen).wait()
"""
    with subprocess.Popen([sys.executable, "-c", owner], stdout=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b"importing" if when == "importing" else b'{"forked": true')
        family = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        wait_until_gone(family)


@pytest.mark.parametrize(
    "source",
    [
        "raise ImportError",
        "import os; os.kill(os.getpid(), 9)",
        "import os, signal; os.kill(os.getpid(), signal.SIGSTOP)",
        "import threading, time; threading.Thread(target=time.sleep, args=[100]).start()",
        "shared = open(__file__)",
        "import sys, types; sys.modules['torch'] = torch = types.ModuleType(''); torch.cuda = torch\n"
        "torch.is_available = lambda: True",
    ],
    ids=["raises", "killed", "stopped", "thread", "file", "cuda"],
)
def test_children_start_anew_after_an_import_that_forks_cant_share(modules, source):
    (modules / "awkward.py").write_text(source)
    with settled(Preloader(["library", "awkward"])) as preloader:
        child, said = start(preloader.popen)
        assert (said["forked"], child.wait().code) == (False, 0)
        preloader.wait(30)


def test_a_child_starts_anew_and_only_once_if_the_preloader_freezes_later(preloader, monkeypatch):
    monkeypatch.setattr(preloading, "_FORK_S", 0.1)
    preloader.send_signal(signal.SIGSTOP)
    child, said = start(preloader.popen)
    assert (said["forked"], child.wait(30).code) == (False, 0)
    preloader.send_signal(signal.SIGCONT)
    assert preloader.wait(30).code == 0
