"""The arithmetic behind the benchmarks of time to a reward."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from testkit.race.judge import Judge
from testkit.race.standings import Curve, Standings
from testkit.race.task import examples, reward


def test_a_rollout_earns_the_share_before_its_first_mistake():
    assert [reward(replies, ["1", "2"]) for replies in (["1", "2"], ["1", "2."], ["3", "2"])] == [1, 0.5, 0]


@torch.no_grad()
def test_the_judge_gives_the_expected_reward(tiny_model):
    tokenizer, model = AutoTokenizer.from_pretrained(tiny_model), AutoModelForCausalLM.from_pretrained(tiny_model)

    def chance(messages, answer):
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        ids = [*prompt, *tokenizer.encode(answer), tokenizer.eos_token_id]
        table = model(torch.tensor([ids])).logits[0].softmax(-1)
        return torch.stack([table[at - 1, ids[at]] for at in range(len(prompt), len(ids))]).prod()

    expected = []
    for row in examples("larger number", 2)[1]:
        first, second = row["answers"]
        later = [*row["prompt"], {"role": "assistant", "content": first}, *row["later"]]
        expected.append(chance(row["prompt"], first) * (1 + chance(later, second)) / 2)
    assert Judge("larger number", 2, tokenizer)(model) == pytest.approx(
        float(torch.stack(expected).mean()), rel=1e-3, abs=0
    )


@pytest.mark.parametrize(("threshold", "our_s", "peer_s"), [(0.7, 11, 50), (0.9, 12, 60), (0.55, 10, 35)])
def test_arms_are_timed_to_a_reward_that_all_reach(threshold, our_s, peer_s):
    standings = Standings("race", threshold)
    standings.add(ours=Curve([0, 10, 12, 14], [0.4, 0.6, 0.8, 1]), peer=Curve([0, 20, 40, 60], [0.4, 0.4, 0.6, 0.8]))
    assert standings.sooner_than("peer", 3).ratios == [pytest.approx(peer_s / our_s)]
    assert standings.steps_faster_than("peer", 3).ratios == [10]
