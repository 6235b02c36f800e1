"""PyTorch's modules, in each of their forms."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable

import shardplan.torch
import torch
from torch import Tensor, nn

from .rig import (
    ADAM,
    CUTS,
    DEVICE,
    RANK,
    SGD,
    Arguments,
    Case,
    Clicks,
    Twins,
    close,
    ids,
    whole_state,
)


def ragged(has_end: bool = False, dtype: torch.dtype = torch.int64) -> tuple[Tensor, Tensor]:
    ends = torch.randint(4, (6,)).cumsum(0)
    offsets = torch.cat([ends.new_zeros(1), ends if has_end else ends[:-1]])
    return ids(13, int(ends[-1])).to(dtype), offsets.to(DEVICE, dtype)


class Weighted(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bag, self.share = nn.EmbeddingBag(13, 5, mode="sum"), nn.Parameter(torch.rand(13))

    def forward(self, items: Tensor, offsets: Tensor | None = None) -> Tensor:
        return self.bag(items, offsets, per_sample_weights=self.share[items])


class Scaled(nn.Embedding):
    def forward(self, items: Tensor) -> Tensor:
        return 3 * super().forward(items)


class Forms(Case):
    def test_every_form_trains_as_pytorch_under_every_cut(self) -> None:
        forms: dict[str, tuple[Callable[[], nn.Module], Callable[[], Arguments]]] = {
            "scalar": (lambda: nn.Embedding(13, 5), lambda: (ids(13),)),
            "strided": (lambda: nn.Embedding(13, 1), lambda: (ids(13, 2, 3, 4).transpose(0, 2),)),
            "padded": (lambda: nn.Embedding(5, 4, padding_idx=-2), lambda: (ids(5, 9).int(),)),
            "subclass": (lambda: Scaled(13, 5), lambda: (ids(13, 4),)),
            "rectangle": (lambda: nn.EmbeddingBag(13, 5), lambda: (ids(13, 4, 3),)),
            "offsets": (lambda: nn.EmbeddingBag(13, 5, padding_idx=2), ragged),
            "max": (lambda: nn.EmbeddingBag(13, 5, mode="max"), lambda: ragged(dtype=torch.int32)),
            "ends": (
                lambda: nn.EmbeddingBag(13, 5, include_last_offset=True),
                lambda: ragged(True),
            ),
            "weights": (Weighted, ragged),
            "weighted rectangle": (Weighted, lambda: (ids(13, 4, 3),)),
        }
        for name, (make, draw) in forms.items():
            for cut in CUTS:
                with self.subTest(name, cut=cut):
                    Twins(make(), draw, sharding=cut).train(steps=2)

    def test_empty_calls(self) -> None:
        model = Clicks().to(DEVICE)
        tables = shardplan.torch.shard(model, optimizer=SGD, sharding="row_wise")
        close(model.seen(ids(31, 4, 0)), torch.zeros(4, 5))
        self.assertEqual(model.seen(ids(31, 0), ids(1, 0)).shape, (0, 5))
        output = model(ids(23, RANK), ids(31, RANK, 2))
        self.assertEqual(output.shape, (RANK, 1))
        output.sum().backward()
        tables.optimizer.step()

    def test_nested_tensors(self) -> None:
        twins = Twins(Clicks())
        values, offsets = ragged(has_end=True)
        nested = torch.nested.nested_tensor_from_jagged(values, offsets)
        close(twins.model.user(nested).values(), twins.plain.user(values))
        close(twins.model.seen(nested), twins.plain.seen(values, offsets[:-1]))

    def test_max_norm(self) -> None:
        twins, items = (
            Twins(Clicks(max_norm=0.7, norm_type=1), sharding="column_wise"),
            Clicks.draw(),
        )
        close(twins.model(*items), twins.plain(*items))
        twins.compare()

    def test_sparse_adam(self) -> None:
        Twins(Clicks(sparse=True), optimizer=ADAM).train()

    def test_a_frozen_table_gives_its_weights_a_gradient(self) -> None:
        model = Weighted()
        model.bag.weight.requires_grad = False
        Twins(model, ragged).train()

    def test_asking_for_the_weights_gradient_alone_trains_nothing(self) -> None:
        twins, items = Twins(Weighted(), ragged, SGD), ragged()
        got, want = (
            torch.autograd.grad(m(*items).sum(), m.share) for m in (twins.model, twins.plain)
        )
        close(got, want)
        twins.train()

    def test_outputs_keep_the_modules_type(self) -> None:
        twins = Twins(nn.Embedding(13, 5).bfloat16())
        items = ids(13, 4)
        close(twins.model(items), twins.plain(items), 0)
        close(twins.model.float()(items), twins.plain(items).float(), 0)

    def test_hooks_and_aliases_stay(self) -> None:
        model = Clicks()
        model.again = model.user
        model.user.register_forward_hook(lambda _, __, output: output + 1)
        Twins(model).train()
        self.assertIs(model.again, model.user)

    def test_tables_keep_the_first_ranks_weights(self) -> None:
        model = nn.Embedding.from_pretrained(torch.full((9, 2), RANK + 1.0, device=DEVICE))
        shardplan.torch.shard(model, sharding="row_wise")
        output = model(torch.arange(9, device=DEVICE))
        close(output, torch.ones(9, 2))
        self.assertFalse(output.requires_grad)

    def test_meta_tables_start_from_init_under_any_cut(self) -> None:
        states = []
        for cut in CUTS:
            model = Clicks(device="meta")
            plan = {"tables": [{"name": "user", "init": {"min": 2, "max": 3}}]}
            shardplan.torch.shard(model, plan, sharding=cut, seed=5, device=DEVICE)
            states.append({k: v for k, v in whole_state(model).items() if "head" not in k})
            close(states[-1], states[0], 0)
        self.assertTrue(2 <= states[0]["user.weight"].min() < states[0]["user.weight"].max() <= 3)

    def test_excluded_tables_stay_parameters(self) -> None:
        twins = Twins(Clicks(), exclude=["user"])
        twins.train()
        self.assertIs(type(twins.model.user), nn.Embedding)

    def test_large_outputs_are_reused_only_once_dropped(self) -> None:
        twins = Twins(nn.Embedding(13, 512), lambda: (ids(13, 600),))
        batches = [ids(13, 600) for _ in range(3)]
        outputs = [twins.model(batch)[1:] for batch in batches]
        close(outputs, [twins.plain(batch)[1:] for batch in batches])
        twins.train(lambda model, arguments: model(*arguments).relu_().mean())

    def test_the_tables_go_with_the_model(self) -> None:
        twins = Twins(Clicks())
        twins.train()
        twins.model.user.prefetch(ids(23, 2))
        twins.backward()
        runtime = weakref.ref(twins.tables._runtime)
        del twins
        gc.collect()
        self.assertIsNone(runtime())
