"""The words that spread through an environment's replies."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from inflight_common.secrets import redact_transcript
from inflight_rl.report.sample import stratified
from inflight_rl.report.transcripts import ShownGroup, reply

_MAX_WORDS = 8  # of a phrase
_END_WORDS = 60  # looked at, at each end of a reply
_MAX_GROUPS = 16


@dataclass(frozen=True)
class Phrase:
    text: str
    before: float  # the share of replies that hold it
    after: float
    until_step: int  # the last that `before` is of
    from_step: int  # the first that `after` is of


def spreading_phrase(before: Sequence[ShownGroup], after: Sequence[ShownGroup]) -> Phrase | None:
    """The phrase that gained most, if it gained half of the replies. Of near equals, the longest."""
    if not before or len({group.example_id for group in after}) < 6:
        return None
    old, new = _shares(before), _shares(after)
    gains = {phrase: share - old.get(phrase, 0) for phrase, share in new.items()}
    if (most := max(gains.values(), default=0)) < 0.5:
        return None
    best = max((each for each, gain in gains.items() if gain >= 0.9 * most), key=lambda each: (len(each), each))
    return Phrase(redact_transcript(" ".join(best))[:200], old.get(best, 0), new[best], before[-1].step, after[0].step)


def _shares(groups: Sequence[ShownGroup]) -> dict[tuple[str, ...], float]:
    replies = [reply(rollout).split() for group in stratified(groups, _MAX_GROUPS) for rollout in group.rollouts[:8]]
    counts: Counter[tuple[str, ...]] = Counter()
    for words in replies:
        ends = [words[:_END_WORDS], words[-_END_WORDS:]] if len(words) > 2 * _END_WORDS else [words]
        sizes = range(1, _MAX_WORDS + 1)
        counts.update({tuple(end[at : at + n]) for end in ends for n in sizes for at in range(len(end) - n + 1)})
    return {phrase: count / len(replies) for phrase, count in counts.items()}
