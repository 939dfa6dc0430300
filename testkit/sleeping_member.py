"""`inference --join` with a server that only sleeps: `python -m testkit.sleeping_member URL PORT [CALLS_AT_ONCE]`."""

import sys

from contracts.joining.address import RunAddress
from inference.joined import ServerHost
from inflight_common.runtime.process import python_command, run_main
from inflight_common.runtime.scratch import scratch_folder


class Sleeper(ServerHost):
    def command(self, config_file):
        return python_command("testkit.sleeping_server", *sys.argv[2:])


def main():
    with scratch_folder() as scratch:
        Sleeper(RunAddress(sys.argv[1]), scratch, ["--inference.port", sys.argv[2]], None).run()


if __name__ == "__main__":
    run_main("inference", main)
