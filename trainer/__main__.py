"""`trainer CONFIG`, or `torchrun -m trainer CONFIG`."""

import argparse
import os
from functools import partial

from contracts.config import Config, parse_config_arguments
from contracts.config.model import check_model
from contracts.store.folder import RunFolder
from contracts.store.saving import unfinished_bytes
from inflight_common.errors import ConfigError
from inflight_common.host.torch_variables import torch_variables
from inflight_common.runtime.logs import log_to_file
from inflight_common.runtime.process import run_main
from inflight_common.runtime.stopping import stop


def main() -> None:
    os.environ.update(torch_variables())
    run_main("trainer", _start)


def _start() -> None:
    parser = argparse.ArgumentParser("trainer", description="Train on a run folder's batches, and publish weights.")
    config, _ = parse_config_arguments(parser)
    stop.grace_s = config.cluster.stop_timeout_s
    parent, under_torchrun = os.getppid(), "TORCHELASTIC_RUN_ID" in os.environ
    if under_torchrun:
        config = _with_torchruns_ranks(config)
    elif config.trainer.nodes > 1 and config.trainer.rendezvous is None:
        raise ConfigError('trainer.nodes is above 1. Set trainer.rendezvous to "host:port" of one of the nodes.')
    check_model(config.model)
    folder = RunFolder.claim(config)
    stop.progress = partial(unfinished_bytes, folder.path)
    log_to_file(folder.logs / "trainer.log", config.log.json_lines)

    from trainer.process import launch, torchrun

    if under_torchrun:
        torchrun.run_under_torchrun(config, folder, parent)
    else:
        launch.launch(config, folder)


def _with_torchruns_ranks(config: Config) -> Config:
    ranks, nodes, size = (int(os.environ[f"{scope}WORLD_SIZE"]) for scope in ("LOCAL_", "GROUP_", ""))
    if ranks * nodes != size:
        raise ConfigError(f"{nodes} nodes have {size} ranks, and this one {ranks}. Give all the same --nproc-per-node.")
    for key, flag, count in [("ranks", "--nproc-per-node", ranks), ("nodes", "--nnodes", nodes)]:
        if key in config.trainer.model_fields_set and (given := getattr(config.trainer, key)) != count:
            raise ConfigError(f"trainer.{key} is {given}, and torchrun's {flag} is {count}. Make them agree.")
    return config.model_copy(update={"trainer": config.trainer.model_copy(update={"ranks": ranks, "nodes": nodes})})


if __name__ == "__main__":
    main()
