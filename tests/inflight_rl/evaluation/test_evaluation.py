"""What is refused before a server starts. `end_to_end/test_learning.py` has whole evaluations."""

import pytest

from contracts.config import load_config
from inflight_common.errors import ConfigError
from inflight_rl.evaluation.evaluation import evaluate
from testkit.messages import naming
from testkit.watched import config_without_a_model

pytestmark = pytest.mark.quick


def test_earlier_transcripts_are_not_overwritten(tmp_path):
    (earlier := tmp_path / "eval.jsonl").write_text("kept")
    with pytest.raises(ConfigError, match=naming(earlier, "--transcripts")):
        evaluate(load_config(config_without_a_model(tmp_path)), 0, earlier)
    assert earlier.read_text() == "kept"


def test_an_unknown_environment_is_named(tmp_path):
    config = config_without_a_model(tmp_path, orchestrator={"env": [{"id": "word-recal"}]})
    with pytest.raises(ConfigError, match=naming('"word-recal"', "word-recall")):
        evaluate(load_config(config), 0, None)
