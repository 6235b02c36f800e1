#!/usr/bin/env python3
"""Plan files as people type and mistype them, through `shardplan validate` and `resolve`."""

from __future__ import annotations

import codecs
import json
import os
import subprocess
from pathlib import Path

import commands
from commands import SOURCE_DIR, run

FIXTURE = (SOURCE_DIR / "tests/planner/version1.json").read_text(encoding="utf-8")

# Text of the fixture, and what may stand for it.
SPELLINGS = [
    ("\n", "\r\n"),
    ('"num_embeddings": 100', '"num_embeddings": 1e2'),
    ('"sizes": [70, 0, 30]', '"sizes": [70.0, -0.0, 0.3E+2]'),
    ('"version": 1', '"version": 1.0'),
    ('"table_row_wise"', '"Table-Row_WISE"'),
    ('"bf16"', '"BFloat16"'),
    ('"cuda"', '"CUDA"'),
    ('"layer_norm"', '"Layer-Norm"'),
    ('{"type": "data_parallel"}', '"data-parallel"'),
    ('{"type": "column_wise"}', '{"ranks": null, "rank": null, "type": "column_wise"}'),
    ('"name": "copied"', '"optimizer": null, "dtype": null, "name": "c\\u006fpied"'),
]

# Text of the fixture, its replacement, and the one fault that follows.
FAULTS = [
    ('"version": 1', '"version": 2, "novelty": 0', "version is 2, but shardplan"),
    ('"version": 1,', "", "version is missing; allowed: only 1"),
    ('"world_size": 4', '"world_size": 65537', "world_size is 65537; allowed: a whole number from"),
    ('"local_size": 2', '"local_size": 3', "local_size is 3; allowed: a divisor of world_size"),
    ('"local_size"', '"localSize": 2, "local_size"', 'the nearest known one is "local_size"'),
    ('"local_size"', '"local_world_size": 2, "local_size"', 'known one is "local_size"'),
    ('"local_size"', '"hbm_cap": 2, "local_size"', 'known one is "memory_per_rank"'),
    ('"max_norm"', '"weight_init_max"', 'known one is "init"'),
    ('"cuda"', '"tpu"', 'topology.device is "tpu"; allowed: cpu, cuda'),
    ('"1.5 GB"', '"80G"', 'topology.memory_per_rank[1] is "80G"'),
    ("900000000, ", "", "one for each of the 4 ranks"),
    ("900000000", "900", "rank 2 needs"),
    ('"batch_size": 16', '"batch_size": "16"', "without quotes"),
    ('"batch_size": 16', '"batch_size": 1.5', "batch_size is 1.5; allowed: a whole number"),
    ('"beta1": 0.8', '"beta1": 1', "optimizer.beta1 is 1; allowed: a number, 0 or more and below"),
    ('"learning_rate": 0}', '"eps": 1}', "tables[1].optimizer.eps is not a key of sgd"),
    ('"learning_rate": 0}', '"lr": 1}', 'the nearest known one is "learning_rate"'),
    ('"max_norm"', '"max_nrom"', 'table "whole": tables[1].max_nrom is an unknown key'),
    ('"max_norm": 1.5', '"max_norm": 1e39', "max_norm is 1e+39; allowed: a number above 0, that"),
    ('"embedding_dim": 3', '"embedding_dim": 3, "dim": 3', 'known one is "embedding_dim"'),
    ('"embedding_dim": 3', '"embedding_dim": 1048577', "from 1 to 1048576"),
    ('"num_embeddings": 5', '"num_embeddings": 281474976710657', "from 1 to 281474976710656"),
    ('"num_embeddings": 5', '"num_embeddings": 9223372036854775808', "is 9223372036854775808;"),
    ('5, "embedding_dim": 3', '1e14, "embedding_dim": 1e6', "tables[0] is too large"),
    ('"copied"', '""', 'tables[0].name is ""'),
    ('"copied"', '"a\\u0000b"', 'tables[0].name is "a\\u0000b"'),
    ('"copied"', '"\\u001b[2J\\u009b"', 'tables[0].name is "\\u001b[2J\\u009b"'),
    ('"name": "columns"', '"name": "rows"', "allowed: a unique name, and tables[2] already has"),
    ('"name": "norm"', '"name": "rows"', 'layer "rows": dense.layers[2].name is "rows"'),
    ('"bought"', '"clicked"', 'feature_names[1] is "clicked"; allowed: a feature name that is'),
    ('"clicked", "bought"', '"rows", "rows@whole"', 'for "rows@whole", which must be unique'),
    ('"clicked", "bought"', '"rows@rows", "rows"', 'tables[2].name is "rows"; allowed: another'),
    ('"max_norm"', '"weighted": true, "max_norm"', "only with pooling sum, not max"),
    ('"copied"', '"a", "id_profile": {"zipf": 21}', "zipf is 21; allowed: a number from 0 to 20"),
    ('"copied"', '"a", "id_profile": {"zipff": 1}', 'the nearest known one is "zipf"'),
    ('"copied"', '"a", "id_profile": {}', "id_profile has neither zipf nor groups"),
    ('"copied"', '"a", "id_profile": {"groups": [[0, 1]]}', "[first row, rows, ids, draws]"),
    ('"copied"', '"a", "id_profile": {"groups": [[0, 1, 1, 0]]}', "groups[0][3] is 0; allowed"),
    ('"copied"', '"a", "id_profile": {"groups": [[3, 3, 1, 1], [9, 1, 1, 1]]}', "which is 5; pro"),
    ('"copied"', '"a", "optimizer": "sgd"', 'an object, such as {"type": "sgd"}, or "none"'),
    ('"beta1": 0.8', '"initial_accumulator_value": 1', "is not a key of adam"),
    ('"beta1": 0.8', '"weight_decay": -1', "weight_decay is -1; allowed: a number, 0 or more"),
    ('"beta1": 0.8', '"stochastic_rounding": 1', "is 1; allowed: true or false"),
    ('"batch_size": 16', '"accumulate": -1', "accumulate is -1; allowed: a whole number from 0"),
    ("[20, 0.5]", "[20]", "one for each of the table's 2 features"),
    ('"padding_idx": -2', '"padding_idx": -10', "is -10; allowed: a whole number from -9 to 8"),
    ('"copied"', '"a", "ids": "raw"', 'ids is "raw"; allowed: rows, hashed, dynamic'),
    ('"copied"', '"a", "ids": "raw", "expire_after": 2, "padding_idx": 99', 'ids is "raw"'),
    ('"copied"', '"a", "expire_after": 2', 'is 2; allowed: only with "ids": "dynamic", not "rows"'),
    ('"copied"', '"a", "ids": "hashed", "expire_after": 2', '"dynamic", not "hashed"'),
    (
        '"copied"',
        '"a", "ids": "dynamic", "expire_after": 0',
        "is 0; allowed: a whole number from 1",
    ),
    ('"copied"', '"a", "ids": "hashed", "padding_idx": 1e19', "from -9223372036854775808 to"),
    ('"max": 0.5', '"max": -1', "init.max is -1; allowed: a number no less than min"),
    ('"max": 0.5', '"max": 3.4e38', "init.max is 3.4e+38; allowed: a number within 3.389e38"),
    ('"copied"', '"a", "dtype": "fp16", "init": {"min": 0, "max": 1e6}', "to 65504, for fp16"),
    ('"copied"', '"a", "init": {"min": -3e38, "max": 3e38}', "above min, which is -3e+38"),
    ('"copied"', '"dense"', 'tables[0].name is "dense"; allowed: another feature name'),
    ('"bought"', '"dense"', 'feature_names[1] is "dense"; allowed: another feature name'),
    ('"copied"', '"up.weight"', "state of its weight and of tables[0] the same name"),
    ('"copied"', '"norm.bias"', "state of its bias and of tables[0] the same name"),
    ('"rank": 3', '"rank": 4294967297', "tables[1].sharding.rank is 4294967297; allowed:"),
    ('"rank": 3', '"rank": 3, "sizes": [9]', "sharding.sizes is not a key of table_wise"),
    ("[2, 0, 2]", "[]", "sharding.ranks is an empty list"),
    ("[70, 0, 30]", "[70, 30]", "one size for each of the 3 entries of ranks"),
    ("[70, 0, 30]", "[70, 0, 29]", "add up to 99; allowed: exactly num_embeddings, which is 100"),
    ("[70, 0, 30]", "[9223372036854775807, 0, 30]", "sizes[0] is 9223372036854775807"),
    ('"column_wise"}', '"column_wise", "sizes": [1, 1, 1, 1, 1]}', "each of the 4 ranks"),
    ('"host_index": 1', '"host_index": 2', "host_index is 2; allowed: a whole number from 0 to 1"),
    ('{"type": "data_parallel"}', '"table_wise"', "tables[0].sharding.rank is missing"),
    ('"data_parallel"', '"auto", "allow": ["auto"]', 'sharding.allow[0] is "auto"'),
    ('"name": "copied"', '"shards": [], "name": "copied"', "allowed: a list of 4, to agree"),
    ('"mesh": [2, 2]', '"mesh": [2, 3]', "two sizes whose product is world_size, which is 4"),
    ('"name": "up", ', "", "dense.layers[0].name is missing"),
    ('"column_wise", "d', '"grid", "d', "allowed: data_parallel, row_wise, column_wise"),
    ('"softmax"', '"softmax", "bias": true', "dense.layers[3].bias is not a key of softmax"),
    ('"batch_size": 16,', '"batch_size": 16, // bags', "line 6, column 21: JSON has no comments"),
    ('{"op": "softmax"}', '{"op": "softmax"},', "trailing comma stands before this ']'; remove"),
    ('"max_norm"', '"pooling_factor"', 'line 13, column 69: the key "pooling_factor" is repeated'),
    ('"batch_size"', "'batch_size'", "line 6, column 3: not valid JSON"),
    ("\n}\n", "", "is the file cut short?"),
    (FIXTURE, "", "plan.json is empty"),
    (FIXTURE, "{}x", "line 1, column 3: not valid JSON"),
    (FIXTURE, '{"version": 1 2}', "line 1, column 15: not valid JSON"),
    (FIXTURE, "[{}]", "plan.json holds a list"),
]


def edited(*replacements: tuple[str, str]) -> bytes:
    text = FIXTURE
    for old, new in replacements:
        assert old in text, old
        text = text.replace(old, new, 1)
    return text.encode()


def save(content: bytes) -> str:
    Path("plan.json").write_bytes(content)
    return "plan.json"


def faults(content: bytes, *flags: object) -> list[str]:
    return run("shardplan", "validate", save(content), *flags, status=1).stderr.splitlines()


class Reading(commands.CommandTest):
    def assert_reads_as_fixture(self, content: bytes) -> None:
        self.assertEqual(run("shardplan", "resolve", save(content)).stdout, FIXTURE)

    def test_spellings(self) -> None:
        self.assert_reads_as_fixture(edited(*SPELLINGS))

    def test_any_key_order(self) -> None:
        self.assert_reads_as_fixture(json.dumps(json.loads(FIXTURE), sort_keys=True).encode())

    def test_encodings(self) -> None:
        text = FIXTURE.replace("copied", "👍 é")
        for encoding, mark in [
            ("utf-8", ""),
            ("utf-8", "\ufeff"),
            ("utf-16-le", "\ufeff"),
            ("utf-16-be", "\ufeff"),
        ]:
            with self.subTest(encoding=encoding, mark=mark):
                path = save((mark + text).encode(encoding))
                self.assertEqual(run("shardplan", "resolve", path).stdout, text)

    def test_bad_encodings_are_named(self) -> None:
        for content, words in [
            (FIXTURE.encode().replace(b"copied", b"caf\xe9"), "line 9, column 17: the text is not"),
            (FIXTURE.encode("utf-16")[:-1], "half a character"),
            (codecs.BOM_UTF16_BE + b"\xd8\x00\x00{", "half a character"),
            (FIXTURE.encode("utf-16-le"), "UTF-16 without a byte-order mark"),
            (FIXTURE.encode("utf-16-be"), "UTF-16 without a byte-order mark"),
            (codecs.BOM_UTF16_LE, "is empty"),
            (FIXTURE.encode("utf-32"), "UTF-32"),
        ]:
            self.assertIn(words, faults(content)[0])

    def test_each_mistake_is_one_fault(self) -> None:
        for old, new, words in FAULTS:
            with self.subTest(new):
                (fault,) = faults(edited((old, new)))
                self.assertIn("plan.json", fault)
                self.assertIn(words, fault)

    def test_faults_come_all_at_once(self) -> None:
        mistakes = [('"cuda"', '"tpu"'), ("max_norm", "norm"), ("[2, 0, 2]", "[4, 0, -1]")]
        found = faults(edited(*mistakes, ("900000000", "9")))
        places = ["topology.device", "tables[1].norm", "ranks[0]", "ranks[2]", "rank 2 needs"]
        self.assertEqual(len(found), len(places))
        for fault, place in zip(found, places):
            self.assertIn(place, fault)

    def test_shards_must_agree_after_the_flags(self) -> None:
        listed = run("shardplan", "resolve", save(FIXTURE.encode()), "--shards").stdout
        self.assertEqual(run("shardplan", "resolve", "-", "--shards", stdin=listed).stdout, listed)
        self.assert_reads_as_fixture(listed.encode())
        (fault,) = faults(listed.replace('"offsets": [70, 0]', '"offsets": [7, 0]', 1).encode())
        self.assertIn("tables[2].shards[1].offsets is a list of 2, [7, 0]; allowed: [70, 0]", fault)
        self.assertIn("tables[4].shards", "".join(faults(listed.encode(), "--local-size", 1)))

    def test_unpin_suits_a_plan_to_other_ranks(self) -> None:
        listed = json.loads(run("shardplan", "resolve", save(FIXTURE.encode()), "--shards").stdout)
        listed["tables"][0]["sharding"] = {"type": "auto", "allow": ["column_wise"]}
        uneven = json.dumps(listed).encode()
        self.assertIn("each of the 3 ranks", *faults(uneven, "--unpin", "--world-size=3"))
        listed["topology"]["memory_per_rank"] = ["1GB"] * 4
        path = save(json.dumps(listed).encode())
        for ranks, local_size, mesh in [(3, None, None), (4, 2, [2, 2]), (8, 2, None)]:
            flags = ["--unpin", "--world-size", ranks]
            plan = json.loads(run("shardplan", "resolve", path, *flags).stdout)
            self.assertEqual(plan["topology"].get("local_size"), local_size)
            self.assertEqual(plan["dense"].get("mesh"), mesh)
            self.assertEqual(plan["tables"][0]["sharding"]["type"], "column_wise")
            report = json.loads(run("shardplan", "explain", path, *flags, "--json").stdout)
            self.assertTrue(all(table["reason"] for table in report["tables"]))
        self.assertIn("a divisor", *faults(Path(path).read_bytes(), "--unpin", "--local-size=3"))

    def test_a_frozen_table_stays_frozen(self) -> None:
        plan = edited(('"copied"', '"copied", "optimizer": "None"'))
        resolved = run("shardplan", "resolve", save(plan)).stdout
        self.assertEqual(json.loads(resolved)["tables"][0]["optimizer"], "none")

    def test_example_plans_resolve_to_a_fixed_point(self) -> None:
        paths = [p for p in (SOURCE_DIR / "plans").rglob("*.json") if "schema" not in p.name]
        self.assertGreaterEqual(len(paths), 12)
        for path in paths:
            with self.subTest(path.name):
                once = run("shardplan", "resolve", path).stdout
                self.assertNotIn('"type": "auto"', once)
                self.assertEqual(run("shardplan", "resolve", "-", stdin=once).stdout, once)


class Limits(commands.CommandTest):
    def assert_refused(self, words: str) -> None:
        capped = "ulimit -v 200000; "
        probe = ["sh", "-c", capped + "shardplan --version"]
        if subprocess.run(probe, capture_output=True, check=False).returncode != 0:
            capped = ""  # a sanitizer needs more address space than any cap leaves
        result = run("sh", "-c", capped + "shardplan validate plan.json", status=1)
        self.assertIn(words, result.stderr)

    def test_large_input_is_refused_before_it_is_parsed(self) -> None:
        for content, words in [
            (b'{"tables": [' + b"{}," * 2**22, "at most 100000 tables"),
            (b'{"tables": [{"sharding": {"ranks": [' + b"0," * 2**24, "at most 16777216"),
            (b'{"description": [' + b"0," * 2**23, "too many values"),
            (b"[" * 2**20, "nested too deeply"),
        ]:
            save(content)
            self.assert_refused(words)

    def test_a_file_past_256_mib(self) -> None:
        os.truncate(save(b"{"), 2**28 + 1)
        self.assert_refused("at most 256 MiB")

    def test_endless_input(self) -> None:
        self.assertIn("256 MiB", run("sh", "-c", "yes | shardplan validate -", status=1).stderr)

    def test_shards_are_counted_before_they_are_made(self) -> None:
        table = {"num_embeddings": 9, "embedding_dim": 1, "sharding": "row_wise"}
        tables = [{"name": f"t{i}", **table} for i in range(257)]
        save(
            json.dumps({"version": 1, "topology": {"world_size": 65536}, "tables": tables}).encode()
        )
        self.assert_refused("tables make 16842752 shards; allowed: at most 16777216")


if __name__ == "__main__":
    commands.main()
