#!/usr/bin/env python3
"""shardplan-run: --save-changes, and loading them under other plans."""

from __future__ import annotations

import json
import random
from pathlib import Path
from typing import Any

import commands
from commands import Tensor, read_tensors, write_tensors
from running import SGD, RunTest, filled, run, table, whole, write_plan

ADAM = {"type": "rowwise_adam", "learning_rate": 0.1}
CUTS = [("row_wise", 3), ("column_wise", 2), ("data_parallel", 2), ("auto", 1)]
DENSE = {"in_features": 2, "layers": [{"name": "top", "op": "linear", "out_features": 2}]}


def plan_of(cut: str, optimizer: object = ADAM, **keys: Any) -> None:
    keys = {"num_embeddings": 40, "embedding_dim": 5, "sharding": cut} | keys
    tables = [table("a", **keys), table("b", ids="hashed", **keys)]
    write_plan(
        *tables,
        table("c", ids="dynamic", **keys | {"num_embeddings": 14}),
        optimizer=optimizer,
        dense=DENSE,
    )


def write_step(number: int) -> str:
    dice = random.Random(number)
    tensors = {"dense.input": filled(number, 9, 2), "dense.grad": filled(1, 9, 2)}
    for name in "abc":
        tensors[f"{name}.ids"] = whole(*dice.sample(range(40), 9))
        tensors[f"{name}.grad"] = Tensor("F32", [9, 5], [dice.randint(-4, 4) for _ in range(45)])
    write_tensors(f"step{number}", tensors)
    return f"step{number}"


def given(*paths: str) -> list[str]:
    return [word for path in paths for word in ("--weights", path)]


class Changes(RunTest):
    def assert_same(self, first: str, second: str) -> None:
        self.assertEqual(read_tensors(first), read_tensors(second))
        self.assertEqual(Path(first).read_bytes(), Path(second).read_bytes())

    def test_a_chain_gives_the_whole_checkpoint_under_any_plan(self) -> None:
        plan_of("row_wise")
        run("--input", write_step(0), "--save", "base")
        chain = ["base"]
        for number, (cut, ranks) in enumerate(CUTS, 1):
            plan_of(cut)
            steps = ["--input", write_step(number), "--input", write_step(number + 10)]
            run(*given(*chain), *steps, "--save-changes", cut, "--save", "whole", ranks=ranks)
            chain.append(cut)
            other, other_ranks = CUTS[number % len(CUTS)]
            plan_of(other)
            run(*given(*chain), "--save", "chained", ranks=other_ranks)
            self.assert_same("chained", "whole")

    def test_equal_changes_have_equal_bytes_and_only_the_changed_rows(self) -> None:
        plan_of("row_wise", SGD)
        run("--input", write_step(0), "--save", "base")
        for cut, ranks in CUTS:
            plan_of(cut, SGD)
            run(*given("base"), "--input", write_step(1), "--save-changes", cut, ranks=ranks)
            self.assert_same(cut, CUTS[0][0])
        changes, old = read_tensors(cut), set(read_tensors("base")["c.ids"].values)
        step = read_tensors("step1")
        self.assertEqual(changes["a.ids"].values, sorted(step["a.ids"].values))
        self.assertEqual(set(changes["c.ids"].values), set(step["c.ids"].values))
        self.assertEqual(
            len(changes["c.dropped"].values), len(old | set(step["c.ids"].values)) - 14
        )

    def test_a_quantized_copy_takes_the_changes_of_its_floats(self) -> None:
        plan_of("row_wise")
        run("--input", write_step(0), "--save", "base")
        run(*given("base"), "--input", write_step(1), "--save-changes", "first")
        run(
            *given("base", "first"),
            "--input",
            write_step(2),
            "--save-changes",
            "second",
            "--save",
            "whole",
        )
        plan_of("column_wise", dtype="int4", optimizer=None)
        run(*given("base", "first"), "--save", "copy", ranks=2)
        run(*given("copy", "second"), "--save", "late", ranks=3)
        run(*given("whole"), "--save", "direct")
        self.assertEqual(read_tensors("late"), read_tensors("direct"))
        self.assert_refused("first has already been applied", *given("copy", "first"))

    def test_any_loaded_file_is_a_base(self) -> None:
        """Here one without checksums or state, and one whose state the trainer left."""
        write_plan("a", optimizer=ADAM)
        run(*given("weights"), "--input", "train", "--save", "trained")
        for base, flags in (("weights", []), ("trained", ["--weights-only"])):
            run(
                *given(base),
                *flags,
                "--input",
                "train",
                "--save-changes",
                "changes",
                "--save",
                "whole",
                ranks=2,
            )
            run(*given(base, "changes"), "--save", "chained")
            self.assert_same("chained", "whole")

    def test_without_state_they_give_what_a_whole_checkpoint_would(self) -> None:
        plan_of("row_wise")
        run("--input", write_step(0), "--input", write_step(1), "--save", "base")
        run(
            *given("base"), "--input", write_step(2), "--save-changes", "changes", "--save", "whole"
        )
        run(*given("base", "changes"), "--weights-only", "--save", "chained", ranks=2)
        run(*given("whole"), "--weights-only", "--save", "direct")
        self.assert_same("chained", "direct")

    def test_a_base_is_what_its_trainer_made_of_the_file(self) -> None:
        def refused_on(base: str, says: str = "does not follow") -> None:
            self.assert_refused(says, *given(base, "changes"))

        def train(*arguments: str) -> None:
            run(*arguments, "--input", "train", "--save-changes", "changes", "--save", "whole")
            run(*arguments, *given("changes"), "--save", "chained")
            self.assert_same("chained", "whole")

        for scale in (1, 2):
            scaled = {
                "a.weight": filled(56, 8, 2, dtype="F8_E4M3"),
                "a.weight_scale": filled(scale, 1),
            }
            write_tensors(f"scaled{scale}", scaled)
        train(*given("scaled1"))
        refused_on("scaled2")

        run(*given("weights"), "--save", "base")
        edited = read_tensors("base") | {"a.weight": filled(1, 8, 2)}
        write_tensors("edited", edited, commands.read_metadata("base"))
        train(*given("edited"), "--no-verify")
        refused_on("base")

        for keys, says in (({"dtype": "bf16"}, "another dtype"), ({"ids": "hashed"}, "other rows")):
            write_plan(table("a", **keys), optimizer=SGD)
            train(*given("weights"))
            write_plan("a", optimizer=SGD)
            refused_on("weights", says)

    def test_a_16_bit_table_takes_the_changes_of_its_floats(self) -> None:
        run(*given("weights"), "--input", "train", "--save-changes", "changes", "--save", "whole")
        write_plan(table("a", dtype="fp16"))
        run(*given("weights", "changes"), "--save", "chained")
        run(*given("weights", "changes", "whole"), "--save", "direct")
        self.assert_same("chained", "direct")

    def test_refusals(self) -> None:
        run(*given("weights"), "--input", "train", "--save", "base")
        run(*given("base"), "--input", "train", "--save-changes", "first")
        run(*given("base", "first"), "--input", "train", "--save-changes", "second")
        self.assert_refused("second does not follow", *given("base", "second"), ranks=2)
        self.assert_refused("first does not follow", *given("weights", "first"))
        self.assert_refused("give it after the file that it follows", *given("first", "base"))
        self.assert_refused("lacks their base", *given("first"))
        self.assert_refused("--save-changes", *given("base", "first"), "--save-changes", "first")
        self.assert_refused("holds whole tensors", *given("base"), "--save-changes", "weights")
        self.assert_refused(
            "both name new", *given("base"), "--save-changes", "new", "--save", "new"
        )
        self.assertIn("needs --weights", run("--input", "train", "--save-changes", "new", status=2))
        listed = {"a.weight": "first", "x": "other"}
        write_tensors("other", {"x": whole(1)})
        Path("m.index.json").write_text(json.dumps({"weight_map": listed}), encoding="utf-8")
        self.assert_refused("give that after the index", *given("base", "m.index.json"))
        damaged = bytearray(Path("first").read_bytes())
        for place in (-1, -20, -40):
            damaged[place] ^= 1
            Path("damaged").write_bytes(damaged)
            damaged[place] ^= 1
            self.assert_refused("damaged: tensor", *given("base", "damaged"), ranks=2)
        write_plan("a", "b", optimizer=SGD)
        start = [*given("base"), "--warm-start", "--input", "train", "--save-changes", "new"]
        write_tensors(
            "train",
            {
                f"{t}.{k}": v
                for t in "ab"
                for k, v in (("ids", whole(1)), ("grad", filled(1, 1, 2)))
            },
        )
        self.assert_refused('table "b" has not been loaded whole', *start)


commands.main()
