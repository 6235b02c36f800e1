"""Time shardplan beside PyTorch, FBGEMM and TorchRec, and print Markdown tables.

Times are milliseconds, and a ratio is the peer's time over shardplan's in the same round. Each
figure is the median of the rounds, with half the range of their middle half.
"""

from __future__ import annotations

import argparse
import copy
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import chart
from contenders import HERE, Case, Json, Results, Series, race

NAMES = ["dlrm", "narrow", "long_bags"]
WORKLOADS = [("dlrm", 0.0), ("dlrm", 1.05), ("narrow", 0.0), ("long_bags", 0.0)]
LOOKUP_PEERS = ["pytorch", "pytorch-merged", "fbgemm", "fbgemm-inference"]
Options = argparse.Namespace


def load(options: Options, name: str, **changes: object) -> Json:
    plan: Json = json.loads((options.plans / f"{name}.json").read_text(encoding="utf-8"))
    return plan | changes


def with_tables(plan: Json, **changes: object) -> Json:
    return plan | {"tables": [table | changes for table in plan["tables"]]}


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(title: str, *cells: str) -> None:
    print(f"\n### {title}\n")
    row(*cells)
    print("|---" * len(cells) + "|")


def best_of(peers: dict[str, Results]) -> tuple[str, Series]:
    name = min(peers, key=lambda name: peers[name].ms.median)
    return name, peers[name].ms


def one_rank(options: Options) -> None:
    header(
        "One rank, one thread", "Workload", "Measure", "shardplan", "Best peer", "Its time", "Ratio"
    )
    measures = [
        ("forward", "sgd", False, LOOKUP_PEERS),
        ("SGD step", "sgd", True, ["pytorch", "fbgemm"]),
        ("row-wise Adagrad step", "rowwise_adagrad", True, ["fbgemm"]),
    ]
    ratios: dict[str, dict[str, float]] = {}
    for name, zipf in (entry for entry in WORKLOADS if entry[0] in options.workloads):
        workload = f"{name}, zipf:{zipf}" if zipf else name
        for measure, kind, train, peers in measures:
            plan = load(options, name, optimizer={"type": kind, "learning_rate": 0.01})
            case = Case(plan, zipf=zipf, train=train, steps=options.steps)
            entries = [(who, case) for who in ["shardplan", *peers]]
            ours, *theirs = race(entries, options.rounds, options.build)
            peer, ms = best_of(dict(zip(peers, theirs)))
            ratios.setdefault(workload, {})[measure] = (ms / ours.ms).median
            row(workload, measure, ours.ms, peer, ms, ms / ours.ms)
    if options.svg:
        title = "How many times as fast as the best peer shardplan is (CPU, one thread)"
        options.svg.write_text(chart.draw(title, ratios), encoding="utf-8")


def quantized(options: Options) -> None:
    columns = ["Workload", "dtype", "shardplan", "Share of the bare gather", "Best peer"]
    header("Quantized forwards", *columns, "Its time", "Ratio")
    peers = [peer for peer in LOOKUP_PEERS if peer != "fbgemm"]
    for name in options.workloads:
        for dtype in ("int8", "int4"):
            plan = with_tables(load(options, name), dtype=dtype, optimizer="none")
            entries = [(who, Case(plan, steps=options.steps)) for who in ["shardplan", *peers]]
            ours, *theirs = race(entries, options.rounds, options.build)
            peer, ms = best_of(dict(zip(peers, theirs)))
            gather = (ours["gather_ms"] / ours.ms).median
            row(name, dtype, ours.ms, f"{gather:.0%}", peer, ms, ms / ours.ms)


def floors(options: Options) -> None:
    header(
        "Beside the floors",
        "Workload",
        "Forward",
        "Share of the bare gather",
        "fp16 speed-up",
        "SGD step",
        "Share of the bare update",
        "Adagrad over SGD",
        "Adam over SGD",
    )
    for name in options.workloads:
        plans = [with_tables(load(options, name), dtype=t) for t in ("fp32", "fp16")]
        cases = [Case(plan, steps=options.steps) for plan in plans] + [
            Case(load(options, name, optimizer={"type": kind}), train=True, steps=options.steps)
            for kind in ("sgd", "adagrad", "adam")
        ]
        entries = [("shardplan", case) for case in cases]
        full, half, sgd, *others = race(entries, options.rounds, options.build)
        gather = (full["gather_ms"] / full.ms).median
        update = (sgd["step_floor_ms"] / sgd.ms).median
        forward = [full.ms, f"{gather:.0%}", full.ms / half.ms]
        row(name, *forward, sgd.ms, f"{update:.0%}", *(other.ms / sgd.ms for other in others))


def balanced(plan: Json) -> Json:
    """Table-wise on two ranks: the busiest table first, each on the rank with less to do."""
    plan, loads = copy.deepcopy(plan), [0, 0]
    for table in sorted(plan["tables"], key=lambda table: -table.get("pooling_factor", 1)):
        rank = loads.index(min(loads))
        loads[rank] += table.get("pooling_factor", 1) + 1
        table["sharding"] = {"type": "table_wise", "rank": rank}
    return plan


def two_ranks(options: Options) -> None:
    header(
        "Two ranks of one thread",
        "Workload",
        "Sharding",
        "Measure",
        "From C",
        "From Python",
        "TorchRec",
        "Ratio to Python",
        "Share of one rank with two threads",
    )
    for name in options.workloads:
        plan = load(options, name, topology={"world_size": 2})
        whole = load(options, name, batch_size=2 * plan["batch_size"])
        shardings = {
            "table-wise": balanced(plan),
            "row-wise": with_tables(plan, sharding={"type": "row_wise"}),
        }
        for sharding, sharded in shardings.items():
            entries = []
            for train in (False, True):
                case = Case(sharded, train=train, steps=options.steps)
                alone = replace(case, plan=whole, threads=2)
                entries += [("shardplan", alone)]
                entries += [(who, case) for who in ("shardplan", "python", "torchrec")]
            results = [result.ms for result in race(entries, options.rounds, options.build)]
            for measure, first in (("forward", 0), ("SGD step", 4)):
                threaded, ours, python, theirs = results[first : first + 4]
                share = (threaded / ours).median
                row(name, sharding, measure, ours, python, theirs, theirs / python, f"{share:.0%}")


def serving(options: Options) -> None:
    """From C, it also prints the other figures of benchmarks/serving."""
    with tempfile.TemporaryDirectory() as folder:
        command = [options.build / "benchmarks/serving", options.plans / "narrow.json", folder]
        report = subprocess.check_output(command, text=True)
    print(f"\n### A served model\n\n{report}", end="")
    from_c = float(re.findall(r"a request of one bag +(\S+) us", report)[0]) / 1000
    case = Case(load(options, "narrow", batch_size=1), steps=2000)
    entries = [(who, case) for who in ["served", "shardplan", *LOOKUP_PEERS]]
    results = race(entries, options.rounds, options.build)
    header("One bag on each table", "Who", "Time", "Over a model's from C", "Over from Python")
    names = ["`shardplan.Model`", "A runtime's step, from C", *LOOKUP_PEERS]
    for name, ms in zip(names, (result.ms for result in results)):
        row(name, ms, f"{ms.median / from_c:.3g}", ms / results[0].ms)


def scaling(options: Options) -> None:
    header(
        "Ten times the work",
        "Workload",
        "Ten times the",
        "Bare gather",
        "Forward",
        "SGD step",
        "Memory",
    )
    for name in ("dlrm", "narrow"):
        plan = load(options, name)
        for table in plan["tables"]:  # so that ten times the tables fit a small machine
            table["num_embeddings"] = min(
                table["num_embeddings"], (128 << 20) // (4 * table["embedding_dim"])
            )
        copies = [t | {"name": f"{t['name']}_{n}"} for n in range(10) for t in plan["tables"]]
        larger = {
            "batch": plan | {"batch_size": 10 * plan["batch_size"]},
            "tables": plan | {"tables": copies},
        }
        for what, grown in larger.items():
            entries = [
                ("shardplan", Case(p, train=t, steps=options.steps))
                for t in (False, True)
                for p in (plan, grown)
            ]
            forward, long_forward, step, long_step = race(entries, options.rounds, options.build)
            growth = [
                long_forward["gather_ms"] / forward["gather_ms"],
                long_forward.ms / forward.ms,
                long_step.ms / step.ms,
            ]
            memory = long_step["memory_bytes"] / step["memory_bytes"]
            row(name, what, *growth, f"{memory.median:.1f}")


def agreement(options: Options) -> None:
    command = [sys.executable, str(HERE / "agreement.py"), str(options.build / "shardplan-run")]
    if subprocess.run(command, check=False).returncode:
        raise SystemExit("the peers give other numbers, so their times would mean nothing")


PARTS: dict[str, Callable[[Options], None]] = {
    "agreement": agreement,
    "one-rank": one_rank,
    "quantized": quantized,
    "floors": floors,
    "two-ranks": two_ranks,
    "serving": serving,
    "scaling": scaling,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks/compare", description=__doc__)
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; default: all"
    )
    parser.set_defaults(build=Path(os.environ["BUILD_DIR"]).resolve())
    parser.add_argument("--plans", type=Path, default=HERE.parent / "plans")
    parser.add_argument(
        "--workloads",
        nargs="+",
        choices=NAMES,
        default=NAMES,
        help="of one-rank, quantized, floors and two-ranks",
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=11)
    parser.add_argument("--svg", type=Path, help="also draw the one-rank table")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown part {unknown.pop()}; allowed: {', '.join(PARTS)}")
    for part in options.parts or PARTS:
        PARTS[part](options)


if __name__ == "__main__":
    main()
