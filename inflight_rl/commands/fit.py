"""`rl fit CONFIG`."""

import argparse
import json
import math
from dataclasses import asdict
from typing import Any

from loguru import logger

from contracts.config import Config, parse_config_arguments
from contracts.config.preflight import check_model
from inflight_common.errors import ConfigError
from inflight_common.text import printable
from inflight_rl.fit.changes import Change, smallest_change
from inflight_rl.fit.figures import Figures, figures_of
from inflight_rl.fit.placement import place
from inflight_rl.fit.sizer import sizer


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="rl fit", description="Tell whether a run fits its GPUs, with none at hand.")
    parser.add_argument("--gpu-gib", type=float, default=80.0, metavar="GIB", help="a GPU's memory; by default 80")
    parser.add_argument("--gpus", type=int, metavar="N", help="a host's GPUs; by default, what the config implies")
    parser.add_argument("--json", action="store_true", help="print one JSON line")
    config, flags = parse_config_arguments(parser, argv)
    if not 0 < flags.gpu_gib < math.inf or not (flags.gpus is None or 0 < flags.gpus <= 1024):
        raise ConfigError("--gpu-gib must be above 0, and --gpus from 1 to 1024, as in --gpus 8 --gpu-gib 80.")
    check_model(config.model)
    placement = place(config, flags.gpus)

    with sizer() as ask:
        logger.info("tracing a step of the trainer")
        sizes = ask(placement.config, True)
        if sizes.untraced:
            logger.warning("this model can't be traced ({}), so its peak is only a formula's", sizes.untraced)
        figures, changes = figures_of(placement, sizes, flags.gpu_gib), list[Change]()
        if figures.problems:
            logger.info("looking for the smallest change that fits")
            for more_gpus in (True, False):
                if change := smallest_change(placement, sizes, flags.gpu_gib, ask, more_gpus):
                    changes.append(change)
                if not change or change.gpus <= placement.gpus:
                    break

    if flags.json:
        listed = [{"settings": each.settings, "gpus": each.gpus, **_row(each.figures)} for each in changes]
        print(json.dumps({**_row(figures), "traced": not sizes.untraced, "changes": listed}))
    else:
        print("\n".join([*_described(config, figures), "", *_verdict(config, figures, changes)]))
    return 0


def _row(figures: Figures) -> dict[str, Any]:
    row = asdict(figures)
    row |= row.pop("server") or {}
    rounded = {key: round(value, 3) if isinstance(value, float) else value for key, value in row.items()}
    return {"fits": not figures.problems, **rounded}


def _described(config: Config, figures: Figures) -> list[str]:
    lines = [
        f"{printable(config.model.name)}: {figures.parameters / 1e9:.3g} billion parameters, "
        f"on GPUs of {figures.gpu_gib:g} GiB",
        "",
        f"trainer  {_gpus(figures.trainer_gpus)}: at the peak {figures.trainer_peak_gib:.1f} GiB each, of room for "
        f"{max(figures.trainer_room_gib, 0):.1f}; weights and optimizer are {figures.trainer_state_gib:.1f} of it",
    ]
    if server := figures.server:
        lines += [
            f"server   {_gpus(figures.server_gpus)}{', shared with the trainer' if figures.shared else ''}: "
            f"{server.server_gib:.1f} GiB each, of which {server.kv_cache_gib:.1f} are KV cache",
            f"         {server.kv_tokens:,} tokens in all: {server.kv_tokens_per_rollout:,} for each of "
            f"{config.orchestrator.slots:,} rollouts in flight",
        ]
    else:
        lines.append("server   not started by this config, so not sized")
    total = "ever more, as [keep] stands" if figures.disk_gib is None else f"up to {figures.disk_gib:,.0f} GiB"
    return [
        *lines,
        f"host     about {figures.host_gib:,.0f} GiB on each of the trainer's nodes",
        f"disk     {total}: {figures.weights_gib:.1f} GiB a step, and {figures.checkpoint_gib:.1f} a checkpoint",
    ]


def _verdict(config: Config, figures: Figures, changes: list[Change]) -> list[str]:
    if not figures.problems:
        server, longest = figures.server, config.model.max_seq_len
        if not server or server.kv_tokens_per_rollout >= longest:
            return ["It fits."]
        return [
            f"It fits. Rollouts will wait for the cache if they average over {server.kv_tokens_per_rollout:,} tokens; "
            f"{server.kv_tokens // longest:,} in flight never would."
        ]
    lines = [" ".join(["It does not fit.", *figures.problems])]
    for change, opening in zip(changes, ["The smallest change that does", "Without more GPUs"], strict=False):
        words = " ".join(f"--{key} {json.dumps(value).strip(chr(34))}" for key, value in change.settings.items())
        lines += [
            f"{opening}: {words}",
            f"  That takes {_gpus(change.gpus)} in all, {change.figures.trainer_peak_gib:.1f} GiB on each of the "
            f"trainer's, and {change.figures.host_gib:,.0f} GiB on its host.",
        ]
    return lines if changes else [*lines, "No few settings mend that. Take larger GPUs or a smaller model."]


def _gpus(count: int) -> str:
    return "1 GPU" if count == 1 else f"{count} GPUs"
