"""A call's arguments, in the one form that all modules' calling forms come to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._library import Error


@dataclass
class Batch:
    """All features share the arrays, which are checked and contiguous."""

    ids: Tensor
    offsets: Tensor | None  # without them, all bags have bag_length
    weights: Tensor | None
    bags: list[tuple[int, int]]  # for each feature: its first offset's place, and how many
    shape: Sequence[int] | None  # of one output for all features; None: each has its own
    given: Sequence[Tensor | None]  # the caller's own tensors
    bag_length: int = 0

    def arrays(self) -> list[Tensor]:
        return [array for array in (self.ids, self.offsets, self.weights) if array is not None]

    def copy(self) -> Batch:
        ids, offsets, weights = (
            None if array is None else array.detach().clone()
            for array in (self.ids, self.offsets, self.weights)
        )
        return replace(self, ids=ids, offsets=offsets, weights=weights)

    def marks(self) -> object:
        """Equal for calls with the same, unchanged tensors."""
        given = (tensor for tensor in self.given if tensor is not None)
        return [(t.data_ptr(), t.shape, t.stride(), t.dtype, version(t)) for t in given]

    def has_form_of(self, other: Batch) -> bool:
        mine, theirs = ((b.bags, b.bag_length, len(b.arrays())) for b in (self, other))
        return mine == theirs


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def _check_tensor(value: object, what: str, device: torch.device) -> None:
    if not isinstance(value, Tensor):
        raise Error(f"{what} is a {type(value).__name__}; allowed: a tensor")
    if value.device != device:
        raise Error(f"{what} is on {value.device}; allowed: {device}, where the tables are")
    if value.layout != torch.strided:
        raise Error(f"{what} has the layout {value.layout}; allowed: torch.strided")


def indices(value: Tensor, what: str, device: torch.device) -> Tensor:
    _check_tensor(value, what, device)
    if value.dtype == torch.uint64:  # raw ids, of which only the bits count
        return value.view(torch.int64).contiguous()
    if value.dtype not in (torch.int64, torch.int32):
        if value.numel():
            raise Error(f"{what} has the dtype {value.dtype}; allowed: torch.int64, torch.int32")
        return value.long()  # as torch.tensor([]) holds floats
    return value.contiguous()


def per_id_weights(value: Tensor, ids: Tensor, what: str) -> Tensor:
    _check_tensor(value, what, ids.device)
    if value.shape != ids.shape:
        raise Error(
            f"{what} has the shape {list(value.shape)}; allowed: {list(ids.shape)}, as the ids"
        )
    return value.float().contiguous()
