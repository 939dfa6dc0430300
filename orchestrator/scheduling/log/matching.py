"""Which row is which, after an edit. Arrays keep that to seconds for millions of rows."""

import numpy as np
from numpy.typing import NDArray

from orchestrator.protocol.fingerprints import Rows
from orchestrator.scheduling.core.edits import REMOVED


def match(old: Rows, new: Rows) -> NDArray[np.int64]:
    """The new position of each old row. Rows of one content pair up by their ids, and then in order."""
    was, now = (np.frombuffer(rows.contents, "<u8") for rows in (old, new))
    was_id, now_id = (np.frombuffer(rows.ids, "<u4") for rows in (old, new))
    moved = _pair(was ^ was_id, now ^ now_id)
    left, free = (moved == REMOVED).nonzero()[0], np.ones(len(now), bool)
    free[moved[moved != REMOVED]] = False
    paired = _pair(was[left], now[free])
    moved[left[paired != REMOVED]] = free.nonzero()[0][paired[paired != REMOVED]]
    return moved


def _pair(old: NDArray[np.uint64], new: NDArray[np.uint64]) -> NDArray[np.int64]:
    """The nth of each key in `old` goes to the nth in `new`."""
    old_order, new_order = old.argsort(kind="stable"), new.argsort(kind="stable")
    old, new = old[old_order], new[new_order]
    partner = new.searchsorted(old) + np.arange(len(old)) - old.searchsorted(old)
    found = partner < new.searchsorted(old, "right")
    moved = np.full(len(old), REMOVED)
    moved[old_order[found]] = new_order[partner[found]]
    return moved
