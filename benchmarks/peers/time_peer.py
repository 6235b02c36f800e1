"""Time one peer on a plan as shardplan-bench times shardplan, and print the same JSON keys."""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import math
import os
import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from models import PEERS, Batch, Model, Table

MOST_WARM_UP_STEPS = 4


@dataclass(frozen=True)
class Turn:
    train: bool
    zipf: float
    steps: int


def read_tables(plan: dict[str, Any]) -> list[Table]:
    return [
        Table(
            table["name"],
            table["num_embeddings"],
            table["embedding_dim"],
            int(table.get("pooling_factor", 1)),
            table.get("sharding", {}).get("rank"),
            table.get("dtype", "fp32"),
        )
        for table in plan["tables"]
    ]


@functools.cache
def zipf_cumulative(rows: int, exponent: float) -> torch.Tensor:
    totals = torch.arange(1, rows + 1, dtype=torch.float64).pow(-exponent).cumsum(0)
    return totals / totals[-1]


def draw_ids(rows: int, count: int, zipf: float) -> torch.Tensor:
    """The distribution of shardplan-bench, with popular ids spread over the table as there."""
    if not zipf:
        return torch.randint(rows, (count,))
    scatter = int(rows * 0.618) + 1
    while math.gcd(scatter, rows) != 1:
        scatter += 1
    chances = torch.rand(count, dtype=torch.float64)
    return (torch.searchsorted(zipf_cumulative(rows, zipf), chances) + 1) * scatter % rows


def draw_batch(tables: list[Table], bags: int, zipf: float) -> Batch:
    lengths = torch.tensor([t.length for t in tables]).repeat_interleave(bags)
    offsets = torch.cat([torch.zeros(1, dtype=torch.int64), lengths.cumsum(0)])
    return Batch(
        torch.cat([draw_ids(t.rows, t.length * bags, zipf) for t in tables]), offsets, bags
    )


def time_steps(
    model: Model, tables: list[Table], bags: int, turn: Turn, options: argparse.Namespace
) -> list[float]:
    shape = (bags, sum(t.width for t in tables))
    gradient = torch.randn(shape, device=options.device).div_(1000) if turn.train else None
    warm_up_steps = min(MOST_WARM_UP_STEPS, turn.steps // 3)
    times = torch.zeros(warm_up_steps + turn.steps, dtype=torch.float64)
    wait = torch.cuda.synchronize if options.cuda else lambda: None
    # FBGEMM's operator and TorchRec's exchanges refuse inference mode.
    lookups_only = torch.inference_mode if "pytorch" in options.peer else torch.no_grad
    with torch.enable_grad() if turn.train else lookups_only():
        for step in range(len(times)):
            with options.device:
                prepared = model.prepare(draw_batch(tables, bags, turn.zipf))
            if dist.is_initialized():
                dist.barrier()
            wait()
            start = time.perf_counter()
            output = model.forward(prepared)
            if turn.train:
                output.backward(gradient)
                model.update()
            wait()
            times[step] = 1000 * (time.perf_counter() - start)
            del output
    if dist.is_initialized():
        dist.all_reduce(times, dist.ReduceOp.MAX)
    return list(times[warm_up_steps:].tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("plan", type=Path)
    parser.add_argument("--train", action="store_true")
    parser.add_argument("--zipf", type=float, default=0)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--cuda", action="store_true", help="for pytorch, on one rank")
    parser.add_argument(
        "--serve", action="store_true", help="take train, zipf and steps from JSON lines of input"
    )
    options = parser.parse_args()
    # Not as the default device, which would add a Python call to every operator that is timed.
    options.device = torch.device("cuda" if options.cuda else "cpu")
    rank = int(os.environ.get("RANK", "0"))
    if "RANK" in os.environ:
        dist.init_process_group(
            "gloo",
            f"file://{options.plan}.meeting",
            rank=rank,
            world_size=int(os.environ["WORLD_SIZE"]),
        )
    torch.set_num_threads(options.threads)
    torch.manual_seed(rank)
    plan = json.loads(options.plan.read_text(encoding="utf-8"))
    tables = read_tables(plan)
    with options.device if options.cuda else contextlib.nullcontext():
        model = PEERS[options.peer](tables, plan["optimizer"]["type"])
    requested = (Turn(**json.loads(line)) for line in sys.stdin)
    for turn in requested if options.serve else [Turn(options.train, options.zipf, options.steps)]:
        times = time_steps(model, tables, plan["batch_size"], turn, options)
        lower, median, upper = statistics.quantiles(times, n=4)
        name = "step" if turn.train else "forward"
        result = {f"{name}_ms": median, f"{name}_quartiles_ms": [lower, upper]}
        if rank == 0:
            print(json.dumps(result), flush=True)
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
