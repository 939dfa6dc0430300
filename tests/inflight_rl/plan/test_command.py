import json

import pytest

from inflight_common.errors import ConfigError
from inflight_rl.commands.plan import main
from testkit import ROOT
from testkit.messages import naming

WORKLOADS = ROOT / "configs" / "workloads.toml"
SMALL = """\
[small]
steps = 10
batch_size = 8
train_step_s = 4
env = [{ median_s = 6 }]
"""


@pytest.fixture
def plan(tmp_path, capsys):
    def run(text, *flags):
        (tmp_path / "w.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        main([str(tmp_path / "w.toml"), *flags])
        return capsys.readouterr().out

    return run


def test_the_three_workloads_meet_their_targets(plan):
    targets = {"long-tail": (31.5, 3.5), "skewed-mix": (30.5, 4.7), "tight-bound": (53.5, 3.0)}
    rows = [json.loads(line) for line in plan(WORKLOADS.read_text(), "--json").splitlines()]
    assert [(row["name"], row["limit"]) for row in rows] == list(
        zip(targets, ["slots", "staleness", "staleness"], strict=True)
    )
    for row, (step_s, staleness) in zip(rows, targets.values(), strict=True):
        assert row["seconds_per_step"] <= step_s
        assert row["mean_staleness"] <= staleness
        assert (row["wasted"], row["mix_error"], row["length_bias"]) == (0, 0, 0)


def test_the_report_and_its_json_compare_and_recommend(plan):
    row = json.loads(plan(SMALL, "--json", "--compare"))
    assert list(row["policies"]) == ["reserve", "in_order", "oversample", "synchronous"]
    assert row["policies"]["synchronous"]["seconds_per_step"] == 10
    assert (row["recommended"]["max_inflight_rollouts"], row["recommended"]["max_staleness"]) == (8, 1)
    report = plan(SMALL)
    assert "Limited by the slots" in report
    assert "max_inflight_rollouts = 8, max_staleness = 1" in report


@pytest.mark.parametrize("flag", ["--max_staleness", "--max-staleness", "--orchestrator.max_staleness"])
def test_keys_can_be_overridden(plan, flag):
    assert json.loads(plan(SMALL, "--json", flag, "0"))["seconds_per_step"] == 10


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(plan, encoding):
    assert plan(SMALL.replace("\n", "\r\n").encode(encoding), "--json") == plan(SMALL, "--json")


@pytest.mark.quick
def test_a_name_cannot_drive_the_terminal(plan):
    assert "\x1b" not in plan(SMALL.replace("[small]", '["\\u001b[2J"]'))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (SMALL + SMALL.replace("small", "next").replace("= 10", "= -1"), [], r"w\.toml:7: steps .*greater"),
        (SMALL.replace("median_s", "median"), [], "Did you mean median_s"),
        (SMALL + "dynamic_sampling = true", [], "dynamic_sampling has no effect"),
        (SMALL.replace("= 10", "= 10_000_000"), [], naming("steps", 1250000)),
        (SMALL.removeprefix("[small]"), [], naming("steps", "outside", "workload")),
        ("# nothing", [], "holds no workload"),
        ('output_dir = "runs/a"', [], "plan from its output_dir"),
        (SMALL, ["--only", "large"], "It has 'small'"),
        (SMALL, ["--max_inflight_rollouts", "0"], naming("--max_inflight_rollouts", "greater", 0)),
        (SMALL, ["--steps", "0"], "at least 1"),
    ],
)
def test_bad_input_is_named(plan, text, flags, message):
    with pytest.raises(ConfigError, match=message):
        plan(text, *flags)
