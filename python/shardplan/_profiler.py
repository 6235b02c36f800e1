"""Id profiles, from real ids."""

from __future__ import annotations

import array
import json
from collections.abc import Iterable
from typing import Any

from ._library import Error, call, create, create_text, ffi, new, planner, text
from ._plan import Plan, PlanSource


def _flat(ids: Any) -> Iterable[int]:
    """Of a tensor, an array or a list. Only the bits of a raw id count."""
    listed = ids.reshape(-1).tolist() if hasattr(ids, "reshape") else ids
    return (i - 2**64 if 2**63 <= i < 2**64 else i for i in listed)


class Profiler:
    """Samples real ids in bounded memory, as `shardplan profile` does."""

    __module__ = "shardplan"

    def __init__(self, plan: PlanSource) -> None:
        handle, feature = Plan(plan)._handle, new("feature")
        self._handle = create("profiler", planner.shardplan_profiler_create, handle)
        self._features = {}
        for index in range(planner.shardplan_plan_feature_count(handle)):
            planner.shardplan_plan_feature(handle, index, feature)
            self._features[text(feature.name)] = index

    def add(self, feature: str, ids: Any, *, bags: int, weighted: bool = False) -> None:
        """Counts the ids of so many bags: a tensor, an array or a list."""
        if feature not in self._features:
            raise Error(f"the feature is {feature!r}; allowed: {', '.join(self._features)}")
        try:
            values = ffi.from_buffer("int64_t[]", array.array("q", _flat(ids)))
            batch = new("id_batch", ids=values, id_count=len(values), bags=bags, weighted=weighted)
        except (TypeError, OverflowError) as fault:
            message = f'feature "{feature}": ids and bags must be 64-bit whole numbers: {fault}'
            raise Error(message) from None
        batch.feature = self._features[feature]
        call(planner.shardplan_profiler_add, self._handle, batch)

    def to_dict(self) -> dict[str, Any]:
        """The plan with what was measured so far. Tables that were `auto` are so again."""
        return dict(json.loads(create_text(planner.shardplan_profiler_to_json, self._handle)))
