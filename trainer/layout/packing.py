"""Divides paths among micro-batches and ranks. Every rank works out the same plan, so none has to be sent."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trainer.layout.paths import Path, in_tree_order


@dataclass
class _Load:
    tokens: int
    paths: list[Path]


def plan(groups: Sequence[list[Path]], ranks: int, budget: int, trees: bool) -> list[list[list[Path]]]:
    """For each rank, the paths of each micro-batch. All ranks have equally many, so some may be empty."""
    if trees:
        ordered = [in_tree_order(paths) for paths in groups if paths]
        share = -(-sum(len(path) - shared for tree in ordered for path, shared in tree) // ranks)
        loads = _pack([piece for tree in ordered for piece in _split(tree, budget, share)], ranks, budget)
    else:
        loads = [_Load(len(path), [path]) for paths in groups for path in paths]
    # Ranks meet at every layer, so a round lasts as long as its largest micro-batch: put like sizes side by side.
    batches = [load.paths for load in sorted(loads, key=lambda load: -load.tokens) if load.paths]
    batches += [[]] * (-len(batches) % ranks)
    return [batches[rank::ranks] for rank in range(ranks)]


def _split(tree: list[tuple[Path, int]], budget: int, share: int) -> Iterator[_Load]:
    """Cut a tree that exceeds a micro-batch or a rank's share, where the least has to be computed twice."""
    limit = min(budget, share + min((shared for _, shared in tree[1:]), default=0))
    start = 0
    while start < len(tree):
        sizes = [len(tree[start][0])]  # of the piece, as each next path is added
        for path, shared in tree[start + 1 :]:
            if sizes[-1] + len(path) - shared > limit:
                break
            sizes.append(sizes[-1] + len(path) - shared)
        end = start + len(sizes)
        if end < len(tree):
            end = min(range(end, start + len(sizes) // 2, -1), key=lambda cut: tree[cut][1])
        yield _Load(sizes[end - start - 1], [path for path, _ in tree[start:end]])
        start = end


def _pack(pieces: list[_Load], ranks: int, budget: int) -> list[_Load]:
    """Largest first, each into the emptiest micro-batch. A piece over the budget gets an empty one."""
    loads: list[_Load] = []
    emptiest: list[tuple[int, int]] = []

    def add_round() -> None:
        for _ in range(ranks):
            heapq.heappush(emptiest, (0, len(loads)))
            loads.append(_Load(0, []))

    while len(loads) * budget < sum(min(piece.tokens, budget) for piece in pieces):
        add_round()
    for piece in sorted(pieces, key=lambda piece: -piece.tokens):
        if emptiest[0][0] and emptiest[0][0] + piece.tokens > budget:
            add_round()
        index = emptiest[0][1]
        loads[index].tokens += piece.tokens
        loads[index].paths += piece.paths
        heapq.heapreplace(emptiest, (loads[index].tokens, index))
    return loads
