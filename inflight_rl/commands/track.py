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

    from inflight_rl.data.trackers import send_to_trackers

    send_to_trackers(config, folder)
    print(f"{' and '.join(config.trackers.enabled)}: sent up to step {folder.weights.newest()}")
