"""`rl train CONFIG [--key value ...]`."""

from contracts.config import parse_config_arguments
from inflight_common.secrets import redact
from inflight_rl.commands.arguments import command_parser


def main(argv: list[str]) -> None:
    parser = command_parser("train", "Start and supervise a run. Run again, it resumes.")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--dry-run", action="store_true", help="print the parts' commands or the Slurm job; check a resume"
    )
    mode.add_argument("--in-job", action="store_true", help="train in the current Slurm job, and submit none")
    config, arguments = parse_config_arguments(parser, argv)

    from inflight_rl.training import dry_run, train

    if arguments.dry_run:
        print(redact(dry_run(config, [word for word in argv if word != "--dry-run"])), end="")
    else:
        train(config, arguments.in_job)
