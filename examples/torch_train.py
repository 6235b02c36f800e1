"""Trains a click model, with its tables sharded over the ranks.

    torchrun --nproc-per-node 2 torch_train.py clicks.csv --checkpoint folder

It also runs alone, under python. The file has the form of the Open Bandit Dataset: a column "click"
of 0 or 1, and in every other column ids, joined by "|". A run resumes from its checkpoint, on any
number of ranks.
"""

from __future__ import annotations

import argparse
import csv
import itertools
import os
import sys
from pathlib import Path

import shardplan.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

WIDTH, BATCH = 16, 240  # samples of a step, over all ranks
Sample = dict[str, list[int]]


class ClickModel(nn.Module):
    def __init__(self, sizes: dict[str, int]) -> None:
        super().__init__()
        # On the meta device, no rank ever holds a whole table.
        bags = [nn.EmbeddingBag(rows, WIDTH, device="meta") for rows in sizes.values()]
        self.columns, self.bags = list(sizes), nn.ModuleList(bags)
        self.head = nn.Sequential(nn.Linear(WIDTH * len(sizes), 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, samples: list[Sample]) -> Tensor:
        pooled = []
        for column, bag in zip(self.columns, self.bags):
            ids = torch.tensor([i for sample in samples for i in sample[column]], dtype=torch.int64)
            starts = [0, *itertools.accumulate(len(sample[column]) for sample in samples)][:-1]
            pooled.append(bag(ids, torch.tensor(starts, dtype=torch.int64)))
        return self.head(torch.cat(pooled, 1)).flatten()


def read_samples(path: Path) -> list[Sample]:
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        rows, samples = csv.DictReader(file), []
        for row in rows:
            try:
                samples.append({k: [int(i) for i in v.split("|") if i] for k, v in row.items()})
            except (AttributeError, ValueError):
                sys.exit(f'{path}:{rows.line_num}: {row}; allowed in each column: ids, as "4|7"')
            if samples[-1].get("click") not in ([0], [1]):
                sys.exit(f'{path}:{rows.line_num}: "click" is {row.get("click")}; allowed: 0, 1')
    return samples or sys.exit(f"{path} has no samples")


def train(samples: list[Sample], epochs: int, checkpoint: Path | None) -> None:
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    torch.manual_seed(0)
    columns = [column for column in samples[0] if column != "click"]
    model = ClickModel({c: 1 + max(max(s[c], default=0) for s in samples) for c in columns})
    tables = shardplan.torch.shard(model, optimizer={"type": "adagrad", "learning_rate": 0.05})
    parallel = DistributedDataParallel(model) if ranks > 1 else model
    optimizers = [tables.optimizer, torch.optim.SGD(model.parameters(), 0.1)]

    state = {"model": model.state_dict(), "tables": tables.optimizer.state_dict(), "epochs": 0}
    if checkpoint and (saved := sorted(checkpoint.glob("epoch-*/.metadata"))):
        dcp.load(state, checkpoint_id=saved[-1].parent, no_dist=ranks == 1)
        model.load_state_dict(state["model"])
        tables.optimizer.load_state_dict(state["tables"])

    for epoch in range(state["epochs"] + 1, epochs + 1):
        total = torch.zeros(())
        for start in range(0, len(samples), BATCH):
            batch = samples[start : start + BATCH]
            mine = batch[rank::ranks]
            clicks = torch.tensor([float(sample["click"][0]) for sample in mine])
            loss = nn.BCEWithLogitsLoss(reduction="sum")(parallel(mine), clicks)
            (loss * ranks / len(batch)).backward()  # gradients are averaged over the ranks
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            total += loss.detach()
        if ranks > 1:
            dist.all_reduce(total)
        if rank == 0:
            print(f"epoch {epoch} of {epochs}: loss {total / len(samples):.6f}", flush=True)
        if checkpoint:
            state |= {"tables": tables.optimizer.state_dict(), "epochs": epoch}
            dcp.save(state, checkpoint_id=checkpoint / f"epoch-{epoch:06}", no_dist=ranks == 1)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("clicks", type=Path)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--checkpoint", type=Path, metavar="FOLDER")
    options = parser.parse_args()
    if not options.clicks.is_file():
        parser.error(f"there is no file {options.clicks}")
    samples = read_samples(options.clicks)
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    train(samples, options.epochs, options.checkpoint)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
