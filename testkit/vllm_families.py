"""A short run of a tiny model against the CPU build of vLLM, whose kernels need wider shapes than ours."""

from pathlib import Path
from typing import NamedTuple

from testkit.families import build_family
from testkit.runs import rl, rl_lines, write_config
from testkit.seeing_families import SEEING, build_seeing
from testkit.served import TOLERANCE, vllm_overrides


class Case(NamedTuple):
    shape: dict[str, object] = {}
    images: bool = False
    dtype: str = "float32"
    tolerance: float = TOLERANCE


_AXES = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 1.0, "mrope_section": [6, 5, 5]}
_QWEN = {"rope_parameters": _AXES | {"mrope_interleaved": True}}
_DELTA = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
# In bfloat16, rounding would change a choice of experts.
_ALL_EXPERTS = {"num_experts_per_tok": 4, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
CASES = {
    "qwen3_moe": Case({"hidden_size": 64, "moe_intermediate_size": 64}),
    "qwen3_5": Case(_QWEN | _DELTA, images=True, dtype="bfloat16", tolerance=0.3),  # its kernel has no float32
    "qwen3_5_moe": Case(_QWEN | _DELTA | _ALL_EXPERTS, images=True, dtype="bfloat16", tolerance=0.3),
    "qwen3_vl": Case(_QWEN, images=True),
    "gemma3": Case(),  # the CPU's attention can't look both ways within an image
    "gemma4": Case(),
    "granitemoehybrid": Case({"hidden_size": 64, "intermediate_size": 64}),
    "mistral3": Case(images=True),
    "idefics3": Case(images=True),
}


def largest_gap(name: str, folder: Path) -> float:
    """Between vLLM's and the trainer's log-probabilities, with top-p. The second step is on reloaded weights."""
    case, build = CASES[name], build_seeing if name in SEEING else build_family
    env = {"id": "testkit.envs.pictures", "args": {"images": case.images}}
    sampling = {"max_tokens": 6, "top_p": 0.8, "top_k": 20}
    config = write_config(
        folder,
        build(name, folder / "model", head_dim=32, **case.shape),
        max_steps=2,
        model={"max_seq_len": 512},
        orchestrator={"batch_size": 8, "max_staleness": 0, "sampling": sampling, "env": [env]},
        inference={"kv_cache_gib": 0.125, "dtype": case.dtype},
        cluster={"max_restarts": 0},
        trainer={"train_vision": case.images},
    )
    rl("train", config, *vllm_overrides(), timeout=500)
    return float(max(row["logprob_gap_max"] for row in rl_lines("metrics", folder / "run")))
