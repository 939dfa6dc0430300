"""What limits the run now, and which key would help.

A trainer that never waits is the limit. Otherwise the rollouts are, and the slots' time says why: they are full, or an
environment's own limit keeps them empty, or the staleness bound does. Behind the bound, time goes to whatever lies
between one version and the next: the slowest rollouts, their scoring, an evaluation, or moving the weights.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from contracts.config import Config
from contracts.store.metrics import Row
from inflight_rl.view.follower import RunState

_BUSY_TRAINER = 0.85
_FULL_SLOTS = 0.8
_REACHED_LIMIT = 0.7
_LARGE_SHARE = 0.4
_LEAST_STEPS = 5


@dataclass(frozen=True)
class Limit:
    name: str  # for scripts
    cause: str
    help: str = ""


_FEWER = "Lower orchestrator.eval.num_examples, or raise orchestrator.eval.interval"
_HELD = Limit("evaluation", "evaluation holds the servers at older weights.", f"{_FEWER}, or turn hold_version off.")


def find_limit(run: RunState) -> Limit | None:
    """None where no run is going on."""
    if not run.processes or run.finished or any(each.state == "stopping" for each in run.with_role("supervisor")):
        return None
    if blocker := _blocker(run):
        return blocker
    if run.is_stalled or any(problem.name == "all_filtered" for problem in run.problems):
        return Limit("no_signal", "the lack of a learning signal. More speed would not help.")
    if evaluating := _evaluation(run):
        return evaluating
    if rows := steady_steps(run):
        return usual_limit(run.config, rows)
    return Limit("start", "too early to tell, until two steps are done.")


def steady_steps(run: RunState, at_least: int = _LEAST_STEPS) -> list[Row]:
    """The latest steps, without those that waited for a start. Steps come in bursts of up to a staleness window."""
    rows: list[Row] = []
    for row in run.recent:
        is_start = row["step"] in (1, run.config.sft_steps + 1) or row.get("slots_idle", {}).get("start", 0) > 0.05
        rows = [] if is_start else [*rows, row]
    window = run.config.orchestrator.max_staleness + 1
    if run.status and rows and rows[-1].get("phase") == "sft":  # RL has begun, and those tell nothing of it
        return []
    return [row for row in rows if "train_s" in row and "step_s" in row][-max(at_least, 2 * window) :]


def _blocker(run: RunState) -> Limit | None:
    """What holds the run up at this moment, whatever limited the steps before."""
    for process in run.with_role("orchestrator", "trainer", "rank"):
        if process.state in ("silent", "restarting"):
            name = "trainer" if process.role == "rank" else process.role
            state = "does not respond" if process.state == "silent" else "is being restarted"
            return Limit("down", f"the {name} {state}.", f"Its log is in {run.path / 'logs'}.")
    status, last = run.status, run.config.max_steps
    if not run.with_role("supervisor"):
        for role in ("orchestrator", "trainer"):
            if not run.with_role(role) and (last is None or run.step < last):
                return Limit("down", f"no {role} is running.", f"Start `{role}` with the run's config.")
    if run.step < run.config.sft_steps or (run.config.sft and not run.config.orchestrator.env):
        return Limit("sft", "the trainer, which is learning from demonstrations.")
    if status is None:
        downloads = any(each.doing.unit == "B" for each in run.processes)
        return Limit("start", "the model is downloading." if downloads else "the environments are loading.")
    if all(server.trouble for server in status.servers):
        if any(each.state == "starting" for each in run.with_role("inference")):
            return Limit("start", "the server is loading the model.")
        return Limit("no_server", f"no server takes calls: {str(status.servers[0].trouble).rstrip('.')}.")
    if status.sealed > status.published and any(each.state == "starting" for each in run.with_role("trainer", "rank")):
        return Limit("start", "the trainer is loading the model.")
    if status.sealed == status.published and status.outage:
        cause = f'waiting for the outage of "{status.outage}" to end.'
        return Limit("outage", cause, "Bring back what its warning names. The run then goes on.")
    return None


def _evaluation(run: RunState) -> Limit | None:
    if (status := run.status) and status.evaluating is not None and status.sealed == status.published:
        if status.held_back:
            return _HELD
        if 2 * status.evaluating > status.inflight or status.published == run.config.max_steps:
            return Limit("evaluation", "an evaluation is using the slots.", f"{_FEWER}.")
    return None


def usual_limit(config: Config, rows: Sequence[Row]) -> Limit:
    train_s, wait_s = _total(rows, "train_s"), _total(rows, "wait_for_batch_s")
    waiting = wait_s / max(train_s + wait_s, 1e-9)
    if 1 - waiting >= _BUSY_TRAINER:
        cause = f"the trainer, which is busy {1 - waiting:.0%} of the time."
        more = "cores (trainer.cpu_threads), or a GPU" if rows[-1].get("cpu_threads") else "GPUs (trainer.ranks)"
        return Limit("trainer", cause, f"Give it more {more}.")
    waits = f"The trainer waits {waiting:.0%} of the time."
    idle = Counter[str]()
    for row in rows:
        idle.update({reason: share * row["step_s"] for reason, share in row["slots_idle"].items()})
    busy = sum(row["slot_use"] * row["step_s"] for row in rows)
    full = busy / max(busy + idle["staleness"] + idle["just_in_time"] + idle["env_limit"] + idle["evaluation"], 1e-9)
    scheduling = config.orchestrator
    if idle["evaluation"] > _LARGE_SHARE * _total(rows, "step_s"):
        return _HELD
    if idle["env_limit"] and (own := _own_limit(config, rows, waits)):
        return own
    step_s = (train_s + wait_s) / len(rows)
    # With slots for all that the bound lets run, more of them would stay empty.
    if full >= _FULL_SLOTS and scheduling.slots < (scheduling.max_staleness + 1) * fmean(r["rollouts"] for r in rows):
        return _slots(config, rows, waits, step_s)
    return _bound(config, rows, waits, step_s)


def _own_limit(config: Config, rows: Sequence[Row], waits: str) -> Limit | None:
    seconds, uses = _total(rows, "step_s"), []
    for env in config.orchestrator.env:
        own = [(row["env"].get(env.label, {}), row["step_s"]) for row in rows]
        if cap := env.max_inflight_rollouts:
            running = sum(each.get("slot_use", 0) * step_s for each, step_s in own) / seconds
            uses.append((running * config.orchestrator.slots / cap, env.label, "max_inflight_rollouts", float(cap)))
        if rate := env.max_rollouts_per_s:
            started = sum(each.get("rollouts_scored", 0) + each.get("failures", 0) for each, _ in own)
            uses.append((started / seconds / rate, env.label, "max_rollouts_per_s", rate))
    use, name, key, value = max(uses, default=(0.0, "", "", 0.0))
    if use < _REACHED_LIMIT:
        return None
    return Limit("env_limit", f'the limit that "{name}" has of its own. {waits}', f"Raise its {key}, now {value:g}.")


def _slots(config: Config, rows: Sequence[Row], waits: str, step_s: float) -> Limit:
    scheduling = config.orchestrator
    keys = "orchestrator." + ("oversampling_factor" if scheduling.oversampling_factor else "max_inflight_rollouts")
    # A version's rollouts, its step and its way to the servers must fit in the staleness window.
    cycle_s = max(_durations_s(rows).values(), default=0.0) + _total(rows, "train_s") / len(rows) + _moving_s(rows)
    if cycle_s > _REACHED_LIMIT * step_s * (scheduling.max_staleness + 1):
        keys += " and max_staleness together"
    full = f"all {scheduling.slots} slots are full of rollouts that wait for"
    if not _waits_for_servers(rows):
        more = f"Raise {keys}. If the environment computes, raise its workers."
        return Limit("environments", f"{full} their environment. {waits}", more)
    return Limit("generation", f"{full} the server. {waits}", f"Raise {keys}. {_if_saturated(config, rows)}")


def _bound(config: Config, rows: Sequence[Row], waits: str, step_s: float) -> Limit:
    bound = config.orchestrator.max_staleness
    higher = f"Raise orchestrator.max_staleness, now {bound}."
    if (moving_s := _moving_s(rows)) > _LARGE_SHARE * step_s * (bound + 1):
        cause = f"moving new weights to the servers, which takes {moving_s:.2g} s. {waits}"
        patches = 'set weights.transfer = "patches", ' * (config.weights.transfer == "whole")
        return Limit("weights", cause, f"Put output_dir on a faster disk, {patches}or train a [trainer.lora]. {higher}")
    if _waits_for_servers(rows):
        higher += f" {_if_saturated(config, rows)}"
    if bound == 0:
        return Limit("staleness", f"generation and training take turns. {waits}", higher)
    durations_s = _durations_s(rows)
    slowest = f', those of "{max(durations_s, key=durations_s.__getitem__)}"' if len(durations_s) > 1 else ""
    return Limit("staleness", f"the staleness bound: steps wait for their slowest groups{slowest}. {waits}", higher)


def _if_saturated(config: Config, rows: Sequence[Row]) -> str:
    """Whether a server has room for more calls at once can't be seen from outside."""
    on_cpu = rows[-1].get("cpu_threads") and not config.inference.urls
    more = "give it more cores (inference.cpu_threads)" if on_cpu else "add servers (inference.urls) or GPUs"
    return f"If the server is at full load, {more}."


def _waits_for_servers(rows: Sequence[Row]) -> bool:
    return fmean([row["server_wait_share"] for row in rows if row["server_wait_share"] is not None] or [1.0]) >= 0.5


def _durations_s(rows: Sequence[Row]) -> dict[str, float]:
    """Of a rollout, by environment."""
    return {
        name: fmean(found)
        for name in rows[-1]["env"]
        if (found := [row["env"][name]["rollout_s"] for row in rows if "rollout_s" in row["env"].get(name, {})])
    }


def _moving_s(rows: Sequence[Row]) -> float:
    return fmean((row.get("publish_s") or 0) + (row.get("reload_s") or 0) for row in rows)


def _total(rows: Sequence[Row], key: str) -> float:
    return float(sum(row[key] for row in rows))
