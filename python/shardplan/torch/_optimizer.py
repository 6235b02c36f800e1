"""The tables' optimizer."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._library import Error, ffi, new, planner
from ._gradients import Gradients
from ._ranks import library
from ._runtime import Table
from ._tensor import check_source, fill
from ._torchrec_state import check_torchrec_state, load_torchrec_state, torchrec_state

_FIXED_KEYS = ("betas", "eps", "momentum", "weight_decay")


class _StandIn(torch.Tensor):
    """A parameter whose `grad` is the norm of all tables' gradients.

    GradScaler and clipping read that, and multiply it in place, as they would a whole gradient.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl
    gradients: Gradients

    @property
    def grad(self) -> Tensor:
        return self.gradients.norm()

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if value is not None:
            raise Error("the tables' gradient cannot be assigned, except with None")
        self.gradients.drop()


class TableOptimizer(torch.optim.Optimizer):
    """Updates the sharded tables by the plan's optimizers. Every rank makes the same calls.

    Tables with equal optimizers share a parameter group, whose "tables" names them and whose "lr"
    may be changed. Its other settings are the plan's.
    """

    __module__ = "shardplan.torch"
    _step_supports_amp_scaling = True  # so GradScaler also calls the steps that it skips

    def __init__(self, gradients: Gradients) -> None:
        self._gradients, self._runtime = gradients, gradients.runtime
        self._tables = {table.name: table for table in self._runtime.tables if table.optimizer}
        plan, described = self._runtime.plan.to_dict(), new("table")
        groups: dict[str, dict[str, Any]] = {}
        for name, table in self._tables.items():
            keys = plan["tables"][table.index].get("optimizer") or plan["optimizer"]
            planner.shardplan_plan_table(self._runtime.plan._handle, table.index, described)
            group = {"params": [], "lr": described.optimizer.learning_rate, "tables": []}
            groups.setdefault(json.dumps(keys, sort_keys=True), group)["tables"].append(name)
        listed = list(groups.values()) or [{"params": [], "lr": 0.0, "tables": []}]
        stand_in = torch.zeros((), device=self._runtime.device).as_subclass(_StandIn)
        stand_in.gradients = gradients
        listed[0]["params"].append(stand_in)
        self._rates: list[float] | None = None
        super().__init__(listed, {"lr": listed[0]["lr"]})
        self._rates = [group["lr"] for group in listed]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self._rates is not None:
            raise Error("tables.optimizer serves the tables alone; give other parameters their own")
        super().add_param_group(param_group)

    def _set_rates(self) -> None:
        assert self._rates
        for number, group in enumerate(self.param_groups):
            if fixed := [key for key in _FIXED_KEYS if key in group]:
                raise Error(f'param_groups[{number}] has "{fixed[0]}"; only "lr" can be set there')
            rate = float(group["lr"])
            if rate != self._rates[number] and self._tables:
                names = [name.encode() for name in group["tables"]]
                for name in [ffi.NULL] if len(names) == len(self._tables) else names:
                    set_rate = library.shardplan_runtime_set_learning_rate
                    self._runtime.ranks.call(set_rate, self._runtime.handle, name, rate)
                self._rates[number] = rate

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Applies the gradients since the last step, averaged over the ranks, and forgets them."""
        with torch.enable_grad():
            loss = closure() if closure else None
        try:
            self._set_rates()
        except Exception as failure:
            self._runtime.ranks.fail(failure)
        # GradScaler sets these two for the step. Clipping may also have met a dense overflow.
        overflow, scale = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
        if overflow is not None and (overflow or not self._gradients.are_finite()):
            self._gradients.drop()
        else:
            self._gradients.apply(1.0 if scale is None else 1 / float(scale))
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the gradients since the last step."""
        self._gradients.drop()

    def state_dict(self) -> dict[str, Any]:
        """Each table's state and step count, by its name, for `torch.distributed.checkpoint`."""
        state = {
            name: {key: table.exposed(tensor) for key, tensor in table.state.items()}
            | {"step": torch.tensor(self._runtime.step_count(table), device="cpu")}
            for name, table in self._tables.items()
        }
        groups = [
            {key: value for key, value in group.items() if key != "params"}
            for group in self.param_groups
        ]
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes a `state_dict()` under any plan, or TorchRec's with the state of an Adagrad."""
        ranks = self._runtime.ranks
        with ranks.together():
            state = state_dict.get("state") if isinstance(state_dict, Mapping) else None
            if not isinstance(state, Mapping):
                raise Error('the optimizer\'s state_dict lacks a dict under "state"')
            fused = torchrec_state(state)
        # A rank without a shard of a table has none of TorchRec's keys for it.
        mine = {key: list(value.size()) for key, value in fused.items()}
        shapes = {k: v for theirs in ranks.gather_json(mine) for k, v in theirs.items()}
        with ranks.together():
            for table in self._tables.values():
                if shapes:
                    check_torchrec_state(table, shapes)
                else:
                    _check_state(table, state.get(table.name))
        if shapes:
            for table in self._tables.values():
                load_torchrec_state(ranks, table, fused, shapes)
            return
        for name, table in self._tables.items():
            for key, tensor in table.state.items():
                fill(tensor, f"{name}.{key}", state[name][key])
            self._runtime.note_load(table, int(state[name]["step"]))
        for group in self.param_groups:
            for saved in state_dict.get("param_groups", []):
                if set(saved.get("tables", [])) & set(group["tables"]):
                    group.update({k: v for k, v in saved.items() if k not in ("params", "tables")})

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise Error("tables.optimizer cannot be pickled or copied; use its state_dict()")


def _check_state(table: Table, entry: object) -> None:
    keys = sorted([*table.state, "step"])
    if not isinstance(entry, Mapping) or sorted(entry) != keys:
        found = sorted(entry) if isinstance(entry, Mapping) else "nothing"
        raise Error(
            f'the state of table "{table.name}" has {found}; allowed for {table.optimizer}: {keys}'
        )
    for key, tensor in table.state.items():
        check_source(f"{table.name}.{key}", entry[key], tensor.shape)
