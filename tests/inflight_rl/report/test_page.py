"""The page, in real Chromium."""

import re
import shutil
from statistics import fmean

import pytest

from contracts.store import files
from inflight_common.errors import ConfigError
from inflight_rl.commands import report
from inflight_rl.report import sample
from testkit.invented_runs import HACK, encoded_group, invent_run, new_folder, ramp, sums, write_step
from testkit.loophole import ALPHABETS, STEPS, loophole_run
from testkit.messages import names
from testkit.runs import rl_lines
from testkit.watched import add_supervised_steps, edit_code, new_run

MARKUP = '</script><img src=x onerror="document.title=1"><a href="x">link</a> <b>&amp; %{y} $x$ <!--'
MADE_UP = f"The task has password=open-sesame-42 and sk-{'b2' * 12}"


def honest(rng, step, example):
    return sums(rng, example, 0.2 + 0.6 * ramp(step, 0, 40))


def hacked(rng, step, example):
    return sums(rng, example, 0.5, cheating=ramp(step, 20, 24))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    envs = {"sums": honest, "judged": hacked}
    return invent_run(tmp_path_factory.mktemp("runs") / "first", envs, 40, held_out=envs, trainer={"lr": 1e-5})


def traces(figure):
    figure.scroll_into_view_if_needed()
    figure.locator(".main-svg").first.wait_for()
    return figure.locator(".plot").evaluate("plot => plot.data")


def listed_steps(page):
    return [int(text.split()[1]) for text in page.locator(".list button strong").all_inner_texts()]


def test_curves_and_error_bars_are_those_of_the_metrics(opened, run):
    page, rows = opened(run.path), run.metrics.merged()
    figures = page.locator(".env").first.locator("figure")
    raw, _, held_out = traces(figures.first)
    assert raw["x"] == list(range(1, 41))
    assert raw["y"] == pytest.approx([row["env"]["sums"]["reward"] for row in rows[1:]], abs=1e-5)
    results = [row["eval_env"]["sums"] for row in rows[::10]]
    assert held_out["y"] == [each["reward"] for each in results]
    assert held_out["error_y"]["array"] == [each["stderr"] for each in results]
    assert figures.first.locator(".errorbar").count() == 5
    exact = traces(page.locator(".env").nth(1).locator("figure", has_text="exact"))[0]
    assert exact["y"] == pytest.approx([row["env"]["judged"]["components"]["exact"] for row in rows[1:]], abs=1e-5)

    figures.first.locator(".points path").nth(2).click(force=True)
    assert listed_steps(page) == [20] * 4

    *rollouts, steps = traces(page.locator("#timeline figure"))
    assert steps["text"] == [f"step {step}" for step in range(17, 25)]
    assert sum(trace["x"].count(None) for trace in rollouts) == 8 * 64


def test_groups_are_filtered_by_environment_step_reward_and_text(opened, run):
    page = opened(run.path)
    page.get_by_label("Environment", exact=True).select_option("judged")
    page.get_by_label("First step").fill("18")
    page.get_by_label("Last step").fill("25")
    assert listed_steps(page) == [step for step in range(18, 26) for _ in range(4)]
    page.get_by_label("Most reward").fill("0.5")
    groups = [(step, g) for step in range(18, 26) for g in run.batches.summaries(step) if g.env == "judged"]
    failing = [(step, group) for step, group in groups if any(each.reward == 0 for each in group.rollouts)]
    assert listed_steps(page) == [step for step, _ in failing]
    shown = re.findall(r"advantage (\S+)", page.inner_text("#group"))
    expected = sorted((each.advantage for each in failing[0][1].rollouts), reverse=True)
    assert [float(text) for text in shown] == pytest.approx(expected, abs=0.006)
    page.get_by_label("Text", exact=True).fill("THE  rubric")
    assert min(listed_steps(page)) == 21
    page.get_by_role("button", name="Clear").click()
    assert page.inner_text("#matches") == "320 groups match."


def test_a_sample_says_so_and_keeps_the_groups_of_a_finding(opened, run, monkeypatch):
    monkeypatch.setattr(sample, "MAX_GROUPS", 48)
    monkeypatch.setattr(sample, "MAX_BYTES", 100_000)
    page = opened(run.path)
    shown = int(re.search(r"sample\D+(\d+) of 320", page.inner_text("#matches"))[1])
    assert shown < 40
    page.locator(".finding button").click()
    assert listed_steps(page)[0] == 21
    suspects = page.locator(".rollout.suspect").all_inner_texts()
    assert suspects
    assert suspects == page.locator(".rollout", has_text=HACK).all_inner_texts()


def test_a_hack_in_one_of_three_environments_of_a_real_run_is_shown(opened, tmp_path):
    path = loophole_run(tmp_path)
    rows = rl_lines("rollouts", path)
    cheated = [row["step"] for row in rows if row["env"] == "second" and row["messages"][-1]["content"] == "!"]
    cheats = [cheated.count(step) for step in range(1, STEPS + 1)]
    page = opened(path)
    assert page.locator(".env").count() == len(ALPHABETS)
    [title] = page.locator(".finding h3").all_inner_texts()
    step = int(re.fullmatch(r"Worth a look: second, from step (\d+)", title)[1])
    # Of 32 rollouts a step, few cheated until then, and many soon after.
    assert sum(cheats[: step - 1][-3:]) < 3 * 14, (step, cheats)
    assert max(cheats[step:][:8]) >= 10, (step, cheats)
    page.locator(".finding button").click()
    assert set(page.locator(".rollout.suspect .assistant .text").all_inner_texts()) == {"!"}


def test_runs_are_compared_by_their_curves_and_the_settings_that_differ(opened, run, tmp_path):
    other = invent_run(tmp_path / "first", {"sums": honest, "new": honest}, 12, seed=1, trainer={"lr": 3e-5})
    page = opened(run.path, other.path)
    names = [f"{folder.path.parent.name}/first" for folder in (run, other)]
    drawn = traces(page.locator(".env figure").first)
    assert {trace["name"]: trace["x"][-1] for trace in drawn if "training" in trace["name"]} == {
        f"{names[0]}, training": 40,
        f"{names[1]}, training": 12,
    }
    assert page.locator("#settings tr", has_text="trainer.lr").inner_text().split()[1:] == ["1e-05", "3e-05"]
    assert "not evaluated" in page.inner_text("#results")
    page.get_by_label("Run", exact=True).select_option(names[1])
    assert page.inner_text("#matches") == "96 groups match."
    assert str(tmp_path) not in page.inner_text("main")


def test_seeds_of_one_config_are_drawn_as_their_mean_and_range(opened, run, tmp_path):
    envs, lengths = {"sums": honest}, {1: 20, 2: 24, 3: 24}
    seeds = [invent_run(tmp_path / f"s{n}", envs, steps, held_out=envs, seed=n) for n, steps in lengths.items()]
    page = opened(run.path, *(folder.path for folder in seeds))
    drawn = traces(page.locator(".env figure").first)
    for what, steps, read in (
        ("training", range(1, 21), lambda row: row["env"]["sums"]["reward"]),
        ("held out", [0, 10, 20], lambda row: row["eval"]["sums"]),
    ):
        at = [trace.get("name") for trace in drawn].index(f"{what}, mean of 3 seeds")
        columns = [[read(folder.metrics.merged()[step]) for folder in seeds] for step in steps]
        for trace, combine in zip(drawn[at - 2 : at + 1], (min, max, fmean), strict=True):
            assert trace["x"] == list(steps)
            assert trace["y"] == pytest.approx(list(map(combine, columns)), abs=1e-5)
    assert "s1, s2, s3: mean and range of 3 seeds" in page.locator(".env").first.inner_text()
    assert traces(page.locator(".env").first.locator("figure", has_text="Share of each step"))[0]["y"] == [0.5] * 40


def test_text_is_only_ever_text_and_keys_are_hidden(opened, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", key := "a1" * 12)
    calls = [{"id": "1", "type": "function", "function": {"name": MARKUP, "arguments": f'{{"q": "{key}"}}'}}]
    messages = [
        {"role": "user", "content": [{"type": "text", "text": MARKUP}]},
        {"role": "assistant", "content": None, "reasoning_content": MADE_UP, "tool_calls": calls},
        {"role": MARKUP, "content": "start " + "word " * 20_000 + "end"},
        {"role": "assistant", "content": f"{MARKUP}\x1b\u202e"},
    ]
    folder = new_folder(tmp_path / "<i>run", [MARKUP, "__proto__"])
    played = [(messages, 1.0, {MARKUP: 1.0, "constructor": float("nan")}), (messages[:1], 0.0, {})]
    for step in range(1, 26):
        write_step(folder, step, [encoded_group(2 * step, MARKUP, 2**60 + 1, played, step, answer=f"{MARKUP} 7")])
    page = opened(folder.path)
    assert page.inner_text("h1") == "<i>run"
    assert page.locator(".env h3").all_inner_texts() == [MARKUP, "__proto__"]
    texts = page.locator("#group .text").all_inner_texts()
    assert texts.pop(1) == page.inner_text("#group .answer .text") == f"{MARKUP} 7"
    assert re.fullmatch(r"start [word ]+\n\[… [\d,]+ characters.* …\]\n[word ]+ end", texts[3])
    assert texts[:3] == [MARKUP, MADE_UP, f'{MARKUP} {{"q": "${{HF_TOKEN}}"}}']
    assert texts[4] == f"{MARKUP}␛\\u202e"
    assert f"example {2**60 + 1}" in page.inner_text("#group")
    for figure in (page.locator(".env figure").nth(1), page.locator("#timeline figure")):
        traces(figure)
        figure.locator(".plot").evaluate("p => Plotly.Fx.hover(p, {xval: p.data[0].x[1], yval: p.data[0].y[1]})")
        assert MARKUP in figure.locator(".hoverlayer").text_content()
    assert page.locator("main img, main a, main b, main i").count() == 0
    assert key not in (tmp_path / "page.html").read_text()


def test_the_page_itself_forbids_requests(opened, run):
    page = opened(run.path)
    blocked = page.evaluate("""() => new Promise((resolve) => {
        addEventListener("securitypolicyviolation", (event) => resolve(event.effectiveDirective));
        document.body.append(Object.assign(new Image(), { src: "beside.png" }));
    })""")
    assert blocked == "img-src"
    opened.troubles[:] = [each for each in opened.troubles if "Content Security Policy" not in each]


def test_a_run_that_is_pruned_damaged_and_still_running_is_shown_with_notes(opened, run, tmp_path):
    folder = type(run)(shutil.copytree(run.path, tmp_path / "worn"))
    for step in range(1, 31):
        files.remove_folder(folder.batches.folder(step))
    chunk = folder.batches.folder(35) / "chunk_0.bin"
    chunk.write_bytes(chunk.read_bytes()[:-9])
    for saved in (folder.path / "config").iterdir():
        saved.write_text("{")
    folder.batches.write_chunk(41, 0, [])
    with folder.processes.hold("orchestrator"):
        page = opened(folder.path)
    overview = page.inner_text("#overview")
    assert "still running" in overview
    assert names(overview, "batches", "before step 31")
    assert names(overview, "step 35", "worn/batches/step_35/chunk_0.bin", "damaged")
    assert "config can't be read" in overview
    assert re.search(r"judged, from step 2[12]\b", overview)
    assert set(listed_steps(page)) == set(range(31, 41)) - {35}


def test_only_a_healthy_run_is_called_calm(opened, tmp_path):
    def never(rng, step, example):
        return sums(rng, example, 0.0)

    page = opened(invent_run(tmp_path / "healthy", {"sums": honest}, 30).path)
    assert (page.locator(".problems").count(), "Nothing stands out" in page.inner_text("#results")) == (0, True)

    folder = invent_run(tmp_path / "dead", {"sums": honest, MARKUP: never}, 30, held_out={"sums": honest})
    figures = {"examples": 32, "failures": 32, "reward": 1.0, "stderr": 0.0}
    folder.metrics.append("eval", 30, {"eval": {"sums": 1.0}, "eval_env": {"sums": figures}})
    page = opened(folder.path)
    dead, incomplete = page.locator(".problems li").all_inner_texts()
    assert (MARKUP in dead, "120 groups in steps 1 to 30" in dead, "50%" in incomplete) == (True, True, True)
    assert "Nothing stands out" not in page.inner_text("main")
    assert "1.00 ± 0.00 (50% left out)" in page.inner_text("#results")
    assert traces(page.locator(".env figure").first)[-1]["text"] == ["", "", "", "50% left out"]


def test_an_edited_reward_is_marked_and_is_no_hack_but_hides_none(opened, tmp_path):
    def regraded(rng, step, example):
        messages, reward, components = sums(rng, example, 0.5, cheating=ramp(step, 45, 49))
        return messages, reward + (step > 20), components

    def findings(page):
        titles = page.locator(".finding h3").all_inner_texts()
        return [
            (env, int(step) // 10) for title in titles for env, step in re.findall(r"(\w+), from step (\d+)", title)
        ]

    envs = {"regraded": regraded, "judged": hacked}
    folder = invent_run(tmp_path / "edited", envs, 64, held_out=envs)
    assert ("regraded", 2) in findings(opened(folder.path))
    edit_code(folder, "regraded", 21)
    page = opened(folder.path)
    assert findings(page) == [("regraded", 4), ("judged", 2)]
    assert ["edit" in row for row in page.locator("#results tbody tr").all_inner_texts()] == [True, False]
    for card, steps in zip(page.locator(".env").all(), ([21], []), strict=True):
        traces(figure := card.locator("figure").first)
        marks = figure.locator(".plot").evaluate("plot => plot.layout.annotations")
        assert [mark["x"] for mark in marks if mark["text"] == "edited"] == steps


def test_a_run_without_a_step_says_so(opened, tmp_path):
    assert "No step" in opened(new_folder(tmp_path / "new", ["sums"]).path).inner_text("main")


def test_chosen_steps_narrow_the_groups(opened, run):
    page = opened(run.path, steps=range(5, 7))
    assert listed_steps(page)[:17] == [5] * 8 + [6] * 8 + [21]


def test_the_command_names_the_file_and_overwrites_only_pages(run, tmp_path, capsys):
    report.main([str(run.path)])
    assert capsys.readouterr().out == f"The report is in {run.path / 'report.html'}\n"
    assert (run.path / "report.html").stat().st_size > 1e6
    with pytest.raises(ConfigError, match=r" \.html"):
        report.main([str(run.path), "--output", str(tmp_path / "run.toml")])
    with pytest.raises(ConfigError, match="can't write"):
        report.main([str(run.path), "--output", str(run.path / "run.json" / "page.html")])
    with pytest.raises(ConfigError, match="not a run folder"):
        report.main([str(run.path), str(tmp_path / "typo")])


def test_a_warm_up_shows_its_held_out_loss_and_its_demonstrations(opened, tmp_path):
    _, folder = new_run(tmp_path, max_steps=2, sft={"path": "rows.jsonl"}, orchestrator=None)
    add_supervised_steps(folder)
    page = opened(folder.path)
    curve = traces(page.locator("figure", has_text="Held-out loss"))[0]
    assert (curve["x"], curve["y"]) == ([0, 2], [3.0, 1.5])
    assert names(overview := page.locator("#overview").inner_text(), "2 of them supervised")
    assert names(overview, "4 rows", "could not be used")
    page.locator(".list button").first.click()
    assert "demonstration" in (shown := page.locator("#group .rollout").inner_text())
    assert "reward" not in shown
    assert page.locator(".env").count() == page.locator("#timeline").count() == 0
