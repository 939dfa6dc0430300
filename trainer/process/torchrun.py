"""`torchrun -m trainer CONFIG`: this process is one rank, and torchrun is its launcher."""

import os
from contextlib import nullcontext
from functools import partial

from loguru import logger

from contracts.config import Config
from contracts.store.folder import RunFolder
from inflight_common.runtime.logs import log_to_file, log_to_terminal
from trainer.process.failures import RankFailure
from trainer.process.rank import check_devices, hold_node, run_rank


def run_under_torchrun(config: Config, folder: RunFolder, launcher: int) -> None:
    check_devices(config)
    with hold_node(folder, int(os.environ["GROUP_RANK"])) if os.environ["LOCAL_RANK"] == "0" else nullcontext():
        run_rank(config, launcher, partial(_print, config, folder))


def _print(config: Config, folder: RunFolder, failure: RankFailure) -> int:
    if failure.message:
        log_to_terminal("trainer")
        log_to_file(folder.logs / "trainer.log", config.log.json_lines)
        logger.error("error: {}", failure.message)
    return failure.code
