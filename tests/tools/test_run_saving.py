#!/usr/bin/env python3
"""No result of shardplan-run destroys a file that is still needed."""

from __future__ import annotations

import json
import math
import os
from pathlib import Path

import commands
from commands import Tensor, read_metadata, read_tensors, write_tensors
from running import ADAGRAD, BAGS, SGD, RunTest, filled, rows, run, saved, table, write_plan


class SavingOver(RunTest):
    def test_a_model_keeps_its_other_tensors_and_its_keys(self) -> None:
        write_plan("a", optimizer=ADAGRAD)
        others = {
            "encoder.b.weight": rows("F64"),
            "long rows": Tensor("U8", [2, 70000], [i % 251 for i in range(140000)]),
            "unknown type": Tensor("F8_E8M0", [3], [1, 2, 3]),
            "empty": filled(0, 0, 4),
            "scalar\0": filled(5, dtype="I16"),
        }
        write_tensors("model", {"encoder.a.weight": rows()} | others, {"format": "pt"})
        for ranks in (3, 1):
            run("--weights", "model", "--input", "train", "--save", "./model", ranks=ranks)
        tensors, want = (
            read_tensors("model"),
            saved("--weights", "weights", "--input", "train", "train"),
        )
        self.assertEqual(tensors, others | {f"encoder.{name}": want[name] for name in want})
        self.assertEqual(read_metadata("model")["format"], "pt")
        write_plan("b")
        self.assertEqual(saved("--weights", "model"), {"b.weight": rows()})

    def test_a_tables_old_state_and_scale_go(self) -> None:
        write_plan(table("a", weight_key="vectors"), optimizer=SGD)
        model = {"vectors": filled(0x40, 8, 2, dtype="F8_E4M3"), "vectors_scale": filled(3)}
        write_tensors("model", model | {"vectors.optimizer.sum": rows()})
        run("--weights", "model", "--warm-start", "--save", "model")
        want = {"vectors": filled(6, 8, 2), "vectors.optimizer.step": filled(0, dtype="I64")}
        self.assertEqual(read_tensors("model"), want)
        write_plan("a")
        self.assertEqual(saved("--weights", "model"), {"a.weight": want["vectors"]})

    def test_a_table_that_the_plan_leaves_out_stays_as_it_was_saved(self) -> None:
        write_plan("a", "user.id", optimizer=ADAGRAD)
        run("--save", "both")
        before = Path("both").read_bytes()
        run("--weights", "both", "--save", "both")
        self.assertEqual(Path("both").read_bytes(), before)
        Path("both").write_bytes(before[:-1] + b"!")
        tensors, texts = read_tensors("both"), read_metadata("both")
        write_plan("a", optimizer=ADAGRAD)
        run("--weights", "both", "--save", "both", ranks=2)
        self.assertEqual((read_tensors("both"), read_metadata("both")), (tensors, texts))
        write_plan("id")
        self.assert_refused('"id.weight" is missing', "--weights", "both")

    def test_the_metadata_of_the_weights_carries_over(self) -> None:
        texts = {"day": "7", "\0\1\\u0000": "a\0b\1\\\0", "\1": "\u202e"}
        write_tensors("first", {}, {"day": "6", "first": "", "shardplan.optimizer.b": "sgd"})
        write_tensors("weights", {"a.weight": rows()}, texts)
        for result in ("new", "first"):
            run("--weights", "first", "weights", "--save", result, ranks=2)
            found = read_metadata(result)
            own = {key: text for key, text in found.items() if not key.startswith("shardplan.")}
            self.assertEqual(own, texts | {"first": ""})
            self.assertNotIn("shardplan.optimizer.b", found)


class Refusals(RunTest):
    def test_no_other_result_replaces_a_file_that_is_read(self) -> None:
        plan = json.loads(Path("plan.json").read_bytes())
        plan["topology"]["hardware"] = "machine.json"
        Path("plan.json").write_text(json.dumps(plan), encoding="utf-8")
        Path("machine.json").write_text('{"version": 1}', encoding="utf-8")
        Path("link").symlink_to("weights")
        Path("loose").symlink_to("new")
        os.link("train", "twin")
        for results, says in {
            "--output link": "--output link would replace the weights weights",
            "--output ./plan.json": "would replace the plan plan.json",
            "--save plan.json": "--save plan.json would replace the plan",
            "--save machine.json": "would replace the plan's hardware profile",
            "--output batch": "would replace the batch batch",
            "--save twin": "would replace the batch train",
            "--output loose --save ./new": "--output and --save both name",
        }.items():
            self.assert_refused(
                says, "--weights", "weights", "--input", "train", "batch", *results.split()
            )
        run("--input", "train", "--output", "/dev/null", "--save", "/dev/null", ranks=2)

    def test_forgotten_weights_replace_no_checkpoint_of_more_updates(self) -> None:
        run("--input", "train", "train", "--save", "latest")
        says = "checkpoint of 2 updates with new weights after 1; to resume add --weights latest"
        self.assert_refused(says, "--input", "train", "batch", "--save", "latest", ranks=2)
        run("--input", "train", "train", "--save", "latest")

    def test_what_is_not_finite_replaces_no_file(self) -> None:
        for keys, optimizer, gradient, tensor in [
            ({}, SGD, math.inf, "a.weight"),
            ({"dtype": "fp16", "sharding": "row_wise"}, SGD, 70000, "a.weight"),
            ({"dtype": "bf16"}, SGD, math.nan, "a.weight"),
            ({}, ADAGRAD, 1e30, "a.optimizer.sum"),
        ]:
            write_plan(table("a", **keys), optimizer=optimizer)
            batch = {
                "a.ids": Tensor("I64", [1], [6]),
                "a.grad": Tensor("F32", [1, 2], [0, gradient]),
            }
            write_tensors("ruin", batch)
            arguments = ["--weights", "weights", "--input", "ruin", "--save"]
            says = f'table "a" is not finite: row 6 of tensor "{tensor}"'
            self.assert_refused(says, *arguments, "weights", ranks=2)
            self.assertEqual(run(*arguments, "new", ranks=2).count(f"warning: new: {says}"), 1)
            value = read_tensors("new")[tensor].values[13]
            self.assertTrue(
                value & 0x7F80 == 0x7F80 if isinstance(value, int) else math.isinf(value)
            )
            Path("new").unlink()

    def test_a_bad_path_to_write_is_found_before_the_weights_are_read(self) -> None:
        for path, says in [
            ("gone/file", "gone/file: cannot write: its folder does not exist"),
            (".", "Is a directory"),
            ("/dev/stdout", "is a stream"),
        ]:
            with self.subTest(path):
                self.assert_refused(says, "--weights", "none", "--input", "batch", "--save", path)

    def test_a_save_that_must_fail_is_found_before_the_first_step(self) -> None:
        write_tensors("bad", BAGS | {"a.ids": Tensor("I64", [3], [0, 0, -1])})
        write_tensors("weights", {"a.weight": rows()}, {"notes": "x" * (3 << 20)})
        arguments = ["--input", "bad", "--save", "new"]
        self.assert_refused('"notes" has 3145728 bytes', "--weights", "weights", *arguments)
        write_plan(table("a", num_embeddings=1 << 18))
        limited = ["sh", "-c", 'ulimit -f 1024; exec "$@"', "sh", "shardplan-run", "plan.json"]
        message = commands.run(*limited, *arguments, status=1).stderr
        self.assertIn("new: cannot write: File too large; it needs 2.00 MiB", message)


if __name__ == "__main__":
    commands.main()
