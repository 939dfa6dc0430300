import pytest
from kuhn_poker import demonstrations, load_environment
from kuhn_poker.exploitability import exploitability

from testkit.workers import Table

pytestmark = pytest.mark.quick
# Kuhn's own solution, in which the first player never opens with a bet: the chance of betting or calling with J, Q, K.
EQUILIBRIUM = {"": (0, 0, 0), "check": (1 / 3, 0, 1), "bet": (0, 1 / 3, 1), "check bet": (0, 1 / 3, 1)}


def equilibrium(card, history, move):
    bold = EQUILIBRIUM[history]["JQK".index(card)]
    return bold if move in ("bet", "call") else 1 - bold


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [(equilibrium, 0), (lambda *_: 0.5, 11 / 24), (lambda *_: 0, 2), (lambda *said: said[2] in ("check", "fold"), 1)],
)
def test_exploitability(strategy, expected):
    assert exploitability(strategy) == pytest.approx(expected, abs=1e-12)


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("moves", "won"),
    [
        ("check check", -1),
        ("bet call", -2),
        ("bet fold", 1),
        ("check bet fold", -1),
        ("check bet call", -2),
        ("bet bet", 2),
    ],
)
async def test_a_jack_against_a_queen(tmp_path, moves, won):
    left = moves.split()
    first, second = await Table(tmp_path, load_environment(), lambda request: left.pop(0)).rollouts()
    assert (first.role, first.reward, second.role, second.reward, left) == ("first", won, "second", -won, [])


def test_demonstrations_hold_each_legal_move_once():
    assert len({str(row) for row in demonstrations(copies=1)}) == len(list(demonstrations(copies=1))) == 24
