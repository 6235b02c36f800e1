"""Completes a partial plan from the model and the launch."""

from __future__ import annotations

import difflib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from .._library import Error
from ._model import Found
from ._ranks import Ranks

Draft = dict[str, Any]


def given(keys: object, what: str) -> Draft:
    """Without the keys that are null."""
    if not isinstance(keys, Mapping):
        raise Error(f"{what} is {keys!r}; allowed: a dict")
    return {key: value for key, value in keys.items() if value is not None}


def choose_device(
    wanted: torch.device | str | int | None, draft: Draft, model: torch.nn.Module, ranks: Ranks
) -> torch.device:
    """The caller's, else the plan's, else the model's, else the process group's."""
    present = [p.device for p in model.parameters() if not p.is_meta]
    present.sort(key=lambda device: device.type == "cpu")
    if wanted is None:
        planned = given(draft.get("topology", {}), "the plan's topology").get("device")
        is_nccl = ranks.group is not None and dist.get_backend(ranks.group) == "nccl"
        wanted = present[0] if present else "cuda" if is_nccl else "cpu"
        if str(planned).lower() in {"cpu", "cuda"} - {torch.device(wanted).type}:
            wanted = str(planned).lower()
    device = torch.device(wanted)
    if device.type not in ("cpu", "cuda"):
        raise Error(f"the device is {device}; allowed: cpu, cuda")
    return device if device.type == "cuda" else torch.device("cpu")


def _agrees(key: str, planned: Any, facts: Draft, are_rows: bool) -> bool:
    fact = facts[key]
    if key == "padding_idx" and isinstance(planned, (int, float)) and fact is not None and are_rows:
        return fact in (planned, planned + facts["num_embeddings"])
    if key == "feature_names" and isinstance(planned, list):
        return sorted(map(str, planned)) == sorted(fact)
    return bool(fact == (planned.lower() if isinstance(planned, str) else planned))


def _complete_table(table: Found, keys: Draft) -> Draft:
    facts, ids = table.facts(), str(keys.get("ids", "rows")).lower()
    # A module cannot name a raw padding id past its rows, and a dynamic table keeps none of them.
    if ids != "rows" and facts["padding_idx"] is None:
        del facts["padding_idx"]
    if ids == "dynamic":
        facts["num_embeddings"] = keys.get("num_embeddings", facts["num_embeddings"])
    for key, fact in facts.items():
        if key in keys and not _agrees(key, keys[key], facts, ids == "rows"):
            raise Error(
                f'table "{table.name}": {key} is {keys[key]!r} in the plan, '
                f"but {fact!r} in the model"
            )
    names = keys.get("feature_names")
    if not table.config and isinstance(names, list) and len(names) > 1:
        raise Error(
            f'table "{table.name}": the plan has the features {names}; its module reads one'
        )
    frozen = {} if table.module.weight.requires_grad else {"optimizer": "none"}
    return {"name": table.name} | given(facts, "") | table.defaults() | keys | frozen


def _check_name(name: object, names: Sequence[str], where: str) -> None:
    if name not in names:
        nearest = difflib.get_close_matches(str(name), names, n=8, cutoff=0)
        raise Error(f"{where} names the table {name!r}; the model has {', '.join(nearest)}")


def complete(
    draft: Draft, tables: Sequence[Found], launch: Draft, optimizer: object, sharding: object
) -> Draft:
    """`launch` is the topology at hand. The short forms override the plan's keys."""
    if "dense" in draft:
        raise Error('the plan has "dense" layers, but those of a PyTorch model stay with PyTorch')
    topology = given(draft.get("topology", {}), "the plan's topology")
    if topology.get("world_size", launch["world_size"]) == launch["world_size"]:
        topology = launch | topology
    topology["device"] = launch["device"]
    names = [table.name for table in tables]
    listed = draft.get("tables", [])
    by_name: dict[str, Draft] = {}
    if not isinstance(listed, list):
        raise Error(f"the plan's tables are {listed!r}; allowed: a list")
    for number, entry in enumerate(listed):
        keys = given(entry, f"the plan's tables[{number}]")
        _check_name(keys.get("name"), names, f"the plan's tables[{number}]")
        if by_name.setdefault(keys["name"], keys) is not keys:
            raise Error(f"the plan names the table {keys['name']!r} twice")
    if isinstance(sharding, str) or (
        isinstance(sharding, Mapping) and "type" in sharding and "type" not in names
    ):
        sharding = dict.fromkeys(names, sharding)
    for name, directive in given({} if sharding is None else sharding, "sharding").items():
        _check_name(name, names, "sharding")
        by_name.setdefault(name, {}).update(sharding=directive, shards=None)
    if optimizer is not None:
        short = {"type": optimizer} if isinstance(optimizer, str) else optimizer
        draft = draft | {"optimizer": given(short, "optimizer")}
    completed = [_complete_table(table, given(by_name.get(table.name, {}), "")) for table in tables]
    return {"version": 1} | draft | {"topology": topology, "tables": completed}
