"""`rl fit CONFIG`."""

import math

from contracts.config import parse_config_arguments
from inflight_common.errors import ConfigError
from inflight_rl.commands.arguments import command_parser


def main(argv: list[str]) -> None:
    parser = command_parser("fit", "Tell whether a run fits its GPUs, with none at hand.")
    parser.add_argument("--gpu-gib", type=float, default=80.0, metavar="GIB", help="a GPU's memory; by default 80")
    parser.add_argument("--gpus", type=int, metavar="N", help="a host's GPUs; by default, what the config implies")
    parser.add_argument("--json", action="store_true", help="print one JSON line")
    config, arguments = parse_config_arguments(parser, argv)
    if not 0 < arguments.gpu_gib < math.inf or not (arguments.gpus is None or 0 < arguments.gpus <= 1024):
        raise ConfigError("--gpu-gib must be above 0, and --gpus from 1 to 1024, as in --gpus 8 --gpu-gib 80.")

    from inflight_rl.fit.assessment import assess
    from inflight_rl.fit.output import as_json, as_text

    assessment = assess(config, arguments.gpus, arguments.gpu_gib)
    print(as_json(assessment) if arguments.json else as_text(config, assessment))
