"""All environments' workers."""

import math
import re
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path

import anyio
from loguru import logger

from contracts.config import Config
from contracts.config.env import EnvConfig
from contracts.store.processes import Processes
from inflight_common.runtime.doing import doing
from inflight_common.runtime.preloading import CAN_FORK, Preloader
from inflight_common.runtime.vitals import vitals
from inflight_common.runtime.waiting import Wait
from orchestrator.protocol.messages import Load, Loaded, Sampling, SetRoutes, Teacher
from orchestrator.scheduling.workers.handle import WORKER_VARIABLES, Death, Listener, Worker, WorkerHandle
from orchestrator.scheduling.workers.remote import Vacancy
from orchestrator.scheduling.workers.sharing import SHARED_MODULES, shares_imports


class WorkerPool:
    def __init__(
        self,
        config: Config,
        trained: Sequence[EnvConfig],
        evaluated: Sequence[EnvConfig],
        *,
        key: str,
        lineage: str | None,
        logs: Path,
        registry: Processes | None,
        seeded: bool = True,
        eval_on_training: bool = False,
        takes_joiners: bool = False,
        joined_to: str | None = None,
    ) -> None:
        """Someone else's API may refuse calls that are `seeded`. `joined_to` is the host of a run that we joined."""
        self.listener: Listener | None = None
        self.scored = Counter[str]()  # groups, by label
        self.logs = logs.absolute()
        self._routes = SetRoutes([], [])
        self._route_takers: list[Callable[[SetRoutes], None]] = []  # the hosts that joined
        self._workers: dict[tuple[str, bool], list[WorkerHandle]] = {}  # by label, and whether for evaluation
        self._takers: dict[tuple[str, bool], list[Worker]] = {}  # of new groups, here or on those hosts
        self.own: list[WorkerHandle] = []
        self._sharing: list[WorkerHandle] = []  # those that can be forked from one import
        heartbeat_s = config.cluster.heartbeat_timeout_s
        seed = config.seed if seeded else None
        adapts_difficulty = config.orchestrator.adapts_difficulty
        logs.mkdir(parents=True, exist_ok=True)
        for env in [*trained, *(env for env in evaluated if env not in trained)]:
            workers = []
            for index in range(env.workers):
                name = f"env-{len(self.own) + index}-{re.sub(r'[^A-Za-z0-9_.-]', '_', env.label)[:64]}"
                settings = worker_settings(config, env, index, env in evaluated, key, lineage, self.logs, seed)
                settings.eval_on_training = eval_on_training
                settings.read_levels = adapts_difficulty and env in trained and index == 0
                if joined_to:  # the run checks each by itself, and has the levels
                    settings.loopback, settings.fingerprint_rows, settings.read_levels = joined_to, True, False
                workers.append(WorkerHandle(name, settings, env.own_venv, registry, lambda: self._routes, heartbeat_s))
            self.own += workers
            self._sharing += workers if CAN_FORK and shares_imports(env) else []
            takers: list[Worker] = [Vacancy(env.label)] if takes_joiners and env.joined_only else [*workers]
            for evaluation, envs in ((False, trained), (True, evaluated)):
                if env in envs:
                    self._workers[env.label, evaluation] = workers
                    self._takers[env.label, evaluation] = takers.copy()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Enters once every environment has loaded."""
        async with self._preloading() as preloader, anyio.create_task_group() as tasks:
            for worker in self.own:
                tasks.start_soon(worker.run, preloader if worker in self._sharing else None)
            # Each worker has a deadline of its own.
            await Wait("the workers to load their environments", math.inf, "").until(self._all_loaded, poll_s=0.01)
            if preloader:
                preloader.release()
            doing("")
            vitals.running()
            yield
            tasks.cancel_scope.cancel()

    @asynccontextmanager
    async def _preloading(self) -> AsyncIterator[Preloader | None]:
        if len(self._sharing) < 2:
            yield None
            return
        preloader = Preloader(SHARED_MODULES, WORKER_VARIABLES, on_output=partial(logger.debug, "verifiers: {}"))
        try:
            yield preloader
        finally:
            await preloader.aclose(0)

    def _all_loaded(self) -> bool:
        count = sum(worker.loaded is not None for worker in self.own)
        doing("loading environments", count, len(self.own))
        return count == len(self.own)

    def report_to(self, listener: Listener) -> None:
        self.listener = listener
        for worker in self.own:
            worker.listener = listener

    def has(self, env: str, evaluation: bool) -> bool:
        return (env, evaluation) in self._workers

    def uses_of(self, worker: WorkerHandle) -> list[bool]:
        return [evaluation for (_, evaluation), workers in self._workers.items() if worker in workers]

    def loaded(self, env: str, evaluation: bool) -> Loaded:
        loaded = self._workers[env, evaluation][0].loaded
        assert loaded is not None
        return loaded

    def least_busy(self, env: str, evaluation: bool) -> Worker:
        """One that is loading is the last resort: it holds no group, and may need minutes."""
        return min(self._takers[env, evaluation], key=lambda worker: (not worker.ready, worker.open_groups))

    def set_routes(self, routes: SetRoutes) -> None:
        self._routes = routes
        for worker in self.own:
            worker.send(routes)
        for send in self._route_takers:
            send(routes)

    @contextmanager
    def routes_sent_to(self, send: Callable[[SetRoutes], None]) -> Iterator[None]:
        send(self._routes)
        self._route_takers.append(send)
        try:
            yield
        finally:
            self._route_takers.remove(send)

    def add(self, worker: Worker, uses: Sequence[bool]) -> None:
        lists = [self._takers[worker.label, evaluation] for evaluation in uses]
        for takers in lists:
            takers.append(worker)
        for first, *_ in lists:
            if isinstance(first, Vacancy) and first.open_groups and self.listener:
                first.has_told = False
                self.listener.on_restart(first, Death("blameless", "a worker has joined", counts=False))

    def retire(self, workers: Sequence[Worker]) -> None:
        """They get no new groups."""
        for takers in self._takers.values():
            takers[:] = [each for each in takers if each not in workers]

    def lose(self, workers: Sequence[Worker], death: Death) -> None:
        self.retire(workers)
        for worker in workers:
            if self.listener:
                self.listener.on_restart(worker, death)


def worker_settings(
    config: Config,
    env: EnvConfig,
    index: int,
    evaluated: bool,
    key: str,
    lineage: str | None,
    logs: Path,
    seed: int | None = None,
) -> Load:
    orchestrator, evaluation = config.orchestrator, config.orchestrator.eval
    sampling = orchestrator.sampling_of(env)
    scoring = env.max_concurrent_scoring
    return Load(
        id=env.id,
        label=env.label,
        logs=str(logs),
        args=env.args,
        key=key,
        lineage=lineage,
        model=config.model.name,
        chat_template=config.model.chat_template,
        max_steps=config.max_steps,
        max_seq_len=config.model.max_seq_len,
        max_turns=env.max_turns or config.limits.turns,
        seed=seed,
        fingerprint_rows=lineage is not None and index == 0,
        limits=config.limits.for_workers,
        json_logs=config.log.json_lines,
        sampling=Sampling(**sampling.model_dump()),
        eval_sampling=Sampling(**(sampling.overlaid(evaluation.sampling) if evaluation else sampling).model_dump()),
        likeliest_tokens=config.trainer.algorithm.likeliest_tokens,
        routed_experts=config.trainer.router_replay,
        holds_out=orchestrator.holds_out(env),
        eval_metric=env.eval_metric,
        eval_examples=(evaluation.num_examples if evaluation else None) if evaluated else 0,
        rollout_timeout_s=env.rollout_timeout_s or orchestrator.rollout_timeout_s,
        scoring_timeout_s=env.scoring_timeout_s,
        timeout_reward=env.timeout_reward,
        cache_replies=env.on_timeout == "penalize" and env.timeout_reward is None and env.score,
        scoring_retries=orchestrator.max_retries,
        max_concurrent_scoring=scoring and len(range(index, scoring, env.workers)),
        threads=env.threads,
        score=env.score,
        teacher=Teacher(env.teacher.url, env.teacher.key(key), env.teacher.weight) if env.teacher else None,
    )
