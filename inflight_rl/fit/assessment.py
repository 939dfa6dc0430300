"""Sizes a config, and looks for changes if it does not fit."""

from dataclasses import dataclass

from loguru import logger

from contracts.config import Config
from contracts.config.model import check_model
from inflight_rl.fit.figures import Figures, figures_of
from inflight_rl.fit.placement import place
from inflight_rl.fit.sizer import sizer
from inflight_rl.fit.suggestions import Suggestion, smallest_change


@dataclass(frozen=True)
class Assessment:
    figures: Figures
    traced: bool  # otherwise the trainer's peak is only a formula's
    changes: list[Suggestion]  # the smallest that fits and, if that takes more GPUs, the smallest that takes none


def assess(config: Config, host_gpus: int | None, gpu_gib: float) -> Assessment:
    check_model(config.model)
    placement = place(config, host_gpus)
    with sizer() as ask:
        logger.info("tracing a step of the trainer")
        sizes = ask(placement.config, True)
        if sizes.untraced:
            logger.warning("this model can't be traced ({}), so its peak is only a formula's", sizes.untraced)
        figures, changes = figures_of(placement, sizes, gpu_gib), list[Suggestion]()
        if figures.problems:
            logger.info("looking for the smallest change that fits")
            for more_gpus in (True, False):
                if change := smallest_change(placement, sizes, gpu_gib, ask, more_gpus):
                    changes.append(change)
                if not change or change.gpus <= placement.gpus:
                    break
    return Assessment(figures, not sizes.untraced, changes)
