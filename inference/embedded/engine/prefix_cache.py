"""Which token each slot of the KV cache holds.

The cache is a tree with one token in each node, and a node's name is its slot. Sequences that agree up to a token hold
the same slot for it, whether that token came from a prompt or was sampled. A slot that nobody holds stays findable
until its room is needed. Sequences let go of their slots last to first, so a node is always evicted before its parent.
"""

from collections import OrderedDict
from collections.abc import Hashable

Edge = tuple[Hashable, int]  # the parent's slot, or the name of a tree's root, and a token


class PrefixCache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._slot_of: dict[Edge, int] = {}
        self._edge_of: dict[int, Edge] = {}
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # findable but not held, longest unused first
        self._empty: list[int] = []  # used before untouched ones, which take no memory on a CPU
        self._touched = 0

    @property
    def room(self) -> int:
        return self.capacity - len(self._holders)

    def find(self, edge: Edge) -> int | None:
        """Hold the slot that has this token, if one does."""
        slot = self._slot_of.get(edge)
        if slot is not None:
            self._holders[slot] = self._holders.get(slot, 0) + 1
            self._idle.pop(slot, None)
        return slot

    def add(self, edge: Edge) -> int:
        """Hold a new slot, which the coming step must fill. There must be room."""
        if self._empty:
            slot = self._empty.pop()
        elif self._touched < self.capacity:
            slot = self._touched
            self._touched += 1
        else:
            slot, _ = self._idle.popitem(last=False)
            del self._slot_of[self._edge_of.pop(slot)]
        self._holders[slot] = 1
        # A forgotten parent's slot goes to another token once it is released, and must take no child along.
        if not isinstance(parent := edge[0], int) or parent in self._edge_of:
            self._slot_of[edge], self._edge_of[slot] = slot, edge
        return slot

    def release(self, slots: list[int]) -> None:
        for slot in reversed(slots):
            self._holders[slot] -= 1
            if not self._holders[slot]:
                del self._holders[slot]
                if slot in self._edge_of:
                    self._idle[slot] = None
                else:
                    self._empty.append(slot)

    def forget(self) -> None:
        """Make all that is cached unfindable. Sequences keep the slots they hold."""
        self._empty.extend(self._idle)
        self._idle.clear()
        self._slot_of.clear()
        self._edge_of.clear()
