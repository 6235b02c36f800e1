"""TorchRec's collections, plans and checkpoints."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import shardplan.torch
import torch
import torch.distributed.checkpoint as dcp
import torchrec
from torch import Tensor, nn
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

from .rig import (
    ADAGRAD,
    CUTS,
    DEVICE,
    IS_LAST,
    RANK,
    RANKS,
    Arguments,
    Case,
    Twins,
    close,
    ids,
    several_ranks,
    whole_state,
)

KEYS = ["unused", "b", "a", "c"]


def bags(
    shares: bool = True, sums: bool = False, **options: Any
) -> torchrec.EmbeddingBagCollection:
    mean = (
        torchrec.PoolingType.SUM
        if sums or options.get("is_weighted")
        else torchrec.PoolingType.MEAN
    )
    configs = [
        torchrec.EmbeddingBagConfig(17, 8 * RANKS, "first", feature_names=["a", "b"], pooling=mean),
        torchrec.EmbeddingBagConfig(19, 4, "second", feature_names=["c", "a"][: 1 + shares]),
    ]
    return torchrec.EmbeddingBagCollection(configs, **options)


def rows(**options: Any) -> torchrec.EmbeddingCollection:
    configs = [
        torchrec.EmbeddingConfig(17, 4 * RANKS, name, feature_names=features)
        for name, features in (("third", ["a", "c"]), ("fourth", ["b", "a"]))
    ]
    return torchrec.EmbeddingCollection(configs, **options)


def draw(counts: Sequence[int] = (5, 5, 5, 5), **options: Any) -> Arguments:
    lengths = ids(4, sum(counts))
    values = ids(17, int(lengths.sum()))
    weights = torch.rand(len(values)).to(DEVICE) if options.pop("weighted", False) else None
    return (torchrec.KeyedJaggedTensor(KEYS, values, weights, lengths, **options),)


class Both(nn.Module):
    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.bags, self.rows = bags(**options), rows(**options)

    def forward(self, features: torchrec.KeyedJaggedTensor) -> Tensor:
        pooled, unpooled = self.bags(features), self.rows(features)
        parts = [
            pooled["a@second"],
            pooled.values(),
            unpooled["c"].values(),
            unpooled["a@fourth"].values(),
        ]
        return torch.cat([part.flatten() for part in parts])


def pooled_loss(model: nn.Module, arguments: Arguments) -> Tensor:
    return model(*arguments).values().square().mean()


def under_torchrec(model: nn.Module, plan: ShardingPlan, **fused: Any) -> nn.Module:
    sharders = [
        kind(fused_params=fused)
        for kind in (EmbeddingBagCollectionSharder, EmbeddingCollectionSharder)
    ]
    return DistributedModelParallel(model, device=DEVICE, plan=plan, sharders=sharders)


def torchrec_plan(module: nn.Module, **cuts: Any) -> ShardingPlan:
    plan = sharding_plan.construct_module_sharding_plan(
        module, cuts, None, RANKS, RANKS, DEVICE.type
    )
    return ShardingPlan({"": plan})


class Collections(Case):
    def test_both_kinds_train_under_every_cut(self) -> None:
        for cut in CUTS:
            Twins(Both(), draw, sharding=cut).train()

    def test_outputs_have_torchrecs_form(self) -> None:
        twins, (features,) = Twins(nn.ModuleList([bags(), rows(need_indices=True)])), draw()
        got, want = twins.model[0](features), twins.plain[0](features)
        self.assertEqual((got.keys(), got.length_per_key()), (want.keys(), want.length_per_key()))
        got, want = (
            {key: (j.values(), j.lengths(), j.weights()) for key, j in model[1](features).items()}
            for model in (twins.model, twins.plain)
        )
        close(got, want)

    def test_keys_with_their_own_numbers_of_bags(self) -> None:
        def draw_distinct() -> Arguments:
            counts = [1, 2, 4, 3]
            inverse = (KEYS, torch.stack([ids(count, 6) for count in counts]))
            return draw(
                counts, stride_per_key_per_rank=[[n] for n in counts], inverse_indices=inverse
            )

        Twins(bags(), draw_distinct).train(pooled_loss)

    def test_learned_weights_on_a_feature_of_two_tables(self) -> None:
        processors = PositionWeightedModuleCollection(dict.fromkeys(KEYS, 4))
        model = FeatureProcessedEmbeddingBagCollection(bags(is_weighted=True), processors)
        twins = Twins(model, draw)
        twins.train(pooled_loss)

    def test_one_frozen_table_and_given_weights(self) -> None:
        model = bags(is_weighted=True)
        model.embedding_bags["second"].requires_grad_(False)
        Twins(model, lambda: draw(weighted=True)).train(pooled_loss)

    def test_a_missing_key_on_one_rank(self) -> None:
        twins, (features,) = Twins(bags(), draw), draw()
        with self.refuses("lack the key 'c'"):
            twins.model(features.permute([0, 1, 2]) if IS_LAST else features)
        twins.train(pooled_loss)

    def test_meta_tables_start_in_their_configs_range(self) -> None:
        config = torchrec.EmbeddingBagConfig(50, 4, "t", weight_init_min=1.0, weight_init_max=2.0)
        model = torchrec.EmbeddingBagCollection([config], device=torch.device("meta"))
        shardplan.torch.shard(model, device=DEVICE)
        weight = whole_state(model)["embedding_bags.t.weight"]
        self.assertTrue(1 <= weight.min() < weight.max() <= 2)


@several_ranks
class Moving(Case):
    def test_plan_weights_and_adagrad_state_come_in(self) -> None:
        from fbgemm_gpu.split_embedding_configs import EmbOptimType

        columns = sharding_plan.column_wise(list(range(RANKS))[::-1], compute_kernel="fused")
        last = sharding_plan.table_wise(RANKS - 1, compute_kernel="fused")
        by_rows = sharding_plan.row_wise(compute_kernel="fused")
        for kind, first, second in [
            ("adagrad", columns, by_rows),
            ("rowwise_adagrad", by_rows, last),
            ("rowwise_adagrad", columns, last),
        ]:
            model = bags(shares=False, sums=True, device=torch.device("meta"))
            plan = torchrec_plan(model, first=first, second=second)
            fused = {
                "optimizer": EmbOptimType[f"EXACT_{kind.upper()}"],
                "learning_rate": 0.2,
                "eps": 0.01,
            }
            theirs = under_torchrec(copy.deepcopy(model), plan, **fused)
            tables = shardplan.torch.shard(
                model, plan, optimizer=ADAGRAD | {"type": kind}, device=DEVICE
            )
            shards = tables.plan.to_dict(shards=True)["tables"][0]["shards"]
            self.assertEqual([shard["rank"] for shard in shards], plan.plan[""]["first"].ranks)
            batches = [[draw() for _ in range(RANKS)][RANK] for _ in range(3)]
            initial = {key: torch.rand(value.shape) for key, value in model.state_dict().items()}
            model.load_state_dict(initial)
            theirs.load_state_dict(initial)
            for one in model, theirs:
                pooled_loss(one, batches[0]).backward()
            tables.optimizer.step()
            expected = {
                k: v["sum"].full_tensor() for k, v in tables.optimizer.state_dict()["state"].items()
            }
            pooled_loss(model, batches[1]).backward()
            tables.optimizer.step()
            tables.optimizer.load_state_dict(theirs.fused_optimizer.state_dict())
            state = tables.optimizer.state_dict()["state"]
            close(
                {name: entry["sum"].full_tensor() for name, entry in state.items()}, expected, 1e-7
            )
            with self.shared_folder() as folder:
                dcp.save(theirs.state_dict(), checkpoint_id=folder)
                dcp.load(model.state_dict(), checkpoint_id=folder)
            close(model(*batches[2]).values(), theirs(*batches[2]).values())

    def test_torchrec_runs_our_plans_and_loads_our_checkpoints(self) -> None:
        skewed = {"name": "second", "id_profile": {"zipf": 1.5}, "pooling_factor": 90}
        for tables in [
            [],
            [skewed | {"sharding": {"type": "auto", "allow": ["row_wise"]}}],
            [
                {"name": "first", "sharding": "column_wise"},
                {"name": "third", "sharding": "row_wise"},
            ],
        ]:
            torch.manual_seed(1)  # TorchRec's ranks draw unequally many numbers
            twins = Twins(Both(), draw)
            model = Both(device=torch.device("meta"))
            plan = {"topology": {"device": DEVICE.type}, "tables": tables}
            theirs = under_torchrec(model, shardplan.torch.plan_for_torchrec(model, plan))
            with self.shared_folder() as folder:
                dcp.save(twins.model.state_dict(), checkpoint_id=folder)
                state = theirs.state_dict()
                dcp.load(state, checkpoint_id=folder)
                theirs.load_state_dict(state)
            features = [draw() for _ in range(RANKS)][RANK]
            output = theirs(*features)
            close(output, twins.plain(*features))
            output.sum().backward()

    def test_cuts_that_torchrec_lacks_are_refused(self) -> None:
        plan = {"tables": [{"name": "second", "sharding": "column_wise"}]}
        with self.refuses('"second": TorchRec cannot run .*multiples of 4'):
            shardplan.torch.plan_for_torchrec(bags(), plan)
        plan = {"tables": [{"name": "first", "sharding": "row_wise"}]}
        with self.refuses('"first": TorchRec cannot run .*takes only'):
            shardplan.torch.plan_for_torchrec(bags(), plan)
