#!/usr/bin/env python3
"""shardplan-bench: its reports, its flags and the bytes that it counts."""

import json
from pathlib import Path
from typing import Any

import commands
from commands import SOURCE_DIR, Tensor, mpirun, run, write_tensors
from running import filled, whole


def write_plan(world_size: int, tables: list[Any], **more: Any) -> None:
    plan = {"version": 1, "topology": {"world_size": world_size}, "batch_size": 64} | more
    Path("plan.json").write_text(json.dumps(plan | {"tables": tables}), encoding="utf-8")


def table(name: str, **more: Any) -> dict[str, Any]:
    return {"name": name, "num_embeddings": 500, "embedding_dim": 20} | more


def bench(ranks: int, plan: object, *flags: str) -> Any:
    return json.loads(mpirun(ranks, "shardplan-bench", plan, "--steps=2", "--json", *flags).stdout)


class Bench(commands.CommandTest):
    def test_every_kind_of_table_trains_with_no_wrong_output(self) -> None:
        tables = [
            table("a", pooling="mean", pooling_factor=2.5, padding_idx=-1, sharding="row_wise"),
            table("b", pooling="max", pooling_factor=30, dtype="bf16", sharding="row_wise"),
            table("c", pooling="none", pooling_factor=3, dtype="fp16", sharding="column_wise"),
            table("d", pooling_factor=0.5, max_norm=0.1, sharding="data_parallel"),
        ]
        write_plan(3, tables, optimizer={"type": "adam"})
        report = bench(3, "plan.json", "--train", "--ids=zipf:1.2")
        self.assertEqual((report["wrong"], report["checked"]), (0, 1024))
        self.assertEqual(report["lookups"], 3 * 64 * 36)
        self.assertGreater(report["step_ms"], report["forward_ms"])

    def test_raw_ids_all_have_rows_before_the_timing(self) -> None:
        shapes: list[dict[str, Any]] = [
            {"pooling": "mean", "pooling_factor": 2.5, "padding_idx": -1, "sharding": "row_wise"},
            {"pooling": "max", "pooling_factor": 9, "dtype": "bf16", "sharding": "column_wise"},
            {"pooling": "none", "id_profile": {"zipf": 1.3}, "sharding": "row_wise"},
            {"weighted": True, "feature_names": ["x", "y"], "sharding": "data_parallel"},
            {"id_profile": {"groups": [[7, 1, 1, 9], [0, 500, 500, 1]]}},
        ]
        tables = [
            table(f"{kind}{i}", ids=kind, **shape)
            for kind in ("hashed", "dynamic")
            for i, shape in enumerate(shapes)
        ]
        lasting = table("lasting", ids="dynamic", num_embeddings=10**6, expire_after=9)
        write_plan(2, [*tables, lasting, table("numbered")], optimizer={"type": "adagrad"})
        for flags in (["--train"], ["--ids=zipf:1.1", "--output-dtype=fp16"]):
            report = bench(2, "plan.json", "--max-rows=90000", *flags)
            self.assertEqual((report["wrong"], report["checked"]), (0, 1024))
            full = {"held": 500, "created": 0, "dropped": 0}
            self.assertEqual(report["rows"].pop("lasting")["created"], 0)
            self.assertEqual(report["rows"], {entry["name"]: full for entry in tables})

    def test_new_ids_push_out_old_ones(self) -> None:
        write_plan(2, [table("a", ids="dynamic", pooling_factor=2)], optimizer={"type": "sgd"})
        rows = bench(2, "plan.json", "--train", "--new-ids=1")["rows"]["a"]
        self.assertEqual(rows, {"held": 500, "created": 2 * 256, "dropped": 2 * 256})
        write_plan(1, [table("a", ids="dynamic", num_embeddings=10**5)], optimizer={"type": "sgd"})
        flags = ["--train", "--new-ids=0.25", "--steps=40"]
        text = run("shardplan-bench", "plan.json", *flags).stdout
        held, created, dropped, name = text.splitlines()[-1].split(maxsplit=3)
        self.assertEqual((held, dropped, name), ("100000", created, "a (dynamic)"))
        self.assertAlmostEqual(int(created) / (40 * 64), 0.25, delta=0.04)

    def test_a_dynamic_table_that_cannot_train_is_a_warning(self) -> None:
        write_plan(1, [table("a", ids="dynamic")])
        result = run("shardplan-bench", "plan.json", "--json")
        self.assertIn('dynamic table "a" has no optimizer', result.stderr)
        self.assertEqual(json.loads(result.stdout)["rows"]["a"]["held"], 0)

    def test_raw_ids_of_files_get_rows_and_keep_their_bands(self) -> None:
        keys = {"num_embeddings": 10**5, "feature_names": ["x"], "padding_idx": -7}
        kinds = ("hashed", "dynamic")
        tables = [table(kind, ids=kind, sharding="row_wise", **keys) for kind in kinds]
        write_plan(2, tables, optimizer={"type": "sgd"})
        write_tensors("first", {"x.ids": whole(-7, *(i << 40 for i in range(-5000, 5000)))})
        write_tensors("second", {"x.ids": whole(2**64 - 7, 2**64 - 1, 0, dtype="U64")})
        full, shrunk = (
            bench(2, "plan.json", *flags, "--input", "first", "second")
            for flags in ([], ["--train", "--max-rows=100"])
        )
        for report, held in [(full, 10_001), (shrunk, 100)]:
            self.assertEqual((report["wrong"], report["checked"]), (0, 1024))
            self.assertEqual(report["rows"]["dynamic"], {"held": held, "created": 0, "dropped": 0})
        self.assertEqual(full["forward_exchange_bytes"], shrunk["forward_exchange_bytes"])

    def test_repeated_ids_travel_once(self) -> None:
        def sent(**keys: object) -> int:
            entry = table("a", num_embeddings=10**5, sharding="row_wise", **keys)
            write_plan(4, [entry], batch_size=1024)
            return int(bench(4, "plan.json")["forward_exchange_bytes"])

        self.assertLess(sent(id_profile={"zipf": 1.2}), sent() / 2)

    def test_training_controls(self) -> None:
        tables = [
            table("a", pooling_factor=5, weighted=True, sharding="row_wise"),
            table("b", pooling="max", pooling_factor=3, optimizer="none", sharding="row_wise"),
            table("c", pooling="none", dtype="bf16", feature_names=["a"], sharding="column_wise"),
            table("d", pooling="mean", pooling_factor=2, sharding="data_parallel"),
        ]
        optimizer = {"type": "rowwise_adam", "weight_decay": 0.1, "stochastic_rounding": True}
        write_plan(2, tables, optimizer=optimizer)
        for flags in (
            ["--output-dtype=fp16"],
            ["--output-dtype=bf16", "--deferred"],
            ["--max-grad-norm=1"],
        ):
            report = bench(2, "plan.json", "--train", *flags)
            self.assertEqual((report["wrong"], report["checked"]), (0, 1024))
            self.assertEqual("deferred_update" in report["stages_ms"], "fp16" not in flags[0])

    def test_weights_travel_and_a_frozen_tables_gradient_does_not(self) -> None:
        def sent(**keys: object) -> list[int]:
            away = {"type": "table_wise", "rank": 0}
            tables = [
                table("a", pooling_factor=16, sharding=away, **keys),
                table("b", sharding=away),
            ]
            write_plan(2, tables, optimizer={"type": "sgd"})
            report = bench(2, "plan.json", "--train")
            return [report[f"{way}_exchange_bytes"] for way in ("forward", "backward")]

        forward, backward = sent()
        self.assertEqual(sent(weighted=True)[0] - forward, 64 * 16 * 4)
        self.assertEqual(sent(optimizer="none"), [forward, backward / 2])

    def test_files_take_turns_in_place_of_generated_batches(self) -> None:
        tables = [
            table("a", sharding="row_wise"),
            table("b", pooling="none", sharding="data_parallel"),
        ]
        dense = {"in_features": 2, "layers": [{"op": "relu"}]}
        write_plan(2, tables, optimizer={"type": "adagrad"}, dense=dense)
        small = {"a.ids": whole(*range(6)), "a.lengths": whole(5, 1), "b.ids": whole(7, 8)}
        large = {"a.ids": Tensor("I32", [100, 5], range(500)), "a.weights": filled(0.5, 100, 5)}
        write_tensors("small", small | {"a.grad": filled(1, 2, 20)})
        write_tensors(
            "large", large | {"b.ids": whole(*range(12)), "dense.input": filled(1, 999, 2)}
        )
        for flags in (["--train"], ["--max-rows=10"]):
            report = bench(2, "plan.json", *flags, "--input", "small", "large")
            self.assertEqual((report["wrong"], report["checked"]), (0, 1024))
            self.assertEqual((report["lookups"], report["batch_size"]), ((8 + 512) / 2, 50))
        many = mpirun(2, "shardplan-bench", "plan.json", "--json", "--input", *["small"] * 23)
        self.assertEqual(json.loads(many.stdout)["steps"], 23)
        write_tensors("empty", {"a.ids": whole(), "b.ids": whole()})
        self.assertEqual(bench(2, "plan.json", "--train", "--input", "empty")["lookups"], 0)
        write_tensors("bad", small | {"b.ids": whole(1, 2, 3, 500)})
        for path, says in [("bad", r'bad: feature "b".*ids\[3\].* 500'), ("absent", "absent")]:
            result = mpirun(2, "shardplan-bench", "plan.json", "--input", "small", path, status=1)
            self.assertRegex(result.stderr, says)

    def test_one_id_per_bag_moves_an_id_out_and_a_row_back(self) -> None:
        report = bench(8, SOURCE_DIR / "benchmarks/plans/one_hot_row_wise.json", "--max-rows=8000")
        least = report["lookups"] * 7 / 8 * (4 + 64 * 4)
        self.assertAlmostEqual(report["forward_exchange_bytes"] / least, 1, delta=0.02)
        self.assertNotIn("step_ms", report)

    def test_max_rows_shrinks_a_plan_that_would_not_fit(self) -> None:
        write_plan(1, [table("huge", num_embeddings=2**40)])
        report = bench(1, "plan.json", "--max-rows=1000", "--memory-per-rank=1MiB")
        self.assertTrue(1000 * 20 * 4 < report["memory_bytes"] < 2 * 1000 * 20 * 4)

    def test_max_rows_keeps_the_placement_and_the_traffic(self) -> None:
        skewed = table("a", num_embeddings=10**8, pooling_factor=4, id_profile={"zipf": 1.05})
        write_plan(2, [skewed], topology={"world_size": 2, "memory_per_rank": "4GiB"})
        run("shardplan", "resolve", "plan.json", "-o", "resolved.json")
        full = json.loads(
            run("shardplan", "explain", "plan.json", "--batch-size=64", "--json").stdout
        )
        auto, pinned = (
            bench(2, path, "--max-rows=9999") for path in ["plan.json", "resolved.json"]
        )
        self.assertEqual(auto["forward_exchange_bytes"], pinned["forward_exchange_bytes"])
        sent = auto["forward_exchange_bytes"] / full["tables"][0]["host_bytes"]
        self.assertAlmostEqual(sent, 1, delta=0.2)

    def test_ids_follow_the_flag_or_else_the_profile(self) -> None:
        def bags_per_sample(profile: object, *flags: str) -> float:
            """How many of the two bands a bag of two ids meets."""
            cut = {"type": "row_wise", "sizes": [1, 499]}
            entry = table("a", embedding_dim=256, pooling_factor=2, sharding=cut)
            write_plan(2, [entry | {"id_profile": profile}], batch_size=2048)
            return float(bench(2, "plan.json", *flags)["forward_exchange_bytes"] / 1024 / 2048)

        first = 1 / sum(k**-1.5 for k in range(1, 501))
        groups = {"groups": [[0, 1, 1, 30], [1, 499, 499, 70]]}  # too few for the distinct route
        cases: list[tuple[object, list[str], float]] = [
            (None, [], 1 / 500),
            (None, ["--ids=ranked:1.5"], first),
            (None, ["--ids=zipf:1.5"], 0),
            (groups, [], 0.3),
            (groups, ["--ids=uniform"], 1 / 500),
        ]
        for profile, flags, share in cases:
            with self.subTest(profile=profile, flags=flags):
                want = 1 + 2 * share * (1 - share)
                self.assertAlmostEqual(bags_per_sample(profile, *flags), want, delta=0.04)

    def test_the_prediction_is_that_of_explain(self) -> None:
        topology = {"world_size": 1, "hardware": "machine.json"}
        write_plan(
            1, [table("a", sharding="row_wise")], optimizer={"type": "sgd"}, topology=topology
        )
        result = run("shardplan-bench", "plan.json", "--json")
        self.assertIn("warning: no time is predicted", result.stderr)
        self.assertNotIn("predicted_ms", result.stdout)
        Path("machine.json").write_text('{"version": 1}')
        whole = json.loads(run("shardplan", "explain", "plan.json", "--json").stdout)[
            "predicted_ms"
        ]
        trained, looked_up = bench(1, "plan.json", "--train"), bench(1, "plan.json")
        self.assertAlmostEqual(trained["predicted_ms"], whole, 5)
        self.assertEqual(trained["predicted_forward_ms"], looked_up["predicted_ms"])
        self.assertLess(looked_up["predicted_ms"], whole)

    def test_calibration_prints_a_profile_that_plans_can_name(self) -> None:
        small = ["--steps=1", "--max-rows=100", "--batch-size=8"]
        Path("machine.json").write_text(mpirun(2, "shardplan-bench", "--calibrate", *small).stdout)
        write_plan(2, [table("a")], topology={"world_size": 2, "hardware": "machine.json"})
        self.assertIn("machine.json", run("shardplan", "explain", "plan.json").stdout)
        run("shardplan-bench", "plan.json", "--calibrate", status=2)
        self.assertEqual(json.loads(Path("machine.json").read_text())["base"], "cpu")

    def test_calibration_heeds_the_overriding_flags(self) -> None:
        for flag, says in [("--memory-per-rank=1MiB", "--max-rows"), ("--world-size=8", "8")]:
            self.assertIn(says, run("shardplan-bench", "--calibrate", flag, status=1).stderr)

    def test_dense_layers_are_timed_too(self) -> None:
        layer = {"name": "up", "op": "linear", "out_features": 6, "sharding": "column_wise"}
        dense = {"mesh": [1, 2], "in_features": 5, "layers": [layer]}
        write_plan(2, [table("a")], dense=dense, optimizer={"type": "sgd"})
        stages = bench(2, "plan.json", "--train")["stages_ms"]
        self.assertGreater(min(stages["dense_forward"], stages["dense_backward"]), 0)

    def test_the_table_names_the_stages_and_the_kernels(self) -> None:
        write_plan(1, [table("a")])
        text = run("shardplan-bench", "plan.json", env={"SHARDPLAN_KERNELS": "portable"}).stdout
        for words in ("portable", "pool", "million/s", "GB/s", "bare gather", "slowest rank"):
            self.assertIn(words, text)

    def test_a_step_has_a_floor_above_that_of_its_forward(self) -> None:
        write_plan(2, [table("a", sharding="row_wise")], optimizer={"type": "rowwise_adam"})
        self.assertNotIn("step_floor_ms", bench(2, "plan.json"))
        result = bench(2, "plan.json", "--train")
        self.assertGreater(result["step_floor_ms"], result["gather_ms"])

    def test_ranks_with_different_arguments(self) -> None:
        write_plan(2, [table("a")], optimizer={"type": "sgd"})
        start = ["shardplan-bench", "plan.json"]
        for flag, says in [
            ("--steps=3", "--steps differs: 20 on rank 0 and 3 on rank 1"),
            ("--seed=3", "--seed differs: 0 on rank 0 and 3 on rank 1"),
            ("--ids=zipf:1.5", "differs: 0 on rank 0 and 1.5 on rank 1"),
            ("--ids=other", "rank 0 has a valid --ids and rank 1 has not"),
            ("--ids=uniform", "rank 1 has --ids uniform and rank 0 has not"),
            ("--new-ids=0.5", "differs: 0 on rank 0 and 0.5 on rank 1"),
            ("--train", "rank 1 has --train and rank 0 has not"),
            ("--output-dtype=fp16", "rank 1 has --output-dtype fp16 and rank 0 has not"),
            ("--input=batch", "--input files differs: 0 on rank 0 and 1 on rank 1"),
            ("--calibrate", "rank 1 has --calibrate and rank 0 has not"),
        ]:
            self.assertIn(says, mpirun(1, *start, ":", "-n", 1, *start, flag, status=1).stderr)

    def test_refusals_name_their_cause(self) -> None:
        write_plan(1, [table("a")])
        for flags, env, status, words in [
            (["--ids=zipf:x"], {}, 2, "zipf:S"),
            (["--new-ids=2"], {}, 2, '--new-ids is "2"; allowed: a number from 0 to 1'),
            (["--new-ids=0.5"], {}, 1, '"hashed" or "dynamic", and the plan has none'),
            (["--new-ids=0.5", "--input=batch"], {}, 2, "neither --input nor --calibrate"),
            (["--steps=0"], {}, 2, "--steps"),
            (["--ids=uniform", "--input=batch"], {}, 2, "either --ids or --input"),
            (["--max-grad-norm=1"], {}, 2, "need --train"),
            (["--train"], {}, 1, "optimizer"),
            (["--world-size=2"], {}, 1, "mpirun -n 2"),
            ([], {"SHARDPLAN_KERNELS": "mmx"}, 1, "mmx"),
        ]:
            with self.subTest(flags=flags, env=env):
                result = run("shardplan-bench", "plan.json", *flags, status=status, env=env)
                self.assertIn(words, result.stderr)


commands.main()
