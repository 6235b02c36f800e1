"""Hashed and dynamic tables, and id profiles."""

from __future__ import annotations

from typing import Any

import shardplan.torch
import torch
from torch import Tensor, nn

from .rig import CUTS, DEVICE, RANK, RANKS, SGD, Case, close, whole

RAW = [-(2**63), -1, 5, 2**40, 2**63 - 1]


def slot(raw: int, rows: int) -> int:
    x = raw % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return (x ^ x >> 31) * rows >> 64


def tensor(ids: list[int]) -> Tensor:
    return torch.tensor(ids).to(DEVICE)


def sharded(cut: Any = "row_wise", **keys: Any) -> tuple[nn.Module, shardplan.torch.Tables]:
    module = nn.Embedding(9, 4).to(DEVICE)
    plan = {"tables": [{"name": "table", **keys}]}
    return module, shardplan.torch.shard(module, plan, optimizer=SGD, sharding=cut)


def train(module: nn.Module, tables: shardplan.torch.Tables, ids: list[int]) -> Tensor:
    rows = module(tensor(ids))
    rows.sum().backward()
    tables.optimizer.step()
    return rows.detach()


class RawIds(Case):
    def test_a_hashed_table_trains_the_rows_of_its_slots(self) -> None:
        for cut in CUTS:
            module, tables = sharded(cut, ids="hashed", padding_idx=2**40)
            want, slots = whole(module.weight).clone(), torch.tensor([slot(i, 9) for i in RAW])
            counts = torch.tensor([[float(i != 2**40)] for i in RAW])
            close(train(module, tables, RAW), want[slots] * counts)
            close(whole(module.weight), want.index_add(0, slots, -0.5 * counts.expand(5, 4)))
            close(module(tensor(RAW).view(torch.uint64)), module(tensor(RAW)))

    def test_a_dynamic_table_makes_rows_in_training_alone(self) -> None:
        module, tables = sharded(ids="dynamic", num_embeddings=5)
        module.prefetch(tensor(RAW))
        with torch.no_grad():
            close(module(tensor(RAW)), torch.zeros(5, 4))
        self.assertEqual(tables.row_counts(), {"table": (0, 0, 0)})
        first = train(module, tables, RAW)
        self.assertGreater(float(first.abs().min()), 0)
        close(train(module, tables, RAW[:3]), first[:3] - 0.5)
        train(module, tables, [7, 8])
        self.assertEqual(tables.row_counts(), {"table": (5, 7, 2)})
        with self.refuses("holds at most"):
            module(tensor(list(range(10, 16))))

    def test_a_dynamic_table_moves_by_its_file_and_no_other_way(self) -> None:
        (old, saved), (new, loaded) = (sharded(cut, ids="dynamic") for cut in CUTS[:2])
        train(old, saved, RAW[RANK::RANKS])
        with self.shared_folder() as folder:
            saved.save(folder / "tables")
            loaded.load(folder / "tables")
        close(train(new, loaded, RAW), train(old, saved, RAW))
        with self.refuses(r"tables.save\(\)"):
            new.load_state_dict(old.state_dict())
        with self.refuses(r"tables.save\(\)"):
            loaded.optimizer.load_state_dict(saved.optimizer.state_dict())


class Profiles(Case):
    def test_a_profile_of_real_ids_steers_the_plan(self) -> None:
        table = {"name": "t", "num_embeddings": 10**6, "embedding_dim": 64, "sharding": "row_wise"}
        profiler = shardplan.Profiler(
            {"version": 1, "topology": {"world_size": 4}, "tables": [table]}
        )
        profiler.add("t", torch.arange(6000).reshape(-1, 3) % 10, bags=2000)
        plan = profiler.to_dict()
        self.assertEqual(plan["tables"][0]["pooling_factor"], 3)
        self.assertEqual(plan["tables"][0]["id_profile"]["distinct_ids"], 10)
        self.assertIn("distinct route", shardplan.Plan(plan).explain())
        for feature, ids, why in (
            ("u", [1], "allowed: t"),
            ("t", [-1], "is -1"),
            ("t", [0.5], "whole"),
        ):
            with self.refuses(why):
                profiler.add(feature, ids, bags=1)
