"""Saving, loading, and moving between plans."""

from __future__ import annotations

import io
from typing import Any

import shardplan.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

from .rig import (
    ADAM,
    CUTS,
    DEVICE,
    SGD,
    Case,
    Clicks,
    Twins,
    close,
    parallel,
    several_ranks,
    whole_state,
)

ROW_WISE = {"type": "rowwise_adagrad", "learning_rate": 0.1}


def sharded(**options: Any) -> tuple[Clicks, shardplan.torch.Tables]:
    model = Clicks().to(DEVICE)
    return model, shardplan.torch.shard(model, **options)


def train(model: Clicks, tables: shardplan.torch.Tables, *, seed: int) -> None:
    torch.manual_seed(seed)
    for _ in range(2):
        model(*Clicks.draw()).sum().backward()
        tables.optimizer.step()


class State(Case):
    def test_distributed_checkpoints_resume_under_another_plan(self) -> None:
        for optimizer, before, after in zip((ADAM, ROW_WISE, ROW_WISE, SGD), CUTS, CUTS[1:] + CUTS):
            with self.subTest(before), self.shared_folder() as folder:
                pairs = [sharded(optimizer=optimizer, sharding=cut) for cut in (before, after)]
                pairs[0][1].optimizer.param_groups[0]["lr"] = 0.03
                train(*pairs[0], seed=2)
                saved, state = (
                    {"model": model.state_dict(), "tables": tables.optimizer.state_dict()}
                    for model, tables in pairs
                )
                dcp.async_save(saved, checkpoint_id=folder).result()
                dcp.load(state, checkpoint_id=folder)
                pairs[1][0].load_state_dict(state["model"])
                pairs[1][1].optimizer.load_state_dict(state["tables"])
                for pair in pairs:
                    train(*pair, seed=3)
                close(whole_state(pairs[1][0]), whole_state(pairs[0][0]))

    def test_state_dicts_move_directly_between_plans(self) -> None:
        pairs = [sharded(optimizer=ADAM, sharding=cut) for cut in CUTS]
        train(*pairs[0], seed=2)
        for (source, old), (target, new) in zip(pairs, pairs[1:]):
            target.load_state_dict(source.state_dict())
            new.optimizer.load_state_dict(old.optimizer.state_dict())
        for pair in pairs[0], pairs[-1]:
            train(*pair, seed=3)
        close(whole_state(pairs[-1][0]), whole_state(pairs[0][0]))

    def test_the_state_dict_helpers_see_through_ddp(self) -> None:
        plain, (model, _) = Clicks().to(DEVICE), sharded(sharding="row_wise")
        wrapped = parallel(model)
        self.assertEqual(list(get_model_state_dict(wrapped)), list(plain.state_dict()))
        set_model_state_dict(wrapped, plain.state_dict())
        close(whole_state(model), dict(plain.state_dict()))

    def test_copying_into_a_weight(self) -> None:
        (model, _), rows = sharded(sharding="column_wise"), torch.rand(23, 6)
        model.user.weight.data.copy_(rows)
        close(model.user.weight.full_tensor(), rows)

    def test_files_resume_under_another_plan(self) -> None:
        first, second = (sharded(optimizer=ADAM, sharding=cut) for cut in CUTS[:2])
        second[0].head = first[0].head
        train(*first, seed=2)
        with self.shared_folder() as folder:
            first[1].save(folder / "tables", metadata={"épôque": "3"})
            self.assertEqual(second[1].load(folder / "tables"), {"épôque": "3"})
            with self.refuses("absent"):
                second[1].load(folder / "absent")
        for pair in first, second:
            train(*pair, seed=3)
        close(whole_state(second[0]), whole_state(first[0]))

    def test_a_saved_plan_serves_again(self) -> None:
        plan = sharded(optimizer=SGD)[1].plan
        self.assertEqual(sharded(plan=plan)[1].plan, plan)
        larger = shardplan.Plan(plan, world_size=8, unpin=True)
        with self.refuses("8"):
            sharded(plan=larger)

    def test_wrong_states_are_refused(self) -> None:
        twins = Twins(Clicks())
        state = twins.plain.state_dict()
        with self.refuses(r"user.weight has the shape \[2, 6\]; allowed: \[23, 6\]"):
            twins.model.load_state_dict(state | {"user.weight": torch.zeros(2, 6)})
        del state["seen.weight"]
        self.assertEqual(twins.model.load_state_dict(state, strict=False), (["seen.weight"], []))
        with self.refuses("\"user\" has .*'exp_avg'.* allowed for adagrad"):
            twins.tables.optimizer.load_state_dict(
                sharded(optimizer=ADAM)[1].optimizer.state_dict()
            )
        twins.train()

    @several_ranks
    def test_torch_save_refuses_a_part_of_a_table(self) -> None:
        with self.refuses("tables.save"):
            torch.save(sharded(sharding="row_wise")[0].state_dict(), io.BytesIO())
