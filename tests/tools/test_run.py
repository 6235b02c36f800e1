#!/usr/bin/env python3
"""The steps, ranks and flags of shardplan-run."""

from __future__ import annotations

import commands
from commands import Tensor, read_tensors, write_tensors
from running import SGD, RunTest, filled, rows, run, write_plan


class Run(RunTest):
    def test_steps_run_in_order(self) -> None:
        steps = ["--input", "train", "train", "--input", "batch"]
        run("--weights", "weights", *steps, "--save", "weights", "--output", "out", ranks=2)
        self.assertEqual(read_tensors("out")["a.output"].values, [-1, 26, 1, 28])
        self.assertEqual(read_tensors("weights")["a.optimizer.step"], Tensor("I64", [], [2]))

    def test_dense_layers_run_beside_tables(self) -> None:
        layer = {"name": "up", "op": "linear", "out_features": 1, "sharding": "row_wise"}
        write_plan("a", optimizer=SGD, dense={"mesh": [1, 2], "in_features": 2, "layers": [layer]})
        layers = {"up.weight": Tensor("F32", [1, 2], [1, 2]), "up.bias": filled(5, 1)}
        write_tensors("weights", {"a.weight": rows()} | layers)
        batch = read_tensors("train") | {"dense.input": Tensor("F32", [3, 2], [1, 0, 0, 1, 1, 1])}
        write_tensors("train", batch)
        self.assert_refused('"a.grad" but not "dense.grad"', "--input", "train", ranks=2)
        write_tensors("train", batch | {"dense.grad": filled(1, 3, 1)})
        run("--weights", "weights", "--input", "train", "--output", "o", "--save", "s", ranks=2)
        self.assertEqual(read_tensors("o")["dense.output"].values, [6, 7, 8])
        self.assertEqual(read_tensors("o")["dense.input_grad"].values, [1, 2] * 3)
        self.assertEqual(read_tensors("s")["up.weight"].values, [-1, 0])

    def test_ranks_with_different_arguments(self) -> None:
        write_tensors("other", {"a.ids": Tensor("I64", [1, 1], [0])})
        start = ["shardplan-run", "plan.json", "--world-size", 2, "--input"]
        for second, status, says in [
            (["batch", "--save", "s"], 1, "rank 1 has --save and rank 0 has not"),
            (["batch", "batch"], 1, "steps differs: 1 on rank 0 and 2 on rank 1"),
            (["other"], 1, "read different versions"),
            (["batch", "--nonsense"], 2, "rank 1 cannot run with its arguments"),
        ]:
            both = [*start, "batch", ":", "-n", 1, *start, *second]
            self.assertIn(says, commands.mpirun(1, *both, status=status).stderr)

    def test_usage(self) -> None:
        self.assertIn("--input is missing", run("--output", "out", status=2))
        for flag in ("--weights-only", "--warm-start", "--no-verify"):
            self.assertIn(f"{flag} needs --weights", run("--input", "batch", flag, status=2))
        for flag in ("--output", "--save"):
            self.assertIn(f"{flag} needs a file", run("--input", "batch", flag, "-", status=2))
        self.assertEqual(commands.mpirun(2, "shardplan-run", "--help").stdout.count("Usage"), 1)


if __name__ == "__main__":
    commands.main()
