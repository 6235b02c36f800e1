#!/usr/bin/env python3
"""One model's way to serving: train, save, quantize, serve, train on, and apply the changes.

Usage: serve.py FOLDER, alone or under torchrun. Each user likes the items of one genre.
"""

from __future__ import annotations

import os
import sys
from pathlib import Path

import numpy as np
import shardplan
import shardplan.torch
import torch
import torch.distributed as dist
from torch import nn

ITEMS, GENRES, WIDTH = 40, 4, 16


def build(**keys: object) -> tuple[nn.ModuleDict, shardplan.torch.Tables]:
    """Users are raw ids, and get their rows as they come."""
    torch.manual_seed(0)
    model = nn.ModuleDict(
        {name: nn.Embedding(ITEMS, WIDTH, device="meta") for name in ("user", "item")}
    )
    user = {
        "name": "user",
        "ids": "dynamic",
        "num_embeddings": 1000,
        "init": {"min": -0.1, "max": 0.1},
    }
    plan = {"tables": [user | keys, {"name": "item"} | keys]}
    optimizer = {"type": "rowwise_adagrad", "learning_rate": 0.3}
    return model, shardplan.torch.shard(model, plan, optimizer=optimizer, device="cpu")


def train(model: nn.ModuleDict, tables: shardplan.torch.Tables, users: range) -> None:
    for _ in range(100):
        user, item = torch.randint(users.start, users.stop, (256,)), torch.randint(ITEMS, (256,))
        scores = (model["user"](user) * model["item"](item)).sum(1)
        likes = (user % GENRES == item % GENRES).float()
        nn.functional.binary_cross_entropy_with_logits(scores, likes).backward()
        tables.optimizer.step()
        tables.optimizer.zero_grad()


def report(when: str, served: shardplan.Model, users: range) -> None:
    rows = served.lookup({"user": np.array(users), "item": np.arange(ITEMS)})
    best = (rows["user"] @ rows["item"].T).argmax(1)
    share = np.mean(best % GENRES == np.array(users) % GENRES)
    print(f"{when}: {share:.0%} of users {users.start} to {users[-1]} get an item that they like")


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    whole, small, changes = (Path(sys.argv[1], f"{n}.safetensors") for n in ("all", "int8", "new"))
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    early, late = range(7000, 7040), range(9000, 9040)

    model, tables = build()
    _, copy = build(dtype="int8", optimizer="none")
    train(model, tables, early)
    tables.save(whole)
    copy.load(whole)
    copy.save(small)

    served = shardplan.Model(small) if os.environ.get("RANK", "0") == "0" else None
    if served:
        report("served", served, early)
        report("served", served, late)

    train(model, tables, late)
    tables.save(changes, changes_only=True)
    if served:
        served.apply(changes)
        report("after the changes", served, late)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
