#!/usr/bin/env python3
"""shardplan-run on batch files as people save them."""

from __future__ import annotations

import commands
from commands import Tensor, read_tensors, write_tensors
from running import BAGS, SGD, RunTest, Tensors, filled, rows, run, saved, table, whole, write_plan

IDS = {"a.ids": BAGS["a.ids"]}


def output_of(batch: Tensors, ranks: int = 1) -> Tensors:
    write_tensors("batch", batch)
    run("--weights", "weights", "--input", "batch", "--output", "out", ranks=ranks)
    return read_tensors("out")


class Batches(RunTest):
    def test_each_form_of_bags_on_one_rank_and_on_more_ranks_than_bags(self) -> None:
        write_plan(*"abcdef", optimizer=SGD)
        write_tensors("weights", {f"{name}.weight": rows() for name in "abcdef"})
        batch = {
            "a.ids": whole(1, 2, 3, dtype="I32"),
            "a.offsets": whole(0, 2, 3),
            "b.ids": whole(1, 2, 3),
            "b.lengths": whole(2, 1, dtype="I32"),
            "c.ids": Tensor("I64", [2, 2], [1, 2, 3, 7]),
            "c.weights": Tensor("F32", [2, 2], [1, 1, 1, 0]),
            "d.ids": whole(3, 3),
            "e.ids": whole(1, 2, 3),
            "e.offsets": whole(0, 2, 3),
            "e.lengths": whole(2, 1),
            "f.ids": Tensor("I32", [2, 0], []),
            "label": Tensor("U8", [1], [1]),
        }
        batch |= {f"{name}.grad": filled(1, 2, 2) for name in "abcdef"}
        want = {f"{name}.output": Tensor("F32", [2, 2], [3, 30, 3, 30]) for name in "abcde"}
        want["f.output"] = filled(0, 2, 2)
        want["c.weights_grad"] = Tensor("F32", [2, 2], [11, 22, 33, 77])
        for ranks in (1, 3):
            self.assertEqual(output_of(batch, ranks), want)

    def test_every_integer_type(self) -> None:
        for dtype in ("I8", "U8", "I16", "U16", "U32", "U64"):
            ids = {"a.ids": whole(1, 2, 3, dtype=dtype)}
            for bags in (
                {"a.offsets": whole(0, 2, 3, dtype=dtype)},
                {"a.lengths": whole(2, 1, dtype=dtype)},
            ):
                self.assertEqual(output_of(ids | bags)["a.output"].values, [3, 30, 3, 30], dtype)

    def test_a_raw_id_is_the_same_signed_or_not(self) -> None:
        write_plan(table("a", ids="hashed"))
        ids = [(2**64 - 1) * i // 999 for i in range(1000)]
        signed = output_of({"a.ids": whole(*(i - 2**64 * (i >= 2**63) for i in ids))})
        self.assertEqual(output_of({"a.ids": whole(*ids, dtype="U64")}, 2), signed)
        self.assertEqual(set(signed["a.output"].values[::2]), set(range(8)))

    def test_every_float_type(self) -> None:
        layer = {"name": "up", "op": "linear", "out_features": 1, "bias": False}
        write_plan("a", optimizer=SGD, dense={"in_features": 1, "layers": [layer]})
        write_tensors("weights", {"a.weight": rows(), "up.weight": filled(3, 1, 1)})
        shapes = {"a.weights": [3], "a.grad": [2, 2], "dense.input": [1, 1], "dense.grad": [1, 1]}
        for dtype, two in {"F64": 2, "F16": 2, "BF16": 0x4000, "F8_E4M3": 0x40}.items():
            floats = {name: filled(two, *shape, dtype=dtype) for name, shape in shapes.items()}
            output = {name: tensor.values for name, tensor in output_of(BAGS | floats).items()}
            want = {"a.output": [6, 60, 6, 60], "a.weights_grad": [22, 44, 66]}
            self.assertEqual(output, want | {"dense.output": [6], "dense.input_grad": [6]}, dtype)

    def test_without_pooling_the_gradient_may_be_shaped_as_the_ids(self) -> None:
        write_plan(table("a", pooling="none"), optimizer=SGD)
        ids = {"a.ids": Tensor("I64", [3, 2], [0, 1, 2, 3, 4, 5])}
        write_tensors("train", ids | {"a.grad": Tensor("F32", [3, 2, 2], rows().values[:12])})
        trained = saved("--weights", "weights", "--input", "train", ranks=2)["a.weight"]
        self.assertEqual(trained.values, [0] * 12 + [6, 60, 7, 70])
        write_tensors("bad", ids | {"a.grad": filled(1, 2, 3, 2)})
        self.assert_refused("has shape [2, 3, 2]; expected [6, 2]", "--input", "bad")

    def test_bad_batches(self) -> None:
        two_bags, three_bags = ({"a.grad": filled(1, bags, 2)} for bags in (2, 3))
        scaled = {"a.grad": filled(1, 2, 2, dtype="F8_E4M3"), "a.grad_scale": filled(2)}
        cases: dict[str, Tensors] = {
            '"a.ids" is missing; expected shape [ids]': {},
            "bags; allowed: up to 2147483646 per rank": {"a.ids": Tensor("I64", [2**31, 0], [])},
            "has shape []; expected [any, any]": {"a.ids": filled(1, dtype="I64")},
            'gives 2 bags, but "a.lengths" gives 1': BAGS | {"a.lengths": whole(3)},
            "a.lengths[0] is 1, but a.offsets give that bag 2": BAGS | {"a.lengths": whole(1, 2)},
            '"a.ids" is F32; allowed: any integer type': BAGS | {"a.ids": filled(1, 3)},
            '"a.ids" is BOOL': {"a.ids": whole(1, dtype="BOOL")},
            "is 4294967295; allowed": {"a.ids": whole(2**32 - 1, dtype="U32")},
            "holds 18446744073709551615 at [1]": {"a.ids": whole(0, 2**64 - 1, dtype="U64")},
            "has shape [3, 1]; expected [any]": BAGS | {"a.ids": filled(1, 3, 1, dtype="I64")},
            "expected [bags + 1]": IDS | {"a.offsets": whole()},
            "a.offsets[0] is 1; offsets must start at 0": IDS | {"a.offsets": whole(1, 3)},
            "a.offsets[2] is 1; offsets must not fall": IDS | {"a.offsets": whole(0, 2, 1, 3)},
            "a.offsets[1] is 9; offsets must not pass": IDS | {"a.offsets": whole(0, 9, 3)},
            "a.offsets[1] is 4; offsets must end at": IDS | {"a.offsets": whole(0, 4)},
            "stop short, as PyTorch's offsets": IDS | {"a.offsets": whole(0, 2)} | two_bags,
            "without include_last_offset": BAGS | three_bags,
            "a.lengths[1] is -1": IDS | {"a.lengths": whole(3, -1, 1)},
            "add up to 2, but a.ids has 3": IDS | {"a.lengths": whole(1, 1)},
            '"a.weights" has shape [2]; expected [3]': BAGS | {"a.weights": filled(1, 2)},
            '"a.grad" has shape [2, 3]; expected [2, 2]': BAGS | {"a.grad": filled(1, 2, 3)},
            "is I64; allowed: any float type": BAGS | {"a.grad": filled(1, 2, 2, dtype="I64")},
            '"a.grad" holds 1e+300 at [0, 0]': BAGS | {"a.grad": filled(1e300, 2, 2, dtype="F64")},
            'multiply "a.grad" by "a.grad_scale"': BAGS | scaled,
        }
        for says, tensors in cases.items():
            with self.subTest(says):
                write_tensors("bad", tensors)
                self.assert_refused(says, "--input", "train", "--input", "bad")

    def test_a_misnamed_tensor_is_refused(self) -> None:
        cases = {
            "weights": (BAGS, filled(2, 3), "a.per_sample_weights a.weight a_weights a.wieghts"),
            "lengths": (
                IDS | {"a.grad": filled(1, 2, 2)},
                whole(2, 1),
                "a.length a.Lengths a.lens",
            ),
            "offsets": (IDS, whole(0, 2, 3), "a.offset a/offsets a.ofsets a.indptr"),
            "grad": (BAGS, filled(1, 2, 2), "a.gradient a.grads a.grad_output a.gard"),
            "ids": ({}, whole(1), "a.indices a.values"),
        }
        for role, (batch, tensor, names) in cases.items():
            for name in names.split():
                write_tensors("bad", batch | {name: tensor})
                self.assert_refused(f'"{name}" looks meant as "a.{role}"', "--input", "bad")
        layers = [{"op": "relu"}]
        write_plan("a", optimizer=SGD, dense={"in_features": 1, "layers": layers})
        write_tensors(
            "bad", BAGS | {"dense.input": filled(1, 5, 1), "dense.gradient": filled(1, 5, 1)}
        )
        self.assert_refused('"dense.gradient" looks meant as "dense.grad"', "--input", "bad")

    def test_other_tensors_are_ignored(self) -> None:
        ids = Tensor("I64", [8, 2], [0, 1] * 8)
        others = {
            "a.timestamps": ids,
            "a.heights": filled(1, 8, 2),
            "a.weight": rows(),  # the table itself
            "a.sample_weights": filled(1, 8),
            "a.length": whole(*[2] * 8),
            "a.gradient": filled(1),
            "a.output": filled(1, 8, 2),
            "a_sample.weights": filled(1, 8, 2),  # another feature's
        }
        self.assertEqual(output_of({"a.ids": ids} | others)["a.output"].values, [1, 10] * 8)

    def test_features_must_agree_with_each_other_and_the_plan(self) -> None:
        write_plan("a")
        self.assert_refused("the plan has no optimizer", "--input", "train")
        write_plan("a", "b", optimizer=SGD)
        write_tensors("bad", read_tensors("train") | {"b.ids": whole(), "b.lengths": whole(0, 0)})
        self.assert_refused('"a.grad" but not "b.grad"', "--input", "bad")

    def test_more_empty_bags_than_fit_are_refused_from_the_header(self) -> None:
        write_tensors("bad", {"a.ids": Tensor("I64", [200_000_000, 0], [])})
        says = "needs over 800000000 bytes; allowed by memory_per_rank: 16777216"
        self.assert_refused(
            says, "--memory-per-rank", "16MiB", "--weights", "none", "--input", "bad"
        )

    def test_a_fault_on_the_last_rank_is_told_once_with_its_file_and_bag(self) -> None:
        write_tensors("bad", {"a.ids": Tensor("I64", [6, 1], [0, 0, 0, 0, 0, 99])})
        message = run("--input", "bad", ranks=3, status=1)
        self.assertEqual(message.count("shardplan-run: "), 1, message)
        self.assertRegex(message, r'shardplan-run: bad: .*"a".*bag 5\b')

    def test_a_save_after_no_training_gives_one_warning(self) -> None:
        message = run("--input", "batch", "--save", "saved", ranks=2)
        self.assertEqual(message.count("warning: saved was saved, but nothing was trained"), 1)
        for inputs in ([], ["--input", "batch", "train"]):
            self.assertNotIn("warning", run(*inputs, "--save", "saved"))


if __name__ == "__main__":
    commands.main()
