"""What cannot work raises an error on every rank, and leaves the tables usable."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable

import shardplan.torch
import torch
from torch import nn

from .rig import (
    DEVICE,
    IS_LAST,
    SGD,
    Case,
    Clicks,
    Keys,
    Twins,
    ids,
    parallel,
    several_ranks,
)


def tied() -> Clicks:
    model = Clicks()
    model.out = nn.Linear(6, 23, bias=False)
    model.out.weight = model.user.weight
    return model


class Faults(Case):
    def test_models_and_plans(self) -> None:
        cases: list[tuple[nn.Module, Keys, str]] = [
            (tied(), {}, '"user" shares its weight with "out.weight".*exclude'),
            (Clicks(scale_grad_by_freq=True), {}, "scale_grad_by_freq"),
            (Clicks().double(), {}, "float64"),
            (nn.Linear(2, 2), {}, "has no nn.Embedding"),
            (Clicks(), {"exclude": ["usr"]}, "exclude names 'usr'"),
            (Clicks(), {"sharding": {"usr": "row_wise"}}, "'usr'; the model has user"),
            (Clicks(), {"sharding": {"user": "rows"}}, '"user".*rows'),
            (Clicks(), {"optimizer": {"type": "sgd", "lr": 1}}, "lr"),
            (Clicks(), {"optimizer": torch.optim.SGD}, "optimizer is .*allowed: a dict"),
            (
                Clicks(),
                {"plan": {"tables": [{"name": "seen", "pooling": "MEAN"}]}},
                "'sum' in the model",
            ),
            (Clicks(), {"plan": {"topology": {"memory_per_rank": 100}}}, "memory_per_rank"),
            (Clicks(), {"plan": "absent.json"}, "absent.json"),
            (Clicks(), {"seed": -IS_LAST}, "seed is -1"),
        ]
        for model, options, pattern in cases:
            keys = [name for name, _ in model.named_parameters()]
            with self.subTest(pattern), self.refuses(pattern):
                shardplan.torch.shard(model.to(DEVICE), **options)
            self.assertEqual([name for name, _ in model.named_parameters()], keys)
        Twins(tied(), exclude=["user"]).train()

    def test_bad_arguments_on_one_rank(self) -> None:
        twins, good = Twins(Clicks()), (ids(31, 4), torch.tensor([0, 2], device=DEVICE))
        cases = [
            ((good[0] + 31, good[1]), "seen.*allowed in table"),
            ((good[0].float(), good[1]), '"seen": the input has the dtype torch.float32'),
            ((good[0].to("meta"), good[1]), "is on meta"),
            (([1, 2], good[1]), "is a list"),
            ((good[0],), "without offsets"),
            ((good[0], good[1] * 9), "offsets.*18"),
            ((*good, torch.ones(3, device=DEVICE)), r"per_sample_weights has the shape \[3\]"),
        ]
        if DEVICE.type == "cpu":
            cases.append(((good[0], good[1] + 1), r"offsets\[0\] is 1"))
        for arguments, pattern in cases:
            with self.subTest(pattern), self.refuses(pattern):
                twins.model.seen(*arguments if IS_LAST else good)
        bad = cases[0][0] if IS_LAST else good
        twins.model.seen.prefetch(*bad)
        with self.refuses("allowed in table"):
            twins.model.seen(*bad)
        twins.train()

    def test_uses_of_the_whole_weight(self) -> None:
        twins = Twins(Clicks())
        model, optimizer = twins.model, twins.tables.optimizer
        uses: list[tuple[Callable[[], object], str]] = [
            (lambda: torch.ones(2, 6, device=DEVICE) @ model.user.weight.T, "exclude"),
            (lambda: nn.init.normal_(model.user.weight), "cannot work on a sharded table"),
            (lambda: setattr(model.user, "weight", nn.Parameter(torch.ones(1))), "assigned"),
            (lambda: copy.deepcopy(model), "before shard"),
            (lambda: model.user.to("meta"), "move the model before shard"),
            (lambda: optimizer.add_param_group({"params": model.parameters()}), "their own"),
        ]
        for use, pattern in uses:
            with self.subTest(pattern), self.refuses(pattern):
                use()
        twins.train()

    def test_a_gradient_without_an_optimizer(self) -> None:
        model = Clicks().to(DEVICE)
        shardplan.torch.shard(model)
        with self.refuses("has a gradient but no optimizer"):
            model(*Clicks.draw()).sum().backward()

    def test_thawing_a_frozen_table(self) -> None:
        model = nn.Embedding(9, 2, device=DEVICE).requires_grad_(False)
        shardplan.torch.shard(model, optimizer=SGD)
        with self.refuses("cannot start training"):
            model.requires_grad_()(ids(9, 1))

    def test_bad_steps(self) -> None:
        twins = Twins(Clicks())
        optimizer, group = twins.tables.optimizer, twins.tables.optimizer.param_groups[0]
        twins.backward()
        for changes, pattern in [({"lr": -1}, "rate is -1"), ({"momentum": 0.9}, 'only "lr"')]:
            before = dict(group)
            group.update(changes if IS_LAST else {})
            with self.refuses(pattern):
                optimizer.step()
            group.clear()
            group.update(before)
        twins.step()
        (twins.model.user(ids(23, 2)).sum() * math.inf).backward()
        self.assertFalse(twins.tables.clip_grad_norm_(1).isfinite())
        with self.refuses("not finite"):
            optimizer.step()
        optimizer.zero_grad()
        twins.train()

    def test_a_large_gradient_that_is_overwritten_before_the_step(self) -> None:
        twins, gradient = Twins(nn.Embedding(9, 512)), torch.ones(600, 512, device=DEVICE)
        twins.model(ids(9, 600)).backward(gradient)
        if IS_LAST:
            gradient.zero_()
        with self.refuses("changed in place"):
            twins.tables.optimizer.step()

    @several_ranks
    def test_ranks_that_differ(self) -> None:
        twins = Twins(Clicks())
        twins.train()
        with self.refuses("rank"):
            twins.model.user(ids(23, 2)) if IS_LAST else twins.model.seen(ids(31, 2, 2))
        with self.refuses("rank"):
            shardplan.torch.shard(
                Clicks().to(DEVICE), sharding="row_wise" if IS_LAST else "column_wise"
            )
        with self.refuses("before you wrap it"):
            shardplan.torch.shard(parallel(Clicks().to(DEVICE)))
