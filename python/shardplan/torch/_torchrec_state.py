"""Takes in the state of TorchRec's fused Adagrads."""

from __future__ import annotations

import warnings
from collections.abc import Mapping

import torch
from torch import Tensor

from .._library import Error
from ._ranks import Ranks
from ._runtime import Table
from ._tensor import Piece, move, pieces_of, unsharded

Shapes = Mapping[str, list[int]]  # of all ranks' tensors, by key


def torchrec_state(state: Mapping[str, object]) -> dict[str, Tensor]:
    """The fused optimizers' tensors, by `<table>.momentum<n>`."""
    entries = [entry for entry in state.values() if isinstance(entry, Mapping)]
    return {key: value for e in entries for key, value in e.items() if ".momentum" in str(key)}


def check_torchrec_state(table: Table, shapes: Shapes) -> None:
    key = f"{table.name}.momentum1"
    if key not in shapes:
        return
    if "sum" not in table.state or f"{table.name}.momentum2" in shapes:
        raise Error(
            f'table "{table.name}" has {table.optimizer}; of the state of TorchRec, only that of '
            "the two Adagrads comes in, to the same optimizer"
        )
    allowed = list(table.state["sum"].shape)
    if len(allowed) == len(shapes[key]) == 1:
        allowed[0] *= max(1, shapes[key][0] // table.rows)
    if shapes[key] != allowed:
        raise Error(f"{key} has the shape {shapes[key]}; allowed: {allowed}")


def load_torchrec_state(
    ranks: Ranks, table: Table, fused: Mapping[str, Tensor], shapes: Shapes
) -> None:
    """Collective."""
    key = f"{table.name}.momentum1"
    if key not in shapes:
        if table.state:
            message = f'TorchRec\'s state lacks {key}, so table "{table.name}" keeps its own'
            warnings.warn(message, stacklevel=3)
        return
    held = pieces_of(fused[key]) if key in fused else []
    held = [unsharded(fused[key])] if held is None else held
    targets = table.state["sum"].pieces
    if table.optimizer == "adagrad":
        move(ranks, key, held, targets)
        return
    # TorchRec has a sum for each column shard, end to end. Their mean is the whole row's.
    starts = range(0, shapes[key][0], table.rows)
    parts = [
        [Piece((start + at,), torch.empty_like(target)) for start in starts]
        for (at,), target in targets
    ]
    move(ranks, key, held, [piece for part in parts for piece in part])
    for (_, target), part in zip(targets, parts):
        target.copy_(torch.stack([piece.tensor for piece in part]).mean(0))
