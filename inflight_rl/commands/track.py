"""`rl track RUN`."""

from contracts.config import load_config
from contracts.store.folder import RunFolder
from inflight_rl.commands.arguments import run_parser


def main(argv: list[str]) -> None:
    about = "Send a run's curves to its trackers. Keys can be set, as in --trackers.tensorboard true."
    parser = run_parser("track", about)
    parser.allow_abbrev = False
    arguments, overrides = parser.parse_known_args(argv)
    folder = RunFolder.open(arguments.run)
    config = load_config(folder.saved_config().as_written(), overrides)

    from orchestrator.scheduling.loop import run_interruptibly
    from orchestrator.scheduling.reporting.trackers.running import catch_up

    run_interruptibly(lambda: catch_up(config, folder))
    print(f"{' and '.join(config.trackers.enabled)}: sent up to step {folder.weights.newest()}")
