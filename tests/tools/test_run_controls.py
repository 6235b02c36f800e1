#!/usr/bin/env python3
"""shardplan-run: accumulation, clipping, 16-bit tensors, and frozen and shared tables."""

from __future__ import annotations

import json
import math

import commands
from commands import Tensor, read_tensors, write_tensors
from running import ADAGRAD, BAGS, SGD, RunTest, filled, rows, run, saved, table, whole, write_plan

LINEAR = {"name": "up", "op": "linear", "out_features": 1, "bias": False}


def outputs(*arguments: object, ranks: int = 1) -> dict[str, list[float]]:
    run("--weights", "weights", *arguments, "--output", "out", ranks=ranks)
    return {name: list(tensor.values) for name, tensor in read_tensors("out").items()}


class Updates(RunTest):
    def test_a_group_makes_one_update_and_the_last_may_be_short(self) -> None:
        write_plan("a", optimizer=ADAGRAD)
        steps = ["--input", "train", "batch", "train", "train"]
        for size, updates, squares in [(1, 3, 3), (2, 2, 5), (3, 1, 9), (2**31 - 1, 1, 9)]:
            trained = saved(*steps, "--accumulate", size, ranks=2)
            self.assertEqual(trained["a.optimizer.step"].values, [updates])
            self.assertEqual(trained["a.optimizer.sum"].values[:4], [0, 0, squares, squares])

    def test_a_lookup_sees_the_groups_that_have_ended(self) -> None:
        after_one = outputs("--input", "train", "batch", "--accumulate", 2)
        self.assertEqual(after_one["a.output"], [1, 28, 2, 29])
        within = outputs("--input", "train", "train", "--accumulate", 2)
        self.assertEqual(within["a.output"], [3, 30, 3, 30])

    def test_the_guard_of_a_checkpoint_counts_updates(self) -> None:
        steps = ["--input", "train", "train", "train", "--save", "saved"]
        run(*steps)
        self.assert_refused("of 3 updates with new weights after 2", *steps, "--accumulate", 2)

    def test_tables_and_layers_are_clipped_together(self) -> None:
        write_plan("a", optimizer=SGD, dense={"in_features": 1, "layers": [LINEAR]})
        write_tensors("weights", {"a.weight": rows(), "up.weight": filled(1, 1, 1)})
        half = {"a.ids": whole(0), "a.grad": Tensor("F32", [1, 2], [3, 0])}
        write_tensors(
            "half", half | {"dense.input": filled(1, 1, 1), "dense.grad": filled(4, 1, 1)}
        )
        steps = ["--weights", "weights", "--input", "half", "half", "--accumulate", 2]
        for limit, scale in [(5, 0.5), (100, 1)]:
            trained = saved(*steps, "--max-grad-norm", limit, ranks=2)
            self.assertAlmostEqual(trained["a.weight"].values[0], -6 * scale, 5)
            self.assertAlmostEqual(trained["up.weight"].values[0], 1 - 8 * scale, 5)

    def test_a_norm_that_is_not_finite_fails_the_run(self) -> None:
        write_tensors("bad", BAGS | {"a.grad": filled(math.nan, 2, 2)})
        steps = ["--input", "train", "bad", "train", "--max-grad-norm", 1, "--save", "saved"]
        self.assert_refused("shardplan-run: bad: ", *steps, ranks=2)

    def test_what_cannot_be_kept_is_refused_before_any_work(self) -> None:
        report = commands.run("shardplan", "explain", "plan.json", "--json").stdout
        limit = ["--memory-per-rank", json.loads(report)["ranks"][0]["memory_bytes"]]
        run("--input", "train", "train", *limit)
        for flag in ("--accumulate", "--max-grad-norm"):
            self.assert_refused("plan.json: ", "--input", "train", "absent", *limit, flag, 2)

    def test_usage(self) -> None:
        for flag, value, allowed in [
            ("--accumulate", 0, "a whole number from 1"),
            ("--max-grad-norm", 0, "a number above 0"),
            ("--max-grad-norm", "nan", "a number above 0"),
            ("--output-dtype", "int8", "fp32, fp16, bf16"),
        ]:
            message = run("--input", "train", flag, value, status=2)
            self.assertIn(f'{flag} is "{value}"; allowed: {allowed}', message)
        start = ["shardplan-run", "plan.json", "--world-size", 2, "--input", "train"]
        for flag, value in [
            ("--accumulate", 2),
            ("--max-grad-norm", 1),
            ("--output-dtype", "bf16"),
        ]:
            both = [*start, ":", "-n", 1, *start, flag, value]
            self.assertIn(flag, commands.mpirun(1, *both, status=1).stderr)


class Features(RunTest):
    def test_only_the_tables_outputs_take_the_output_dtype(self) -> None:
        write_plan("a", optimizer=SGD, dense={"in_features": 1, "layers": [{"op": "relu"}]})
        dense = {"dense.input": filled(1, 1, 1), "dense.grad": filled(1, 1, 1)}
        write_tensors("train", read_tensors("train") | dense | {"a.weights": filled(1, 3)})
        for name, want in {
            "fp32": Tensor("F32", [2, 2], [3, 30] * 2),
            "Float16": Tensor("F16", [2, 2], [3, 30] * 2),
            "bf16": Tensor("BF16", [2, 2], [0x4040, 0x41F0] * 2),
        }.items():
            outputs("--input", "train", "--output-dtype", name, ranks=2)
            results = read_tensors("out")
            self.assertEqual(results.pop("a.output"), want)
            self.assertEqual([tensor.dtype for tensor in results.values()], ["F32"] * 3)

    def test_each_feature_has_its_own_bags_and_type_of_gradient(self) -> None:
        write_plan(*"abc", optimizer=SGD)
        write_tensors("weights", {f"{name}.weight": rows() for name in "abc"})
        batch = BAGS | {"a.grad": filled(2, 2, 2, dtype="F16")}
        batch |= {"b.ids": whole(1, 1, 1, 1, 7), "b.grad": filled(0x4000, 5, 2, dtype="BF16")}
        batch |= {"c.ids": whole(), "c.grad": filled(1, 0, 2)}
        write_tensors("train", batch)
        want = {"a.output": [-1, 26, 1, 28], "b.output": [-7, 2] * 4 + [5, 68], "c.output": []}
        for ranks in (1, 3):
            self.assertEqual(outputs("--input", "train", "train", ranks=ranks), want)
        write_tensors("bad", batch | {"b.ids": whole(1, 1, 1, 1, 8)})
        self.assert_refused("bag 4", "--input", "bad", ranks=3)

    def test_a_frozen_table_needs_no_gradient(self) -> None:
        write_plan("a", table("b", optimizer="none"), optimizer=SGD)
        write_tensors("weights", {"a.weight": rows(), "b.weight": rows()})
        frozen = {"b.ids": whole(2), "b.weights": filled(1, 1)}
        grad = {"b.grad": filled(1, 1, 2)}
        want = {"a.output": [1, 28, 2, 29], "b.output": [2, 20]}
        write_tensors("without", read_tensors("train") | frozen)
        write_tensors("with", read_tensors("without") | grad)
        self.assertEqual(outputs("--input", "with", "without", ranks=2), want)
        self.assertEqual(outputs("--input", "with", "with"), want | {"b.weights_grad": [22]})
        write_tensors("bad", BAGS | frozen | grad)
        self.assert_refused('"b.grad" but not "a.grad"', "--input", "bad")

    def test_layers_train_beside_frozen_tables_and_the_other_way_round(self) -> None:
        dense = {"in_features": 1, "layers": [LINEAR]}
        samples, grad = {"dense.input": filled(1, 1, 1)}, {"dense.grad": filled(1, 1, 1)}
        write_tensors("weights", {"a.weight": rows(), "up.weight": filled(5, 1, 1)})
        write_tensors("layers", BAGS | samples | grad)
        write_tensors("tables", read_tensors("train") | samples)
        write_plan(table("a", optimizer="none"), optimizer=SGD, dense=dense)
        want = {"a.output": [3, 30, 3, 30], "dense.output": [4], "dense.input_grad": [4]}
        self.assertEqual(outputs("--input", "layers", "layers"), want)
        write_plan(table("a", optimizer=SGD), dense=dense)
        want = {"a.output": [1, 28, 2, 29], "dense.output": [5]}
        self.assertEqual(outputs("--input", "tables", "tables"), want)
        self.assert_refused('"dense.grad" but not "a.grad"', "--input", "layers")

    def test_tables_share_what_a_feature_gives_under_its_plain_name(self) -> None:
        write_plan(*(table(name, feature_names=["x"]) for name in "ab"), optimizer=SGD)
        write_tensors("weights", {"a.weight": rows(), "b.weight": rows()})
        plain = {"x.ids": whole(1, 2), "x.lengths": whole(2)}
        for batch, second in [
            (plain, [3, 30]),
            (plain | {"x@b.weights": filled(2, 2)}, [6, 60]),
            (plain | {"x@b.offsets": whole(0, 1, 2)}, [1, 10, 2, 20]),
            (plain | {"x@b.ids": whole(4, 5)}, [4, 40, 5, 50]),
            ({"x@a.ids": whole(1, 2), "x@b.ids": whole(4, 5), "x.lengths": whole(2)}, [9, 90]),
        ]:
            write_tensors("batch", batch)
            want = {"x@a.output": [3, 30], "x@b.output": second}
            self.assertEqual(outputs("--input", "batch"), want, batch)
        for says, batch in {
            '"x.ids" is missing': {"x@a.ids": whole(1)},
            '"x.grad" looks meant as "x@a.grad"': plain | {"x.grad": filled(1, 1, 2)},
            '"x.weight" looks meant as "x.weights"': plain | {"x.weight": filled(1, 2)},
            '"x@a.grad" but not "x@b.grad"': plain | {"x@a.grad": filled(1, 1, 2)},
        }.items():
            write_tensors("bad", batch)
            self.assert_refused(says, "--input", "bad")


if __name__ == "__main__":
    commands.main()
