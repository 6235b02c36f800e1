"""Finds a model's tables."""

from __future__ import annotations

import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from .._library import Error
from ._modules import ShardedModule

_DTYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
_WRAPPERS = ("DistributedDataParallel", "DistributedModelParallel", "FullyShardedDataParallel")
_KEEP_WHOLE = "to leave it unsharded, name it in exclude"


@dataclass
class Found:
    """An `nn.Embedding` or `nn.EmbeddingBag`, alone or in one of TorchRec's collections."""

    path: str
    module: nn.Module
    config: Any = None  # TorchRec's
    collection: nn.Module | None = None
    collection_path: str = ""
    name: str = field(init=False)

    def __post_init__(self) -> None:
        self.name = self.config.name if self.config else self.path or "table"

    def facts(self) -> dict[str, Any]:
        """The plan's keys that decide what the module returns."""
        module = self.module
        facts = {
            "num_embeddings": module.weight.shape[0],
            "embedding_dim": module.weight.shape[1],
            "pooling": module.mode if isinstance(module, nn.EmbeddingBag) else "none",
            "padding_idx": module.padding_idx,
            "max_norm": module.max_norm,
        }
        if module.max_norm is not None:
            facts["norm_type"] = "inf" if module.norm_type == math.inf else module.norm_type
        if self.config:
            facts["feature_names"] = list(self.config.feature_names)
        return facts

    def has_own_init(self) -> bool:
        config = self.config
        if not config:
            return False
        bounds = {"a": config.get_weight_init_min(), "b": config.get_weight_init_max()}
        return getattr(config.init_fn, "keywords", None) != bounds

    def defaults(self) -> dict[str, Any]:
        """The keys that a plan may override."""
        keys: dict[str, Any] = {"dtype": _DTYPES[self.module.weight.dtype]}
        config = self.config
        if config and (config.weight_init_min, config.weight_init_max) != (None, None):
            keys["init"] = {
                "min": config.get_weight_init_min(),
                "max": config.get_weight_init_max(),
            }
        if config and config.data_type.name == "BF16":  # which its unsharded module holds as fp16
            keys["dtype"] = "bf16"
        if self.facts()["pooling"] == "sum" and getattr(self.collection, "_is_weighted", False):
            keys["weighted"] = True
        return keys


def _join(*parts: str) -> str:
    return ".".join(part for part in parts if part and part != "_orig_mod")


def _modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Under paths that torch.compile() does not change."""
    return ((_join(*path.split(".")), module) for path, module in model.named_modules())


def _in_collection(path: str, module: Any) -> list[Found]:
    torchrec = sys.modules.get("torchrec")
    if torchrec and isinstance(module, torchrec.EmbeddingBagCollection):
        holder, configs = "embedding_bags", module.embedding_bag_configs()
    elif torchrec and isinstance(module, torchrec.EmbeddingCollection):
        holder, configs = "embeddings", module.embedding_configs()
    else:
        return []
    tables = getattr(module, holder)
    return [Found(_join(path, holder, c.name), tables[c.name], c, module, path) for c in configs]


def _check(table: Found, owners: dict[int, list[str]]) -> None:
    module, where = table.module, f'"{table.path}"'
    weight = module._parameters.get("weight")
    if weight is None or type(weight.data) is not torch.Tensor:
        raise Error(f"the weight of {where} is not a plain parameter; {_KEEP_WHOLE}")
    if others := [key for key in owners[id(weight)] if key != _join(table.path, "weight")]:
        raise Error(f'{where} shares its weight with "{others[0]}"; {_KEEP_WHOLE}')
    if weight.dtype not in _DTYPES:
        raise Error(
            f"{where} is {weight.dtype}; allowed: float32, float16, bfloat16; {_KEEP_WHOLE}"
        )
    if module.scale_grad_by_freq:
        raise Error(f"{where} has scale_grad_by_freq, which shardplan lacks; {_KEEP_WHOLE}")
    if table.config and table.config.data_type.name not in ("FP32", "FP16", "BF16"):
        raise Error(f"{where} is {table.config.data_type}; allowed: FP32, FP16, BF16")


def _excluded(model: nn.Module, exclude: Iterable[str]) -> set[nn.Module]:
    by_path = {
        _join(*path.split(".")): module
        for path, module in model.named_modules(remove_duplicate=False)
    }
    excluded = set()
    for path in [exclude] if isinstance(exclude, str) else exclude:
        module = by_path.get(path, by_path.get(str(path).removesuffix(".weight")))
        if module is None:
            raise Error(f"exclude names {path!r}; allowed: the path of one of the model's modules")
        excluded.update(module.modules())
    return excluded


def find_tables(model: nn.Module, exclude: Iterable[str] = ()) -> list[Found]:
    if not isinstance(model, nn.Module):
        raise Error(f"the model is a {type(model).__name__}; allowed: a torch.nn.Module")
    owners = defaultdict(list)
    for path, module in _modules(model):
        if type(module).__name__ in _WRAPPERS:
            raise Error(f"the model is in a {type(module).__name__}; shard it before you wrap it")
        for name, parameter in module._parameters.items():
            owners[id(parameter)].append(_join(path, name))
    excluded, tables = _excluded(model, exclude), {}
    for path, module in _modules(model):
        if module in excluded or module in tables or isinstance(module, ShardedModule):
            continue
        for table in _in_collection(path, module):
            if table.module in excluded:
                raise Error(
                    f'exclude names "{table.path}"; allowed: its whole collection, "{path}"'
                )
            tables[table.module] = table
        if isinstance(module, (nn.Embedding, nn.EmbeddingBag)):
            tables[module] = Found(path, module)
    paths: dict[str, str] = {}
    for table in tables.values():
        _check(table, owners)
        if paths.setdefault(table.name, table.path) != table.path:
            raise Error(f'"{paths[table.name]}" and "{table.path}" are both named "{table.name}"')
    if not tables:
        raise Error(
            "the model has no nn.Embedding, nn.EmbeddingBag, EmbeddingBagCollection or "
            "EmbeddingCollection that is not excluded or already sharded"
        )
    return list(tables.values())


def find_collections_tables(model: nn.Module) -> list[Found]:
    """Those that TorchRec would shard."""
    modules = [entry for entry in _modules(model) if not isinstance(entry[1], ShardedModule)]
    tables = [table for path, module in modules for table in _in_collection(path, module)]
    if not tables:
        raise Error("the model has no unsharded EmbeddingBagCollection or EmbeddingCollection")
    return tables
