import io
import json
import os
from dataclasses import replace

import pytest
from loguru import logger
from rich.cells import cell_len
from rich.console import Console

from contracts.store.batches import Seal
from inflight_common.runtime.logs import log_to_file
from inflight_rl.commands import status
from inflight_rl.view.curve import BinnedCurve
from inflight_rl.view.follower import Follower
from inflight_rl.view.layout import render
from inflight_rl.view.limit import find_limit
from orchestrator.scheduling.reporting.live_status import LiveStatus, ServerStatus
from testkit.messages import names
from testkit.watched import add_evaluation, add_step, add_supervised_steps, edit_code, new_run

pytestmark = pytest.mark.quick

NAMES = ["[bold red]x[/]", "日本語の環境", *(f"env{index}" for index in range(30))]


def drawn(run, width=100, height=60, encoding="utf-8"):
    console = Console(file=io.TextIOWrapper(io.BytesIO(), encoding), width=width)
    return [line.plain for line in render(run, console, height)]


def envs(*names):
    return {"env": [{"id": "testkit.envs.echo", "name": name} for name in names]}


def warn(folder, message, json_lines=False):
    sink = log_to_file(folder.logs / "orchestrator.log", json_lines, libraries=False)
    logger.warning("{}", message)
    logger.remove(sink)


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    _, folder = new_run(tmp_path_factory.mktemp("crowded"), max_steps=40, orchestrator=envs(*NAMES))
    for step in range(1, 9):
        add_step(folder, step, dict.fromkeys(NAMES, step / 8))
    add_evaluation(folder, 0, {NAMES[0]: 0.125})
    add_evaluation(folder, 8, {NAMES[0]: 0.875})
    warn(folder, "the model said [blink]\x1b]0;title\x07\nand more")
    with folder.processes.hold("orchestrator"):
        return Follower(folder).poll(0)


def test_it_shows_progress_curves_staleness_and_warnings_as_text(crowded):
    text = "\n".join(drawn(crowded))
    assert "step 8/40" in text
    assert names(text, "1 min 4 s", "2 s")
    (line,) = [line for line in drawn(crowded) if line.startswith("[bold red]x[/]")]
    assert line.split()[2:] == ["1.000", "▁▂▃▄▅▆▇█", "0.12..1.00", "0.125", "->", "0.875"]
    assert "mean 0.5, most 1, bound 1" in text
    assert "No trainer is running" in text
    assert "the model said [blink]\\x1b]0;title\\x07" in text


@pytest.mark.parametrize("width", [1, 20, 40, 80, 200])
@pytest.mark.parametrize("height", [1, 5, 11, 23, 60])
def test_it_fits_any_terminal(crowded, width, height):
    lines = drawn(crowded, width, height)
    assert len(lines) <= height
    assert max(map(cell_len, lines)) <= width
    assert "\x1b" not in "".join(lines)
    if width >= 40 and height >= 5:
        for wanted in ("step 8/40", "limit now", "warning"):
            assert wanted in "\n".join(lines)


def test_environments_that_do_not_fit_are_counted(crowded):
    lines = drawn(crowded, 80, 23)
    shown = sum("1.000" in line for line in lines)
    assert f"and {32 - shown} more environments" in lines


def test_an_ascii_terminal_gets_ascii(crowded):
    lines = drawn(crowded, 50, encoding="ascii")
    assert "".join(lines).isascii()
    assert any("_..-=**#" in line for line in lines)


def test_a_poll_reads_only_what_is_new_and_final(tmp_path, monkeypatch):
    _, folder = new_run(tmp_path, orchestrator=envs("a"))
    follower, read, counts = Follower(folder), folder.metrics.read, []

    def counted(*arguments):
        rows, offset = read(*arguments)
        counts.append(len(rows))
        return rows, offset

    monkeypatch.setattr(folder.metrics, "read", counted)
    add_step(folder, 1, {"a": 0.25})
    add_step(folder, 2, {"a": -1.0}, publish=False)
    assert follower.poll(0).curves["a"].latest == 0.25
    add_step(folder, 2, {"a": 0.5})
    assert follower.poll(0).curves["a"].means(2, 10) == [0.25, 0.5]
    assert not follower.poll(0).finished
    assert sum(counts) == 6
    add_step(folder, 3, {"a": 1.0})
    assert follower.poll(0).finished


@pytest.mark.parametrize(("sealed", "chunks", "finished"), [(1, 1, True), (2, 0, True), (2, 1, False)])
def test_a_run_is_finished_where_its_data_ends(tmp_path, sealed, chunks, finished):
    _, folder = new_run(tmp_path, max_steps=40, orchestrator={**envs("a"), "max_epochs": 1})
    add_step(folder, 1, {"a": 0.5})
    folder.batches.write_seal(Seal(step=sealed, chunks=chunks, groups=chunks, ends_epochs=1))
    assert Follower(folder).poll(0).finished == finished


@pytest.mark.parametrize("json_lines", [False, True])
def test_warnings_are_followed_through_a_log_that_was_cut(tmp_path, json_lines):
    config, folder = new_run(tmp_path)
    warn(folder, "of an earlier start", json_lines)
    follower = Follower(folder, config)
    warn(folder, "first", json_lines)
    follower.poll(0)
    os.truncate(folder.logs / "orchestrator.log", 0)
    warn(folder, "second", json_lines)
    assert [entry.message for entry in follower.poll(0).warnings] == ["first", "second"]


def test_a_part_whose_heartbeat_stands_is_shown_as_silent(tmp_path):
    _, folder = new_run(tmp_path)
    follower = Follower(folder)
    with folder.processes.hold_for(os.getpid(), "trainer", "trainer", restarts=2) as listing:
        listing.update(state="running", beat=5)
        assert "trainer      running, 2 restarts" in drawn(follower.poll(0))
        lines = drawn(follower.poll(60))
    assert "trainer      silent, 2 restarts" in lines
    assert names("\n".join(lines), "limit now", "trainer", "not respond")


@pytest.mark.parametrize(("constant_share", "limit"), [(0.5, "trainer"), (1.0, "no_signal")])
def test_speed_is_advised_only_for_a_run_that_learns(tmp_path, constant_share, limit, capsys):
    _, folder = new_run(tmp_path, max_steps=40, orchestrator=envs("a"))
    follower, live = Follower(folder), LiveStatus(1, 1, 0, None, False, [ServerStatus("url", 1, None, None)])
    with folder.processes.hold("supervisor"):
        for step in range(1, 6):
            add_step(folder, step, {"a": 0.0}, groups=4, constant_share=constant_share, truncated_share=1, filtered=1)
            run = replace(follower.poll(0), status=live)
            assert step == 1 or find_limit(run).name == limit
    text, is_dead = "\n".join(drawn(run, 80, 23)), limit == "no_signal"
    assert ("\nwould help" not in text, "sampling.max_tokens" in text) == (is_dead, is_dead)
    assert "0.000 (20% left out)" in text
    status.main([str(folder.path), "--json"])
    assert [each["name"] for each in json.loads(capsys.readouterr().out)["problems"]] == ["dead_start"] * is_dead


def test_an_outage_that_holds_the_run_up_is_its_limit_and_an_edit_is_shown(tmp_path):
    _, folder = new_run(tmp_path, max_steps=40, orchestrator=envs("a"))
    for step in range(1, 6):
        add_step(folder, step, {"a": 0.5})
    edit_code(folder, "a", 4)
    with folder.processes.hold("supervisor"), folder.processes.hold("orchestrator"):
        run = Follower(folder).poll(0)
    servers = [ServerStatus("url", 5, None, None)]
    statuses = [LiveStatus(sealed, 5, 0, None, False, servers, outage="a") for sealed in (5, 6)]
    assert [find_limit(replace(run, status=each)).name for each in statuses] == ["outage", "trainer"]
    assert [line.split()[:4] for line in drawn(run) if "mine" in line] == [["edited", "from", "step", "4:"]]


def test_a_long_curve_keeps_its_shape():
    curve = BinnedCurve()
    for step in range(1, 8193):
        if not 4096 < step <= 6144:
            curve.add(step, step)
    assert curve.means(8192, 4) == [1024.5, 3072.5, None, 7168.5]


def test_supervised_steps_show_before_their_weights_do(tmp_path):
    _, folder = new_run(tmp_path, max_steps=9, sft={"path": "rows.jsonl", "steps": 5})
    add_supervised_steps(folder)
    with folder.processes.hold("supervisor"):
        text = "\n".join(drawn(Follower(folder).poll(0)))
    assert names(text, "step 2/9")
    assert names(text, "held out 3.000 -> 1.500", "4 rows skipped")
    assert names(text, "limit now", "learning from demonstrations")


@pytest.mark.parametrize(("weight", "lines"), [(1, []), ([[1, 1], [3, 0]], [["a", "25%", "█▅▃"]])])
def test_shares_are_drawn_on_one_scale_where_a_weight_has_a_schedule(tmp_path, weight, lines):
    orchestrator = {"env": [{"id": "a", "weight": weight}, {"id": "b"}]}
    _, folder = new_run(tmp_path, orchestrator=orchestrator)
    for step, share in enumerate([1, 0.6, 0.25], 1):
        add_step(folder, step, {"a": 0.5}, share=share)
    assert [line.split() for line in drawn(Follower(folder).poll(0)) if line.startswith("a ")][1:] == lines


def test_a_curriculum_has_its_shares_and_levels_drawn(tmp_path):
    _, folder = new_run(tmp_path, orchestrator={**envs("a", "b"), "curriculum": {}})
    for step, level in enumerate([1, 2, 8], 1):
        add_step(folder, step, {"a": 0.5}, share=1, level=level)
    lines = [line.split() for line in drawn(Follower(folder).poll(0)) if line.startswith("a ")]
    assert lines[1:] == [["a", "100%", "███"], ["a", "8.000", "▁▂█"]]
