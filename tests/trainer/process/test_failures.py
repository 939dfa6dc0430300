import errno
from pathlib import Path

import pytest
import torch
from torch.distributed import DistBackendError

from inflight_common.errors import ExitCode
from inflight_common.runtime.vitals import vitals
from testkit.messages import names
from tests.trainer.support import make_config
from trainer.process.failures import describe, reported_failure
from trainer.world import ProcessGroupError

pytestmark = pytest.mark.quick

CONFIG = make_config("any")


def nccl(kind, last):
    return DistBackendError(f"NCCL error in: NCCLUtils.cpp:94, NCCL version 2.28.9\n{kind}: …\nLast error:\n{last}")


@pytest.fixture(autouse=True)
def has_trained(monkeypatch):
    monkeypatch.setattr(vitals, "state", "running")


def test_running_out_of_memory_names_the_keys_and_outranks_the_lost_connection():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**58)
    errors = [RuntimeError("Connection closed by peer"), caught.value]
    failure = reported_failure([describe(error, rank, Path("log"), CONFIG) for rank, error in enumerate(errors)])
    assert names(str(failure), "rank 1", "out of memory", "trainer.micro_batch_tokens")
    assert failure.exit_code == 1, "a restart would run out of memory again"


@pytest.mark.parametrize(
    ("error", "restarted", "words"),
    [
        (nccl("ncclInvalidUsage", "Duplicate GPU detected"), False, "Duplicate GPU detected"),
        (nccl("ncclUnhandledCudaError", "Cuda failure 2 'out of memory'"), False, "ran out of memory"),
        (nccl("ncclSystemError", "Call to ibv_reg_mr failed"), True, "ibv_reg_mr"),
        (nccl("ncclRemoteError", "Connection closed by remote peer"), True, "lost another rank"),
        (RuntimeError("[gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting"), True, "lost another rank"),
        (RuntimeError("CUDA error: uncorrectable ECC error encountered"), True, "ECC"),
        (RuntimeError("CUDA error: device-side assert triggered"), False, "device-side assert"),
        (OSError(errno.EIO, "Input/output error"), True, "Input/output"),
        (IndexError("index 9 is out of bounds"), False, "index 9"),
        (ProcessGroupError("no interface"), False, "no interface"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_only_what_may_pass_is_restarted(error, restarted, words):
    report = describe(error, 0, Path("log"), CONFIG)
    assert report.code == (ExitCode.CRASHED if restarted else ExitCode.FAILED)
    assert report.is_secondary == (words == "lost another rank")
    assert words in report.message


def test_a_backward_pass_that_fails_points_at_the_users_loss():
    loss = torch.ones(1, requires_grad=True).exp()
    with pytest.raises(RuntimeError) as caught:
        loss.mul_(2).backward()
    report = describe(caught.value, 0, Path("log"), make_config("any", trainer={"algorithm": {"loss": "mine:loss"}}))
    assert report.code == ExitCode.FAILED
    assert "mine:loss" in report.message
