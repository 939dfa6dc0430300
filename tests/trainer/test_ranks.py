"""Several ranks, under FSDP, against one."""

import shutil

import pytest
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from contracts.store.folder import RunFolder
from tests.trainer.ranks import gradients, held_share, on_ranks, training
from tests.trainer.support import assert_probe_holds, make_config, make_group, random_groups, relative_error, write_step
from trainer.world import World

FAMILIES = ["llama", "qwen3", "gemma3_text", "gpt2", "qwen3_moe"]
ON_TWO_RANKS = ["qwen3_5_moe_text", "granitemoehybrid", "gemma4_text", "gpt_oss"]
VARIANTS = {
    "plain": {"layout": "plain"},
    "recomputed": {"activation_checkpointing": True},
    "reference": {"algorithm": {"preset": "gspo", "minibatches": 2, "kl_weight": 0.5}, "lr": 1e-3, "eps": 1e-3},
    "lora": {"lora": {"rank": 3}, "algorithm": {"minibatches": 2, "kl_weight": 0.5}, "lr": 1e-2, "eps": 1e-3},
    "bfloat16": {"dtype": "bfloat16"},
    "bfloat16 lora": {"dtype": "bfloat16", "lora": {"rank": 3}, "activation_checkpointing": True},
}
WORLDS = {"1": (1, 1), "2": (2, 1), "3": (3, 1), "2x2 hybrid": (2, 2)}


@pytest.fixture(scope="module")
def cases(family):
    """Each has a chunk of uneven trees, and a chunk of one call, which leaves all ranks but one with nothing."""
    found = {}
    for name in [*FAMILIES, *ON_TWO_RANKS, *VARIANTS]:
        folder = family("qwen3" if name in VARIANTS else name)
        model = AutoModelForCausalLM.from_pretrained(folder)
        chunks = [random_groups(model, 0, count=2), [make_group(model, [[([1, 2, 3], [4, 5])]], [1.0])]]
        found[name] = folder, {"micro_batch_tokens": 40, "layout": "tree", **VARIANTS.get(name, {})}, chunks
    return found


@pytest.fixture(scope="module")
def one_rank(cases):
    """On the whole batch at once, in float32, with no FSDP."""
    return {
        name: gradients(
            World(),
            make_config(folder, trainer={**trainer, "dtype": "float32", "micro_batch_tokens": 4096}),
            [chunks[0] + chunks[1]],
        )
        for name, (folder, trainer, chunks) in cases.items()
    }


@pytest.fixture(scope="module")
def half_done_runs(family, tmp_path_factory):
    """Runs of two steps on one rank, to be taken up from the first step's checkpoint."""
    runs = {}
    for name, model, lora in [("moe", "qwen3_moe", None), ("lora", "qwen3", {"rank": 3})]:
        run = tmp_path_factory.mktemp(name)
        for step in (1, 2):
            write_step(
                run, step, [random_groups(AutoModelForCausalLM.from_pretrained(family(model)), step, 1, noise=0)]
            )
        trainer = {"lr": 1e-3, "eps": 1e-3, "lora": lora}
        runs[name] = make_config(family(model), run, trainer, max_steps=2, checkpoint={"interval": 1})
        training(World(), runs[name])
    return runs


@pytest.fixture(scope="module", params=WORLDS)
def results(request, cases, half_done_runs, tmp_path_factory):
    jobs = {name: (gradients, make_config(folder, trainer=t), chunks) for name, (folder, t, chunks) in cases.items()}
    wanted = {  # the variants differ in nothing that depends on the count
        "1": ["bfloat16", "bfloat16 lora"],
        "2": FAMILIES + ON_TWO_RANKS,
        "3": [*FAMILIES, *VARIANTS],
        "2x2 hybrid": ["qwen3", "lora"],
    }
    jobs = {name: jobs[name] for name in wanted[request.param]}
    compared, resumed = list(jobs), {}
    jobs["share"] = held_share, make_config(cases["qwen3_moe"][0], trainer={"dtype": "bfloat16"})
    for name, config in half_done_runs.items():
        run = shutil.copytree(config.output_dir, tmp_path_factory.mktemp("resumed") / name)
        for done in ("weights", "checkpoints"):
            shutil.rmtree(run / done / "step_2")
        # One rank is under FSDP only in mixed precision, as on a single GPU.
        trainer = config.trainer.model_copy(update={"dtype": "bfloat16" if request.param == "1" else "float32"})
        resumed[name] = config.model_copy(update={"output_dir": run, "trainer": trainer})
        jobs[f"resume {name}"] = training, resumed[name]
    ranks, nodes = WORLDS[request.param]
    return ranks, compared, resumed, on_ranks(jobs, ranks, nodes)


def test_gradients_and_metrics_are_those_of_one_rank(results, one_rank):
    _, compared, _, found = results
    for name in compared:
        tolerance = 0.1 if "bfloat16" in name else 1e-4
        (updates, row), (expected_updates, expected_row) = found[name], one_rank[name]
        errors = [relative_error(*pair) for pair in zip(updates, expected_updates, strict=True)]
        assert max(errors) < tolerance, name
        assert (max(errors) > 1e-3) == ("bfloat16" in name)
        for key in ("grad_norm", "entropy", "mismatch_kl"):
            assert row[key] == pytest.approx(expected_row[key], rel=tolerance), (name, key)


def test_a_rank_holds_only_its_shard(results):
    ranks, _, _, found = results
    assert found["share"] == pytest.approx(1 / ranks, rel=0.2)


def weights(config, step=2):
    path = RunFolder(config.output_dir).weights.folder(step)
    return {name: each for file in path.glob("*.safetensors") for name, each in load_file(file).items()}


def test_a_checkpoint_resumes_at_another_rank_count(results, half_done_runs):
    for name, config in results[2].items():
        expected, folder = weights(half_done_runs[name]), RunFolder(config.output_dir)
        exact = config.trainer.dtype == "float32"
        assert relative_error(weights(config), expected) < (1e-6 if exact else 1e-3)
        assert_probe_holds(folder, 2, tolerance=1e-4 if exact else 0.5)
        # And back: these ranks' checkpoint, on one rank with no FSDP. An empty step publishes it as it is.
        write_step(folder.path, 3, [])
        training(World(), half_done_runs[name].model_copy(update={"output_dir": folder.path, "max_steps": 3}))
        assert relative_error(weights(config, 3), weights(config)) == 0
