"""The peers, each set up as a careful user would, behind one interface."""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
import torch.distributed as dist

LEARNING_RATE = 0.01
EPS = 1e-8


@dataclass(frozen=True)
class Table:
    name: str
    rows: int
    width: int
    length: int
    rank: int | None = None  # None: cut by rows over all ranks
    dtype: str = "fp32"


@dataclass(frozen=True)
class Batch:
    """The ids and offsets of all tables, one after the other."""

    ids: torch.Tensor
    offsets: torch.Tensor
    bags: int


class Model(Protocol):
    weights: list[torch.Tensor]

    def prepare(self, batch: Batch) -> Any:
        """Put a batch in the form that the peer takes. This is not timed."""

    def forward(self, prepared: Any) -> torch.Tensor: ...

    def update(self) -> None:
        """Finish a step whose backward has run."""


def quantized_parts(table: Table) -> tuple[torch.Tensor, torch.Tensor]:
    """Random whole numbers, and each row's scale and bias, which fp16 holds."""
    width = table.width // (2 if table.dtype == "int4" else 1)
    scaling = torch.rand(table.rows, 2).add_(1).mul_(torch.tensor([1e-3, -1e-2])).half()
    return torch.empty(table.rows, width, dtype=torch.uint8).random_(), scaling


def as_pytorch_packs(wholes: torch.Tensor, scaling: torch.Tensor, dtype: str) -> torch.Tensor:
    scaling = scaling if dtype == "int4" else scaling.float()
    return torch.cat([wholes, scaling.view(torch.uint8)], dim=1)


def draw_weights(table: Table) -> torch.Tensor:
    if table.dtype != "fp32":
        return as_pytorch_packs(*quantized_parts(table), table.dtype)
    bound = math.sqrt(1 / table.rows)
    return torch.empty(table.rows, table.width).uniform_(-bound, bound)


def pooling_of(dtype: str) -> Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]:
    """From weights, ids and offsets."""
    if dtype == "fp32":
        return lambda weights, ids, offsets: torch.nn.functional.embedding_bag(
            ids, weights, offsets, mode="sum", sparse=True, include_last_offset=True
        )
    name = f"embedding_bag_{'4bit' if dtype == 'int4' else 'byte'}_rowwise_offsets"
    return functools.partial(getattr(torch.ops.quantized, name).default, include_last_offset=True)


class PyTorch:
    """One embedding_bag per table, with sparse gradients."""

    def __init__(self, tables: list[Table], optimizer: str) -> None:
        if optimizer != "sgd":
            raise ValueError(f"PyTorch has no {optimizer}")
        self.tables = tables
        self.pool = pooling_of(tables[0].dtype)
        self.weights = [draw_weights(t).requires_grad_(t.dtype == "fp32") for t in tables]
        self.optimizer = torch.optim.SGD(self.weights, lr=LEARNING_RATE)

    def prepare(self, batch: Batch) -> list[tuple[torch.Tensor, torch.Tensor]]:
        pieces = batch.ids.split([t.length * batch.bags for t in self.tables])
        return [
            (ids, torch.arange(batch.bags + 1) * table.length)
            for ids, table in zip(pieces, self.tables)
        ]

    def forward(self, prepared: list[tuple[torch.Tensor, torch.Tensor]]) -> torch.Tensor:
        outputs = [self.pool(weight, *bags) for bags, weight in zip(prepared, self.weights)]
        return torch.cat(outputs, dim=1)

    def update(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()


class MergedPyTorch:
    """One embedding_bag on all tables end to end, with the bags in the output's order."""

    def __init__(self, tables: list[Table], optimizer: str) -> None:
        self.tables, rows = tables, [t.rows for t in tables]
        ((width, dtype),) = {(t.width, t.dtype) for t in tables}
        self.merged = draw_weights(Table("merged", sum(rows), width, 1, dtype=dtype))
        self.pool = pooling_of(dtype)
        self.weights = list(self.merged.split(rows))
        self.starts = list(itertools.accumulate(rows, initial=0))

    def prepare(self, batch: Batch) -> Batch:
        pieces = batch.ids.split([t.length * batch.bags for t in self.tables])
        ids = torch.cat([p.view(batch.bags, -1) + s for p, s in zip(pieces, self.starts)], 1)
        lengths = torch.tensor([0] + [t.length for t in self.tables] * batch.bags)
        return Batch(ids.flatten(), lengths.cumsum(0), batch.bags)

    def forward(self, prepared: Batch) -> torch.Tensor:
        return self.pool(self.merged, prepared.ids, prepared.offsets).view(prepared.bags, -1)

    def update(self) -> None:
        raise ValueError("the merged table only looks up")


def load_fbgemm() -> None:
    """It finds the processor's vector units only through libtorch's symbols."""
    ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libtorch.so"), ctypes.RTLD_GLOBAL)
    import fbgemm_gpu

    library = ctypes.CDLL(str(Path(fbgemm_gpu.__file__).parent / "fbgemm.so"))
    has_avx2 = library["_ZN6fbgemm20fbgemmHasAvx2SupportEv"]
    has_avx2.restype = ctypes.c_bool
    if torch.backends.cpu.get_cpu_capability().startswith("AVX") and not has_avx2():
        raise SystemExit("FBGEMM would run its scalar kernels, so its times would mean nothing")


class Fbgemm:
    """The table-batched operator, which updates in its backward. Its kernels check the ids."""

    def __init__(self, tables: list[Table], optimizer: str) -> None:
        load_fbgemm()
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops
        from fbgemm_gpu.split_embedding_configs import EmbOptimType

        kinds = {"sgd": "EXACT_SGD", "rowwise_adagrad": "EXACT_ROWWISE_ADAGRAD"}
        self.operator = ops.SplitTableBatchedEmbeddingBagsCodegen(
            [(t.rows, t.width, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU) for t in tables],
            optimizer=EmbOptimType[kinds[optimizer]],
            learning_rate=LEARNING_RATE,
            eps=EPS,
            bounds_check_mode=ops.BoundsCheckMode.NONE,
        )
        self.operator.init_embedding_weights_uniform(-0.01, 0.01)
        self.weights = self.operator.split_embedding_weights()

    def prepare(self, batch: Batch) -> Batch:
        return batch

    def forward(self, prepared: Batch) -> torch.Tensor:
        output: torch.Tensor = self.operator(prepared.ids, prepared.offsets)
        return output

    def update(self) -> None:
        pass


class FbgemmInference:
    """The table-batched operator for serving, on 32-bit ids."""

    def __init__(self, tables: list[Table], optimizer: str) -> None:
        load_fbgemm()
        from fbgemm_gpu import split_table_batched_embeddings_ops_inference as ops

        self.operator = ops.IntNBitTableBatchedEmbeddingBagsCodegen(
            [
                ("", t.rows, t.width, ops.SparseType(t.dtype), ops.EmbeddingLocation.HOST)
                for t in tables
            ],
            device="cpu",
            bounds_check_mode=ops.BoundsCheckMode.NONE,
            output_dtype=ops.SparseType.FP32,
        )
        self.operator.initialize_weights()
        self.weights = []
        for table, (rows, scaling) in zip(tables, self.operator.split_embedding_weights()):
            if table.dtype == "fp32":
                self.weights.append(rows.view(torch.float32).uniform_(-0.01, 0.01))
                continue
            parts = quantized_parts(table)
            rows.copy_(parts[0])
            scaling.copy_(parts[1].view(torch.uint8))
            self.weights.append(as_pytorch_packs(*parts, table.dtype))

    def prepare(self, batch: Batch) -> Batch:
        return Batch(batch.ids.int(), batch.offsets.int(), batch.bags)

    def forward(self, prepared: Batch) -> torch.Tensor:
        output: torch.Tensor = self.operator(prepared.ids, prepared.offsets)
        return output

    def update(self) -> None:
        raise ValueError("the inference operator only looks up")


class TorchRec:
    """A sharded EmbeddingBagCollection on FBGEMM's fused kernels, over gloo."""

    def __init__(self, tables: list[Table], optimizer: str) -> None:
        load_fbgemm()
        import torchrec

        if optimizer != "sgd":
            raise ValueError(f"TorchRec is set up for sgd, not {optimizer}")
        self.names = [t.name for t in tables]
        self.jagged = torchrec.KeyedJaggedTensor
        configs = [
            torchrec.EmbeddingBagConfig(t.rows, t.width, t.name, feature_names=[t.name])
            for t in tables
        ]
        bags = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
        self.module = self.shard(bags, tables)
        self.weights: list[torch.Tensor] = []  # they are sharded

    def shard(self, bags: torch.nn.Module, tables: list[Table]) -> torch.nn.Module:
        from torchrec.distributed import sharding_plan as plans
        from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
        from torchrec.distributed.model_parallel import DistributedModelParallel
        from torchrec.distributed.types import BoundsCheckMode, ShardingPlan

        fused = {"learning_rate": LEARNING_RATE, "bounds_check_mode": BoundsCheckMode.NONE}
        sharder = EmbeddingBagCollectionSharder(fused_params=fused)
        directives = {
            t.name: plans.row_wise(compute_kernel="fused")
            if t.rank is None
            else plans.table_wise(t.rank, compute_kernel="fused")
            for t in tables
        }
        ranks = dist.get_world_size()
        plan = plans.construct_module_sharding_plan(bags, directives, sharder, ranks, ranks, "cpu")
        return DistributedModelParallel(
            bags, device=torch.device("cpu"), plan=ShardingPlan({"": plan}), sharders=[sharder]
        )

    def prepare(self, batch: Batch) -> Any:
        return self.jagged(self.names, batch.ids, lengths=batch.offsets.diff().int())

    def forward(self, prepared: Any) -> torch.Tensor:
        output: torch.Tensor = self.module(prepared).values()
        return output

    def update(self) -> None:
        pass


class Python(TorchRec):
    """The same collection and inputs under shardplan.torch."""

    def shard(self, bags: torch.nn.Module, tables: list[Table]) -> torch.nn.Module:
        import shardplan.torch

        keys = [
            {
                "name": t.name,
                "pooling_factor": t.length,
                "sharding": "row_wise"
                if t.rank is None
                else {"type": "table_wise", "rank": t.rank},
            }
            for t in tables
        ]
        sgd = {"type": "sgd", "learning_rate": LEARNING_RATE}
        self.optimizer = shardplan.torch.shard(bags, {"tables": keys}, optimizer=sgd).optimizer
        return bags

    def update(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()


class Served:
    """shardplan.Model, on a file of the same tables."""

    def __init__(self, tables: list[Table], optimizer: str) -> None:
        import shardplan.torch

        self.tables = tables
        self.weights: list[torch.Tensor] = []  # they lie in the file
        modules = {
            t.name: torch.nn.EmbeddingBag(t.rows, t.width, mode="sum", device="meta")
            for t in tables
        }
        with tempfile.TemporaryDirectory() as folder:
            shardplan.torch.shard(torch.nn.ModuleDict(modules), device="cpu").save(f"{folder}/file")
            self.model = shardplan.Model(f"{folder}/file")
        for table in tables:  # as after a while of serving, every page has been read
            self.model.lookup({table.name: torch.arange(0, table.rows, 8).view(1, -1)})

    def prepare(self, batch: Batch) -> dict[str, Any]:
        pieces = batch.ids.split([t.length * batch.bags for t in self.tables])
        return {
            table.name: (ids.numpy(), (torch.arange(batch.bags + 1) * table.length).numpy())
            for ids, table in zip(pieces, self.tables)
        }

    def forward(self, prepared: dict[str, Any]) -> Any:
        return self.model.lookup(prepared)

    def update(self) -> None:
        raise ValueError("a served model only looks up")


PEERS: dict[str, Any] = {
    "pytorch": PyTorch,
    "pytorch-merged": MergedPyTorch,
    "fbgemm": Fbgemm,
    "fbgemm-inference": FbgemmInference,
    "torchrec": TorchRec,
    "python": Python,
    "served": Served,
}
