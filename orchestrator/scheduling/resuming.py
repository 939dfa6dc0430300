"""Where a start goes on from: the scheduler for what the workers have loaded, and the weights to serve."""

import shutil
import tempfile
from array import array
from hashlib import blake2b
from pathlib import Path

import anyio
import msgspec
from loguru import logger

from contracts.config import Config
from contracts.config.env import EnvConfig
from contracts.store import rewinding
from contracts.store.edits import of_the_environments
from contracts.store.folder import RunFolder
from contracts.store.starts import LoadedEnv
from inflight_common.errors import ConfigError
from inflight_common.runtime.waiting import Wait
from inflight_common.secrets import without_references
from orchestrator.protocol.fingerprints import Fingerprints, each_content
from orchestrator.scheduling.core.journal import Entry
from orchestrator.scheduling.core.lane import LaneSpec
from orchestrator.scheduling.core.scheduler import Scheduler
from orchestrator.scheduling.log.recovery import last_state
from orchestrator.scheduling.log.rows import follow_edits
from orchestrator.scheduling.loop import run_interruptibly
from orchestrator.scheduling.policies import scheduling_policy
from orchestrator.scheduling.workers.dispatch import standby_slots
from orchestrator.scheduling.workers.pool import WorkerPool


class LoadedEnvs:
    def __init__(self, config: Config, folder: RunFolder, pool: WorkerPool) -> None:
        self._config, self._folder = config, folder
        self._trained = {env.label: _fingerprints(pool, env, False) for env in config.orchestrator.env}
        self._levels = {env.label: pool.loaded(env.label, False).levels for env in config.orchestrator.env}
        self._evaluated = {env.label: _fingerprints(pool, env, True) for env in config.orchestrator.evaluated_envs}

    def scheduler(self, stored: Entry, *, dry_run: bool = False) -> Scheduler:
        """As the run left it, with the user's edits since."""
        config, rows = self._config, {name: each.rows for name, each in self._trained.items()}
        held_out = {content for each in self._evaluated.values() for content in each_content(each.evaluated)}
        lanes = [self._lane(env) for env in config.orchestrator.env]
        lanes = follow_edits(self._folder, config, stored, lanes, rows, held_out, dry_run=dry_run)
        policy = scheduling_policy(config.orchestrator)
        standby = standby_slots(config.orchestrator)
        return Scheduler(policy, lanes, seed=config.seed, max_steps=config.max_steps, stored=stored, standby=standby)

    def record(self, first_batch: int) -> None:
        """Once the config has worked, and before any rollout."""
        folder = self._folder
        loaded = {name: LoadedEnv(each.code) for name, each in (self._evaluated | self._trained).items()}
        for name, each in self._trained.items():
            loaded[name].examples, loaded[name].contents = each.rows.count, _in_any_order(each.rows.contents)
        for name, each in self._evaluated.items():
            loaded[name].held_out = _in_any_order(each.evaluated)
        before = folder.starts.newest("orchestrator")
        folder.record_config(self._config, environments=loaded, first_batch=first_batch)
        if before and (now := folder.starts.newest("orchestrator")):
            for edit in of_the_environments(before, now):
                if edit.kind == "code":
                    logger.warning(
                        "{}. Its rewards hold from step {}{}", edit.text, edit.step, _old_batches(folder, edit.step)
                    )
                elif edit.kind == "held_out":
                    logger.warning("{} from now on, so its earlier evaluations are no baseline.", edit.text)

    def _lane(self, env: EnvConfig) -> LaneSpec:
        config, loaded = self._config, self._trained[env.label]
        if not loaded.rows.count:
            raise ConfigError(
                f'"{env.label}" has no training examples. Give it a dataset, or list it in [[orchestrator.eval.env]].'
            )
        own = env.model_dump(mode="json", include={"id", "args", "venv", "rollouts_per_example"})
        code = _digest([loaded.code, without_references(own)])
        sections = config.model, config.limits, config.orchestrator.sampling_of(env), config.inference
        # The servers' addresses may be new at each start, as under Slurm.
        placing = {"urls", "host", "port", "joined_only"}
        settings = [section.model_dump(mode="json", exclude=placing) for section in sections]
        conditions = _digest([code, *settings])
        return LaneSpec(
            env.label, loaded.rows.count, env, code=code, conditions=conditions, levels=self._levels[env.label]
        )


def has_data_left(config: Config, folder: RunFolder, *, dry_run: bool = False) -> bool:
    """Loads the environments as a resume would, and raises what it would. A `dry_run` only reads the folder."""
    logs, left = Path(tempfile.mkdtemp(prefix="inflight-logs-")), False

    async def load() -> None:
        nonlocal left
        envs = config.orchestrator.env, config.orchestrator.evaluated_envs
        pool = WorkerPool(config, *envs, key="", lineage="", logs=logs, registry=None)
        async with pool.running():
            loaded = LoadedEnvs(config, folder, pool)
        left = not loaded.scheduler(last_state(folder), dry_run=True).finished
        if not (left or dry_run):  # no orchestrator will start, and the run may have no record of its examples yet
            loaded.scheduler(last_state(folder))

    run_interruptibly(load)
    shutil.rmtree(logs)  # after a failure they stay, since its message may name them
    return left


async def newest_weights(config: Config, folder: RunFolder, served: int) -> int:
    """The version to serve. If those `served` before were pruned or damaged, they come from the trainer again."""
    weights, needed = folder.weights, min(served, config.max_steps or served)
    await anyio.to_thread.run_sync(weights.newest_intact, abandon_on_cancel=True)
    trained = folder.trained_step()
    if weights.newest() < trained and not rewinding.is_in_use(folder, ("supervisor", "trainer", "rank")):
        logger.warning("only the trainer can publish step {} again, and none is running. Start `trainer`.", trained)

    def published() -> bool:
        rewinding.stop_if_rewound(folder)
        return weights.newest() >= needed

    what = f"the trainer to publish step {needed} again"
    await Wait(what, config.stall_timeout_s, "Is it running?", folder.processes.trainer_step).until(published)
    return weights.newest()


def _fingerprints(pool: WorkerPool, env: EnvConfig, evaluation: bool) -> Fingerprints:
    fingerprints = pool.loaded(env.label, evaluation).fingerprints
    assert fingerprints is not None, "a run's workers send them"
    return fingerprints


def _old_batches(folder: RunFolder, first_batch: int) -> str:
    trained = folder.trained_step()
    if first_batch <= trained + 1:
        return "."
    return (
        f". The batches up to step {first_batch - 1} keep the old ones. "
        f"To make those again, stop the run and go back: rl rewind {folder.path} --step {trained}"
    )


def _digest(value: object) -> str:
    return blake2b(msgspec.json.encode(value, order="sorted"), digest_size=4).hexdigest()


def _in_any_order(contents: bytes) -> str:
    return f"{sum(array('Q', contents)) % 2**64:016x}" if contents else ""
