import subprocess
import sys

import pytest

from contracts.store.processes import Processes

SERVER = """
import pathlib, sys, time
from contracts.config.cluster import ClusterConfig
from inflight_common.runtime.process import run_main
from contracts.store.processes import Processes
from inference.lifetime import end_after_run

def serve():
    end_after_run(ClusterConfig(server_linger_s=0.1), Processes(pathlib.Path(sys.argv[1])))
    print("serving", flush=True)
    time.sleep(100)
    return 1

run_main("inference", serve)
"""


def test_a_server_ends_after_a_run_that_finishes_while_it_serves(tmp_path):
    def orchestrate(pid, state):
        with Processes(tmp_path).hold_for(pid, "orchestrator", "orchestrator") as listing:
            listing.update(state=state)

    def assert_serves_on():
        with pytest.raises(subprocess.TimeoutExpired):
            server.wait(0.8)

    orchestrate(1, "finished")
    with subprocess.Popen([sys.executable, "-c", SERVER, tmp_path], stdout=subprocess.PIPE) as server:
        assert server.stdout.readline() == b"serving\n"
        assert_serves_on()
        orchestrate(2, "stopping")
        assert_serves_on()
        orchestrate(3, "finished")
        assert server.wait() == 0
