"""What a step measured: sums on each rank, joined over the ranks into a row of metrics."""

from collections import defaultdict
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from contracts.records import Group
from trainer.layout.paths import TokenPath, TrainedCall
from trainer.layout.tree import Tree
from trainer.losses import k3
from trainer.sync_check import LogprobGap
from trainer.world import World

_PER_TOKEN = ("entropy", "mismatch_kl", "masked_share", "clipped_share")


class TrainingMetrics:
    def __init__(self, step: int) -> None:
        self.step = step
        self.groups: list[Group] = []
        # By environment: a group to measure, or none if one is trained on.
        self.measure_only: dict[str, list[TokenPath]] = {}
        self.norms: list[float] = []  # one for each update
        self.sums: defaultdict[Any, float] = defaultdict(float)
        self._gap_max = 0.0
        self._pending_loss = 0.0

    def add_pass(self, tree: Tree, loss: float, flops: float) -> None:
        self._pending_loss += loss
        self.sums["tokens"] += len(tree.ids)
        self.sums["flops"] += flops

    def add_tokens(self, tree: Tree, entropy: Tensor, log_ratio: Tensor, masked: Tensor, clipped: Tensor) -> None:
        table = torch.stack([entropy.detach(), k3(log_ratio), masked, clipped]).cpu().numpy()
        envs = tree.each_target(call.group.env for call in tree.calls)
        for env in {call.group.env for call in tree.calls}:
            self.sums[env, "tokens"] += int((envs == env).sum())
            for name, total in zip(_PER_TOKEN, table[:, envs == env].sum(1).tolist(), strict=True):
                self.sums[env, name] += total

    def add_gaps(self, tree: Tree, logprobs: Tensor) -> None:
        """`logprobs` are of the version that this step began with."""
        calls: list[TrainedCall] = tree.calls
        cuts = np.cumsum([len(call.targets) for call in calls], dtype=int)
        for call, found in zip(calls, np.split(logprobs.cpu().numpy(), cuts), strict=False):
            gaps = np.abs(found - call.sampler_logprobs)
            if call.version == call.end_version == self.step - 1:
                self.sums["gap"] += float(gaps.sum())
                self.sums["gap_tokens"] += len(gaps)
                self._gap_max = max(self._gap_max, float(gaps.max()))
            # A group that opened earlier may have been served from a prefix cache of older weights.
            kind = "fresh" if min(call.group.version, call.version) == self.step - 1 else "stale"
            self.sums[f"{kind}_distance"] += LogprobGap.distance(gaps, call.temperature)
            self.sums[f"{kind}_tokens"] += len(gaps)

    def add_routes(self, differing: int, replayed: int) -> None:
        self.sums["differing_routes"] += differing
        self.sums["routes"] += replayed

    def add_update(self, normaliser: float, norm: float) -> None:
        self.sums["loss"] += self._pending_loss / normaliser
        self._pending_loss = 0.0
        self.norms.append(norm)

    def join(self, world: World) -> None:
        """Make the sums those of all ranks."""
        parts = world.all_gather((dict(self.sums), self._gap_max))
        self.sums.clear()
        for sums, gap_max in parts:
            self._gap_max = max(self._gap_max, gap_max)
            for key, value in sums.items():
                self.sums[key] += value

    def gap(self, kind: str) -> LogprobGap:
        return LogprobGap(self.sums[f"{kind}_distance"], int(self.sums[f"{kind}_tokens"]))

    def row(self) -> dict[str, Any]:
        sums, rollouts = (
            self.sums,
            [each for group in self.groups if not group.demonstration for each in group.rollouts],
        )
        envs = sorted({group.env for group in self.groups if sums[group.env, "tokens"]})

        def means(among: list[str]) -> dict[str, float | None]:
            tokens = sum(sums[env, "tokens"] for env in among)
            return {name: sum(sums[env, name] for env in among) / tokens if tokens else None for name in _PER_TOKEN}

        return {
            "loss": sums["loss"] / max(len(self.norms), 1),
            "grad_norm": fmean(self.norms or [0.0]),
            "reward": fmean(rollout.reward for rollout in rollouts) if rollouts else None,
            "staleness": fmean(self.step - 1 - rollout.start_version for rollout in rollouts) if rollouts else None,
            **means(envs),
            "logprob_gap": sums["gap"] / sums["gap_tokens"] if sums["gap_tokens"] else None,
            "logprob_gap_max": self._gap_max if sums["gap_tokens"] else None,
            **({"router_mismatch": sums["differing_routes"] / sums["routes"]} if sums["routes"] else {}),
            "train_tokens": int(sums["tokens"]),
            "train_env": {env: means([env]) for env in envs},
        }
