#!/usr/bin/env python3
"""The plan does not change a maximum or a norm, also where a row holds NaN."""

import json
import math
from pathlib import Path

import commands
from commands import Tensor, mpirun, read_tensors, write_tensors


class NotANumber(commands.CommandTest):
    def test_nan_loses_to_every_number_under_any_plan(self) -> None:
        tensors = {
            "a.weight": Tensor("F32", [4, 1], [1, 0, math.nan, 5]),
            "a.ids": Tensor("I64", [9], [0, 2, 3, 2, 1, 1, 2, 2, 2]),
            "a.lengths": Tensor("I64", [4], [3, 2, 2, 2]),
        }
        write_tensors("in", tensors)
        table = {"name": "a", "num_embeddings": 4, "embedding_dim": 1, "pooling": "max"}
        for sharding in ("data_parallel", "row_wise"):
            with self.subTest(sharding):
                tables = [table | {"sharding": sharding}]
                plan = {"version": 1, "topology": {"world_size": 2}, "tables": tables}
                Path("plan").write_text(json.dumps(plan), encoding="utf-8")
                mpirun(2, "shardplan-run", "plan", "--weights=in", "--input=in", "--output=out")
                *numbers, only_nan = read_tensors("out")["a.output"].values
                self.assertEqual(numbers, [5, 0, 0])
                self.assertTrue(math.isnan(only_nan))

    def test_max_norm_leaves_a_row_with_nan_as_pytorch_does(self) -> None:
        rows = [math.nan, 8, 4, 2, 8, 4, 2, math.nan, 8, 4, 2, 1]
        tensors = {"a.weight": Tensor("F32", [3, 4], rows), "a.ids": Tensor("I64", [3], [0, 1, 2])}
        write_tensors("in", tensors | {"a.lengths": Tensor("I64", [3], [1, 1, 1])})
        table = {"name": "a", "num_embeddings": 3, "embedding_dim": 4}
        table |= {"max_norm": 4, "norm_type": "inf"}
        emulated = [commands.SOURCE_DIR / "tests/with-cuda-emulator", "mpirun", "-n", 2]
        ways = [(["mpirun", "-n", 2], "cpu", kernels) for kernels in ("", "reference")]
        for sharding in ("data_parallel", "column_wise"):
            tables = [table | {"sharding": sharding}]
            plan = {"version": 1, "topology": {"world_size": 2}, "tables": tables}
            Path("plan").write_text(json.dumps(plan), encoding="utf-8")
            for launcher, device, kernels in [*ways, (emulated, "cuda", "")]:
                with self.subTest(f"{sharding} {device} {kernels}"):
                    flags = ["--weights=in", "--input=in", "--output=out", f"--device={device}"]
                    env = {"SHARDPLAN_KERNELS": kernels}
                    commands.run(*launcher, "shardplan-run", "plan", *flags, env=env)
                    values = read_tensors("out")["a.output"].values
                    numbers = [round(value, 5) for value in values if not math.isnan(value)]
                    self.assertEqual(numbers, [8, 4, 2, 8, 4, 2, 4, 2, 1, 0.5])


commands.main()
