"""How to read an evaluation's line of metrics. Older runs' lines lack the newer figures."""

from collections.abc import Mapping
from typing import Any

Figures = Mapping[str, Any]


def ranked_rewards(row: Figures) -> dict[str, float]:
    """What versions are compared by. One that hangs on the hard examples must not win on the rest."""
    return {name: row.get("eval_env", {}).get(name, {}).get("reward_floor", mean) for name, mean in row["eval"].items()}


def failed_envs(row: Figures) -> list[str]:
    """Those that have no mean, since all of their examples failed."""
    return [
        name for name, figures in row.get("eval_env", {}).items() if figures["failures"] and not figures["examples"]
    ]
