"""The examples that a run does not draw for now, told from its folder alone."""

from dataclasses import dataclass

from contracts.store.folder import RunFolder
from orchestrator.scheduling.core.journal import Pool
from orchestrator.scheduling.log.recovery import last_state


@dataclass(frozen=True, order=True)
class LeftOut:
    env: str
    position: int  # among its environment's training examples, as the run's last start loaded them
    reason: Pool


def left_out(folder: RunFolder) -> list[LeftOut]:
    pools = last_state(folder).pools
    return sorted(LeftOut(env, at, pool) for env in pools for at, pool in pools[env].items() if pool != "normal")
