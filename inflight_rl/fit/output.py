"""An assessment, as JSON and as text."""

import json
from dataclasses import asdict
from typing import Any

from contracts.config import Config
from inflight_common.text import counted, printable
from inflight_rl.fit.assessment import Assessment
from inflight_rl.fit.figures import Figures
from inflight_rl.fit.suggestions import Suggestion


def as_json(assessment: Assessment) -> str:
    changes = [{"settings": each.settings, "gpus": each.gpus, **_row(each.figures)} for each in assessment.changes]
    return json.dumps({**_row(assessment.figures), "traced": assessment.traced, "changes": changes})


def as_text(config: Config, assessment: Assessment) -> str:
    figures = assessment.figures
    return "\n".join([*_described(config, figures), "", *_verdict(config, figures, assessment.changes)])


def _row(figures: Figures) -> dict[str, Any]:
    row = asdict(figures)
    row |= row.pop("server") or {}
    rounded = {key: round(value, 3) if isinstance(value, float) else value for key, value in row.items()}
    return {"fits": not figures.problems, **rounded}


def _described(config: Config, figures: Figures) -> list[str]:
    lines = [
        f"{printable(config.model.name)}: {figures.parameters / 1e9:.3g} billion parameters, "
        f"on GPUs of {figures.gpu_gib:g} GiB",
        "",
        f"trainer  {counted(figures.trainer_gpus, 'GPU')}: at the peak {figures.trainer_peak_gib:.1f} GiB each, "
        f"of room for {max(figures.trainer_room_gib, 0):.1f}; "
        f"weights and optimizer are {figures.trainer_state_gib:.1f} of it",
    ]
    if server := figures.server:
        lines += [
            f"server   {counted(figures.server_gpus, 'GPU')}{', shared with the trainer' if figures.shared else ''}: "
            f"{server.server_gib:.1f} GiB each, of which {server.kv_cache_gib:.1f} are KV cache",
            f"         {server.kv_tokens:,} tokens in all: {server.kv_tokens_per_rollout:,} for each of "
            f"{config.orchestrator.slots:,} rollouts in flight",
        ]
    else:
        lines.append("server   not started by this config, so not sized")
    total = "ever more, as [keep] stands" if figures.disk_gib is None else f"up to {figures.disk_gib:,.0f} GiB"
    return [
        *lines,
        f"host     about {figures.host_gib:,.0f} GiB on each of the trainer's nodes",
        f"disk     {total}: {figures.weights_gib:.1f} GiB a step, and {figures.checkpoint_gib:.1f} a checkpoint",
    ]


def _verdict(config: Config, figures: Figures, changes: list[Suggestion]) -> list[str]:
    if not figures.problems:
        server, longest = figures.server, config.model.max_seq_len
        if not server or server.kv_tokens_per_rollout >= longest:
            return ["It fits."]
        return [
            f"It fits. Rollouts will wait for the cache if they average over {server.kv_tokens_per_rollout:,} tokens; "
            f"{server.kv_tokens // longest:,} in flight never would."
        ]
    lines = [" ".join(["It does not fit.", *figures.problems])]
    for change, opening in zip(changes, ["The smallest change that does", "Without more GPUs"], strict=False):
        words = " ".join(f"--{key} {json.dumps(value).strip(chr(34))}" for key, value in change.settings.items())
        lines += [
            f"{opening}: {words}",
            f"  That takes {counted(change.gpus, 'GPU')} in all, {change.figures.trainer_peak_gib:.1f} GiB on each of "
            f"the trainer's, and {change.figures.host_gib:,.0f} GiB on its host.",
        ]
    return lines if changes else [*lines, "No few settings mend that. Take larger GPUs or a smaller model."]
