import json
import os
import subprocess
import sys

import pytest

from inflight_common.runtime.logs import output_to, parse_line
from inflight_common.runtime.managed import ManagedProcess

pytestmark = pytest.mark.quick

SECRET = "correct-horse-battery"
PROGRAM = """
import logging, os, sys, warnings
from pathlib import Path
from loguru import logger
from inflight_common.runtime.logs import log_to_file, log_to_terminal

secret = os.environ["OPENAI_API_KEY"]
log_to_terminal("part")
log_to_file(Path(sys.argv[1]), sys.argv[2] == "True")
logger.warning("{}", "<red>{x}\\x1b[2J\\n2030-01-01 00:00:00.000 ERROR   forged " + secret)
library = logging.getLogger("library")
library.propagate = False
library.addHandler(logging.StreamHandler())
try:
    raise KeyError(secret)
except KeyError:
    logger.exception("ours")
    library.exception("theirs, with %s", secret)
warnings.warn("old")
assert not {"pydantic", "rich", "httpx"} & set(sys.modules), "a worker's environment may lack these"
"""


@pytest.mark.parametrize("json_lines", [False, True])
def test_every_sink_gets_text_without_secrets(tmp_path, json_lines):
    path, variables = tmp_path / "logs/part.log", {**os.environ, "OPENAI_API_KEY": SECRET}
    command = [sys.executable, "-c", PROGRAM, str(path), str(json_lines)]
    terminal = subprocess.run(command, env=variables, capture_output=True, text=True, check=True).stderr
    for text in (terminal, path.read_text()):
        assert SECRET not in text
        assert "\x1b" not in text
        assert text.count("KeyError: '${OPENAI_API_KEY}'") == 2
        assert text.count("theirs, with ${OPENAI_API_KEY}") == 1
    assert "part: warning: <red>{x}\\x1b[2J" in terminal
    entries = [entry for line in path.read_bytes().splitlines() if (entry := parse_line(line))]
    levels = [("WARNING", None), ("ERROR", None), ("ERROR", "library"), ("WARNING", "py.warnings")]
    assert [(entry.level, entry.library) for entry in entries] == levels
    if json_lines:
        assert [json.loads(line)["level"] for line in path.read_text().splitlines()] == [level for level, _ in levels]


def test_what_a_child_prints_is_redacted_even_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", SECRET)
    script = f"printf {SECRET[:9]}; sleep 0.1; echo {SECRET[9:]}; printf 'bad \\377, no end'"
    child = ManagedProcess(["sh", "-c", script], on_output=output_to(tmp_path / "child.log", json_lines=True))
    assert child.wait(60).output == "${OPENAI_API_KEY}\nbad \ufffd, no end\n"
    lines = [json.loads(line)["message"] for line in (tmp_path / "child.log").read_text().splitlines()]
    assert lines == ["${OPENAI_API_KEY}", "bad \ufffd, no end"]


def test_a_log_that_cannot_be_written_blocks_no_child(tmp_path):
    child = ManagedProcess(["seq", "100000"], on_output=output_to(tmp_path / "missing/child.log", json_lines=False))
    assert child.wait(60).output.endswith("100000\n")
