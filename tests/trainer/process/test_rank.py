from pathlib import Path

import pytest
import torch

from trainer.process.rank import describe, reported_failure


def test_running_out_of_memory_names_the_keys_and_outranks_its_echo():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**58)
    errors = [RuntimeError("Connection closed by peer"), caught.value]
    failure = reported_failure([describe(error, rank, Path("log")) for rank, error in enumerate(errors)])
    assert str(failure).startswith("rank 1 ran out of memory. Lower trainer.micro_batch_tokens")
    assert failure.exit_code == 1, "a restart would run out of memory again"
