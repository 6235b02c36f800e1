"""Shards the embedding tables of a PyTorch or TorchRec model over the ranks of a job."""

from ._modules import ShardedEmbedding, ShardedEmbeddingBag
from ._optimizer import TableOptimizer
from ._shard import RowCounts, Tables, shard
from ._tensor import TableTensor
from ._torchrec_plans import plan_for_torchrec

__all__ = [
    "RowCounts",
    "ShardedEmbedding",
    "ShardedEmbeddingBag",
    "TableOptimizer",
    "TableTensor",
    "Tables",
    "plan_for_torchrec",
    "shard",
]
