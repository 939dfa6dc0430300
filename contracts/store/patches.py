"""`NAME.patch`: the 16-bit words in which a file of tensors differs from its last version, with their new values.

It is a safetensors file. `counts` has the number of changes in each block of 65,536 words, `offsets` their places in
their blocks, and `values` the words. `tail` is the last byte of a file of odd length.
"""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.numpy import save

from contracts.store.checked_json import check_format

Content = NDArray[np.uint8]

FORMAT = 1
_BLOCK = 2**16
_BLOCKS_AT_ONCE = 2**8
_CHANGE_BYTES = 4


def difference(old: Content, new: Content) -> bytes | None:
    """The patch between two contents of one length, or None if it would be no smaller than they are."""
    before, after = _words(old), _words(new)
    counts, offsets, values, found = [], [], [], 0
    for start in range(0, len(after), _BLOCK * _BLOCKS_AT_ONCE):
        stretch = after[start : start + _BLOCK * _BLOCKS_AT_ONCE]
        changed = np.flatnonzero(stretch != before[start : start + len(stretch)])
        if (found := found + len(changed)) * _CHANGE_BYTES >= len(new):
            return None
        counts.append(np.bincount(changed // _BLOCK, minlength=-(-len(stretch) // _BLOCK)).astype(np.uint32))
        offsets.append((changed % _BLOCK).astype(np.uint16))
        values.append(stretch[changed])
    parts: dict[str, list[Any]] = {
        "counts": counts,
        "offsets": offsets,
        "values": values,
        "tail": [new[after.nbytes :]],
    }
    return save({name: np.concatenate(each) for name, each in parts.items()}, {"format": str(FORMAT)})


def apply(patch: Path, target: Path) -> None:
    """In place. Applying it again changes nothing, so an attempt that was cut short can be repeated."""
    with safe_open(patch, "numpy") as file:
        check_format(patch, int(file.metadata()["format"]), FORMAT)
        counts, offsets, values, tail = map(file.get_tensor, ("counts", "offsets", "values", "tail"))
    content: Content = np.memmap(target, np.uint8, "r+")
    words = _words(content)
    words[np.repeat(np.arange(len(counts)) * _BLOCK, counts) + offsets] = values
    content[words.nbytes :] = tail


def _words(content: Content) -> NDArray[np.uint16]:
    return content[: len(content) // 2 * 2].view(np.uint16)
