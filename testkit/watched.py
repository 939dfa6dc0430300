"""Run folders for the view and the trackers to read, filled by hand."""

from contracts.config import load_config
from contracts.store.batches import Seal
from contracts.store.folder import RunFolder
from contracts.store.starts import LoadedEnv
from testkit.invented_runs import encoded_group
from testkit.runs import write_config


def config_without_a_model(path, **changes):
    (model := path / "model").mkdir(parents=True, exist_ok=True)
    (model / "config.json").write_text("{}")
    return write_config(path, model, **changes)


def new_run(path, **changes):
    config = load_config(config_without_a_model(path, **changes))
    return config, RunFolder.claim(config)


def add_step(folder, step, rewards, publish=True, **figures):
    """`rewards` are by environment, and each environment gets `figures`. A step takes 2 s, all of it in the trainer."""
    envs = {name: {"reward": reward, "components": {}, "rollout_s": 1.0, **figures} for name, reward in rewards.items()}
    batch = {"reward": sum(rewards.values()) / len(rewards), "rollouts": 16, "staleness": 0.5, "max_staleness": 1}
    slots = {"step_s": 2.0, "slot_use": 0.25, "slots_idle": {"staleness": 0.75}, "server_wait_share": 1.0}
    folder.metrics.append("orchestrator", step, {**batch, **slots, "env": envs})
    folder.metrics.append("trainer", step, {"loss": step / 8, "train_s": 2.0, "wait_for_batch_s": 0.0})
    if publish:
        folder.weights.folder(step).mkdir(parents=True)


def edit_code(folder, env, step):
    """Records a first start, and a resume at this step with other code for one environment."""
    for first, digest in ((1, "old"), (step, "new")):
        loaded = {env: LoadedEnv({"mine": digest})}
        folder.starts.add("orchestrator", folder.saved_config(), folder.lineages.newest(), first, first, loaded)


def add_evaluation(folder, step, rewards):
    folder.metrics.append("eval", step, {"eval": rewards, "eval_s": 1.0})


def add_supervised_steps(folder):
    """Two, of one demonstration each, and no weights."""
    messages = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    for step, losses in enumerate([{"held_out_loss_before": 3.0}, {"held_out_loss": 1.5}], 1):
        encoded = encoded_group(-step, "demonstrations", step, [(messages, 0.0, {})])
        encoded.group.demonstration = True
        folder.batches.write_chunk(step, 0, [encoded])
        folder.batches.write_seal(Seal(step=step, chunks=1, groups=1))
        seconds = {"train_s": 2.0, "wait_for_batch_s": 0.0, "step_s": 2.0}
        figures = {"phase": "sft", "loss": 2.0, "epoch": step / 8, "skipped_rows": 4}
        folder.metrics.append("trainer", step, {**figures, **losses, **seconds})
