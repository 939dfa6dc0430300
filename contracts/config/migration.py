"""Our names for the keys that users of other systems type. docs/migrating.md shows the same tables."""

PRIME_RL = {
    "seq_len": "model.max_seq_len",
    "deployment.num_train_gpus": "trainer.ranks",
    "deployment.num_infer_gpus": "cluster.inference_gpus",
    "trainer_gpu_ids": "trainer.ranks",
    "inference_gpu_ids": "cluster.inference_gpus",
    "slurm": "cluster.slurm",
    "wandb": "trackers.wandb",
    "log.json_logging": "log.json_lines",
    "ckpt": "checkpoint",
    "ckpt.interval": "checkpoint.interval",
    "ckpt.keep_last": "keep.checkpoints",
    "ckpt.keep_interval": "keep.checkpoint_every",
    "max_async_level": "orchestrator.max_staleness",
    "orchestrator.max_off_policy_steps": "orchestrator.max_staleness",
    "orchestrator.group_size": "orchestrator.rollouts_per_example",
    "orchestrator.token_batch_size": "orchestrator.batch_tokens",
    "orchestrator.train.env": "orchestrator.env",
    "orchestrator.train.source": "orchestrator.env",
    "orchestrator.train.sampling": "orchestrator.sampling",
    "orchestrator.env.ratio": "orchestrator.env.weight",
    "orchestrator.sampling.max_completion_tokens": "orchestrator.sampling.max_tokens",
    "orchestrator.tasks_per_minute": "orchestrator.env.max_rollouts_per_s",
    "orchestrator.buffer.env_ratios": "orchestrator.env.weight",
    "orchestrator.buffer.online_difficulty_filtering": "orchestrator.dynamic_sampling",
    "orchestrator.buffer.easy_threshold": "orchestrator.env.pools.easy_reward",
    "orchestrator.buffer.hard_threshold": "orchestrator.env.pools.hard_reward",
    "orchestrator.client.base_url": "inference.urls",
    "orchestrator.teacher_model": "orchestrator.env.teacher",
    "trainer.optim.lr": "trainer.lr",
    "trainer.optim.weight_decay": "trainer.weight_decay",
    "trainer.optim.max_norm": "trainer.max_grad_norm",
    "trainer.scheduler.type": "trainer.schedule",
    "trainer.scheduler.warmup_steps": "trainer.warmup_steps",
    "trainer.loss": "trainer.algorithm",
    "trainer.model.name": "model.name",
    "trainer.model.lora": "trainer.lora",
    "trainer.model.ac": "trainer.activation_checkpointing",
    "trainer.model.compile": "trainer.compile",
    "inference.server.port": "inference.port",
    "inference.parallel.tp": "inference.vllm.tensor_parallel_size",
    "inference.parallel.dp": "inference.vllm.data_parallel_size",
    "inference.model.max_model_len": "model.max_seq_len",
    "inference.model.tool_call_parser": "inference.vllm.tool_call_parser",
}

TRL = {
    "learning_rate": "trainer.lr",
    "lr_scheduler_type": "trainer.schedule",
    "num_train_epochs": "orchestrator.max_epochs",
    "generation_batch_size": "orchestrator.batch_size",
    "num_generations": "orchestrator.rollouts_per_example",
    "max_completion_length": "orchestrator.sampling.max_tokens",
    "loss_type": "trainer.algorithm.preset",
    "beta": "trainer.algorithm.kl_weight",
    "epsilon": "trainer.algorithm.clip_low",
    "epsilon_high": "trainer.algorithm.clip_high",
    "scale_rewards": "trainer.algorithm.advantage",
    "mask_truncated_completions": "trainer.algorithm.mask_truncated",
    "gradient_checkpointing": "trainer.activation_checkpointing",
    "eval_steps": "orchestrator.eval.interval",
    "save_steps": "checkpoint.interval",
    "save_total_limit": "keep.checkpoints",
    "report_to": "trackers",
}

# What has no key here, by the last part of its name.
_RESUMING = "The same command resumes a run, and `rl rewind` goes back to a checkpoint. Remove it."
NEEDLESS = {
    "resume": _RESUMING,
    "resume_step": _RESUMING,
    "resume_from_checkpoint": _RESUMING,
    "clean_output_dir": "To start afresh, set another output_dir, or remove the folder.",
    "weight_broadcast": "Weights go through the run folder. Remove it.",
    "config": "Name the file without a flag, as in: rl train rl.toml",
    "device": "GPUs are used where there are any. Choose them with CUDA_VISIBLE_DEVICES.",
    "api_key": "Export the key as an environment variable, and give that variable's name in inference.api_key_env.",
}


def our_key(theirs: str) -> str | None:
    """For a dotted key without positions. What lies within a table that we name otherwise keeps its name."""
    parts = theirs.split(".")
    for length in range(len(parts), 0, -1):
        # prime-rl takes its top-level keys in each part's table too.
        for start in (0, 1) if parts[0] in ("orchestrator", "trainer") else (0,):
            if ours := PRIME_RL.get(".".join(parts[start:length])):
                renamed = ".".join([ours, *parts[length:]])
                return our_key(renamed) or renamed
    return TRL.get(parts[-1])
