"""Check once that shardplan, PyTorch and FBGEMM give the same outputs and updated weights."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from models import EPS, LEARNING_RATE, PEERS, Table
from safetensors.torch import load_file, save_file
from time_peer import draw_batch

TABLES = [Table("short", 1000, 64, 1), Table("long", 5000, 64, 30), Table("tiny", 3, 64, 2)]
BAGS = 256


def largest_difference(run: str, peer: str, optimizer: str, dtype: str, folder: Path) -> float:
    model = PEERS[peer]([replace(table, dtype=dtype) for table in TABLES], optimizer)
    batch = draw_batch(TABLES, BAGS, 1.05)
    gradient = torch.randn(BAGS, sum(t.width for t in TABLES))
    tensors = {}
    for table, weight, ids, part in zip(
        TABLES,
        model.weights,
        batch.ids.split([t.length * BAGS for t in TABLES]),
        gradient.split([t.width for t in TABLES], dim=1),
    ):
        tensors[f"{table.name}.weight"] = weight.detach().clone()
        tensors[f"{table.name}.ids"] = ids.reshape(BAGS, -1).clone()
        tensors[f"{table.name}.grad"] = part.contiguous()
    save_file(tensors, folder / "in")
    rule = {"type": optimizer, "learning_rate": LEARNING_RATE}
    plan = {
        "version": 1,
        "topology": {"world_size": 1},
        "optimizer": rule if optimizer == "sgd" else rule | {"eps": EPS},
        "tables": [
            {"name": t.name, "num_embeddings": t.rows, "embedding_dim": t.width}
            | ({} if dtype == "fp32" else {"dtype": dtype, "optimizer": "none"})
            for t in TABLES
        ],
    }
    (folder / "plan").write_text(json.dumps(plan), encoding="utf-8")
    files = ["--weights", "in", "--input", "in", "--output", "out", "--save", "saved"]
    subprocess.run([run, "plan", "--weights-only", *files], cwd=folder, check=True)
    ours = load_file(folder / "out") | load_file(folder / "saved")

    output = model.forward(model.prepare(batch))
    pairs = [(torch.cat([ours[f"{t.name}.output"] for t in TABLES], dim=1), output)]
    if output.requires_grad:
        output.backward(gradient)
        model.update()
        pairs += [(ours[f"{t.name}.weight"], weight) for t, weight in zip(TABLES, model.weights)]
    return max(float((mine - theirs.detach()).abs().max()) for mine, theirs in pairs)


def main() -> int:
    torch.manual_seed(0)
    worst = 0.0
    peers = ["pytorch", "pytorch-merged", "fbgemm", "fbgemm-inference"]
    cases = [*((peer, "sgd", "fp32") for peer in peers), ("fbgemm", "rowwise_adagrad", "fp32")]
    cases += [(p, "sgd", dtype) for p in peers if p != "fbgemm" for dtype in ("int8", "int4")]
    for peer, optimizer, dtype in cases:
        with tempfile.TemporaryDirectory() as folder:
            difference = largest_difference(sys.argv[1], peer, optimizer, dtype, Path(folder))
        print(f"{peer}, {dtype}, {optimizer}: results differ by at most {difference:.1e}")
        worst = max(worst, difference)
    return 0 if worst < 1e-4 else 1


if __name__ == "__main__":
    sys.exit(main())
