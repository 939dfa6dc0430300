"""Follows a run folder. Each poll reads only what was added since the last, and memory stays bounded."""

from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from contracts.config import Config
from contracts.store.edits import Edit, edits
from contracts.store.evaluations import EvalPoint, eval_points
from contracts.store.folder import RunFolder
from contracts.store.metrics import Row
from contracts.store.processes import Process
from inflight_common.errors import RunError
from inflight_common.runtime.logs import Entry, parse_line
from inflight_rl.data.completion import is_last_step
from inflight_rl.view.curve import BinnedCurve
from orchestrator.scheduling.reporting.batch import shown_reward
from orchestrator.scheduling.reporting.health import Health, Problem
from orchestrator.scheduling.reporting.live_status import LiveStatus
from orchestrator.scheduling.reporting.metrics_reader import MetricsReader

_RECENT_STEPS = 64
_KEPT_WARNINGS = 8
_LOG_TAIL_BYTES = 2**16
_SILENT_S = 10.0
_ECHOED_LOGS = ("env-", "tracker-")  # the orchestrator repeats what matters of these


@dataclass(frozen=True)
class RunState:
    """A run at one moment."""

    path: Path
    config: Config
    step: int
    recent: list[Row]  # the latest trained steps, oldest first
    curves: dict[str, BinnedCurve]  # by environment
    evaluations: dict[str, list[EvalPoint]]  # the first and, if there is another, the latest
    edits: list[Edit]
    problems: list[Problem]  # those that are not over
    is_stalled: bool  # the run learns nothing
    processes: list[Process]
    status: LiveStatus | None
    warnings: list[Entry]  # the latest, oldest first
    finished: bool
    held_out_losses: tuple[float, ...] = ()  # on demonstrations: the first and the latest
    shares: dict[str, BinnedCurve] = field(default_factory=dict)  # of each step's groups, by environment
    levels: dict[str, BinnedCurve] = field(default_factory=dict)  # the mean of those groups', likewise

    def with_role(self, *roles: str) -> list[Process]:
        return [process for process in self.processes if process.role in roles]


class Follower:
    def __init__(self, folder: RunFolder, config: Config | None = None) -> None:
        """Without a config, it follows the one that the run last started with."""
        self._folder, self._given = folder, config
        self._config = config or folder.saved_config()
        self._orchestrators: list[int] | None = None
        self._edits: list[Edit] = []
        self._lineage: str | None = None
        self._read_for: tuple[str | None, Config, list[Edit]] | None = None
        self._health = Health(self._config)
        self._reader = MetricsReader(folder)
        self._recent: deque[Row] = deque(maxlen=_RECENT_STEPS)
        self._curves: dict[str, BinnedCurve] = {}
        self._shares: dict[str, BinnedCurve] = {}
        self._levels: dict[str, BinnedCurve] = {}
        self._evaluations: dict[str, list[EvalPoint]] = {}
        self._held_out_losses: tuple[float, ...] = ()
        self._warnings: dict[str, Entry] = {}
        self._beats: dict[tuple[str, int], tuple[int, float]] = {}
        # `rl train` shows no warning of an earlier start.
        self._log_offsets = {path: path.stat().st_size for path in self._logs()} if config else {}

    def poll(self, now_s: float, leaving: bool = False) -> RunState:
        """`leaving` is for a supervisor's last poll, which leaves the supervisor out."""
        listed = self._folder.processes.overview()
        processes = self._mark_silent([each for each in listed if not (leaving and each.role == "supervisor")], now_s)
        orchestrators = [process for process in processes if process.role == "orchestrator"]
        figures = next((each.doing.figures for each in orchestrators if each.doing.figures), None)
        pids = [each.pid for each in orchestrators if each.doing.figures]
        if pids != self._orchestrators:
            self._orchestrators = pids
            with suppress(RunError, OSError):
                self._config = self._given or self._folder.saved_config()
                self._edits = edits(self._folder)
        self._read_metrics()
        self._read_warnings()
        step = self._reader.published
        working = any(each.role in ("supervisor", "orchestrator", "trainer") for each in processes)
        if not working:
            self._health.end(self._folder.metrics)
        status = msgspec.convert(figures, LiveStatus) if figures else None
        resumed_at = self._edits[-1].step if working and self._edits else 0
        problems = self._health.problems(status.collecting if status else {}, resumed_at)
        return RunState(
            path=self._folder.path,
            config=self._config,
            step=step,
            recent=list(self._recent),
            curves=self._curves,
            evaluations=self._evaluations,
            edits=self._edits,
            problems=[each for each in problems if not each.over],
            is_stalled=self._health.is_stalled,
            processes=processes,
            status=status,
            warnings=list(self._warnings.values()),
            finished=not working and is_last_step(step, self._config, self._folder),
            held_out_losses=self._held_out_losses,
            shares=self._shares,
            levels=self._levels,
        )

    def _mark_silent(self, processes: list[Process], now_s: float) -> list[Process]:
        """Parts that were started by hand have no supervisor to notice that their heartbeat stands."""
        before, self._beats = self._beats, {}
        for index, process in enumerate(processes):
            key = (process.name, process.pid)
            beat, since_s = before.get(key, (-1, now_s))
            self._beats[key] = (process.beat, since_s if beat == process.beat else now_s)
            if process.beat and process.state == "running" and now_s - self._beats[key][1] > _SILENT_S:
                processes[index] = msgspec.structs.replace(process, state="silent")
        return processes

    def _read_metrics(self) -> None:
        with suppress(OSError, RunError):  # a folder of batches alone has none
            self._lineage = self._folder.lineages.newest().name
        # After a rewind, what was read may no longer be true. Under another config, it may mean something else.
        if self._read_for != (self._lineage, self._config, self._edits):
            self._read_for = (self._lineage, self._config, self._edits)
            self._reader, self._health = MetricsReader(self._folder), Health(self._config, self._edits)
            self._recent.clear()
            self._curves, self._shares, self._levels, self._evaluations, self._held_out_losses = {}, {}, {}, {}, ()
        for steps, evaluations in self._reader.read():
            self._note(steps, evaluations)

    def _note(self, steps: list[Row], evaluations: list[Row]) -> None:
        envs = {env.label: env for env in self._config.orchestrator.env}
        for row in (*steps, *evaluations):
            self._health.add(row)
        for row in steps:
            self._recent.append(row)
            for key in ("held_out_loss_before", "held_out_loss"):
                if row.get(key) is not None:
                    self._held_out_losses = (*self._held_out_losses[:1], row[key])
            for name, figures in row.get("env", {}).items():
                if name in envs and "reward" in figures:
                    self._curves.setdefault(name, BinnedCurve()).add(row["step"], shown_reward(envs[name], figures)[1])
                for key, curves in (("share", self._shares), ("level", self._levels)):
                    if name in envs and key in figures:
                        curves.setdefault(name, BinnedCurve()).add(row["step"], figures[key])
        for row in evaluations:
            for name, latest in eval_points(row).items():
                first = [
                    each
                    for each in self._evaluations.get(name, [])[:1]
                    if self._config.sft_steps <= each.step < latest.step
                ]
                self._evaluations[name] = [*first, latest]

    def _read_warnings(self) -> None:
        entries = []
        for path in self._logs():
            with suppress(OSError):
                entries += self._new_entries(path)
        for entry in sorted(entries, key=lambda entry: entry.time):
            if entry.level in ("WARNING", "ERROR") and not entry.library:
                self._warnings.pop(entry.message, None)
                self._warnings[entry.message] = entry
        self._warnings = dict(list(self._warnings.items())[-_KEPT_WARNINGS:])

    def _new_entries(self, path: Path) -> list[Entry]:
        size, offset = path.stat().st_size, self._log_offsets.get(path, 0)
        if size == offset:
            return []
        offset = max(offset if offset < size else 0, size - _LOG_TAIL_BYTES)  # a full log starts again
        with path.open("rb") as file:
            file.seek(offset)
            whole = file.read(size - offset).rpartition(b"\n")[0]
        self._log_offsets[path] = offset + len(whole) + bool(whole)
        return [entry for line in whole.split(b"\n") if (entry := parse_line(line))]

    def _logs(self) -> list[Path]:
        return [path for path in self._folder.logs.glob("*.log") if not path.name.startswith(_ECHOED_LOGS)]
