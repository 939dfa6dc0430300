import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.quick


def test_a_terminal_that_lacks_a_character_does_not_end_a_run():
    program = "from inflight_common.runtime.process import run_main; run_main('test', lambda: print('0.5 \\u00b1 0.1'))"
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env=environment)
    assert (result.returncode, result.stdout) == (0, "0.5 \\xb1 0.1\n")
