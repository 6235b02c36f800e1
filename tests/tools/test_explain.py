#!/usr/bin/env python3
"""shardplan explain and diff, and hardware profiles."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import commands
from commands import run

AWKWARD_NAMES = ["<script>&amp;\"'", "a\\b %s %n", "]]> -->", "\u202eevil\uffff", "表" * 300]


def table(name: str, rows: int = 1000000, sharding: object = "auto") -> dict[str, Any]:
    return {"name": name, "num_embeddings": rows, "embedding_dim": 64, "sharding": sharding}


def write_plan(tables: list[dict[str, Any]], path: str = "plan.json", **topology: object) -> str:
    plan = {"version": 1, "topology": {"world_size": 4, **topology}, "tables": tables}
    Path(path).write_text(json.dumps({**plan, "optimizer": {"type": "sgd"}}))
    return path


def explain(path: str, *flags: object) -> Any:
    return json.loads(run("shardplan", "explain", path, "--json", *flags).stdout)


class Explain(commands.CommandTest):
    def test_resolving_repeats_and_changes_no_figure(self) -> None:
        path = write_plan([table(f"t{i}", 10**i) for i in range(7)], local_size=2)
        resolved = run("shardplan", "resolve", path).stdout
        self.assertEqual(run("shardplan", "resolve", path).stdout, resolved)
        Path("resolved.json").write_text(resolved)
        auto, pinned = explain(path), explain("resolved.json")
        for key in ["predicted_ms", "lower_bound_ms", "ranks", "stages"]:
            self.assertEqual(auto[key], pinned[key])
        self.assertTrue(all(entry["reason"] for entry in auto["tables"]))

    def test_names_are_safe_in_every_format(self) -> None:
        path = write_plan([table(name) for name in AWKWARD_NAMES])
        report = explain(path, "--svg", "plan.svg")
        self.assertEqual([entry["name"] for entry in report["tables"]], AWKWARD_NAMES)
        titles = {node.text for node in ElementTree.parse("plan.svg").findall(".//{*}title")}
        self.assertLessEqual(set(AWKWARD_NAMES[:3]), titles)
        text = run("shardplan", "explain", path).stdout
        self.assertNotIn("\u202e", text)
        self.assertLess(max(map(len, text.splitlines())), 200)

    def test_warnings(self) -> None:
        whole = {"type": "table_wise", "rank": 0}
        cases = [
            ("past its memory_per_rank", table("a", 10**8, whole)),
            ("past its memory_per_rank", table("a", 10**8)),
            ("rank 1 and 2 more are idle", table("a", 10, whole)),
            ('"a" is large to be replicated', table("a", 10**7, "data_parallel")),
            ("empty shards: 2 of 4", table("a", 2, "row_wise")),
        ]
        for words, entry in cases:
            with self.subTest(words):
                report = explain(write_plan([entry], memory_per_rank="1GiB"))
                self.assertIn(words, "\n".join(report["warnings"]))

    def test_a_plan_that_cannot_fit_is_shown_as_close_as_it_comes(self) -> None:
        path = write_plan([table("a", 35 * 10**6)], world_size=8, memory_per_rank="1GiB")
        report = explain(path)
        refusal = run("shardplan", "resolve", path, status=1).stderr
        self.assertIn(report["warnings"][0], refusal)
        self.assertIn("more ranks (at least 9)", refusal)
        self.assertLess(max(rank["memory_bytes"] for rank in report["ranks"]), 1.1 * 2**30)
        roomier = explain(path, "--world-size", 9)
        self.assertIn("cut to fit", roomier["tables"][0]["reason"])
        hosts = run("shardplan", "resolve", path, "--local-size", 4, status=1).stderr
        self.assertIn("more ranks (at least 12)", hosts)

    def test_auto_keeps_within_the_card(self) -> None:
        pinned = table("pinned", 4 * 10**8, {"type": "table_wise", "rank": 0})
        tables = [table(f"t{i}", 10**8) for i in range(9)]
        for entries, ranks_past in [(tables, 0), ([pinned, *tables[:6]], 1), (tables * 2, 4)]:
            named = [entry | {"name": f"t{i}"} for i, entry in enumerate(entries)]
            plan = json.loads(Path(write_plan(named, hardware="h100")).read_text())
            Path("plan.json").write_text(json.dumps(plan | {"optimizer": None}))
            held = [rank["memory_bytes"] / 2**30 for rank in explain("plan.json")["ranks"]]
            self.assertEqual(sum(gib > 79 for gib in held), ranks_past, held)
            self.assertLess(max(held), 120)
            for command in ["validate", "resolve"]:
                warnings = run("shardplan", command, "plan.json").stderr
                self.assertEqual(warnings.count('"h100" holds 79.0'), ranks_past, warnings)
            self.assertEqual("card's memory" in str(explain("plan.json")), ranks_past > 0)
        roomy = run("shardplan", "validate", "plan.json", "--memory-per-rank", "141GiB")
        self.assertEqual(roomy.stderr, "")

    def test_a_profile_gives_its_cards_memory(self) -> None:
        path = write_plan([table("a", 10**7, "data_parallel")], hardware="card.json")
        self.assertIn("memory is not checked", run("shardplan", "validate", path).stderr)
        for memory, words in [("2GiB", "holds 2.00 GiB"), (2**30, "holds 1"), ("2G", "no byte")]:
            Path("card.json").write_text(json.dumps({"version": 1, "memory_bytes": memory}))
            self.assertIn(words, run("shardplan", "validate", path).stderr)

    def test_many_gpus_without_hosts_are_a_warning(self) -> None:
        path = write_plan([table("a")], world_size=16, device="cuda")
        for flag in ["--batch-size=8", "--local-size=16", "--world-size=8", "--device=cpu"]:
            self.assertEqual("local_size" in str(explain(path, flag)), "batch" in flag, flag)

    def test_the_drawing_names_the_slowest_tables(self) -> None:
        whole = {"type": "table_wise", "rank": 1}
        tables = [table(f"t{i}", 1000, whole) | {"pooling_factor": i + 1} for i in range(8)]
        path = write_plan([*tables, table("large", 10**9, "row_wise")])
        drawing = ElementTree.fromstring(run("shardplan", "explain", path, "--svg", "-").stdout)
        labels = [node.text or "" for node in drawing.findall("{*}text")]
        self.assertEqual(
            [text for text in labels if len(text) == 2], ["t7", "t6", "t5", "t4", "t3"]
        )

    def test_many_ids_are_not_blamed_on_a_small_copy(self) -> None:
        path = write_plan([table("a", 100, "data_parallel") | {"pooling_factor": 10**7}])
        warnings = "\n".join(explain(path)["warnings"])
        self.assertIn("a rank would bring 5120000000 ids", warnings)
        self.assertNotIn("replicated", warnings)

    def test_the_distinct_route_is_named_where_ids_repeat(self) -> None:
        skewed = {"id_profile": {"zipf": 1.3}}
        rare = {"feature_names": ["often", "seldom"], "pooling_factor": [1, 0.002]}
        cut = [table(name, sharding="row_wise") for name in "abc"]
        copied = table("d", sharding="data_parallel")
        path = write_plan([cut[0], cut[1] | skewed, cut[2] | skewed | rare, copied | skewed])
        self.assertEqual([t["distinct_features"] for t in explain(path)["tables"]], [0, 1, 1, 0])
        notes = [
            line.partition("; ")[2]
            for line in run("shardplan", "explain", path).stdout.splitlines()
        ]
        self.assertEqual(
            notes[-4:], ["", "distinct route", "distinct route for 1 of 2 features", ""]
        )

    def test_one_rank_exchanges_nothing(self) -> None:
        twice = table("a", 100, {"type": "column_wise", "ranks": [0, 0]}) | {"max_norm": 1}
        self.assertEqual(explain(write_plan([twice], world_size=1))["ranks"][0]["host_bytes"], 0)

    def test_slack_in_one_stage_does_not_loosen_the_bound(self) -> None:
        heavy = [table(f"long{i}", 4 * 10**6) | {"pooling_factor": 30} for i in range(4)]
        light = [table(f"short{i}", 4 * 10**6) for i in range(32)]
        path = write_plan(heavy + light, world_size=32, local_size=8, hardware="h100")
        report = explain(path, "--batch-size", 8192)
        self.assertTrue(
            1 < report["predicted_ms"] / report["lower_bound_ms"] < 1.25, report["stages"]
        )

    def test_a_profile_lies_beside_its_plan(self) -> None:
        Path("plans").mkdir()
        Path("plans/slow.json").write_text('{"version": 1, "base": "h100", "host_gb_per_s": 0.1}')
        times = [
            explain(write_plan([table("a")], "plans/plan.json", hardware=name))["predicted_ms"]
            for name in ["h100", "a100", "slow.json"]
        ]
        self.assertEqual(times, sorted(set(times)))

    def test_a_plan_saved_elsewhere_keeps_its_profile(self) -> None:
        Path("plans").mkdir()
        Path("plans/slow.json").write_text('{"version": 1, "copy_gb_per_s": 0.1}')
        path = write_plan([table("a")], "plans/plan.json", hardware="slow.json")
        for saved, name in [
            ("plans/../plans/resolved.json", "slow.json"),
            ("resolved.json", str(Path("plans/slow.json").resolve())),
        ]:
            run("shardplan", "resolve", path, "-o", saved)
            self.assertEqual(explain(saved)["hardware"], name)
            self.assertEqual(explain(saved)["predicted_ms"], explain(path)["predicted_ms"])

    def test_profiles_are_read_as_plans_are(self) -> None:
        want = explain(write_plan([table("a")], hardware="h100"))
        self.assertIn(
            "the hardware profile is for cuda, but topology.device is cpu", want["warnings"]
        )
        text = '{"$schema": "x", "version": 1, "base": "h100", "bag_ns": null}'
        for encoding in ["utf-8-sig", "utf-16"]:
            Path("p.json").write_text(text, encoding=encoding)
            report = explain(write_plan([table("a")], hardware="p.json"))
            self.assertEqual(report | {"hardware": "h100"}, want)

    def test_bad_profiles_are_refused(self) -> None:
        cases = [
            ("h10", "", "allowed: cpu, a100, h100"),
            ("absent.json", "", "absent.json"),
            ("p.json", "{", "line 1"),
            ("p.json", "{}", '"version": 1'),
            ("p.json", '{"version": 2}', "version is 2, but"),
            ("p.json", '{"version": 1, "speed": 1}', 'unknown key "speed"'),
            ("p.json", '{"version": 1, "copy_gb_per_s": 0}', "copy_gb_per_s is 0; allowed"),
        ]
        for name, text, words in cases:
            with self.subTest(words):
                Path("p.json").write_text(text)
                path = write_plan([table("a")], hardware=name)
                self.assertIn(words, run("shardplan", "explain", path, status=1).stderr)

    def test_the_drawing_may_go_to_standard_output(self) -> None:
        path = write_plan([table("a")])
        drawing = ElementTree.fromstring(run("shardplan", "explain", path, "--svg", "-").stdout)
        self.assertTrue(drawing.tag.endswith("svg"))
        self.assertFalse(Path("-").exists())
        run("shardplan", "explain", path, "--svg", "-", "--json", status=2)

    def test_dense_layers_alone_train(self) -> None:
        plan = json.loads(Path(write_plan([])).read_text())
        plan["dense"] = {"in_features": 8, "layers": [{"name": "n", "op": "layer_norm"}]}
        Path("plan.json").write_text(json.dumps(plan))
        self.assertTrue(explain("plan.json")["training"])

    def test_dense_layers_add_their_time(self) -> None:
        Path("slow.json").write_text('{"version": 1, "gemm_gflop_per_s": 0.01}')
        plan = json.loads(Path(write_plan([table("a")], hardware="slow.json")).read_text())
        without = explain("plan.json")
        for mesh, sharding in [([4, 1], None), ([2, 2], "column_wise"), ([1, 4], "row_wise")]:
            layer = {"name": "top", "op": "linear", "out_features": 400, "sharding": sharding}
            plan["dense"] = {"mesh": mesh, "in_features": 200, "layers": [layer]}
            Path("plan.json").write_text(json.dumps(plan))
            report = explain("plan.json")
            ms = sum(each["predicted_ms"] for each in report["stages"] if "dense" in each["name"])
            three_products = 3 * 2 * 512 * 200 * 400 / 1e7 * 1e3
            self.assertAlmostEqual(ms / three_products, 1, 3)
            self.assertAlmostEqual(report["predicted_ms"], without["predicted_ms"] + ms, 4)
            self.assertGreater(report["lower_bound_ms"], ms)

    def test_a_shortage_gets_only_advice_that_helps(self) -> None:
        for rows, batch_size, helpful in [
            (1000, 10**6, {"batch_size"}),
            (10**6, 8, {"more ranks", "dtype"}),
        ]:
            path = write_plan([table("a", rows)], memory_per_rank="1MiB")
            message = run("shardplan", "resolve", path, "--batch-size", batch_size, status=1).stderr
            advised = {words for words in ("batch_size", "more ranks", "dtype") if words in message}
            self.assertEqual(advised, helpful, message)

    def test_a_shortage_names_its_cause(self) -> None:
        on_rank_0 = {"type": "table_wise", "rank": 0}
        whole, copies = (
            {"type": "auto", "allow": [only]} for only in ["table_wise", "data_parallel"]
        )
        small = table("small", 10, whole)
        cases: list[tuple[list[dict[str, Any]], str, list[str]]] = [
            (
                [table("a", 2 * 10**6, copies)],
                'data_parallel, first for "a"',
                ["batch", "more ranks"],
            ),
            (
                [table("a", 2 * 10**6, "data_parallel"), small],
                'data_parallel, first for "a"',
                ["batch", "more ranks"],
            ),
            (
                [table("a", 45 * 10**5, on_rank_0), table("b", 6 * 10**6), small],
                'its largest tables: "a" (1.07 GiB). What would help: a larger memory_per_rank; '
                "moving pinned shards off rank 0",
                ["allow", "more ranks"],
            ),
            ([table("a", 2 * 10**7, whole)], 'row_wise in every "allow"', ["more ranks"]),
            ([table("a", 2 * 10**7, on_rank_0), small], "the pinned shards", ["more ranks"]),
            ([table(name, 4 * 10**6, whole) for name in "abcde"], "more ranks", ["pinned"]),
        ]
        for tables, helpful, useless in cases:
            with self.subTest(helpful):
                path = write_plan(tables, memory_per_rank="1GiB")
                message = run("shardplan", "resolve", path, status=1).stderr
                self.assertIn(helpful, message)
                self.assertEqual([words for words in useless if words in message], [], message)

    def test_dense_layers_answer_for_their_memory(self) -> None:
        plan = json.loads(Path(write_plan([table("a", 10)], memory_per_rank="1GiB")).read_text())
        layer = {"name": "wide", "op": "linear", "out_features": 20000}
        plan["dense"] = {"in_features": 20000, "layers": [layer]}
        Path("plan.json").write_text(json.dumps(plan))
        message = run("shardplan", "resolve", "plan.json", "--batch-size", 32, status=1).stderr
        self.assertIn("the dense layers take", message)
        self.assertIn("dense.mesh", message)
        self.assertNotIn("batch_size", message)
        drawing = ElementTree.fromstring(
            run("shardplan", "explain", "plan.json", "--svg", "-").stdout
        )
        wide = {
            box.findtext("{*}title")
            for box in drawing.findall("{*}rect[@x]")
            if int(box.attrib["width"]) > 20
        }
        self.assertIn("dense layers", wide)
        self.assertNotIn("small shards", wide)

    def test_diff_moves_only_weights_to_another_optimizer(self) -> None:
        first, second = ({"type": "table_wise", "rank": rank} for rank in range(2))
        adam = {"optimizer": {"type": "adam"}}
        old = write_plan([table("a", 10, first), table("b", 10, first)], "old.json")
        new = write_plan([table("a", 10, first) | adam, table("b", 10, second) | adam])
        changes = json.loads(run("shardplan", "diff", old, new, "--json").stdout)["tables"]
        self.assertEqual(
            [(entry["change"], entry["moved_bytes"], entry["new_optimizer"]) for entry in changes],
            [("optimizer", 0, True), ("moved", 10 * 64 * 4, True)],
        )
        self.assertIn("on rank 1; optimizer sgd -> adam", run("shardplan", "diff", old, new).stdout)

    def test_diff_warns_of_what_its_figures_hide(self) -> None:
        old = write_plan([table("a")], "old.json", memory_per_rank="1GiB")
        plan = json.loads(Path(write_plan([table("a")], memory_per_rank="50MiB")).read_text())
        plan["dense"] = {"in_features": 8, "layers": [{"name": "n", "op": "layer_norm"}]}
        Path("new.json").write_text(json.dumps(plan))
        for new, words in [(old, []), ("new.json", ["the new plan is past", "dense layers"])]:
            warnings = json.loads(run("shardplan", "diff", old, new, "--json").stdout)["warnings"]
            for part, warning in zip(words, warnings, strict=True):
                self.assertIn(part, warning)
                self.assertIn(warning, run("shardplan", "diff", old, new).stdout)

    def test_diff_turns_rows_into_columns_on_many_ranks(self) -> None:
        ranks = 65536
        paths = [
            write_plan(
                [table("a", ranks, cut) | {"embedding_dim": ranks}], f"{cut}.json", world_size=ranks
            )
            for cut in ["row_wise", "column_wise"]
        ]
        diff = json.loads(run("shardplan", "diff", *paths, "--json").stdout)
        self.assertEqual(diff["moved_bytes"], ranks * (ranks - 1) * 4)

    def test_diff_names_each_change(self) -> None:
        first, second = ({"type": "table_wise", "rank": rank} for rank in range(2))
        kept = table("kept", 10, first)
        old = [kept, table("moved", 10, first), table("grown", 10), table("gone"), table("raw")]
        new = [table("moved", 10, second), kept, table("grown", 20), table("new")]
        new.append(table("raw") | {"ids": "hashed"})
        paths = write_plan(old, "old.json"), write_plan(new, "new.json")
        diff = json.loads(run("shardplan", "diff", *paths, "--json").stdout)
        self.assertEqual(
            {entry["name"]: entry["change"] for entry in diff["tables"]},
            {
                "moved": "moved",
                "grown": "reshaped",
                "new": "added",
                "gone": "removed",
                "raw": "reshaped",
            },
        )
        self.assertEqual(diff["moved_bytes"], 10 * 64 * 4)
        self.assertEqual(diff["after_ms"], explain("new.json")["predicted_ms"])
        text = run("shardplan", "diff", *paths).stdout
        self.assertIn("table_wise on rank 0 -> table_wise on rank 1", text)
        run("shardplan", "diff", "old.json", status=2)


if __name__ == "__main__":
    commands.main()
