"""Named as a trainer's loss, this makes its checkpoints many small files, of which it writes ten a second."""

import time

from contracts.store import checksums
from trainer.saving import shards


def loss(tokens, settings):
    return -tokens.advantages * tokens.logprobs


def _settle_slowly(path, settle=checksums.settle):
    time.sleep(0.1)
    return settle(path)


shards.FILE_BYTES = 20_000
checksums.settle = _settle_slowly
