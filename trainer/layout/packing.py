"""Divides paths among micro-batches and ranks. Every rank works out the same plan, so none has to be sent."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trainer.layout.paths import TokenPath, in_tree_order


@dataclass
class _MicroBatch:
    tokens: int
    paths: list[TokenPath]


def plan(groups: Sequence[list[TokenPath]], ranks: int, budget: int, trees: bool) -> list[list[list[TokenPath]]]:
    """For each rank, the paths of each micro-batch. All ranks have equally many, so some may be empty."""
    if trees:
        ordered = [in_tree_order(paths) for paths in groups if paths]
        share = -(-sum(len(path) - shared for tree in ordered for path, shared in tree) // ranks)
        packed = _pack([piece for tree in ordered for piece in _split(tree, budget, share)], ranks, budget)
    else:
        packed = [_MicroBatch(len(path), [path]) for paths in groups for path in paths]
    # Ranks meet at every layer, so a round lasts as long as its largest micro-batch: put like sizes side by side.
    batches = [batch.paths for batch in sorted(packed, key=lambda batch: -batch.tokens) if batch.paths]
    batches += [[]] * (-len(batches) % ranks)
    return [batches[rank::ranks] for rank in range(ranks)]


def _split(tree: list[tuple[TokenPath, int]], budget: int, share: int) -> Iterator[_MicroBatch]:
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
        yield _MicroBatch(sizes[end - start - 1], [path for path, _ in tree[start:end]])
        start = end


def _pack(pieces: list[_MicroBatch], ranks: int, budget: int) -> list[_MicroBatch]:
    """Largest first, each into the emptiest micro-batch. A piece over the budget gets an empty one."""
    packed: list[_MicroBatch] = []
    emptiest: list[tuple[int, int]] = []

    def add_round() -> None:
        for _ in range(ranks):
            heapq.heappush(emptiest, (0, len(packed)))
            packed.append(_MicroBatch(0, []))

    while len(packed) * budget < sum(min(piece.tokens, budget) for piece in pieces):
        add_round()
    for piece in sorted(pieces, key=lambda piece: -piece.tokens):
        if emptiest[0][0] and emptiest[0][0] + piece.tokens > budget:
            add_round()
        index = emptiest[0][1]
        packed[index].tokens += piece.tokens
        packed[index].paths += piece.paths
        heapq.heapreplace(emptiest, (packed[index].tokens, index))
    return packed
