"""Counts the bytes that fake tensors would hold."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Allocations(TorchDispatchMode):
    """torch's MemTracker also keeps figures for each module, which takes minutes on a large model."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.live = self.peak = 0
        self._sizes: dict[int, int] = {}

    @contextmanager
    def counting(self) -> Iterator[None]:
        resize = torch.UntypedStorage.resize_

        def counted(storage: torch.UntypedStorage, size: int) -> None:
            resize(storage, size)
            self._count(storage)

        # FSDP frees gathered weights by resizing their storage, which is no operator.
        with patch.object(torch.UntypedStorage, "resize_", counted), self:
            yield

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if operator is torch.ops.aten._fused_adamw_.default:
            return None  # the fake one copies all its inputs, and the real one works in place
        if DTensor in types:
            return NotImplemented  # it comes back as operators on the local shards
        if operator is torch.ops.aten._local_scalar_dense.default:
            return 0.0  # `item()`: every gap is nil, and every norm finite
        result = operator(*arguments, **(keywords or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.device.type != "meta":
                self._count(tensor.untyped_storage())
        return result

    def _count(self, storage: torch.UntypedStorage) -> None:
        key = id(storage)
        if key not in self._sizes:
            weakref.finalize(storage, self._free, key)
        self.live += storage.nbytes() - self._sizes.get(key, 0)
        self._sizes[key] = storage.nbytes()
        self.peak = max(self.peak, self.live)

    def _free(self, key: int) -> None:
        self.live -= self._sizes.pop(key)
