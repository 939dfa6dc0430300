"""`rl worker --join URL`."""

from pathlib import Path

from inflight_common.errors import ConfigError
from inflight_rl.commands.arguments import command_parser


def main(argv: list[str]) -> None:
    parser = command_parser("worker", "Run environments on this host, for a run that has orchestrator.listen.")
    parser.add_argument("--join", required=True, metavar="URL", help="as http://host:port; needs INFLIGHT_API_KEY")
    parser.add_argument("--certificate", type=Path, metavar="FILE", help="to trust for an https address")
    parser.add_argument("--env", action="append", default=[], metavar="NAME", help="only this one; may be repeated")
    parser.add_argument("--workers", type=int, metavar="N", help="processes for each, in place of its `workers`")
    arguments = parser.parse_args(argv)
    if arguments.workers is not None and arguments.workers < 1:
        raise ConfigError("--workers must be at least 1.")

    from contracts.joining.address import RunAddress
    from inflight_common.runtime.scratch import scratch_folder
    from inflight_rl.hosting.host import WorkerHost

    address = RunAddress(arguments.join, arguments.certificate)
    with scratch_folder() as scratch:
        WorkerHost(address, scratch, arguments.env, arguments.workers).run()
