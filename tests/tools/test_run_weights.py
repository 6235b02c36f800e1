#!/usr/bin/env python3
"""Which weights shardplan-run takes from which file, and what it refuses to misread."""

from __future__ import annotations

import json
import math
from pathlib import Path

import commands
from commands import Tensor, read_tensors, write_tensors
from running import ADAGRAD, RunTest, Tensors, filled, rows, run, saved, table, write_plan

LAYER = {"in_features": 2, "layers": [{"name": "up", "op": "linear", "out_features": 1}]}
INDEX = "hub/model.safetensors.index.json"


def same(value: float) -> Tensor:
    return filled(value, 8, 2)


class Keys(RunTest):
    def test_a_key_belongs_to_the_longest_name_that_it_ends_in(self) -> None:
        write_plan("a", "x.a")
        state = {"bags.a.weight": rows("F64"), "bags.x.a.weight": filled(2, 8, 2, dtype="F16")}
        write_tensors("weights", state | {"extra.weight": filled(0, 1)}, {"format": "pt"})
        self.assertEqual(saved("--weights", "weights"), {"a.weight": rows(), "x.a.weight": same(2)})

    def test_a_saved_tensor_belongs_to_its_own_name_or_to_a_weight_key(self) -> None:
        write_plan("user.id", optimizer=ADAGRAD)
        state = {"user.id.weight": rows(), "user.id.optimizer.sum": same(5)}
        write_tensors("last release", state, {"shardplan.format_version": "1"})
        run("--weights", "last release", "--save", "this release")
        for path in ("last release", "this release"):
            write_plan("id", optimizer=ADAGRAD)
            self.assert_refused('"id.weight" is missing', "--weights", path)
            write_plan(table("id", weight_key="user.id.weight"), optimizer=ADAGRAD)
            tensors = saved("--weights", path)
            self.assertEqual([tensors["id.weight"], tensors["id.optimizer.sum"]], [rows(), same(5)])

    def test_a_weight_key_replaces_the_search_and_saved_files_load_all_the_same(self) -> None:
        write_tensors("model", {"vectors": rows(), "a.weight": same(1), "bias": filled(1, 2)})
        write_plan(table("a", weight_key="vectors"))
        run("--weights", "model", "--save", "first")
        self.assertEqual(saved("--weights", "first"), {"a.weight": rows()})
        write_plan(table("a", weight_key="vector"))
        says = '"vector" is missing; expected shape [8, 2], which fits "a.weight", "vectors";'
        self.assert_refused(says, "--weights", "model")

    def test_a_table_that_began_as_a_copy_of_another_resumes_as_itself(self) -> None:
        write_plan(table("a", weight_key="b.weight"), "b", optimizer=ADAGRAD)
        batch = {f"{name}.ids": Tensor("I64", [1], [0]) for name in "ab"}
        write_tensors("train", batch | {"a.grad": filled(1, 1, 2), "b.grad": filled(0, 1, 2)})
        for result in ("new", "model"):
            write_tensors("model", {"b.weight": same(3)})
            run("--weights", "model", "--input", "train", "--save", result)
            tensors = saved("--weights", result)
            self.assertEqual([tensors[f"{name}.weight"].values[0] for name in "ab"], [2, 3])

    def test_bad_weights(self) -> None:
        write_plan("a", optimizer={"type": "adam"})
        weights = {"a.weight": rows()}
        moments = {f"a.optimizer.{name}": rows() for name in ("exp_avg", "exp_avg_sq")}
        step = {"a.optimizer.step": Tensor("I64", [1], [-1])}
        cases: dict[str, Tensors] = {
            "is I32; allowed: F64, F32": {"a.weight": rows("I32")},
            'both "x.a.weight" and "y.a.weight"': {"x.a.weight": rows(), "y.a.weight": rows()},
            '"a.weight" is missing': {"data.weight": rows()},
            'another optimizer\'s "a.optimizer.sum"': weights | {"a.optimizer.sum": rows()},
            "--weights-only": weights | {"a.optimizer.sum": rows()},
            '"a.optimizer.exp_avg_sq" is missing': weights | {"a.optimizer.exp_avg": rows()},
            '"a.optimizer.step" is missing': weights | moments,
            '"a.optimizer.step" is -1': weights | moments | step,
        }
        for says, tensors in cases.items():
            with self.subTest(says):
                write_tensors("bad", tensors)
                self.assert_refused(says, "--weights", "bad")
        self.assertNotIn("warning", run("--weights", "bad", "--weights-only", "--input", "batch"))
        write_tensors("bad", weights, {"shardplan.format_version": "2"})
        self.assert_refused("format version 2", "--weights", "bad")


class Several(RunTest):
    def test_each_table_comes_with_its_state_from_the_last_file_that_has_it(self) -> None:
        write_plan("a", "b", optimizer=ADAGRAD)
        state = {f"{name}.{part}": same(4) for name in "ab" for part in ("weight", "optimizer.sum")}
        write_tensors("first", state)
        write_tensors("idle", {"c.weight": rows()})
        message = run("--weights", "first", "--weights", "weights", "idle", "--save", "s", ranks=2)
        tensors = read_tensors("s")
        self.assertEqual([tensors[name] for name in state], [rows(), same(0), same(4), same(4)])
        self.assertEqual(message.count("warning: "), 2, message)
        self.assertIn('warning: table "a" starts its adagrad state afresh', message)
        self.assertIn("warning: idle has none of the plan's tables", message)
        self.assert_refused("gone: cannot read", "--weights", "gone", "first")

    def test_a_layer_may_span_files_but_is_never_mixed_from_two_versions(self) -> None:
        write_plan("a", dense=LAYER)
        write_tensors("matrix", {"up.weight": filled(1, 1, 2)})
        write_tensors("bias", {"up.bias": filled(2, 1)})
        run("--weights", "weights", "matrix", "bias", "--save", "whole")
        self.assertEqual(read_tensors("whole")["up.bias"].values, [2])
        self.assert_refused('"up.bias" is missing', "--weights", "whole", "matrix")

    def write_hub(self) -> dict[str, object]:
        write_plan("a", "b")
        Path("hub").mkdir()
        write_tensors(
            "hub/1", {"m.a.weight": filled(0x38, 8, 2, dtype="F8_E4M3"), "m.b.weight": same(9)}
        )
        write_tensors("hub/2 \u8868", {"m.a.weight_scale": filled(5), "m.b.weight": same(2)})
        names = {"m.b.weight": "2 \u8868", "m.a.weight": "1", "m.a.weight_scale": "2 \u8868"}
        index: dict[str, object] = {"metadata": {"total_size": 2**70}, "weight_map": names}
        Path(INDEX).write_text(json.dumps(index), encoding="utf-8")
        return index

    def test_an_index_reads_the_same_however_an_editor_saved_it(self) -> None:
        index = self.write_hub()
        text = json.dumps(index, indent="\t", ensure_ascii=False, sort_keys=True)
        for content in (
            json.dumps(index).encode(),
            text.encode("utf-8-sig"),
            ("\n" + text + "\n\n").replace("\n", "\r\n").encode(),
            text.replace("\n", "\r").encode(),
            ("\ufeff" + text).encode("utf-16-le"),
            ("\ufeff" + text).encode("utf-16-be"),
        ):
            Path(INDEX).write_bytes(content)
            self.assertEqual(saved("--weights", INDEX), {"a.weight": same(5), "b.weight": same(2)})

    def test_bad_indexes(self) -> None:
        self.write_hub()
        for text, says in {
            "{}": 'lists no tensors; expected {"weight_map"',
            '{"weight_map": {"a": 1}}': 'weight_map["a"] must be a file\'s name',
            '{"weight_map": {"a": "1\\u0000"}}': "must be a file's name",
            '{"weight_map": {"a": "3"}}': f"{INDEX}: hub/3: cannot read",
            '{"weight_map": {"a": "1",}}': "trailing comma",
            '{"weight_map": {"a": "1", "a": "1"}}': "is repeated",
            "[" + "0," * 2**20: "too many values",
        }.items():
            Path(INDEX).write_text(text, encoding="utf-8")
            self.assert_refused(says, "--weights", INDEX)

    def test_no_result_spoils_an_index_or_its_files(self) -> None:
        self.write_hub()
        for flag, path, says in [
            ("--save", INDEX, "would replace the index"),
            ("--output", INDEX, "would replace the index"),
            ("--output", "hub/1", "would replace the weights hub/1"),
            ("--save", "hub/1", "would go on giving older weights"),
            ("--save", "new.index.json", "would be read as an index"),
        ]:
            write_tensors("batch", {f"{name}.ids": Tensor("I64", [1], [99]) for name in "ab"})
            self.assert_refused(says, "--weights", INDEX, "--input", "batch", flag, path)
        write_plan("b")
        run("--weights", INDEX, "--save", "hub/2 \u8868")
        self.assertEqual(read_tensors("hub/2 \u8868").keys(), {"m.a.weight_scale", "m.b.weight"})


class WarmStart(RunTest):
    def test_what_the_files_lack_is_an_error_or_starts_from_the_seed(self) -> None:
        state = {f"{name}.{part}": same(4) for name in "ab" for part in ("weight", "optimizer.sum")}
        write_tensors("old", state | {"a.optimizer.step": Tensor("I64", [], [7])})
        grown, other = (
            table("a", num_embeddings=11),
            table("b", optimizer={"type": "rowwise_adagrad"}),
        )
        for tables in ([grown], [other], ["c"]):
            write_plan(*tables, optimizer=ADAGRAD)
            self.assert_refused("--warm-start", "--weights", "old")
        write_plan(grown, other, "c", optimizer=ADAGRAD, dense=LAYER)
        want = saved("--seed", 3)
        want["a.weight"].values = [4] * 16 + list(want["a.weight"].values[16:])
        want["a.optimizer.sum"].values = [4] * 16 + [0] * 6
        want |= {"b.weight": same(4), "a.optimizer.step": Tensor("I64", [], [7])}
        message = run("--weights", "old", "--warm-start", "--seed", 3, "--save", "warm", ranks=2)
        self.assertEqual(read_tensors("warm"), want)
        for words in (
            '"a" has 11 rows',
            '"b" starts its rowwise_adagrad',
            '"c" starts from',
            '"up"',
        ):
            self.assertIn(words, message)

    def test_fewer_rows_and_another_width_stay_errors(self) -> None:
        for keys, shape in (({"num_embeddings": 7}, "[7, 2]"), ({"embedding_dim": 3}, "[8, 3]")):
            write_plan(table("a", **keys))
            self.assert_refused(f"[8, 2]; expected {shape}", "--weights", "weights", "--warm-start")


class Values(RunTest):
    def test_a_finite_value_may_not_become_infinite(self) -> None:
        for dtype, value, says in [
            ("fp16", 70000, "70000 at [7, 1]"),
            ("fp16", -65520, "-65520 at [7, 1]"),
            ("bf16", 3.4e38, "3.4e+38"),
            ("fp32", 1e39, "1e+39"),
        ]:
            write_plan(table("a", dtype=dtype))
            write_tensors("bad", {"a.weight": Tensor("F64", [8, 2], [math.inf] * 15 + [value])})
            self.assert_refused(f'tensor "a.weight" holds {says}', "--weights", "bad", ranks=2)
        write_plan(table("a", dtype="fp16"))
        write_tensors("weights", {"a.weight": same(65519)})
        self.assertEqual(saved("--weights", "weights")["a.weight"].values, [65504] * 16)

    def test_a_scale_multiplies_8_bit_floats(self) -> None:
        count, width = 700, 3  # past one run of conversion
        write_plan(table("a", num_embeddings=count, embedding_dim=width, sharding="row_wise"))
        twos = {"a.weight": filled(0x40, count, width, dtype="F8_E5M2")}
        places = [(row, column) for row in range(count) for column in range(width)]
        for shape, want in [
            ([], [2] * len(places)),
            ([count], [2 * (row + 1) for row, _ in places]),
            ([count, 1], [2 * (row + 1) for row, _ in places]),
            ([1, width], [2 * (column + 1) for _, column in places]),
            ([count, width], [2 * (i + 1) for i in range(len(places))]),
        ]:
            scale = Tensor("F32", shape, range(1, math.prod(shape) + 1))
            write_tensors("weights", twos | {"a.weight_scale": scale})
            self.assertEqual(saved("--weights", "weights", ranks=2)["a.weight"].values, want, shape)

    def test_bad_scales(self) -> None:
        write_plan(table("a", dtype="fp16"))
        for name, scale, says in [
            ("a.weight_scale", filled(1, 4, 1), "has shape [4, 1]; expected [8, 1], or"),
            ("a.weight_scale", filled(math.inf), "allowed: a finite scale"),
            ("a.weight_scale", filled(40000), "holds 80000 at [0, 0] once scaled"),
            ("a.weight_scale_inv", filled(1), "a form of scale that shardplan does not read"),
        ]:
            write_tensors("bad", {"a.weight": filled(0x40, 8, 2, dtype="F8_E4M3"), name: scale})
            self.assert_refused(says, "--weights", "bad")

    def test_no_verify_loads_a_damaged_file(self) -> None:
        write_plan("a")
        run("--weights", "weights", "--save", "bad")
        Path("bad").write_bytes(Path("bad").read_bytes()[:-4] + bytes(4))
        self.assert_refused('"a.weight" does not match its checksum', "--weights", "bad")
        self.assertEqual(saved("--weights", "bad", "--no-verify")["a.weight"].values[-2:], [7, 0])


if __name__ == "__main__":
    commands.main()
