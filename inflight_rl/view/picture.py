"""Lays a look out as lines that fit the terminal. All text goes in as `Text`, so none is ever read as markup."""

from collections import Counter
from dataclasses import dataclass
from statistics import fmean

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from contracts.store.processes import Process
from inflight_common.runtime.doing import Doing, duration
from inflight_common.secrets import redact
from inflight_common.text import printable
from inflight_rl.view.follower import HeldOut, Look
from inflight_rl.view.limit import find_limit, steady_steps
from orchestrator.scheduling.reporting.bars import bar, describe_doing
from orchestrator.scheduling.reporting.health.monitor import LOG_PREFIX
from orchestrator.scheduling.reporting.left_out import left_out_of_batches, percent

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


def picture(look: Look, console: Console, height: int) -> list[Text]:
    width, ascii_only = min(console.width, _MOST_WIDTH), console.options.ascii_only
    progress = _Block(_progress(look, width, ascii_only), 1)
    rewards = _Block(_rewards(look, width, ascii_only), 4, "environments")
    use = _Block(_use(look, ascii_only) + _edited(look), 3)
    processes = _Block(_processes(look, ascii_only), 4, "processes")
    limit = _Block(_limit(look, console, width), min(4, max(height - 2, 1)))
    health = _Block(_health(look, console, width), min(6, height // 4), "lines, which `rl status` shows")
    warnings = _Block(_warnings(look), 1, newest_last=True)
    by_need, counts, free = [progress, health, limit, warnings, rewards, use, processes], Counter[int](), height
    for least_only in (True, False):
        for block in by_need if least_only else [health, limit, processes, rewards, warnings]:
            more = min(free, min(block.least if least_only else height, len(block.lines)) - counts[id(block)])
            counts[id(block)] += more
            free -= more
    in_order = (progress, rewards, use, processes, health, limit, warnings)
    shown = [block.cut(counts[id(block)]) for block in in_order if counts[id(block)]]
    gap = [Text()] if free >= len(shown) else []
    lines = [line for block in shown for line in (*gap, *block)]
    return [_fit(line, console.width, ascii_only) for line in lines]


def seconds_left(look: Look) -> float | None:
    rows, last = steady_steps(look), last_step(look)
    if not rows or last is None or not look.processes or look.finished:
        return None
    return max(last - look.step, 0) * _step_s(look)


def last_step(look: Look) -> int | None:
    """With `max_epochs` it is an estimate, from the examples left and the groups in a step."""
    ends, epochs = [look.config.max_steps], look.config.orchestrator.max_epochs
    if epochs and look.recent and (groups := fmean(row.get("groups", 0) for row in look.recent)):
        examples = sum(env.get("pool_normal", 0) for env in look.recent[-1]["env"].values())
        ends.append(look.step if look.finished else max(round(epochs * examples / groups), look.step + 1))
    return min(filter(None, ends), default=None)


def _step_s(look: Look) -> float:
    """The trainer's count misses its saving, and the orchestrator's is low while it runs ahead."""
    rows = steady_steps(look, at_least=20)
    return max(fmean(row["train_s"] + row["wait_for_batch_s"] for row in rows), fmean(row["step_s"] for row in rows))


def _progress(look: Look, width: int, ascii_only: bool) -> list[Text]:
    last, left_s = last_step(look), seconds_left(look)
    of = "" if last is None else f"/{last}" if last == look.config.max_steps else f" of about {last}"
    notes = [f"{_step_s(look):.3g} s a step"] if steady_steps(look) else []
    if left_s is not None:
        notes.insert(0, f"{duration(left_s)} left")
    elif look.finished or not look.processes:
        notes.insert(0, "finished" if look.finished else "not running")
    head, tail = Text(f"step {look.step}{of}", "bold"), ", ".join(notes)
    name = _fit(_safe(look.path.name), 24, ascii_only)
    room = min(width - head.cell_len - len(tail) - name.cell_len - 6, 40)
    middle = [bar(look.step / last, room, ascii_only)] if last and room >= 8 else []
    return [Text("  ").join([*([name] if room >= 0 else []), head, *middle, Text(tail)])]


def _rewards(look: Look, width: int, ascii_only: bool) -> list[Text]:
    labels = {env.label: env.eval_metric for env in look.config.orchestrator.env}
    titles = {
        name: printable(f"{name} {labels[name]}" if labels.get(name) else name)
        for name in {**labels, **look.evaluations}
    }
    if not (look.curves or look.evaluations):
        return []
    name_width = max(_LABEL - 1, min(max(map(cell_len, titles.values())), width // 4))
    evaluated = {name: " -> ".join(map(_held_out, each)) for name, each in look.evaluations.items()}
    held_out = max(16, *map(len, evaluated.values())) + 2 if evaluated and width >= 60 else 0
    left_out = {name: _without(_left_out(look, name)) for name in titles}
    note_width = max(map(len, left_out.values()))
    ranged = 14 if width >= 76 + note_width + max(held_out - 18, 0) else 0
    room = max(width - name_width - 9 - note_width - ranged - held_out - 1, 4)
    columns = min(room, max(last_step(look) or room, look.step, 8))
    head = f"{'reward':<{name_width}} {'latest':>7} {'':<{note_width + columns}}"
    head += "  range".ljust(ranged)[:ranged] + "  held out"[:held_out]
    lines = [Text(head, "dim")]
    for name, title in titles.items():
        line = _fit(_safe(title), name_width, ascii_only, pad=True)
        means = curve.means(look.step, columns) if (curve := look.curves.get(name)) else []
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


def _left_out(look: Look, env: str) -> float:
    """Of the groups behind the environment's latest mean."""
    steps = (row.get("env", {}).get(env, {}) for row in reversed(look.recent))
    return left_out_of_batches(next((figures for figures in steps if "reward" in figures), {}))


def _held_out(result: HeldOut) -> str:
    return "failed" if result.reward is None else _number(result.reward) + _without(result.left_out)


def _without(share: float) -> str:
    return f" ({percent(share)} left out)" if share else ""


def _sparkline(means: list[float | None], ascii_only: bool) -> str:
    marks, known = "_.-=*#" if ascii_only else "▁▂▃▄▅▆▇█", [mean for mean in means if mean is not None]
    low = min(known, default=0.0)
    span = max(max(known, default=0.0) - low, 1e-6)
    return "".join(" " if m is None else marks[round((m - low) / span * (len(marks) - 1))] for m in means)


def _use(look: Look, ascii_only: bool) -> list[Text]:
    scheduling, lines = look.config.orchestrator, []
    if look.status:
        used, rows = look.status.inflight, steady_steps(look)
        line = bar(used / scheduling.slots, 20, ascii_only).append(f"  {used} of {scheduling.slots} in use")
        if seconds := sum(row["step_s"] for row in rows):
            line.append(f", {sum(row['slot_use'] * row['step_s'] for row in rows) / seconds:.0%} lately")
        lines.append(_labelled("slots", line))
    if look.recent and "max_staleness" in (row := look.recent[-1]):
        text = f"mean {row['staleness']:.1f}, most {row['max_staleness']}, bound {scheduling.max_staleness}"
        lines.append(_labelled("staleness", Text(text)))
    return lines


def _edited(look: Look) -> list[Text]:
    return [_labelled("edited", _safe(f"from step {edit.step}: {edit.text}")) for edit in look.edits[-1:]]


def _processes(look: Look, ascii_only: bool) -> list[Text]:
    """Ranks and workers are counted. One of them gets a line only if it is in trouble."""
    lines, ranks, workers = [], look.of("rank"), look.of("env")
    several_hosts = len({process.host for process in look.processes if process.host}) > 1
    for role, label in _ROLES.items():
        for process in look.of(role):
            own = [rank for rank in ranks if role == "trainer" and rank.host == process.host]
            line = _state([process, *own])
            line.append(f" on {process.host}" if several_hosts else "").append(f", {len(own)} ranks" * (len(own) > 1))
            note = describe_doing((own or [process])[0].doing, 16, ascii_only) or _note(look, process)
            if role != "supervisor" or note or process.state != "running":
                lines.append(_labelled(label, Text("  ").join([line, note])))
    if workers:
        envs = _state(workers).append(f"  {len(workers)} {'workers' if len(workers) > 1 else 'worker'}")
        lines.append(_labelled("environments", envs))
    servers = look.status.servers if look.status else []
    if servers and not look.of("inference"):
        up = sum(server.trouble is None for server in servers)
        state = Text(f"{up} of {len(servers)} up", "green" if up == len(servers) else "red")
        lines.append(_labelled("servers", Text("  ").join([state, _serving(look)])))
    return lines


def _state(processes: list[Process]) -> Text:
    """That of the one worst off."""
    order = ["silent", "restarting", "stopping", "starting", "running", "finished"]
    worst = min(processes, key=lambda process: order.index(process.state))
    text = Text.assemble((worst.state, _STATE_STYLES.get(worst.state, "yellow")))
    if len(processes) > 2 and worst.state in ("silent", "restarting"):
        text.append(f" ({printable(worst.name)})")
    restarts = (sum if worst.role == "env" else max)(process.restarts for process in processes)
    return text.append(f", {restarts} restart{'s' * (restarts > 1)}" if restarts else "", "yellow")


def _note(look: Look, process: Process) -> Text:
    if process.role == "tracker":
        return _safe(process.name.removeprefix("tracker-"))
    if process.role == "inference":
        return _serving(look)
    what, seconds = max(process.waiting.items(), key=lambda item: item[1], default=("", 0.0))
    return _safe(f"waiting for {what} {Doing(seconds=seconds).extent}" if what and process.state != "silent" else "")


def _serving(look: Look) -> Text:
    servers = look.status.servers if look.status else []
    versions = sorted({server.version for server in servers if server.version is not None})
    loading = max((server.loading for server in servers if server.loading is not None), default=None)
    notes = [f"serving version {' to '.join(map(str, sorted({versions[0], versions[-1]})))}"] if versions else []
    notes += [f"loading version {loading}"] if loading is not None else []
    notes += [f"{server.url}: {server.trouble}" for server in servers if server.trouble and versions][:1]
    return _safe(", ".join(notes))


def _limit(look: Look, console: Console, width: int) -> list[Text]:
    if (limit := find_limit(look)) is None:
        return []
    cause = _paragraph("limit now", limit.cause, "bold", console, width)
    return cause + _paragraph("would help", limit.help, "", console, width)


def _health(look: Look, console: Console, width: int) -> list[Text]:
    lines: list[Text] = []
    for problem in look.problems:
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


def _warnings(look: Look) -> list[Text]:
    others = [entry for entry in look.warnings if not entry.message.startswith(LOG_PREFIX)]  # those have their lines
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
