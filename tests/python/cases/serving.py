"""Quantized tables, files of changes and shardplan.Model, beside PyTorch."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import shardplan.torch
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch import nn

from .rig import CUTS, DEVICE, RANK, SGD, Case, close, whole

IDS, OFFSETS = np.array([3, 2, 8, 2, 0, 5]), np.array([0, 2, 2, 3, 6])


def modules() -> nn.ModuleDict:
    torch.manual_seed(0)
    keys = {"include_last_offset": True, "padding_idx": 2}
    made = {mode: nn.EmbeddingBag(9, 6, mode=mode, **keys) for mode in ("sum", "mean", "max")}
    return nn.ModuleDict(made | {"none": nn.Embedding(9, 4, max_norm=1.5)})


def outputs(model: nn.ModuleDict, device: Any = DEVICE) -> dict[str, torch.Tensor]:
    ids, offsets = (torch.tensor(array).to(device) for array in (IDS, OFFSETS))
    return {n: m(ids) if n == "none" else m(ids, offsets) for n, m in model.items()}


class Serving(Case):
    def setUp(self) -> None:
        stack = contextlib.ExitStack()
        self.addCleanup(stack.close)
        self.folder = stack.enter_context(self.shared_folder())

    def assert_serves(self, served: shardplan.Model, wanted: dict[str, torch.Tensor]) -> None:
        got = served.lookup(dict.fromkeys(wanted, (IDS, OFFSETS)))
        self.assertEqual(list(got), list(wanted))
        for name, rows in wanted.items():
            close(torch.tensor(got[name]), rows)

    def saved(self) -> tuple[nn.ModuleDict, shardplan.torch.Tables]:
        model = modules().to(DEVICE)
        tables = shardplan.torch.shard(model, optimizer=SGD, sharding="row_wise")
        tables.save(self.folder / "base")
        return model, tables

    def test_quantized_rows_are_those_of_pytorch(self) -> None:
        operators = torch.ops.quantized
        for cut, dtype, name in zip(CUTS, ["int8", "int4"] * 9, ["byte", "4bit"] * 9):
            torch.manual_seed(1)
            bag = nn.EmbeddingBag(300, 22, mode="sum", include_last_offset=True)
            packed = getattr(operators, f"embedding_bag_{name}_prepack")(bag.weight.detach())
            plan = {"tables": [{"name": "bag", "dtype": dtype}]}
            model = nn.ModuleDict({"bag": bag}).to(DEVICE)
            shardplan.torch.shard(model, plan, sharding=cut).save(self.folder / dtype)
            self.assertTrue(torch.equal(load_file(self.folder / dtype)["bag.weight"], packed))
            wanted = getattr(operators, f"embedding_bag_{name}_rowwise_offsets")(
                packed, torch.tensor(IDS), torch.tensor(OFFSETS), include_last_offset=True
            )
            close(outputs(model)["bag"], wanted)
            self.assert_serves(shardplan.Model(self.folder / dtype), {"bag": wanted})

    def test_a_model_follows_its_trainer(self) -> None:
        model, tables = self.saved()
        served = shardplan.Model(self.folder / "base", verify=True)
        self.assertEqual(served.features, {"max": 6, "mean": 6, "none": 4, "sum": 6})
        self.assert_serves(served, outputs(modules(), "cpu"))
        for name in ("first", "second"):
            torch.stack([rows.sum() for rows in outputs(model).values()]).sum().backward()
            tables.optimizer.step()
            tables.save(self.folder / name, changes_only=True)
            served.apply(self.folder / name)
            with torch.no_grad():
                wanted = outputs(model)
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(self.assert_serves, [served] * 8, [wanted] * 8))
        with self.assertRaisesRegex(shardplan.Error, "already been applied"):
            served.apply(self.folder / "second")
        with self.assertRaisesRegex(shardplan.Error, "first, which they follow"):
            tables.save(self.folder / "first", changes_only=True)

    def test_changes_never_miss_what_pytorch_wrote(self) -> None:
        model, tables = self.saved()
        weight, elsewhere = model["sum"].weight, str(self.folder / "dcp")
        dcp.save(model.state_dict(), checkpoint_id=elsewhere)
        writes: list[Callable[[], object]] = [
            lambda: weight.copy_(whole(weight) + 1),
            lambda: weight.data.copy_(torch.ones(9, 6)),
            lambda: setattr(weight, "data", torch.full((9, 6), 2.0)),
            lambda: dcp.load(
                {"sum.weight": model.state_dict()["sum.weight"]}, checkpoint_id=elsewhere
            ),
        ]
        for write in writes:
            with torch.no_grad():
                write()
            with self.assertRaisesRegex(shardplan.Error, 'table "sum" has not been loaded whole'):
                tables.save(self.folder / "changes", changes_only=True)
            tables.save(self.folder / "base")
            tables.save(self.folder / "next", changes_only=True)
        weight.data = torch.full((9, 6), 3.0)
        close(whole(weight), torch.full((9, 6), 3.0))

    def test_every_form_of_a_request(self) -> None:
        self.saved()
        served, weight = shardplan.Model(self.folder / "base"), modules()["sum"].weight.detach()
        forms: list[tuple[Any, Any]] = [
            (np.array([[1, 3], [4, 5]], np.uint8), [[1, 3], [4, 5]]),
            ([7, 1], [[7], [1]]),
            ((np.array([1, 0, 3, 0], np.int32)[::2], [0, 0, 2]), [[], [1, 3]]),
            ((torch.tensor([6]), torch.tensor([0, 1])), [[6]]),
            (([], [0, 0]), [[]]),
        ]
        for given, bags in forms:
            wanted = torch.stack([weight[bag].sum(0) for bag in bags])
            close(torch.tensor(served.lookup({"sum": given})["sum"]), wanted)
        got = served.lookup({"mean": [1], "sum": ([1, 3], [0, 2], [2, -1.0])})["sum"]
        close(torch.tensor(got[0]), 2 * weight[1] - weight[3])
        self.assertEqual(served.lookup({"none": ([], [0])})["none"].shape, (0, 4))
        got = served.lookup({"sum": np.array([[1, 3], [4, 5]]), "max": np.zeros((2, 0), int)})
        self.assertEqual([rows.shape for rows in got.values()], [(2, 6), (2, 6)])
        self.assertEqual(served.lookup({}), {})

    def test_a_bad_request_names_its_fault(self) -> None:
        self.saved()
        served, one = shardplan.Model(self.folder / "base"), np.array([0, 1])
        faults: list[tuple[Any, str]] = [
            ({"summ": [1]}, "no feature 'summ'; it has sum"),
            ({"sum": (np.array([9]), one)}, r'"sum": ids\[0\], in bag 0, is 9'),
            ({"sum": (np.array([1.0]), one)}, "ids are float64"),
            ({"sum": (np.array([True]), one)}, "ids are bool"),
            ({"sum": (one, one)}, "include_last_offset"),
            ({"sum": (IDS, np.array([0, 4, 2, 6]))}, r"offsets\[2\] is 2"),
            ({"sum": (IDS, one[:0])}, r"allowed: bags \+ 1 offsets"),
            ({"sum": (IDS.reshape(3, 2), np.array([0, 3]))}, "without offsets"),
            ({"sum": (IDS, OFFSETS, [1.0])}, "shaped as the ids"),
            ({"max": (IDS, OFFSETS, IDS)}, "its pooling is max"),
            ({"sum": [[1], [2, 3]]}, "no array"),
            ({"sum": [np.array([4, 1, 2]), np.array([0, 2, 3])]}, "give a tuple"),
            ({"sum": np.ones((2, 1, 1), int)}, r"shape \[2, 1, 1\]"),
            ({"sum": (one, [0, 2], [[1], [1, 2]])}, "weights are no array"),
            ([1], "allowed: a dict"),
        ]
        for given, says in faults:
            with self.assertRaisesRegex(shardplan.Error, says):
                served.lookup(given)
        self.assert_serves(served, outputs(modules(), "cpu"))
        self.assertRaises(shardplan.Error, pickle.dumps, served)

    def test_a_file_without_descriptions_needs_its_plan(self) -> None:
        """With raw ids in no order, and a feature that two tables read."""
        path, rows = Path(self.folder, f"plain{RANK}"), torch.arange(6.0).view(3, 2)
        raw = torch.tensor([2**40, -1, 7])
        save_file({"a.weight": rows.double(), "a.ids": raw, "m.b.weight": rows.clone()}, path)
        with self.assertRaisesRegex(shardplan.Error, "give its plan"):
            shardplan.Model(path)
        keys = {"num_embeddings": 3, "embedding_dim": 2, "feature_names": ["f"]}
        tables = [keys | {"name": "a", "ids": "dynamic"}, keys | {"name": "b", "dtype": "fp16"}]
        served = shardplan.Model(path, {"version": 1, "tables": tables})
        got = served.lookup({"f": [2, 1], "f@a": [7, 2**64 - 1, -1, 5, 2**40]})
        self.assertEqual(got["f@a"].tolist(), [[4, 5], [2, 3], [2, 3], [0, 0], [0, 1]])
        self.assertEqual(got["f@b"].tolist(), [[4, 5], [2, 3]])
