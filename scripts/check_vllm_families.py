"""Train tiny models against the CPU build of vLLM: `uv run python -m scripts.check_vllm_families [FAMILY ...]`.

Each takes two steps on fresh rollouts, so the second compares the trainer with weights that vLLM has reloaded.
"""

import sys
import tempfile
from pathlib import Path

from testkit.families import build_family
from testkit.runs import rl, rl_lines, write_config
from testkit.seeing_families import SEEING, build_seeing
from testkit.served import TOLERANCE, vllm_overrides

_WIDER = {"head_dim": 32}  # vLLM's smallest
_AXES = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 1.0, "mrope_section": [6, 5, 5]}
_QWEN = {"rope_parameters": _AXES | {"mrope_interleaved": True}}
_DELTA = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
FAMILIES = {
    "qwen3_moe": {"hidden_size": 64, "moe_intermediate_size": 64},
    "qwen3_5": _QWEN | _DELTA,
    "qwen3_vl": _QWEN,
    "gemma3": {},
    "gemma4": {},
    "gpt_oss": {"intermediate_size": 64},
    "granitemoehybrid": {"hidden_size": 64, "intermediate_size": 64},
    "mistral3": {},
    "idefics3": {},
}


def agrees(name: str) -> bool:
    # On a CPU, vLLM's gated delta net needs bfloat16.
    dtype, tolerance = ("bfloat16", 0.3) if name == "qwen3_5" else ("float32", TOLERANCE)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        model = (build_seeing if name in SEEING else build_family)(name, folder / "model", **_WIDER | FAMILIES[name])
        env = {"id": "testkit.envs.pictures", "args": {"images": name in SEEING}}
        sampling = {"max_tokens": 6, "top_p": 0.8, "top_k": 20}
        config = write_config(
            folder,
            model,
            max_steps=2,
            model={"max_seq_len": 512},
            orchestrator={"batch_size": 8, "max_staleness": 0, "sampling": sampling, "env": [env]},
            inference={"kv_cache_gib": 0.125, "dtype": dtype},
            cluster={"max_restarts": 0},
            trainer={"train_vision": name in SEEING},
        )
        if (ended := rl("train", config, *vllm_overrides(), check=False, timeout=600)).returncode:
            print(f"{name}: the run failed.\n{ended.stderr}", flush=True)
            return False
        gap: float = max(row["logprob_gap_max"] for row in rl_lines("metrics", folder / "run"))
    print(f"{name}: the log-probabilities are within {gap:.1g} of the trainer's.", flush=True)
    return gap < tolerance


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - FAMILIES.keys():
        sys.exit(f"{min(unknown)} is not among {', '.join(FAMILIES)}.")
    if failed := [name for name in sys.argv[1:] or FAMILIES if not agrees(name)]:
        sys.exit(f"These failed: {', '.join(failed)}.")
