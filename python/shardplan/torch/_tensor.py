"""Tensors whose pieces lie on several ranks, and moving pieces between them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.checkpoint import metadata, planner

from .._library import Error
from ._ranks import Ranks

BYTES_PER_MESSAGE = 32 << 20
Box = Sequence[Sequence[int]]  # the start and the end along each axis


class Piece(NamedTuple):
    """A rectangle of a table."""

    offsets: tuple[int, ...]
    tensor: torch.Tensor

    @property
    def box(self) -> Box:
        return [[start, start + size] for start, size in zip(self.offsets, self.tensor.shape)]

    def part(self, box: Box) -> torch.Tensor:
        return self.tensor[tuple(slice(a - o, b - o) for (a, b), o in zip(box, self.offsets))]


def whole(tensor: torch.Tensor) -> Piece:
    return Piece((0,) * tensor.dim(), tensor.detach())


class _Move(NamedTuple):
    box: Box
    source: int
    source_piece: int
    target: int
    target_piece: int


def _plan_moves(boxes: list[tuple[list[Box], list[Box]]]) -> Iterator[_Move]:
    """`boxes` has each rank's held and wanted ones. Of equal copies, a rank's own is taken."""
    holders: dict[str, tuple[Box, dict[int, int]]] = {}
    for rank, (held, _) in enumerate(boxes):
        for index, box in enumerate(held):
            holders.setdefault(str(box), (box, {}))[1][rank] = index
    for target, (_, wanted) in enumerate(boxes):
        for index, box in enumerate(wanted):
            for other, pieces in holders.values():
                common = [[max(a, c), min(b, d)] for (a, b), (c, d) in zip(box, other)]
                if all(start < end for start, end in common):
                    source = target if target in pieces else min(pieces)
                    yield _Move(common, source, pieces[source], target, index)


def _volume(box: Box) -> int:
    return int(torch.Size(end - start for start, end in box).numel())


@torch.no_grad()
def move(ranks: Ranks, name: str, held: Sequence[Piece], wanted: Sequence[Piece]) -> None:
    """Fills every rank's `wanted` from what all ranks hold. Collective."""
    mine = ([piece.box for piece in held], [piece.box for piece in wanted])
    boxes = ranks.gather_json(mine)
    moves = list(_plan_moves(boxes))
    if sum(_volume(m.box) for m in moves) != sum(_volume(b) for _, want in boxes for b in want):
        raise Error(f"the ranks' pieces of {name} do not cover it exactly once")
    for box, source, source_piece, target, target_piece in moves:
        if ranks.rank == source == target:
            wanted[target_piece].part(box).copy_(held[source_piece].part(box))
        elif ranks.rank in (source, target):
            part = (held[source_piece] if ranks.rank == source else wanted[target_piece]).part(box)
            # Every table's type fits fp32, so the two sides need not know each other's.
            for rows in part.split(max(1, BYTES_PER_MESSAGE // (4 * part[0].numel()))):
                if ranks.rank == source:
                    ranks.exchange({target: rows.to("cpu", torch.float32).contiguous()}, {})
                else:
                    message = torch.empty(rows.shape, dtype=torch.float32, device="cpu")
                    ranks.exchange({}, {source: message})
                    rows.copy_(message)


class TableTensor(torch.Tensor):
    """A table's weights or optimizer state, of which this rank holds `pieces`.

    It has the whole table's shape, and `torch.distributed.checkpoint` saves and loads it. It can
    be cloned, and `copy_` on every rank fills it, but it takes part in no arithmetic.
    """

    __module__ = "shardplan.torch"
    __torch_function__ = torch._C._disabled_torch_function_impl
    pieces: list[Piece]
    # A function, since checkpoints make deep copies of a tensor's attributes.
    _ranks: Callable[[], Ranks]

    def __new__(
        cls, like: torch.Tensor, pieces: Sequence[Piece], ranks: Ranks, device: torch.device
    ) -> TableTensor:
        self: TableTensor = torch.Tensor._make_wrapper_subclass(
            cls, like.shape, dtype=like.dtype, device=device
        )
        self.pieces, self._ranks = list(pieces), lambda: ranks
        return self

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        self.detach().copy_(value.detach())

    def full_tensor(self) -> torch.Tensor:
        """A copy of the whole table in host memory, on every rank. Every rank must call it."""
        result = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        move(self._ranks(), "the table", self.pieces, [whole(result)])
        return result

    @classmethod
    def __torch_dispatch__(
        cls, operator: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> TableTensor:
        aten, self, keywords = torch.ops.aten, arguments[0], keywords or {}
        copies = (aten.clone, aten._to_copy, aten.zeros_like, aten.empty_like)
        if operator.overloadpacket is aten.copy_ and isinstance(self, TableTensor):
            fill(self, "the table", arguments[1])
            # By their versions a save of changes knows of writes, and in here none counts itself.
            torch.autograd.graph.increment_version([tensor for _, tensor in self.pieces])
            return self
        if operator.overloadpacket in (aten.detach, aten.alias):
            pieces = self.pieces
        elif operator.overloadpacket in copies:
            pieces = [Piece(at, operator(tensor, **keywords)) for at, tensor in self.pieces]
        elif operator.overloadpacket is aten.new_empty and self.shape == tuple(arguments[1]):
            pieces = [Piece(at, operator(t, t.shape, **keywords)) for at, t in self.pieces]
        else:
            raise Error(
                f"{operator.overloadpacket} cannot work on a sharded table; call its module, or "
                "use full_tensor() on every rank, or load_state_dict(); to keep the table whole, "
                "name it in shard()'s exclude"
            )
        like = torch.empty(self.shape, dtype=keywords.get("dtype") or self.dtype, device="meta")
        return cls(like, pieces, self._ranks(), keywords.get("device") or self.device)

    def __deepcopy__(self, memo: Any) -> TableTensor:
        clone: TableTensor = self.clone()
        return clone

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise Error(
            "a sharded table cannot be pickled, as by torch.save(), since this rank holds only "
            "part of it; call tables.save() or torch.distributed.checkpoint.save() on every rank"
        )

    def __repr__(self) -> str:
        boxes = [piece.box for piece in self.pieces]
        return f"TableTensor(shape={list(self.shape)}, dtype={self.dtype}, here={boxes})"

    # The three methods by which torch.distributed.checkpoint knows a sharded tensor.

    def __create_chunk_list__(self) -> list[metadata.ChunkStorageMetadata]:
        return [metadata.ChunkStorageMetadata(torch.Size(at), t.shape) for at, t in self.pieces]

    def __create_write_items__(self, key: str, _: object) -> list[planner.WriteItem]:
        # Shards of the same rows have equal copies of a state per row.
        chunks = {chunk.offsets: chunk for chunk in self.__create_chunk_list__()}
        properties = metadata.TensorProperties(dtype=self.dtype)
        return [
            planner.WriteItem(
                metadata.MetadataIndex(key, chunk.offsets),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in chunks.values()
        ]

    def __get_tensor_shard__(self, index: metadata.MetadataIndex) -> torch.Tensor:
        return next(tensor for at, tensor in self.pieces if at == tuple(index.offset))


class OpaqueTensor(TableTensor):
    """Stands for a dynamic or quantized table, which is no matrix. Reading or writing it fails."""

    __module__ = "shardplan.torch"

    @property
    def pieces(self) -> list[Piece]:
        raise Error(
            "a quantized or dynamic table's rows move only by tables.save() and tables.load(); "
            "leave its keys out of the state dict, and load the rest with strict=False"
        )

    @pieces.setter
    def pieces(self, _: list[Piece]) -> None:
        pass

    def detach(self) -> OpaqueTensor:
        return self

    def __repr__(self) -> str:
        return f"OpaqueTensor(shape={list(self.shape)}, dtype={self.dtype})"


def pieces_of(value: torch.Tensor) -> list[Piece] | None:
    """This rank's pieces of one of our or TorchRec's sharded tensors; else None."""
    if isinstance(value, TableTensor):
        return value.pieces
    if isinstance(value, ShardedTensor):
        return [Piece(tuple(s.metadata.shard_offsets), s.tensor) for s in value.local_shards()]
    return None


def unsharded(value: torch.Tensor) -> Piece:
    """Of a plain tensor, or collectively of a DTensor."""
    return whole(value.full_tensor() if hasattr(value, "full_tensor") else value)


def check_source(name: str, value: object, shape: Sequence[int]) -> None:
    if not isinstance(value, torch.Tensor):
        raise Error(f"{name} is a {type(value).__name__}; allowed: a tensor")
    if list(value.size()) != list(shape):
        raise Error(f"{name} has the shape {list(value.size())}; allowed: {list(shape)}")
    if not isinstance(value, ShardedTensor) and value.is_meta:
        raise Error(f"{name} is on the meta device, and so has no values")


@torch.no_grad()
def fill(target: TableTensor, name: str, value: torch.Tensor) -> None:
    """Copies a tensor of the same shape, whole or sharded. Collective."""
    with target._ranks().together():
        check_source(name, value, target.shape)
    held = pieces_of(value)
    if held is not None:
        move(target._ranks(), name, held, target.pieces)
        return
    source = unsharded(value)
    for piece in target.pieces:
        piece.tensor.copy_(source.part(piece.box))
