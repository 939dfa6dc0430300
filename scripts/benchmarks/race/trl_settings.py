"""What all of TRL's trainers are given, so that they run alike."""

from typing import Any

SETTINGS: dict[str, Any] = {
    "lr_scheduler_type": "constant",
    "optim": "adamw_torch_fused",
    "use_cpu": True,
    "bf16": False,
    "activation_checkpointing": False,
    "logging_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}
