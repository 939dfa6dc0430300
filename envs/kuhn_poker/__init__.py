"""Kuhn poker, for self-play. Each of two players antes 1, gets one of three cards, and may bet 1 more."""

from collections.abc import Iterator
from itertools import permutations
from random import Random
from typing import Any

CARDS = "JQK"
MOVES = {"": ("check", "bet"), "check": ("check", "bet"), "bet": ("fold", "call"), "check bet": ("fold", "call")}
ROLES = ("first", "second")
DEALS = ["".join(deal) for deal in permutations(CARDS, 2)]
_FORFEIT = 2  # as much as a hand can lose, so that an illegal move never pays


def prompt(card: str, history: str) -> str:
    return f"Your card: {card}. So far: {history or 'nothing'}. Reply {' or '.join(MOVES[history])}."


def to_move(history: str) -> int:
    return len(history.split()) % 2


def first_wins(deal: str, history: str) -> int:
    """The chips, at the end of a hand. The last move may be an illegal one."""
    *before, last = history.split()
    loss_of_last = 1 if len(before) % 2 else -1
    if last not in MOVES[" ".join(before)]:
        return _FORFEIT * loss_of_last
    if last == "fold":
        return loss_of_last
    return (2 if last == "call" else 1) * (1 if CARDS.index(deal[0]) > CARDS.index(deal[1]) else -1)


async def rollout(example: dict[str, Any], policy: Any) -> dict[str, Any]:
    """In an evaluation the model has one seat, and the other moves at random."""
    deal, history, rng = example["deal"], "", Random(example["seed"])
    while history in MOVES:
        seat = to_move(history)
        if policy.evaluation and seat != example["seat"]:
            move = rng.choice(MOVES[history])
        else:
            said = (await policy.role(ROLES[seat]).chat(prompt(deal[seat], history))).content.strip(" .\n").lower()
            move = said if said in MOVES[history] else "illegal"
        history = f"{history} {move}".strip()
    return {"won": first_wins(deal, history)}


def chips(won: int | None) -> dict[str, int]:
    return dict.fromkeys(ROLES, -_FORFEIT) if won is None else {"first": won, "second": -won}


def load_environment(held_out: int = 240) -> Any:
    from inflight_rl.env import Env  # not at the top, since the trainer imports `demonstrations`

    def rows(count: int) -> list[dict[str, Any]]:
        return [{"deal": DEALS[seed % 6], "seat": seed // 6 % 2, "seed": seed} for seed in range(count)]

    return Env(rows(held_out + 600)[held_out:], held_out=rows(held_out), rollout=rollout, rewards=[chips])


def demonstrations(copies: int = 20) -> Iterator[dict[str, Any]]:
    """Every legal move equally often, for `sft.function`."""
    for history, moves in list(MOVES.items()) * copies:
        for card, move in ((card, move) for card in CARDS for move in moves):
            asked = {"role": "user", "content": prompt(card, history)}
            yield {"messages": [asked, {"role": "assistant", "content": move}]}
