"""The shared memory in which a worker notes whose code is running. It survives any death, and then names suspects."""

import struct

Owner = tuple[int, int]  # a group's id, and a rollout's index in it
WHOLE_GROUP = -1

MAX_THREADS = 4096  # of users' code, in one worker
SLOT = struct.Struct("<?qi")  # the loop's comes first, then one for each thread
BOARD_BYTES = SLOT.size * (1 + MAX_THREADS)


def suspects(board: bytes) -> set[Owner]:
    """Whose code was on the event loop. If nobody's was, whose was on threads."""
    slots = list(SLOT.iter_unpack(board))
    return {(group_id, index) for busy, group_id, index in (slots[:1] if slots[0][0] else slots) if busy}
