"""One step: from chunks of groups to an updated policy.

Micro-batches add up plain sums, and the normaliser is counted from the whole batch, which every rank reads. So the
gradient depends neither on the ranks, nor on the micro-batches, nor on the chunks.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from loguru import logger
from torch import Tensor

from contracts.config import Config
from contracts.records import Body, EncodedGroup, Group
from contracts.store.folder import RunFolder
from inflight_common.host.allocator import keep_freed_memory
from trainer.layout.packing import plan
from trainer.layout.paths import Array, TokenPath, TrainedCall, check_group, group_paths, trained_tokens
from trainer.layout.tree import Tree, joined
from trainer.losses import Objective, Tokens
from trainer.metrics import TrainingMetrics
from trainer.model import resources, routes, seeing
from trainer.model.head import candidate_table
from trainer.model.load import load_policy
from trainer.model.policy import PolicyModel
from trainer.optimizer import Optimizer
from trainer.world import World

Loader = Callable[..., PolicyModel]  # with the parameters of `load_policy`


@dataclass(frozen=True)
class _Work:
    micro_batches: list[list[TokenPath]]  # this rank's
    normaliser: int  # of all ranks' groups, those that need no compute too


class Learner:
    def __init__(self, config: Config, world: World, text: list[int], load: Loader = load_policy) -> None:
        self._world, self._load = world, partial(load, world=world, text=text)
        self.policy = self._load(config)
        self._reference: PolicyModel | None = None
        self._has_warned = False
        self.optimizer = Optimizer(self.policy.model, config, world)
        self._flops = resources.Flops(self.policy.model)
        self.between_passes: Callable[[], object] = lambda: None  # called equally often on every rank
        self.configure(config)
        if world.device.type == "cpu":
            keep_freed_memory()
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False  # or cuBLAS may sum in bfloat16

    def configure(self, config: Config) -> None:
        """Take the settings of the next step. A replayed step gets those that it was first trained with."""
        self._config, self._algorithm = config, config.trainer.algorithm
        self._objective = Objective(self._algorithm)
        if config.trainer.router_replay:
            routes.reach_routers(self.policy, config)
        if not config.sft:
            self._load_reference()
        samplings = [config.orchestrator.sampling_of(env) for env in config.orchestrator.env]
        limits = [each.max_tokens for each in samplings or [config.orchestrator.sampling]]
        self._max_tokens = max(limit or config.model.max_seq_len for limit in limits)
        self.optimizer.configure(config)

    def learn(self, step: int, chunks: Iterable[Sequence[EncodedGroup]]) -> TrainingMetrics:
        """Work on each chunk as it comes, and update the policy after the last."""
        metrics = TrainingMetrics(step)
        if self._config.sft:
            self._load_reference()
            if step == self._config.sft_steps + 1:
                self.optimizer.forget()
        if self._algorithm.minibatches > 1:
            self._learn_in_minibatches([group for chunk in chunks for group in chunk], metrics)
            return metrics
        normaliser = sum(self.accumulate(chunk, metrics) for chunk in chunks)
        self._observe(metrics)
        if self.optimizer.has_gradient:
            metrics.add_update(normaliser, self.optimizer.update(step, normaliser))
        return metrics

    def imitate(self, step: int, chunks: Iterable[Sequence[EncodedGroup]]) -> TrainingMetrics:
        """One update on the mean negative log-likelihood of the demonstrations' trained tokens."""
        metrics, groups = TrainingMetrics(step), [encoded for chunk in chunks for encoded in chunk]
        metrics.groups += [encoded.group for encoded in groups]
        work = self._prepare_demonstrations(groups)
        for tree in map(Tree, work.micro_batches):
            self.between_passes()
            loss = -self.policy(tree)[0].sum()
            loss.backward()
            metrics.add_pass(tree, loss.item(), self._flops.of(tree))
        if work.normaliser:
            metrics.add_update(work.normaliser, self.optimizer.update(step, work.normaliser))
        return metrics

    def held_out_loss(self, groups: Sequence[EncodedGroup]) -> float:
        work, total = self._prepare_demonstrations(groups), 0.0
        for paths in work.micro_batches:
            total -= self.policy.score(Tree(paths))[0].sum().item()
        return sum(self._world.all_gather(total)) / work.normaliser

    def _prepare_demonstrations(self, groups: Sequence[EncodedGroup]) -> _Work:
        """They make one tree, since each is a group of its own, and what they share lies across groups."""
        paths = []
        for encoded in groups:
            group, body = encoded.group, encoded.decode_body()
            check_group(group, body, self.policy.vocabulary, demonstration=True)
            paths += group_paths(group, body)
        return _Work(self._share([paths]), sum(len(call.targets) for path in paths for call in path.calls))

    def _load_reference(self) -> None:
        """The KL penalty holds the policy near the model that RL began with."""
        config = self._config
        if self._algorithm.kl_weight and not config.trainer.lora and self._reference is None:
            if config.sft_steps:
                self.optimizer.before_update()  # which waits for those weights to be written
                name = str(RunFolder(config.output_dir).weights.folder(config.sft_steps))
                config = config.model_copy(update={"model": config.model.model_copy(update={"name": name})})
            self._reference = self._load(config, frozen=True)

    def accumulate(self, groups: Sequence[EncodedGroup], metrics: TrainingMetrics) -> int:
        """Add the groups' sum to the gradient. Returns their part of the normaliser."""
        work = self._prepare(groups, metrics)
        for paths in work.micro_batches:
            self.between_passes()
            self.backward(Tree(paths), metrics)
        return work.normaliser

    def _learn_in_minibatches(self, groups: Sequence[EncodedGroup], metrics: TrainingMetrics) -> None:
        count = self._algorithm.minibatches
        works = [self._prepare(groups[index::count], metrics) for index in range(min(count, len(groups)))]
        works = [work for work in works if work.micro_batches]
        self._observe(metrics)
        # The first minibatch meets the old policy itself. The others need its log-probabilities taken now.
        later = [[self.policy.score(Tree(paths))[0] for paths in work.micro_batches] for work in works[1:]]
        for index, work in enumerate(works):
            for number, paths in enumerate(work.micro_batches):
                if not index:  # after an update, the weights are no longer those of the step before
                    self.between_passes()
                self.backward(Tree(paths), metrics, later[index - 1][number] if index else None)
            metrics.add_update(work.normaliser, self.optimizer.update(metrics.step, work.normaliser))

    def _prepare(self, groups: Sequence[EncodedGroup], metrics: TrainingMetrics) -> _Work:
        normaliser, trees = 0, []
        for encoded in groups:
            group, body = encoded.group, encoded.decode_body()
            check_group(group, body, self.policy.vocabulary)
            counts = trained_tokens(group, body)
            if self._algorithm.likeliest_tokens and not all(call.candidates for call in body.calls):
                self._warn_of_no_candidates()
            normaliser += counts.total() if self._algorithm.reduction == "token" else len(counts)
            has_advantage = group.distill_weight or any(group.rollouts[index].advantage for index in counts)
            if has_advantage or not self._objective.needs_advantage:
                trees.append(self._paths(group, body))
                if counts:
                    metrics.measure_only[group.env] = []
            elif counts and group.env not in metrics.measure_only:
                metrics.measure_only[group.env] = self._paths(group, body)
            metrics.groups.append(group)
        return _Work(self._share(trees), normaliser)

    def _paths(self, group: Group, body: Body) -> list[TokenPath]:
        sights = seeing.sights(self.policy, self._config, self._world, group, body)
        paths = group_paths(group, body, sights, self._config.trainer.router_replay)
        routes.check_routes(self.policy, group, paths)
        return paths

    def _warn_of_no_candidates(self) -> None:
        if not self._has_warned:
            logger.warning("some groups were sampled for another loss, so they are masked but not centered")
        self._has_warned = True

    def _share(self, trees: list[list[TokenPath]]) -> list[list[TokenPath]]:
        budget = resources.micro_batch_tokens(self._config, self._world.device)
        return plan(trees, self._world.size, budget, self.policy.trees)[self._world.rank]

    def _observe(self, metrics: TrainingMetrics) -> None:
        """One forward pass on a group of each environment that has nothing to train on in this step.

        That is when its entropy is most wanted. And a server with the wrong model may earn no advantage, ever.
        """
        for tree in map(Tree, self._share(list(metrics.measure_only.values()))):
            logprobs, entropy, _ = self.policy.score(tree)
            never = torch.zeros_like(logprobs, dtype=torch.bool)
            metrics.add_gaps(tree, logprobs)
            metrics.add_tokens(tree, entropy, logprobs - self._sampler_logprobs(tree), never, never)

    def backward(self, tree: Tree, metrics: TrainingMetrics, before: Tensor | None = None) -> None:
        """`before`: the log-probabilities as the step began, if the policy has been updated since."""
        reference = self._reference_logprobs(tree)
        logprobs, entropy, candidates = self.policy(tree)
        if not tree.calls:
            logprobs.sum().backward()
            return
        before = logprobs.detach() if before is None else before
        calls: list[TrainedCall] = tree.calls
        sampler = self._sampler_logprobs(tree)
        tokens = Tokens(
            logprobs=logprobs,
            entropy=entropy,
            old_logprobs=sampler if self._algorithm.old_policy == "sampler" else before,
            sampler_logprobs=sampler,
            reference_logprobs=reference,
            advantages=self._advantages(tree, logprobs.detach()),
            calls=torch.as_tensor(tree.each_target(range(len(calls))), device=self._world.device),
            candidate_logprobs=candidates,
            candidate_sampler_logprobs=candidate_table(tree, self._tensor(tree.candidate_sampler_logprobs)),
        )
        terms, masked, clipped = self._objective(tokens)
        loss = terms @ self._tensor(tree.each_target(map(self._weight, calls))).to(terms.dtype)
        loss.backward()
        metrics.add_gaps(tree, before)
        metrics.add_pass(tree, loss.item(), self._flops.of(tree))
        if self.policy.routers:
            metrics.add_routes(*self.policy.routers.disagreements())
        metrics.add_tokens(tree, entropy, before - sampler, masked, clipped)

    def _sampler_logprobs(self, tree: Tree) -> Tensor:
        return self._tensor(joined((call.sampler_logprobs for call in tree.calls), np.float32))

    def _advantages(self, tree: Tree, logprobs: Tensor) -> Tensor:
        calls: list[TrainedCall] = tree.calls
        advantages = self._tensor(tree.each_target(call.advantage for call in calls))
        weights = [0.0 if call.teacher_logprobs is None else call.group.distill_weight for call in calls]
        if not any(weights):
            return advantages
        teacher = (call.sampler_logprobs if call.teacher_logprobs is None else call.teacher_logprobs for call in calls)
        lead = self._tensor(joined(teacher, np.float32)) - logprobs
        return advantages + self._tensor(tree.each_target(weights)) * lead

    def _weight(self, call: TrainedCall) -> float:
        return (
            1 / {"token": 1, "sequence": call.rollout_tokens, "constant": self._max_tokens}[self._algorithm.reduction]
        )

    def _reference_logprobs(self, tree: Tree) -> Tensor | None:
        if not self._algorithm.kl_weight:
            return None
        if self._reference is not None:
            self._reference.processor = self.policy.processor
            return self._reference.score(tree)[0]
        from trainer.model.lora import without_adapter

        with without_adapter(self.policy):
            return self.policy.score(tree, replay=False)[0]

    def _tensor(self, values: Array) -> Tensor:
        return torch.as_tensor(values, dtype=torch.float32, device=self._world.device)
