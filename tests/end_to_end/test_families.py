"""Makes the table of families in docs/models.md, from a real run of each."""

from functools import cache
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file

from contracts.records import unpack_ids
from contracts.store.folder import RunFolder
from testkit import ROOT
from testkit.families import build_family
from testkit.runs import rl, write_config
from testkit.seeing_families import SEEING, build_seeing, plain_logits
from tests.trainer.ranks import gradients, on_ranks
from tests.trainer.support import make_config, relative_error
from trainer.export import export
from trainer.world import World

pytestmark = pytest.mark.xdist_group("families")

FAMILIES = {
    "Llama": "llama",
    "Qwen3": "qwen3",
    "Qwen3-MoE": "qwen3_moe",
    "Qwen3.5": "qwen3_5",
    "Qwen3.5-MoE": "qwen3_5_moe",
    "Qwen3-VL": "qwen3_vl",
    "Gemma 3": "gemma3",
    "Gemma 4": "gemma4",
    "gpt-oss": "gpt_oss",
    "Granite hybrid": "granitemoehybrid",
    "Mistral 3": "mistral3",
    "SmolVLM": "idefics3",
}
MIXTURES = {"qwen3_moe", "qwen3_5_moe", "gpt_oss", "granitemoehybrid"}
TRAINED_TOWERS = {"qwen3_vl", "gemma3", "idefics3"}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    @cache
    def run(name):
        folder = tmp_path_factory.mktemp(name)
        base = (build_seeing if name in SEEING else build_family)(name, folder / "model")
        env = {"id": "testkit.envs.pictures", "args": {"images": name in SEEING}}
        orchestrator = {"batch_size": 8, "max_staleness": 0, "sampling": {"max_tokens": 6}, "env": [env]}
        trainer = {"layout": "tree", "router_replay": name in MIXTURES, "train_vision": name in TRAINED_TOWERS}
        changes = {"max_steps": 2, "model": {"max_seq_len": 512}, "keep": {"batches": "all"}}
        rl("train", write_config(folder, base, orchestrator=orchestrator, trainer=trainer, **changes))
        run = RunFolder.open(folder / "run")
        config = make_config(base, trainer={**trainer, "micro_batch_tokens": 256})
        groups = list(run.batches.read_step(1))
        return SimpleNamespace(run=run, base=base, config=config, groups=groups, plain=plain_gradient(base, groups))

    return run


def own_class(folder):
    return getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])


def plain_gradient(base, groups):
    """Of the default loss on fresh tokens. Masks rollouts that sampled a placeholder, as transformers can't."""
    model, terms = own_class(base).from_pretrained(base, attn_implementation="eager"), []
    for encoded in groups:
        body = encoded.decode_body()
        for call in body.calls:
            if getattr(model.config, "image_token_id", None) in unpack_ids(call.completion_ids):
                encoded.group.rollouts[call.rollout].masked = True
        for call, prompt in zip(body.calls, body.prompts(), strict=True):
            if not (rollout := encoded.group.rollouts[call.rollout]).masked:
                sampled, images = unpack_ids(call.completion_ids), [body.images[each] for each in call.images]
                table = plain_logits(model, unpack_ids(prompt), sampled, images).log_softmax(-1)
                terms.append(-rollout.advantage * table[range(len(sampled)), sampled])
    torch.cat(terms).mean().backward()
    return {name: torch.zeros_like(each) if each.grad is None else each.grad for name, each in model.named_parameters()}


def gradient_error(found, case):
    ((gradient,), _) = found
    return relative_error(gradient, {name: case.plain[name] for name in gradient})


def tensors(folder):
    return {name: each for path in folder.glob("*.safetensors") for name, each in load_file(path).items()}


@pytest.mark.parametrize("name", FAMILIES.values())
def test_a_family_trains_exactly_and_leaves_as_it_came(name, trained, tmp_path):
    case = trained(name)
    rows = [row for row in case.run.metrics.merged() if row["step"]]
    assert [(row["grad_norm"] > 0, row["logprob_gap_max"] < 1e-3) for row in rows] == [(True, True)] * 2
    assert [row.get("router_mismatch") for row in rows] == [0 if name in MIXTURES else None] * 2
    assert all(len(each.decode_body().images) >= 2 for each in case.groups) == (name in SEEING)
    assert gradient_error(gradients(World(), case.config, [case.groups]), case) < 1e-4

    export(case.run.path, tmp_path)
    assert own_class(tmp_path) is own_class(case.base)
    assert not any(own_class(tmp_path).from_pretrained(tmp_path, output_loading_info=True)[1].values())
    before, after = tensors(case.base), tensors(tmp_path)
    assert before.keys() == after.keys()
    moved = {key for key in before if not torch.equal(before[key], after[key])}
    assert moved
    assert any("vis" in key for key in moved) == (name in TRAINED_TOWERS)
    assert (tmp_path / "preprocessor_config.json").exists() == (name in SEEING)


def test_two_ranks_agree_too_and_the_docs_list_every_family(trained):
    cases = {name: trained(name) for name in FAMILIES.values()}
    found = on_ranks({name: (gradients, case.config, [case.groups]) for name, case in cases.items()}, 2, 1)
    assert [name for name, case in cases.items() if gradient_error(found[name], case) >= 1e-4] == []
    lines = []
    for family, name in FAMILIES.items():
        tower = "with a trained tower" if name in TRAINED_TOWERS else "with a frozen tower"
        cells = [
            family,
            f"`{own_class(cases[name].base).__name__}`",
            tower * (name in SEEING),
            "yes" * (name in MIXTURES),
        ]
        lines.append(f"| {' | '.join(cells)} |".replace("  ", " "))
    assert "\n".join(lines) in (ROOT / "docs" / "models.md").read_text(), "\n".join(lines)
