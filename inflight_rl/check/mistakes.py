"""What in a trial suggests that training would go badly, each with what to do about it."""

import re
from collections.abc import Iterator

from contracts.roles import is_constant
from inflight_rl.check.trial import Trial
from orchestrator.worker.envs.thinking import split_thinking

_TOOL_CALL = re.compile(
    r'<tool_call>|\[TOOL_CALLS\]|<function=|<\|python_tag\|>|"name"\s*:\s*"[^"]*"\s*,\s*"(arguments|parameters)"\s*:'
)


def likely_mistakes(trial: Trial) -> Iterator[str]:
    if overlap := trial.loaded.eval_on_training_rows if trial.trained else 0:
        yield (
            f"{overlap} of the {trial.loaded.eval_examples} examples that it is evaluated on are training rows, "
            "so evaluations will flatter. Give it held-out examples."
        )
    if trial.groups:
        yield from _in_the_rewards(trial)
        yield from _in_the_rollouts(trial)


def _in_the_rewards(trial: Trial) -> Iterator[str]:
    if not (trial.trained and trial.env.score) or any(len(group.rollouts) == 1 for group in trial.groups):
        return
    if not all(is_constant(group.rollouts) for group in trial.groups):
        return
    rewards = {rollout.reward for group in trial.groups for rollout in group.rollouts}
    seen = f"every reward is {rewards.pop():g}" if len(rewards) == 1 else "no group's rewards differ"
    if all(each == group.transcripts[0] for group in trial.groups for each in group.transcripts):
        advice = "A group's rollouts are all the same: raise sampling.temperature, or try more examples with --groups."
    else:
        advice = "If more --groups show the same, the task is too hard or too easy, or the grader misses the answers."
    yield f"constant rewards: {seen}, and the model learns only from differences within a group. {advice}"


def _in_the_rollouts(trial: Trial) -> Iterator[str]:
    rollouts = [rollout for group in trial.groups for rollout in group.rollouts]
    replies = [
        [
            split_thinking(str(each.get("content") or "")).content
            for each in transcript
            if each.get("role") == "assistant"
        ]
        for group in trial.groups
        for transcript in group.transcripts
    ]
    every, most = len(rollouts), len(rollouts) // 2 + 1
    # How many rollouts show it, from how many it is worth telling, and what to tell.
    symptoms = [
        (
            sum(rollout.truncated for rollout in rollouts),
            most,
            "were truncated. Raise sampling.max_tokens, model.max_seq_len or max_turns, or ask for shorter replies.",
        ),
        (
            sum(any(map(_TOOL_CALL.search, said)) for said in replies),
            1,
            "have a tool call left unparsed, as text. If it is well formed, check that the environment offers its "
            "tools, and that inference.tool_call_parser fits the model.",
        ),
        (
            sum(rollout.tool_errors > 0 for rollout in rollouts),
            most,
            "had a tool call fail. Compare the tools' descriptions with what they accept.",
        ),
        (
            sum(rollout.calls == 0 for rollout in rollouts),
            1,
            "never called the model, so hold nothing to train on. Send the calls through the rollout's policy.",
        ),
    ]
    for count, least, text in symptoms:
        if count >= least:
            yield f"{count} of {every} rollouts {text}"
