"""`trainer CONFIG`."""

import argparse
import os

from contracts.config import parse_config_arguments
from contracts.errors import ConfigError
from contracts.preflight import check_model
from contracts.process import PARENT_VARIABLE, log_to_file, run_main
from contracts.store.folder import RunFolder

# Libraries read these as they are imported. The user's own values win.
_ENVIRONMENT = {
    "GOMP_SPINCOUNT": "3000",  # idle threads soon sleep, and leave their core to the server
    "THP_MEM_ALLOC_ENABLE": "1",  # gradients are allocated anew each step; huge pages make that cheap
    "TORCH_CPP_LOG_LEVEL": "ERROR",
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}


def main() -> None:
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    by_hand = PARENT_VARIABLE not in os.environ
    run_main("trainer", lambda: _start(by_hand))


def _start(by_hand: bool) -> None:
    parser = argparse.ArgumentParser("trainer", description="Train on a run folder's batches, and publish weights.")
    config, _ = parse_config_arguments(parser)
    if config.trainer.nodes > 1 and config.trainer.rendezvous is None:
        raise ConfigError('trainer.nodes is above 1. Set trainer.rendezvous to "host:port" of one of the nodes.')
    check_model(config.model)
    folder = RunFolder.claim(config)
    log_to_file(folder.logs / "trainer.log")

    from trainer.process.launch import launch

    launch(config, folder, by_hand)


if __name__ == "__main__":
    main()
