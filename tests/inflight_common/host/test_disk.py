import errno
import resource

import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from contracts.store import files
from inflight_common.errors import ConfigError, ExitCode, RunError
from inflight_common.host.disk import full_disk

pytestmark = pytest.mark.quick

TENSORS = {"weight": torch.zeros(2**20)}
WRITERS = {
    "ours": lambda path: files.commit_file(path, [bytes(2**22)]),
    "safetensors": lambda path: save_file(TENSORS, path),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_write_that_the_system_refuses_is_known_whichever_library_made_it(writer, tmp_path):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**21, before[1]))
    try:
        with pytest.raises((OSError, SafetensorError)) as raised:
            WRITERS[writer](tmp_path / "file")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert full_disk(raised.value).exit_code == ExitCode.DISK_FULL


def test_it_is_found_behind_other_errors_and_only_where_it_happened():
    wrapped = ConfigError("can't write")
    wrapped.__context__ = OSError(errno.EDQUOT, "Disk quota exceeded", "/runs/a")
    assert "quota exceeded at /runs/a" in str(full_disk(ExceptionGroup("", [KeyError(), wrapped])))
    assert full_disk(OSError(errno.EACCES, "Permission denied")) is None
    assert full_disk(RunError("an environment failed: No space left on device")) is None
