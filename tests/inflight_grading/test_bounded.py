import signal

import pytest

from inflight_grading.bounded import MEMORY_BYTES, verdict

pytestmark = pytest.mark.quick


def test_too_much_memory_is_a_no():
    assert verdict("builtins:bytearray", 2 * MEMORY_BYTES).result() is False
    assert verdict("builtins:bytearray", 1000).result() is True


def test_a_process_that_is_killed_is_a_failure_and_is_replaced():
    with pytest.raises(ChildProcessError):
        verdict("signal:raise_signal", signal.SIGKILL).result()
    assert verdict("operator:eq", 1, 1).result() is True


def test_a_missing_library_is_a_failure_that_names_it():
    with pytest.raises(ImportError, match="No module named 'no_such_parser'"):
        verdict("no_such_parser:parse").result()
