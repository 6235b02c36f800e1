"""The library's runtime, and its shards as tensors."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch

from .._library import call, ffi, new, planner, text
from .._plan import Plan
from ._ranks import Ranks, keep, library
from ._tensor import BYTES_PER_MESSAGE, OpaqueTensor, Piece, TableTensor, move

DTYPES = {
    torch.float32: library.SHARDPLAN_FP32,
    torch.float16: library.SHARDPLAN_FP16,
    torch.bfloat16: library.SHARDPLAN_BF16,
}
_TORCH_DTYPES = {ours: theirs for theirs, ours in DTYPES.items()}


@dataclass
class Table:
    index: int
    name: str
    rows: int
    width: int
    optimizer: str | None
    is_frozen: bool  # on purpose, and not for want of an optimizer
    is_whole: bool  # on every rank
    is_dynamic: bool
    is_quantized: bool
    features: dict[str, int] = field(default_factory=dict)  # to their numbers in the plan
    weight: TableTensor = field(init=False)
    state: dict[str, TableTensor] = field(default_factory=dict)

    def exposed(self, tensor: TableTensor) -> torch.Tensor:
        """`tensor` for a state dict."""
        return (tensor.pieces[0].tensor if self.is_whole else tensor).detach()


class Runtime:
    def __init__(
        self, plan: Plan, ranks: Ranks, device: torch.device, seed: int, skip_init: bool
    ) -> None:
        self.plan, self.ranks, self.device = plan, ranks, device
        self.is_cuda = device.type == "cuda"
        options = new("options", seed=seed, skip_init=skip_init, threads=torch.get_num_threads())
        options.has_gpu, options.gpu = self.is_cuda, device.index or 0
        self.handle = ranks.create(
            "runtime", library.shardplan_runtime_create, plan._handle, ranks.comm, options
        )
        self.changes = 0  # updates and loads
        self.feature_count = planner.shardplan_plan_feature_count(plan._handle)
        count = planner.shardplan_plan_table_count(plan._handle)
        self.tables = [self._describe(index) for index in range(count)]
        feature = new("feature")
        for index in range(self.feature_count):
            planner.shardplan_plan_feature(plan._handle, index, feature)
            self.tables[feature.table].features[text(feature.plain_name)] = index
        self._bands: dict[int, set[tuple[int, int]]] = defaultdict(set)  # of this rank, by table
        self._view_shards()
        self.writes: list[int] = []  # count_writes(), when the tables were filled, loaded or saved

    def _describe(self, index: int) -> Table:
        plan, table = self.plan._handle, new("table")
        planner.shardplan_plan_table(plan, index, table)
        is_whole = planner.shardplan_plan_sharding(plan, index) == library.SHARDPLAN_DATA_PARALLEL
        is_whole |= self.ranks.size == planner.shardplan_plan_shard_count(plan, index) == 1
        kind = (
            text(planner.shardplan_optimizer_name(table.optimizer.type))
            if table.optimizer
            else None
        )
        shape = (table.num_embeddings, table.embedding_dim)
        is_dynamic = table.ids == library.SHARDPLAN_IDS_DYNAMIC
        is_quantized = table.dtype not in _TORCH_DTYPES
        is_opaque, is_frozen = is_dynamic or is_quantized, table.frozen or is_quantized
        kinds = (is_frozen, is_whole and not is_opaque, is_dynamic, is_quantized)
        result = Table(index, text(table.name), *shape, kind, *kinds)
        dtype = _TORCH_DTYPES.get(table.dtype, torch.float32)
        result.weight = self._tensor(shape, dtype, is_opaque)
        if is_dynamic:  # so that no state dict seems whole without them
            result.state["rows"] = result.weight
        result.weight.requires_grad = not is_frozen
        return result

    def _tensor(
        self, shape: tuple[int, ...], dtype: torch.dtype, is_opaque: bool = False
    ) -> TableTensor:
        like = torch.empty(shape, dtype=dtype, device="meta")
        return (OpaqueTensor if is_opaque else TableTensor)(like, [], self.ranks, self.device)

    def _view(self, address: Any, dtype: torch.dtype, shape: list[int], stride: int) -> Any:
        """The library's memory as a tensor, which keeps the runtime alive."""
        count = ((shape[0] - 1) * stride + (shape[1] if len(shape) > 1 else 1)) * dtype.itemsize
        address = keep(ffi.cast("char *", address), None, self.handle)
        if self.is_cuda:
            data = (int(ffi.cast("uintptr_t", address)), False)
            array = {"shape": (count,), "typestr": "|u1", "data": data, "version": 2}
            memory = torch.as_tensor(
                SimpleNamespace(__cuda_array_interface__=array, owner=address), device=self.device
            )
        else:
            memory = torch.frombuffer(ffi.buffer(address, count), dtype=torch.uint8)
        return memory.view(dtype).as_strided(shape, [stride, 1][: len(shape)])

    def _view_shards(self) -> None:
        shard = new("local_shard")
        states: dict[int, dict[str, list[Piece]]] = defaultdict(lambda: defaultdict(list))
        for index in range(library.shardplan_runtime_shard_count(self.handle)):
            library.shardplan_runtime_shard(self.handle, index, shard)
            self._bands[shard.table].add((shard.row_offset, shard.row_offset + shard.rows))
            if isinstance(self.tables[shard.table].weight, OpaqueTensor):
                continue
            offsets, shape = (shard.row_offset, shard.column_offset), [shard.rows, shard.columns]
            weight = self.tables[shard.table].weight
            view = self._view(shard.weights, weight.dtype, shape, shard.row_stride)
            weight.pieces.append(Piece(offsets, view))
            for array in ("state", "second_state"):
                if address := getattr(shard, array):
                    axes = 1 if getattr(shard, f"{array}_per_row") else 2
                    stride = getattr(shard, f"{array}_stride")
                    view = self._view(address, torch.float32, shape[:axes], stride)
                    name = text(getattr(shard, f"{array}_name"))
                    states[shard.table][name].append(Piece(offsets[:axes], view))
        # A rank without a shard of a table learns from the others what state that has.
        mine = [(t, name, p[0].tensor.dim()) for t in states for name, p in states[t].items()]
        everyones = {tuple(state) for theirs in self.ranks.gather_json(mine) for state in theirs}
        for index, name, axes in sorted(everyones):
            table = self.tables[index]
            table.state[name] = self._tensor((table.rows, table.width)[:axes], torch.float32)
            table.state[name].pieces = states[index][name]

    def quantize(self, table: Table, held: list[Piece]) -> None:
        """Fills a quantized table from the floats that the ranks hold. Collective."""
        step = max(1, BYTES_PER_MESSAGE // (4 * table.width))
        for start in range(0, table.rows, step):
            runs = [(max(a, start), min(b, start + step)) for a, b in self._bands[table.index]]
            wanted = [
                Piece((a, 0), torch.empty(b - a, table.width, dtype=torch.float32, device="cpu"))
                for a, b in runs
                if a < b
            ]
            move(self.ranks, table.name, held, wanted)
            with self.ranks.together():
                for (first, _), rows in wanted:
                    values = ffi.cast("float *", rows.data_ptr())
                    where = (self.handle, table.index, first, len(rows))
                    call(library.shardplan_runtime_quantize_rows, *where, values)

    def count_writes(self) -> list[int]:
        """PyTorch's own, to each table's shards here. The library does not see them."""
        return [
            sum(
                piece.tensor._version
                for array in (table.weight, *table.state.values())
                if not isinstance(array, OpaqueTensor)
                for piece in array.pieces
                if not piece.tensor.is_inference()
            )
            for table in self.tables
        ]

    def note_writes(self) -> None:
        """Tells the library of those since the last save or load. Collective."""
        mine = [
            t for t, now, then in zip(self.tables, self.count_writes(), self.writes) if now != then
        ]
        for index in sorted(set().union(*self.ranks.gather_json([t.index for t in mine]))):
            self.note_load(self.tables[index], self.step_count(self.tables[index]))

    def options(self, **fields: object) -> Any:
        """A `shardplan_call` on PyTorch's current stream."""
        options = new("call", **fields)
        if self.is_cuda:
            options.stream = ffi.cast("void *", torch.cuda.current_stream(self.device).cuda_stream)
        return options

    def wait_for_torch(self) -> None:
        """Before a call that takes no stream, as PyTorch may be writing to the shards."""
        if self.is_cuda:
            torch.cuda.synchronize(self.device)

    def step_count(self, table: Table) -> int:
        return int(library.shardplan_runtime_step_count(self.handle, table.index))

    def note_load(self, table: Table, step_count: int) -> None:
        """After its shards were written."""
        self.wait_for_torch()
        self.changes += 1
        set_count = library.shardplan_runtime_set_step_count
        self.ranks.call(set_count, self.handle, table.index, step_count)
