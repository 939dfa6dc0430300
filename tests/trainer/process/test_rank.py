from pathlib import Path

import pytest
import torch

from contracts.store import files
from trainer.process.rank import _describe, reported_failure


def test_running_out_of_memory_names_the_keys_and_outranks_its_echo(tmp_path):
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**58)
    for rank, error in enumerate([RuntimeError("Connection closed by peer"), caught.value]):
        files.commit_record(tmp_path / f"{rank}.json", _describe(error, rank, Path("log")))
    assert str(reported_failure(tmp_path)).startswith("rank 1 ran out of memory. Lower trainer.micro_batch_tokens")
