"""The habits of training loops."""

from __future__ import annotations

import contextlib
import copy
import math
from unittest import mock

import shardplan.torch
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

from .modules import Weighted, ragged
from .rig import (
    ADAGRAD,
    DEVICE,
    IS_LAST,
    RANK,
    RANKS,
    SGD,
    Arguments,
    Case,
    Clicks,
    Twins,
    close,
    ids,
    several_ranks,
    whole_state,
)


def held_bytes(tables: shardplan.torch.Tables) -> int:
    info = shardplan._library.new("runtime_info")
    shardplan.torch._ranks.library.shardplan_runtime_describe(tables._runtime.handle, info)
    return int(info.memory_bytes)


class Loops(Case):
    def test_accumulation_under_no_sync(self) -> None:
        twins = Twins(Clicks())
        for _ in range(2):
            with getattr(twins.parallel, "no_sync", contextlib.nullcontext)():
                twins.backward()
                twins.backward()
            twins.train(steps=1)

    def test_calls_between_a_forward_and_its_backward(self) -> None:
        twins = Twins(Clicks())
        losses = twins.losses()
        with torch.inference_mode():
            twins.model(*Clicks.draw())
        twins.model(*Clicks.draw())
        twins.tables.optimizer.zero_grad()
        torch.add(*losses).backward()
        twins.step()
        twins.compare()

    def test_several_backwards_through_one_call(self) -> None:
        for model, draw in ((nn.Embedding(13, 3), lambda: (ids(13, 5),)), (Weighted(), ragged)):
            twins = Twins(model, draw)
            twins.parallel = model
            first = torch.add(*twins.losses())
            first.backward(retain_graph=True)
            twins.tables.clip_grad_norm_(math.inf)
            first.backward(retain_graph=True)
            (first + torch.add(*twins.losses())).backward()
            for optimizer in twins.ours[0], twins.theirs[0]:
                optimizer.step()
            twins.compare()

    @several_ranks
    def test_a_loss_that_leaves_an_output_out_on_one_rank(self) -> None:
        model = nn.Embedding.from_pretrained(torch.zeros(4, 1, device=DEVICE), freeze=False)
        tables = shardplan.torch.shard(model, optimizer=SGD, sharding="row_wise")
        for _ in range(2):
            output = model(torch.tensor([RANK], device=DEVICE))
            if not IS_LAST:
                output.sum().backward()
            tables.optimizer.step()
        close(model.weight.full_tensor()[:RANKS, 0], torch.tensor([-1 / RANKS] * (RANKS - 1) + [0]))

    def test_schedulers(self) -> None:
        for kind, options in (
            (lr_scheduler.LambdaLR, {"lr_lambda": lambda step: step / 3}),
            (lr_scheduler.OneCycleLR, {"max_lr": 0.4, "total_steps": 9, "cycle_momentum": False}),
        ):
            twins = Twins(Clicks())
            schedulers = [kind(one, **options) for one in (twins.ours[0], twins.theirs[0])]
            for _ in range(3):
                twins.train(steps=1)
                for scheduler in schedulers:
                    scheduler.step()

    def test_a_rate_for_each_group(self) -> None:
        plan = {"tables": [{"name": "seen", "optimizer": SGD}]}
        model = Clicks().to(DEVICE)
        optimizer = shardplan.torch.shard(model, plan, optimizer=ADAGRAD).optimizer
        self.assertEqual(
            [group["tables"] for group in optimizer.param_groups], [["user"], ["seen"]]
        )
        optimizer.param_groups[0]["lr"], before = 0, whole_state(model)
        optimizer.step(lambda: model(*Clicks.draw()).sum().backward())
        after = whole_state(model)
        self.assertEqual([k for k in after if not after[k].equal(before[k])], ["seen.weight"])

    def test_clipping(self) -> None:
        twins = Twins(Clicks(), sharding={"user": "data_parallel", "seen": "column_wise"})
        for limit, backwards in ((0.01, 1), (100, 2), (0.02, 2), (0, 2)):
            for _ in range(backwards):
                twins.backward()
                norm = twins.tables.clip_grad_norm_(limit, twins.model.parameters())
                close(norm, nn.utils.clip_grad_norm_(twins.plain.parameters(), limit))
            twins.step()
        twins.compare()

    def test_pytorchs_clipping_of_the_optimizers_parameters(self) -> None:
        twins = Twins(Clicks(), optimizer=SGD)
        twins.backward()
        for optimizers in twins.ours, twins.theirs:
            groups = [group for one in optimizers for group in one.param_groups]
            nn.utils.clip_grad_norm_([p for group in groups for p in group["params"]], 0.01)
        twins.step()
        twins.compare()

    def test_scaled_and_clipped_steps_skip_an_overflow_together(self) -> None:
        for clips in (False, True):
            twins, scaler = Twins(Clicks()), torch.amp.GradScaler(DEVICE.type, init_scale=256)
            for overflows in (False, True, False):
                ours, theirs = twins.losses()
                scaler.scale(ours * (math.inf if overflows and IS_LAST else 1)).backward()
                if clips:
                    for optimizer in twins.ours:
                        scaler.unscale_(optimizer)
                    twins.tables.clip_grad_norm_(0.05, twins.model.parameters())
                for optimizer in twins.ours:
                    scaler.step(optimizer)
                scaler.update()
                twins.model.zero_grad()
                if not overflows:
                    theirs.backward()
                    nn.utils.clip_grad_norm_(twins.plain.parameters(), 0.05 if clips else math.inf)
                    for optimizer in twins.theirs:
                        optimizer.step()
                    twins.plain.zero_grad()
            twins.compare()
            self.assertEqual(scaler.get_scale(), 128)

    def test_autocast(self) -> None:
        def loss(model: nn.Module, arguments: Arguments) -> Tensor:
            with torch.autocast(DEVICE.type, torch.bfloat16):
                return model(*arguments).float().mean()

        twins = Twins(Clicks())
        twins.backward(loss)
        twins.step()
        twins.compare(2e-3)

    def test_compile(self) -> None:
        twins = Twins(Clicks())
        twins.parallel = torch.compile(twins.parallel, backend="aot_eager")
        twins.train()

    def test_activation_checkpointing(self) -> None:
        twins = Twins(Clicks())
        for model in twins.model, twins.plain:
            model.forward = lambda *items, m=model: checkpoint(
                Clicks.forward, m, *items, use_reentrant=False
            )
        twins.train()

    def test_a_table_that_pauses(self) -> None:
        twins = Twins(Clicks())
        for trains in (False, True):
            twins.model.user.weight.requires_grad = twins.plain.user.weight.requires_grad = trains
            twins.train()

    def test_prefetched_calls_are_routed_once(self) -> None:
        twins = Twins(Clicks())
        queue = [Clicks.draw() for _ in range(5 * RANKS)]
        twins.draw = lambda: queue.pop(0)
        reader = twins.model.seen._reader
        with mock.patch.object(reader, "_describe", wraps=reader._describe) as routes:
            for _ in range(4):
                losses = twins.losses()
                twins.model.seen.prefetch(queue[RANK][1])
                torch.add(*losses).backward()
                twins.step()
            twins.train(steps=1)
        self.assertEqual(routes.call_count, 5)

    def test_ids_that_change_after_their_prefetch(self) -> None:
        twins, items = Twins(Clicks()), ids(23, 5)
        twins.model.user.prefetch(items)
        if IS_LAST:
            items.copy_((items + 1) % 23)
        close(twins.model.user(items), twins.plain.user(items))

    def test_memory_stays_flat(self) -> None:
        twins, held = Twins(Clicks()), []
        items = Clicks.draw()
        for _ in range(40):
            twins.model(*items)
            twins.model.user.prefetch(ids(23, 2))
            twins.model(*items).sum().backward()
            twins.tables.optimizer.step()
            held.append(held_bytes(twins.tables))
        self.assertEqual(held[-1], held[15])

    @several_ranks
    def test_a_steady_step_leaves_the_process_group_alone(self) -> None:
        if DEVICE.type != "cpu":
            self.skipTest("ranks that share a GPU stage through it")
        twins = Twins(Clicks())
        twins.train()
        with mock.patch.object(twins.tables._ranks._link, "exchange", side_effect=AssertionError):
            twins.backward()
            twins.tables.clip_grad_norm_(1)
            twins.step()

    @several_ranks
    def test_a_process_group_of_some_ranks(self) -> None:
        group = dist.new_group([0, RANKS - 1])
        model = Clicks().to(DEVICE)
        plain, items = copy.deepcopy(model), Clicks.draw()
        if RANK in (0, RANKS - 1):
            tables = shardplan.torch.shard(model, sharding="row_wise", process_group=group)
            self.assertEqual(tables.plan.to_dict()["topology"]["world_size"], 2)
            close(model(*items), plain(*items))
