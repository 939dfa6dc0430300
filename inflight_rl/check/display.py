"""A trial, as lines of text. What a model or an environment wrote stands behind a bar, so it can't pass for ours."""

from collections.abc import Iterator
from statistics import fmean

from contracts.records import Message
from inflight_common.secrets import redact
from inflight_rl.check.trial import Trial, TrialGroup
from inflight_rl.data.messages import content_text, tool_calls

_MOST_CHARACTERS = 600


def describe(trial: Trial, full: bool) -> Iterator[str]:
    counts = [f"{trial.loaded.train_examples} training examples"] if trial.trained else []
    counts += [f"evaluated on {trial.loaded.eval_examples}"] if trial.loaded.eval_examples else []
    yield f"== {trial.env.label}: {', '.join(counts)}"
    for group in trial.groups:
        yield from _group(group, full)
    for failure in trial.failures:
        yield ""
        yield from _labelled("FAILED", redact(failure))


def _group(group: TrialGroup, full: bool) -> Iterator[str]:
    rollouts, first = group.rollouts, group.transcripts[0]
    yield f"\nexample {group.example_id!r}"
    differing = (at for at, message in enumerate(first) if any(t[at : at + 1] != [message] for t in group.transcripts))
    shared = min(next(differing, len(first)), max(len(first) - 1, 0))
    for message in first[:shared]:
        yield from _message(message, full)
    if group.answer is not None:
        yield from _labelled("reference", group.answer)
    ranked = sorted(range(len(rollouts)), key=lambda index: -rollouts[index].reward)
    for index in ranked if full else dict.fromkeys([ranked[0], ranked[-1]]):
        rollout = rollouts[index]
        cut = ", truncated" if rollout.truncated else ""
        whose = f"{rollout.episode}, as {rollout.role}" if rollout.role else index
        yield f"  rollout {whose}: reward {rollout.reward:.4g}, {rollout.completion_tokens} tokens{cut}"
        for message in group.transcripts[index][shared:]:
            yield from _message(message, full)
    yield f"  rewards: {' '.join(f'{rollout.reward:.4g}' for rollout in rollouts)}"
    for name in dict.fromkeys(name for rollout in rollouts for name in rollout.components):
        yield f"  mean of {name}: {fmean(r.components[name] for r in rollouts if name in r.components):.4g}"


def _message(message: Message, full: bool) -> Iterator[str]:
    functions = tool_calls(message.get("tool_calls"))
    parts = [
        ("reasoning", message.get("reasoning") or message.get("reasoning_content")),
        (message.get("role"), content_text(message.get("content")) or (None if functions else "(empty)")),
        *(("calls", f"{name}({arguments})") for name, arguments in functions),
    ]
    for label, content in parts:
        if content:
            text, half = str(content), _MOST_CHARACTERS // 2
            if len(text) > _MOST_CHARACTERS and not full:
                text = f"{text[:half]} [{len(text) - 2 * half} more characters] {text[-half:]}"
            yield from _labelled(" ".join(str(label).split()), text)


def _labelled(label: str, text: str) -> Iterator[str]:
    for number, line in enumerate(text.split("\n")):
        yield f"{'' if number else label:>13} | {line.expandtabs(4)}"
