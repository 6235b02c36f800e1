"""Memory for outputs."""

from __future__ import annotations

import contextlib
import math
import mmap
import weakref
from collections import deque
from collections.abc import Sequence

import torch

LEAST_KEPT_BYTES = 1 << 20


class Allocator:
    """Reuses large blocks of host memory, whose page faults would cost as much as a lookup."""

    def __init__(self, device: torch.device, most_blocks: int) -> None:
        self._device = device
        self._free: deque[mmap.mmap] = deque(maxlen=most_blocks)

    def _take(self, size: int) -> mmap.mmap:
        for _ in range(len(self._free)):
            block = self._free.pop()
            if size <= len(block) <= 2 * size:
                return block
            self._free.appendleft(block)
        block = mmap.mmap(-1, size + size // 8, mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # a kernel without huge pages
            block.madvise(mmap.MADV_HUGEPAGE)
        return block

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        count = math.prod(shape)
        if self._device.type != "cpu" or count * dtype.itemsize < LEAST_KEPT_BYTES:
            return torch.empty(shape, dtype=dtype, device=self._device)
        block = self._take(count * dtype.itemsize)
        loan = memoryview(block)  # lives as long as the tensor's storage
        weakref.finalize(loan, self._free.append, block)
        return torch.frombuffer(loan, dtype=dtype, count=count).view(shape).detach()
