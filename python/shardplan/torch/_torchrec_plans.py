"""TorchRec's sharding plans, in and out."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from .._library import Error
from .._plan import Plan, PlanSource, read_draft
from ._draft import Draft, choose_device, complete, given
from ._model import Found, find_collections_tables
from ._ranks import Ranks

if TYPE_CHECKING:
    from torchrec.distributed.types import ShardingPlan

_ROW_CUTS, _COLUMN_CUTS = ("row_wise", "table_row_wise"), ("column_wise", "table_column_wise")


def _directive(name: str, cut: Any, topology: Draft) -> Draft:
    kind = cut.sharding_type
    if kind == "data_parallel":
        return {"type": kind}
    placed = sorted(
        zip(cut.sharding_spec.shards, cut.ranks), key=lambda p: p[0].shard_offsets[::-1]
    )
    ranks = [rank for _, rank in placed]
    if kind == "table_wise":
        return {"type": kind, "rank": ranks[0]}
    if kind in _ROW_CUTS + _COLUMN_CUTS:
        axis = int(kind in _COLUMN_CUTS)
        sizes = [shard.shard_sizes[axis] for shard, _ in placed]
        return {"type": "column_wise" if axis else "row_wise", "ranks": ranks, "sizes": sizes}
    if kind == "grid_shard":
        size = topology["local_size"] = sum(shard.shard_offsets[1] == 0 for shard, _ in placed)
        return {"type": "grid", "host_indexes": [rank // size for rank in ranks[::size]]}
    raise Error(f'TorchRec\'s plan has {kind} for table "{name}", which shardplan lacks')


def read_any_plan(plan: PlanSource | ShardingPlan | None) -> Draft:
    """The keys of a partial plan, ours or TorchRec's."""
    types = sys.modules.get("torchrec.distributed.types")
    if not (types and isinstance(plan, types.ShardingPlan)):
        return {} if plan is None else given(read_draft(plan), "the plan")
    modules: dict[str, dict[str, Any]] = vars(plan)["plan"]
    topology: Draft = {}
    tables = [
        {"name": name, "sharding": _directive(name, cut, topology)}
        for cuts in modules.values()
        for name, cut in cuts.items()
    ]
    return {"topology": topology, "tables": tables}


def _allowed(table: Found, tables: Sequence[Found], device: str) -> list[str]:
    """The types that TorchRec's sharders take, and run correctly."""
    pooling, types = table.facts()["pooling"], ["data_parallel", "table_wise", *_COLUMN_CUTS]
    if pooling == "none" and device == "cpu":  # where FBGEMM's dense kernel pools all the same
        types.remove("data_parallel")
    # After a row cut of one mean, TorchRec 1.9 also divides the collection's other outputs.
    if pooling == "mean" and sum(other.collection is table.collection for other in tables) > 1:
        return types
    return [*types, "row_wise", *["table_row_wise"] * (device == "cuda" and pooling != "none")]


def _obstacle(resolved: Draft, allowed: Sequence[str], world_size: int) -> str | None:
    kind, shards = resolved["sharding"]["type"], resolved["shards"]
    widths = {shard["sizes"][1] for shard in shards}
    if kind not in allowed:
        return f"it takes only {', '.join(allowed)} here"
    if kind in _COLUMN_CUTS and (len(widths) > 1 or min(widths) % 4):
        return "its column cuts are equal multiples of 4"
    rows = resolved["num_embeddings"]
    chunks = [(rank, min(rank * -(-rows // world_size), rows)) for rank in range(world_size)]
    if kind == "row_wise" and [(s["rank"], s["offsets"][0]) for s in shards] != chunks:
        return "its row cuts are even, and over all ranks"
    return None


def _resolve(draft: Draft, tables: Sequence[Found]) -> Draft:
    """Narrows the planner's choices until TorchRec can run them all."""
    allowed = [_allowed(table, tables, draft["topology"]["device"]) for table in tables]
    for keys, types in zip(draft["tables"], allowed):
        if str(keys.get("ids", "rows")).lower() != "rows":
            raise Error(f'table "{keys["name"]}": ids is {keys["ids"]!r}; TorchRec takes rows')
        directive = keys.get("sharding", "auto")
        directive = {"type": directive} if isinstance(directive, str) else directive
        if isinstance(directive, dict) and str(directive.get("type")).lower() == "auto":
            keys["sharding"] = {"allow": types} | directive | {"type": "auto"}
    while True:
        plan, is_runnable = Plan(draft).to_dict(shards=True), True
        for keys, resolved, types in zip(draft["tables"], plan["tables"], allowed):
            obstacle = _obstacle(resolved, types, plan["topology"]["world_size"])
            if obstacle is None:
                continue
            kind, is_runnable = resolved["sharding"]["type"], False
            allow = keys["sharding"].get("allow") if isinstance(keys["sharding"], dict) else None
            others = [other for other in allow or [] if other != kind and other in types]
            if allow and kind == "row_wise" and kind in types:
                keys["sharding"] = {"type": kind}
            elif others:
                keys["sharding"]["allow"] = others
            else:
                raise Error(
                    f'table "{keys["name"]}": TorchRec cannot run {resolved["sharding"]}; '
                    + obstacle
                )
        if is_runnable:
            return plan


def _parameter_sharding(resolved: Draft, topology: Draft) -> Any:
    from torchrec.distributed import sharding_plan, types

    kind, size = resolved["sharding"]["type"], topology["world_size"]
    if kind == "data_parallel":
        return types.ParameterSharding(kind, "dense", list(range(size)))
    device, local_size = topology["device"], topology.get("local_size", size)
    shards = [
        types.ShardMetadata(
            s["offsets"], s["sizes"], sharding_plan.placement(device, s["rank"], local_size)
        )
        for s in resolved["shards"]
    ]
    return types.ParameterSharding(
        "column_wise" if kind in _COLUMN_CUTS else kind,
        "fused",
        [shard["rank"] for shard in resolved["shards"]],
        types.EnumerableShardingSpec(shards),
    )


def plan_for_torchrec(
    model: torch.nn.Module,
    plan: PlanSource | None = None,
    process_group: dist.ProcessGroup | None = None,
) -> ShardingPlan:
    """Our planner's placement of the model's collections, for `DistributedModelParallel`.

    `plan` may be partial, as for `shard()`; without an optimizer, the plan is made for SGD. Every
    rank calls this, and gets the same result. The model is not changed.
    """
    ranks = Ranks(process_group)
    local_size = ranks.local_size()
    with ranks.together():
        tables = find_collections_tables(model)
        draft = {"optimizer": {"type": "sgd"}} | read_any_plan(plan)
        device = choose_device(None, draft, model, ranks).type
        launch = {"world_size": ranks.size, "local_size": local_size, "device": device}
        resolved = _resolve(complete(draft, tables, launch, None, None), tables)
    from torchrec.distributed import types

    modules: dict[str, Any] = {}
    for table, keys in zip(tables, resolved["tables"]):
        cuts = modules.setdefault(table.collection_path, types.EmbeddingModuleShardingPlan())
        cuts[table.name] = _parameter_sharding(keys, resolved["topology"])
    return types.ShardingPlan(modules)
