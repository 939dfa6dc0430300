"""Lays a run's state out as lines that fit the terminal. All text goes in as `Text`, so none is ever read as markup."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from contracts.store.evaluations import EvalPoint
from contracts.store.processes import Process
from inflight_common.runtime.doing import Doing, duration
from inflight_common.secrets import redact
from inflight_common.text import counted, percent, printable
from inflight_rl.view.follower import RunState
from inflight_rl.view.limit import find_limit, steady_steps
from orchestrator.scheduling.reporting.bars import bar, describe_doing
from orchestrator.scheduling.reporting.batch import left_out_of_batches
from orchestrator.scheduling.reporting.health.monitor import LOG_PREFIX

_LABEL = 13
_MOST_WIDTH = 120
_NARROW = 72
_STATE_STYLES = {"running": "green", "finished": "green", "silent": "red", "restarting": "red"}
_ROLES = {
    "supervisor": "supervisor",
    "orchestrator": "orchestrator",
    "trainer": "trainer",
    "inference": "server",
    "tracker": "tracker",
}


@dataclass
class _Block:
    lines: list[Text]
    least: int  # lines that it keeps for as long as possible
    what: str = ""  # names the lines that were left out
    newest_last: bool = False

    def cut(self, count: int) -> list[Text]:
        if count >= len(self.lines):
            return self.lines
        if self.newest_last:
            return self.lines[len(self.lines) - count :]
        if self.what and count > 1:
            return [*self.lines[: count - 1], Text(f"and {len(self.lines) - count + 1} more {self.what}", "dim")]
        return self.lines[:count]


def render(run: RunState, console: Console, height: int) -> list[Text]:
    width, ascii_only = min(console.width, _MOST_WIDTH), console.options.ascii_only
    progress = _Block(_progress(run, width, ascii_only), 1)
    rewards = _Block(_losses(run) + _rewards(run, width, ascii_only), 4, "environments")
    shares = _Block(_shares_and_levels(run, width, ascii_only), 0, "lines")
    use = _Block(_use(run, ascii_only) + _edited(run), 3)
    processes = _Block(_processes(run, ascii_only), 4, "processes")
    limit = _Block(_limit(run, console, width), min(4, max(height - 2, 1)))
    health = _Block(_health(run, console, width), min(6, height // 4), "lines, which `rl status` shows")
    warnings = _Block(_warnings(run), 1, newest_last=True)
    by_need, counts, free = [progress, health, limit, warnings, rewards, use, processes], Counter[int](), height
    for least_only in (True, False):
        for block in by_need if least_only else [health, limit, processes, rewards, warnings, shares]:
            more = min(free, min(block.least if least_only else height, len(block.lines)) - counts[id(block)])
            counts[id(block)] += more
            free -= more
    in_order = (progress, rewards, shares, use, processes, health, limit, warnings)
    shown = [block.cut(counts[id(block)]) for block in in_order if counts[id(block)]]
    gap = [Text()] if free >= len(shown) else []
    lines = [line for block in shown for line in (*gap, *block)]
    return [_fit(line, console.width, ascii_only) for line in lines]


def seconds_left(run: RunState) -> float | None:
    rows, last = steady_steps(run), last_step(run)
    if not rows or last is None or not run.processes or run.finished:
        return None
    if run.step < run.config.sft_steps < last:  # nothing tells yet how long a step of RL takes
        return None
    return max(last - run.step, 0) * _step_s(run)


def last_step(run: RunState) -> int | None:
    """With `max_epochs` it is an estimate, from the examples left and the groups in a step."""
    ends, epochs = [run.config.max_steps], run.config.orchestrator.max_epochs
    if epochs and run.recent and (groups := fmean(row.get("groups", 0) for row in run.recent)):
        unused = {env.label for env in run.config.orchestrator.env if not env.weight}
        examples = sum(env.get("pool_normal", 0) for name, env in run.recent[-1]["env"].items() if name not in unused)
        ends.append(run.step if run.finished else max(round(epochs * examples / groups), run.step + 1))
    return min(filter(None, ends), default=None)


def _step_s(run: RunState) -> float:
    """The trainer's count misses its saving, and the orchestrator's is low while it runs ahead."""
    rows = steady_steps(run, at_least=20)
    return max(fmean(row["train_s"] + row["wait_for_batch_s"] for row in rows), fmean(row["step_s"] for row in rows))


def _progress(run: RunState, width: int, ascii_only: bool) -> list[Text]:
    last, left_s = last_step(run), seconds_left(run)
    of = "" if last is None else f"/{last}" if last == run.config.max_steps else f" of about {last}"
    notes = [f"{_step_s(run):.3g} s a step"] if steady_steps(run) else []
    if left_s is not None:
        notes.insert(0, f"{duration(left_s)} left")
    elif run.finished or not run.processes:
        notes.insert(0, "finished" if run.finished else "not running")
    head, tail = Text(f"step {run.step}{of}", "bold"), ", ".join(notes)
    name = _fit(_safe(run.path.name), 24, ascii_only)
    room = min(width - head.cell_len - len(tail) - name.cell_len - 6, 40)
    middle = [bar(run.step / last, room, ascii_only)] if last and room >= 8 else []
    return [Text("  ").join([*([name] if room >= 0 else []), head, *middle, Text(tail)])]


def _losses(run: RunState) -> list[Text]:
    if not run.recent or (row := run.recent[-1]).get("phase") != "sft":
        return []
    held_out = " -> ".join(map(_number, run.held_out_losses))
    parts = [
        f"loss {_number(row['loss'])}" if row["loss"] is not None else "",
        held_out and f"held out {held_out}",
        f"epoch {row['epoch']:.2f}",
        f"{counted(row['skipped_rows'], 'row')} skipped" * bool(row["skipped_rows"]),
    ]
    return [_labelled("supervised", Text(", ".join(filter(None, parts))))]


def _rewards(run: RunState, width: int, ascii_only: bool) -> list[Text]:
    labels = {env.label: env.eval_metric for env in run.config.orchestrator.env}
    titles = {
        name: printable(f"{name} {labels[name]}" if labels.get(name) else name)
        for name in {**labels, **run.evaluations}
    }
    if not (run.curves or run.evaluations):
        return []
    name_width = _name_width(titles.values(), width)
    evaluated = {name: " -> ".join(map(_held_out, each)) for name, each in run.evaluations.items()}
    held_out = max(16, *map(len, evaluated.values())) + 2 if evaluated and width >= 60 else 0
    left_out = {name: _without(_left_out(run, name)) for name in titles}
    note_width = max(map(len, left_out.values()))
    ranged = 14 if width >= 76 + note_width + max(held_out - 18, 0) else 0
    room = max(width - name_width - 9 - note_width - ranged - held_out - 1, 4)
    columns = min(room, max(last_step(run) or room, run.step, 8))
    head = f"{'reward':<{name_width}} {'latest':>7} {'':<{note_width + columns}}"
    head += "  range".ljust(ranged)[:ranged] + "  held out"[:held_out]
    lines = [Text(head, "dim")]
    for name, title in titles.items():
        line = _fit(_safe(title), name_width, ascii_only, pad=True)
        means = curve.means(run.step, columns) if (curve := run.curves.get(name)) else []
        known = [mean for mean in means if mean is not None]
        line.append(f" {_number(curve.latest) if curve else '':>7}", "bold")
        line.append(f"{left_out[name]:<{note_width}} ", "yellow")
        line.append(_sparkline(means, ascii_only).ljust(columns), "cyan")
        extent = f"  {_number(min(known), 2)}..{_number(max(known), 2)}" if known else ""
        line.append(f"{extent:<14}" if ranged else "", "dim")
        if held_out and name in evaluated:
            line.append(f"  {evaluated[name]}")
        lines.append(line)
    return lines


def _shares_and_levels(run: RunState, width: int, ascii_only: bool) -> list[Text]:
    scheduling = run.config.orchestrator
    adapts = scheduling.adapts_mix and len(scheduling.env) > 1
    shares = run.shares if adapts or any(isinstance(env.weight, list) for env in scheduling.env) else {}
    lines = []
    for title, curves, shown, scale in (("share", shares, percent, (0, 1)), ("level", run.levels, _number, ())):
        if not curves:
            continue
        name_width = _name_width(map(printable, run.shares), width)
        lines.append(Text(f"{title:<{name_width}} {'latest':>7}", "dim"))
        for name, curve in curves.items():
            line = _fit(_safe(name), name_width, ascii_only, pad=True).append(f" {shown(curve.latest):>7} ", "bold")
            means = curve.means(run.step, max(width - name_width - 10, 4))
            lines.append(line.append(_sparkline(means, ascii_only, scale), "cyan"))
    return lines


def _name_width(names: Iterable[str], width: int) -> int:
    return max(_LABEL - 1, min(max(map(cell_len, names)), width // 4))


def _left_out(run: RunState, env: str) -> float:
    """Of the groups behind the environment's latest mean."""
    steps = (row.get("env", {}).get(env, {}) for row in reversed(run.recent))
    return left_out_of_batches(next((figures for figures in steps if "reward" in figures), {}))


def _held_out(result: EvalPoint) -> str:
    return "failed" if result.reward is None else _number(result.reward) + _without(result.left_out)


def _without(share: float) -> str:
    return f" ({percent(share)} left out)" if share else ""


def _sparkline(means: list[float | None], ascii_only: bool, scale: tuple[float, ...] = ()) -> str:
    marks, known = "_.-=*#" if ascii_only else "▁▂▃▄▅▆▇█", [mean for mean in (*means, *scale) if mean is not None]
    low = min(known, default=0.0)
    span = max(max(known, default=0.0) - low, 1e-6)
    return "".join(" " if m is None else marks[round((m - low) / span * (len(marks) - 1))] for m in means)


def _use(run: RunState, ascii_only: bool) -> list[Text]:
    scheduling, lines = run.config.orchestrator, []
    if run.status:
        used, rows = run.status.inflight, steady_steps(run)
        line = bar(used / scheduling.slots, 20, ascii_only).append(f"  {used} of {scheduling.slots} in use")
        if seconds := sum(row["step_s"] for row in rows):
            line.append(f", {sum(row['slot_use'] * row['step_s'] for row in rows) / seconds:.0%} lately")
        lines.append(_labelled("slots", line))
    if run.recent and "max_staleness" in (row := run.recent[-1]):
        text = f"mean {row['staleness']:.1f}, most {row['max_staleness']}, bound {scheduling.max_staleness}"
        lines.append(_labelled("staleness", Text(text)))
    return lines


def _edited(run: RunState) -> list[Text]:
    return [_labelled("edited", _safe(f"from step {edit.step}: {edit.text}")) for edit in run.edits[-1:]]


def _processes(run: RunState, ascii_only: bool) -> list[Text]:
    """Ranks and workers are counted. One of them gets a line only if it is in trouble."""
    lines, ranks, workers = [], run.with_role("rank"), run.with_role("env")
    several_hosts = len({process.host for process in run.processes if process.host}) > 1
    for role, label in _ROLES.items():
        for process in run.with_role(role):
            own = [rank for rank in ranks if role == "trainer" and rank.host == process.host]
            line = _state([process, *own])
            line.append(f" on {process.host}" if several_hosts else "").append(f", {len(own)} ranks" * (len(own) > 1))
            note = describe_doing((own or [process])[0].doing, 16, ascii_only) or _note(run, process)
            if role != "supervisor" or note or process.state != "running":
                lines.append(_labelled(label, Text("  ").join([line, note])))
    if workers:
        envs = _state(workers).append(f"  {counted(len(workers), 'worker')}")
        lines.append(_labelled("environments", envs))
    servers = run.status.servers if run.status else []
    if servers and not run.with_role("inference"):
        up = sum(server.trouble is None for server in servers)
        state = Text(f"{up} of {len(servers)} up", "green" if up == len(servers) else "red")
        lines.append(_labelled("servers", Text("  ").join([state, _serving(run)])))
    return lines


def _state(processes: list[Process]) -> Text:
    """That of the one worst off."""
    order = ["silent", "restarting", "stopping", "starting", "running", "finished"]
    worst = min(processes, key=lambda process: order.index(process.state))
    text = Text.assemble((worst.state, _STATE_STYLES.get(worst.state, "yellow")))
    if len(processes) > 2 and worst.state in ("silent", "restarting"):
        text.append(f" ({printable(worst.name)})")
    restarts = (sum if worst.role == "env" else max)(process.restarts for process in processes)
    return text.append(f", {counted(restarts, 'restart')}" if restarts else "", "yellow")


def _note(run: RunState, process: Process) -> Text:
    if process.role == "tracker":
        return _safe(process.name.removeprefix("tracker-"))
    if process.role == "inference":
        return _serving(run)
    what, seconds = max(process.waiting.items(), key=lambda item: item[1], default=("", 0.0))
    return _safe(f"waiting for {what} {Doing(seconds=seconds).extent}" if what and process.state != "silent" else "")


def _serving(run: RunState) -> Text:
    servers = run.status.servers if run.status else []
    versions = sorted({server.version for server in servers if server.version is not None})
    loading = max((server.loading for server in servers if server.loading is not None), default=None)
    notes = [f"serving version {' to '.join(map(str, sorted({versions[0], versions[-1]})))}"] if versions else []
    notes += [f"loading version {loading}"] if loading is not None else []
    notes += [f"{server.url}: {server.trouble}" for server in servers if server.trouble and versions][:1]
    return _safe(", ".join(notes))


def _limit(run: RunState, console: Console, width: int) -> list[Text]:
    if (limit := find_limit(run)) is None:
        return []
    cause = _paragraph("limit now", limit.cause, "bold", console, width)
    return cause + _paragraph("would help", limit.help, "", console, width)


def _health(run: RunState, console: Console, width: int) -> list[Text]:
    lines: list[Text] = []
    for problem in run.problems:
        label, style = ("note", "") if problem.benign else ("problem", "bold red")
        lines += _paragraph(label, problem.cause, style, console, width)
        lines += _paragraph("what to do", problem.help, "", console, width)
    return lines


def _paragraph(label: str, text: str, style: str, console: Console, width: int) -> list[Text]:
    if not text:
        return []
    text = text[0].upper() + text[1:]
    if width < _NARROW:  # the first sentence, with no room lost to the label
        return list(Text.assemble((f"{label}: ", "dim"), _safe(text.split(". ")[0])).wrap(console, width))
    lines = _safe(text).wrap(console, width - _LABEL)
    return [_labelled("" if number else label, Text(line.plain, style)) for number, line in enumerate(lines)]


def _warnings(run: RunState) -> list[Text]:
    others = [entry for entry in run.warnings if not entry.message.startswith(LOG_PREFIX)]  # those have their lines
    return [
        _labelled(entry.level.lower(), _safe(f"{entry.time[11:19]} {entry.message}"), "yellow") for entry in others[-3:]
    ]


def _labelled(label: str, text: Text, style: str = "dim") -> Text:
    return Text.assemble((label.ljust(_LABEL), style), text)


def _safe(text: str) -> Text:
    return Text(printable(redact(text).replace("\n", " ")))


def _fit(text: Text, width: int, ascii_only: bool, pad: bool = False) -> Text:
    if ascii_only:
        text.plain = text.plain.encode("ascii", "replace").decode()
    text.rstrip()
    text.truncate(width, overflow="crop" if ascii_only else "ellipsis", pad=pad)
    return text


def _number(value: float, decimals: int = 3) -> str:
    return f"{value:.{decimals}f}" if abs(value) < 10 else f"{value:.3g}"
