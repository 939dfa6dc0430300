"""The arithmetic behind the benchmarks of time to a reward."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from testkit.race.attention import attend
from testkit.race.bootstrap import lead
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


def finishing_at(*seconds):
    """None is a run that ends at 100 s, short of the threshold."""
    return [Curve([0, 1, at or 100], [0, 0, 0.9 if at else 0.8]) for at in seconds]


def test_a_lead_is_the_ratio_of_medians_within_its_bootstrap_interval():
    # Of 5 draws from 5 values, the median is the least with a chance of 5.8%, which is more than the 2.5% of a tail.
    assert lead(finishing_at(10, 10, 10), finishing_at(20, 30, 40, 50, 60), 0.9) == (4, 2, 6)
    # Of 7 from 7 that chance is 1.0%, and 10.8% for the least two.
    assert lead(finishing_at(10, 10, 10), finishing_at(20, 30, 40, 50, 60, 70, 80), 0.9) == (5, 3, 7)


def test_a_run_that_never_gets_there_counts_against_us():
    assert lead(finishing_at(10, 10, 10), finishing_at(None, None, None), 0.9) == (10, 10, 10)
    assert lead(finishing_at(10, 10, None), finishing_at(50, 50, 50), 0.9) == (5, 0, 5)
    assert lead(finishing_at(None, None, None), finishing_at(None, None, None), 0.9) == (0, 0, 0)


def test_the_attention_that_trls_async_trainer_gets_is_causal_from_the_last_key():
    torch.manual_seed(0)
    query, key, value = torch.randn(5, 4, 8), torch.randn(9, 2, 8), torch.randn(9, 2, 8)
    seen = [range(1), range(2), range(3), range(3, 8), range(3, 9)]
    expected = [
        [(key[keys, head // 2] @ query[token, head] * 0.3).softmax(0) @ value[keys, head // 2] for head in range(4)]
        for token, keys in enumerate(seen)
    ]
    found = attend(query, key, value, torch.tensor([0, 3, 5]), torch.tensor([0, 3, 9]), softmax_scale=0.3)
    torch.testing.assert_close(found, torch.stack(list(map(torch.stack, expected))))
