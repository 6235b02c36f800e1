#!/usr/bin/env python3
"""Four ranks on two hosts that are joined by TCP alone."""

from __future__ import annotations

import json
import random
from pathlib import Path
from typing import Any

import commands
from commands import Tensor
from hosts import ADDRESSES, enter, start_hosts, why_no_hosts

ROWS, DIM, BAGS, LONG_BAG = 4000, 64, 1024, 40

PLAN: dict[str, Any] = {
    "version": 1,
    "topology": {"world_size": 4, "local_size": 2},
    "batch_size": BAGS // 4,
    "optimizer": {"type": "rowwise_adagrad"},
    "tables": [
        {
            "name": name,
            "num_embeddings": ROWS,
            "embedding_dim": DIM,
            "pooling_factor": length,
            "sharding": sharding,
        }
        for name, length, sharding in [
            ("long", LONG_BAG, {"type": "table_row_wise", "host_index": 1}),
            ("short", 1, {"type": "table_row_wise", "host_index": 0}),
            ("long_grid", LONG_BAG, {"type": "grid", "host_indexes": [0, 1]}),
            ("short_grid", 1, {"type": "grid", "host_indexes": [1, 0]}),
        ]
    ],
}


def write_batch(path: str) -> None:
    dice = random.Random(1)
    tensors = {}
    for table in PLAN["tables"]:
        length = table["pooling_factor"]
        ids = dice.choices(range(ROWS), k=BAGS * length)
        gradient = [dice.uniform(-1, 1) for _ in range(BAGS * DIM)]
        tensors[f"{table['name']}.ids"] = Tensor("I64", [BAGS, length], ids)
        tensors[f"{table['name']}.grad"] = Tensor("F32", [BAGS, DIM], gradient)
    commands.write_tensors(path, tensors)


class TwoHosts(commands.CommandTest):
    def setUp(self) -> None:
        super().setUp()
        self.first, second = start_hosts(self)
        # mpirun calls this in place of ssh.
        agent = Path("to-second-host")
        agent.write_text(f'#!/bin/sh\nshift\nexec {" ".join(enter(second))} sh -c "$*"\n')
        agent.chmod(0o755)
        Path("plan.json").write_text(json.dumps(PLAN))
        write_batch("batch")

    def on_both_hosts(self, *command: object) -> str:
        slots = ",".join(f"{address}:2" for address in ADDRESSES)
        settings = {
            "OMPI_MCA_plm_rsh_agent": str(Path("to-second-host").resolve()),
            "OMPI_MCA_btl": "self,vader,tcp",
            "OMPI_MCA_btl_tcp_if_include": "cable",
            "OMPI_MCA_oob_tcp_if_include": "cable",
        }
        mpirun = [*enter(self.first), "mpirun", "--host", slots, "-n", 4]
        return commands.run(*mpirun, *command, env=settings).stdout

    def bytes_on_cable(self) -> int:
        for line in Path(f"/proc/{self.first}/net/dev").read_text().splitlines():
            if line.split()[0] == "cable:":
                return int(line.split()[1]) + int(line.split()[9])
        raise AssertionError("the cable is gone")

    def test_training_gives_the_bits_of_one_host(self) -> None:
        self.assertEqual(
            sorted(self.on_both_hosts("hostname").split()), ["first"] * 2 + ["second"] * 2
        )
        train = ["shardplan-run", "plan.json", "--input", "batch", "--input", "batch"]
        commands.mpirun(4, *train, "--output", "one.output", "--save", "one.save")
        self.on_both_hosts(*train, "--output", "two.output", "--save", "two.save")
        for kind in ("output", "save"):
            self.assertTrue(Path(f"one.{kind}").read_bytes() == Path(f"two.{kind}").read_bytes())

    def bytes_of_run(self, steps: int) -> int:
        before = self.bytes_on_cable()
        self.on_both_hosts("shardplan-run", "plan.json", *["--input", "batch"] * steps)
        return self.bytes_on_cable() - before

    def test_the_bytes_between_hosts_are_those_that_explain_predicts(self) -> None:
        report = json.loads(commands.run("shardplan", "explain", "plan.json", "--json").stdout)
        predicted = sum(rank["network_bytes"] for rank in report["ranks"])
        bench = json.loads(
            self.on_both_hosts("shardplan-bench", "plan.json", "--train", "--json", "--steps=2")
        )
        counted = bench["forward_off_host_bytes"] + bench["backward_off_host_bytes"]
        self.assertAlmostEqual(counted / predicted, 1, delta=0.02)
        # The cable also carries the headers of MPI and TCP.
        carried = (self.bytes_of_run(6) - self.bytes_of_run(1)) / 5
        self.assertAlmostEqual(carried / predicted, 1, delta=0.08)


if __name__ == "__main__":
    if reason := why_no_hosts():
        commands.skip(reason)
    commands.main()
